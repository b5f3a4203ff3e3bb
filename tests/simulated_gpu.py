"""A GPU for machines that have none.

Tensors stay on the CPU, but those sent to "cuda:0" say that they are there, take up its memory, and
are refused wherever torch would refuse them. Kernels, streams and timing are not simulated.
"""

import threading
import weakref
from contextlib import contextmanager, nullcontext
from unittest.mock import create_autospec

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda:0")
DEVICES = ["cpu", str(CUDA)]
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__deepcopy__"}


@contextmanager
def reaching(device):
    """With the real GPU if there is one, and otherwise with the simulation."""
    is_real = device == "cpu" or torch.cuda.is_available()
    with (
        pytest.MonkeyPatch.context() as patch,
        nullcontext() if is_real else SimulatedGpu().installed(patch),
    ):
        yield device


class SimulatedGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.total_bytes = 10**9
        self.reserved_bytes = 0
        # Keyed by storage, so that a view or a parameter is on the same device as its data.
        self._sizes = {}

    @property
    def allocated_bytes(self):
        return sum(list(self._sizes.values()))

    def installed(self, patch):
        """Patch torch.cuda, the driver and new threads to use the simulation."""
        for name, stand_in in {
            "mem_get_info": lambda _: (self.total_bytes - self.reserved_bytes, self.total_bytes),
            "memory_reserved": lambda _: self.reserved_bytes,
            "memory_allocated": lambda _: self.allocated_bytes,
            "get_rng_state": lambda _: None,
            "stream": lambda _: nullcontext(),
        }.items():
            patch.setattr(torch.cuda, name, stand_in)
        # These only check how they are called.
        stream, event = (create_autospec(kind) for kind in (torch.cuda.Stream, torch.cuda.Event))
        stream.return_value.record_event.side_effect = lambda recorded: recorded
        patch.setattr(torch.cuda, "Stream", lambda: stream.return_value)
        patch.setattr(torch.cuda, "current_stream", lambda: stream.return_value)
        patch.setattr(torch.cuda, "Event", lambda blocking: event.return_value)
        for name in ("set_device", "set_rng_state", "empty_cache", "is_bf16_supported"):
            patch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
        autocast, run = torch.autocast, threading.Thread.run
        patch.setattr(
            torch, "autocast", lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs)
        )
        patch.setattr("patchlight.devices.find_gpus", lambda: {str(CUDA): ""})

        def run_here(thread):
            with self:
                run(thread)

        patch.setattr(threading.Thread, "run", run_here)
        return self

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_on_gpu = any(self._holds(tensor) for tensor in tensors)
        if name == "__get__" and is_on_gpu:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            attribute = function.__self__.__name__
            if attribute in answers:
                return answers[attribute]
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        if name in ("pin_memory", "record_stream"):
            if is_on_gpu != (name == "record_stream"):
                raise RuntimeError(f"{name} is not for a tensor that is or is not on {CUDA}")
            return args[0]
        if is_on_gpu:
            self._check(name, args, tensors)
        kwargs.pop("pin_memory", None)
        if name != "_parse_to" and kwargs.get("device") is not None:
            is_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if is_on_gpu and name != "copy_":
            for leaf in tree_leaves(result):
                self._allocate(leaf)
        return result

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {CUDA} device type tensor to numpy")
        if name in ("__getitem__", "__setitem__") and self._holds(args[0]):
            return  # Its indices may be anywhere.
        if name not in _MAY_MIX and any(t.ndim and not self._holds(t) for t in tensors):
            raise RuntimeError(f"{name} expected all tensors on one device, not {CUDA} and cpu")

    def _moved(self, name, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        device, dtype, _, layout = torch._C._nn._parse_to(
            *(args if name == "to" else [name]), **kwargs
        )
        if args and isinstance(args[0], Tensor):
            device = CUDA if self._holds(args[0]) else device
        goes_to_gpu = self._holds(tensor) if device is None else device.type == "cuda"
        moved = tensor.to(
            dtype or tensor.dtype,
            copy=copy or goes_to_gpu != self._holds(tensor),
            memory_format=layout or torch.preserve_format,
        )
        return self._allocate(moved) if goes_to_gpu else moved

    def _holds(self, tensor):
        return id(tensor.untyped_storage()) in self._sizes

    def _allocate(self, tensor):
        if isinstance(tensor, Tensor) and not self._holds(tensor):
            storage = tensor.untyped_storage()
            needed = self.allocated_bytes + storage.nbytes()
            if needed > self.total_bytes:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            self.reserved_bytes = max(self.reserved_bytes, needed)
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._sizes.pop, id(storage))
        return tensor


@pytest.fixture
def simulated_gpu(monkeypatch):
    with SimulatedGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture(params=DEVICES)
def device(request):
    with reaching(request.param):
        yield request.param
