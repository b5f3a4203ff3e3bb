"""Encoding on a GPU: one batch is copied in while the one before it is computed."""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from patchlight.devices import is_out_of_memory
from patchlight.encoding.catalog import EncoderIdentity
from patchlight.encoding.encoder import (
    Encoder,
    Features,
    Patches,
    Precision,
    Stains,
    are_alike,
)
from patchlight.errors import StoppedError, first_line

log = logging.getLogger(__name__)

Network = Callable[[Tensor], Tensor]

BATCH_SIZE = 256
SMALLEST_PADDED = 8
# A batch size that was halved is doubled after this many passes. The wait doubles each time.
PASSES_BEFORE_GROWING = 50
# Compiling takes about a minute, so it is tried only after the job has waited two for the encoder.
COMPILE_AFTER_S = 120.0
COMPILED_MUST_WIN_BY = 1.1


@dataclass
class _Launched:
    """A batch that is queued on the GPU. Its features are valid once `finished` has occurred."""

    patches: Tensor
    features: Tensor
    finished: torch.cuda.Event | None


class GpuEncoder(Encoder):
    """An encoder on a GPU. For tests it also runs on a CPU, without pinning and streams."""

    def __init__(
        self, network: nn.Module, identity: EncoderIdentity, device: str, precision: Precision
    ) -> None:
        self.identity = identity
        # float16 is ten times closer to float32 than bfloat16 is, and no GPU has to emulate it.
        self.precision = "float16" if precision == "auto" else precision
        self.backend = f"torch in {self.precision} on {device}"
        self.batch_size = BATCH_SIZE
        self._dtype = getattr(torch, self.precision)
        self._device = torch.device(device)
        self._is_cuda = self._device.type == "cuda"
        self._source = network
        with self._stopping_on_errors():
            if self._is_cuda:
                self._start_cuda()
            self._network = _copy_to_device(network, self._device, self._dtype)
        self._full_batch_network: Network = self._network
        self._stains: Stains = (None,)
        self._good_passes = 0
        self._passes_needed = PASSES_BEFORE_GROWING
        self._seconds_before_compiling = COMPILE_AFTER_S

    def _start_cuda(self) -> None:
        torch.cuda.set_device(self._device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # TF32 is no more precise than float16.
        self._copy_stream = torch.cuda.Stream()
        if self.precision == "bfloat16" and not torch.cuda.is_bf16_supported(False):
            log.warning("%s only emulates bfloat16. --precision float16 is faster.", self._device)

    @cached_property
    def _float32_network(self) -> nn.Module:
        """The network in float32, for patches that overflow. Most jobs never need it."""
        if self._dtype == torch.float32:
            return self._network
        return _copy_to_device(self._source, self._device, torch.float32)

    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]:
        self._stains = stains
        previous = None
        for parts in self._gather(batches):
            start = time.perf_counter()
            with self._stopping_on_errors():
                launched = self._launch(self._join(parts))
                features = self._collect(previous) if previous else None
                self._seconds_before_compiling -= time.perf_counter() - start
                if self._seconds_before_compiling <= 0 and len(launched.patches) == BATCH_SIZE:
                    self.try_compiling(launched.patches)
            previous = launched
            if features is not None:
                yield features
        if previous:
            with self._stopping_on_errors():
                features = self._collect(previous)
            yield features

    def _gather(self, batches: Iterable[Patches]) -> Iterator[list[Patches]]:
        """Regroup the reader's batches into lists of `batch_size` patches. The last has fewer."""
        parts: list[Patches] = []
        room = self.batch_size
        for batch in batches:
            while len(batch) >= room:
                yield [*parts, batch[:room]]
                batch = batch[room:]
                parts = []
                room = self.batch_size
            parts.append(batch)
            room -= len(batch)
        if any(len(part) for part in parts):
            yield parts

    def _join(self, parts: list[Patches]) -> Tensor:
        """Concatenate the parts in pinned memory, still as uint8."""
        shape = (sum(len(part) for part in parts), *parts[0].shape[1:])
        joined = torch.empty(shape, dtype=torch.uint8, pin_memory=self._is_cuda)
        return torch.cat([torch.from_numpy(part) for part in parts], out=joined)

    def _launch(self, patches: Tensor) -> _Launched:
        """Queue a batch on the GPU, without waiting for its features."""
        features = self._forward(patches, self._with_autocast).to("cpu", non_blocking=True)
        if not self._is_cuda:
            return _Launched(patches, features, None)
        # Waiting for an event that is not blocking would spin on a CPU that the readers need.
        finished = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))
        return _Launched(patches, features, finished)

    def _collect(self, launched: _Launched) -> Features:
        """Wait for a batch's features. Patches that overflowed are encoded again in float32."""
        if launched.finished is not None:
            launched.finished.synchronize()
        features = launched.features.clone()
        overflowed = ~features.isfinite().all(dim=1)
        if overflowed.any():
            # The lambda delays building that network, so that `_forward` handles a lack of memory.
            again = self._forward(launched.patches[overflowed], lambda x: self._float32_network(x))
            features[overflowed] = again.cpu()
        return features.numpy()

    def _with_autocast(self, patches: Tensor) -> Tensor:
        network = self._full_batch_network if len(patches) == BATCH_SIZE else self._network
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return network(patches)

    @torch.no_grad()
    def _forward(self, patches: Tensor, network: Network) -> Tensor:
        """Encode the patches, and halve the batch size for as long as memory runs out."""
        while True:
            try:
                parts = [self._features(part, network) for part in patches.split(self.batch_size)]
                self._grow_batch()
                return torch.cat(parts)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                cause = first_line(error)
            # Outside the except block, the traceback no longer keeps the failed batch on the GPU.
            self._halve_batch(len(patches), cause)

    def _features(self, patches: Tensor, network: Network) -> Tensor:
        count = len(patches)
        patches = self._upload(patches)
        # cuDNN tunes itself anew for each size, so a slide's last batch is padded to one of a few.
        padding = min(_padded_size(count), self.batch_size) - count
        if padding:
            patches = torch.cat([patches, patches[:1].expand(padding, -1, -1, -1)])
        copies = (stain.on_device(patches) if stain else patches for stain in self._stains)
        return torch.cat([network(copy)[:count].float() for copy in copies], dim=1)

    def _upload(self, patches: Tensor) -> Tensor:
        if not self._is_cuda:
            return patches
        with torch.cuda.stream(self._copy_stream):
            on_device = patches.to(self._device, non_blocking=True)
        torch.cuda.current_stream().wait_stream(self._copy_stream)
        on_device.record_stream(torch.cuda.current_stream())
        return on_device

    def _halve_batch(self, failed_size: int, cause: str) -> None:
        self.batch_size = min(self.batch_size, _padded_size(failed_size)) // 2
        if self.batch_size == 0:
            raise StoppedError(
                f"{self._device} has no memory for even one patch ({cause}). Free it of other "
                "jobs, or use a smaller --encoder or --device cpu."
            )
        self._good_passes = 0
        torch.cuda.empty_cache()
        log.info("%s ran out of memory; batches are now %d.", self._device, self.batch_size)

    def _grow_batch(self) -> None:
        self._good_passes += 1
        if self.batch_size < BATCH_SIZE and self._good_passes >= self._passes_needed:
            self.batch_size *= 2
            self._good_passes = 0
            self._passes_needed *= 2

    @torch.no_grad()
    def try_compiling(self, patches: Tensor) -> None:
        """Compile the network for full batches. Keep that if it is faster, with equal features."""
        self._seconds_before_compiling = float("inf")
        is_kept = False
        try:
            patches = self._upload(patches)
            expected, eager_s = self._timed(patches)
            self._full_batch_network = torch.compile(self._network, dynamic=False)
            features, compiled_s = self._timed(patches)
            is_faster = eager_s > COMPILED_MUST_WIN_BY * compiled_s
            if not are_alike(features, expected):
                log.warning("The encoder is not compiled, since that changes its features.")
            elif is_faster:
                is_kept = True
                log.info("Compiling made the encoder %.1f times as fast.", eager_s / compiled_s)
        except (RuntimeError, OSError) as error:  # It lacks a compiler, a cache folder or memory.
            log.warning("The encoder is not compiled, and may be slower: %s", first_line(error))
        if not is_kept:
            self._full_batch_network = self._network

    def _timed(self, patches: Tensor) -> tuple[Features, float]:
        """The features, and the seconds of the best of three passes."""
        timings = []
        for _ in range(3):
            start = time.perf_counter()
            features = self._with_autocast(patches).float().cpu().numpy()
            timings.append(time.perf_counter() - start)
        return features, min(timings)


def _padded_size(count: int) -> int:
    """The next power of two, and at least `SMALLEST_PADDED`."""
    return max(SMALLEST_PADDED, 2 ** (count - 1).bit_length())


def _copy_to_device(network: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """A copy of the network on the device, made one tensor at a time.

    Only the weights that autocast would convert in every pass are stored as `dtype`, so the
    features stay the same.
    """
    moved: dict[int, object] = {id(buffer): buffer.to(device) for buffer in network.buffers()}
    for module in network.modules():
        own_type = dtype if isinstance(module, nn.Linear | nn.Conv2d) else None
        for weight in module.parameters(recurse=False):
            layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
            placed = weight.detach().to(device, own_type, memory_format=layout)
            moved[id(weight)] = nn.Parameter(placed, requires_grad=False)
    # deepcopy takes the tensors in its memo as already copied.
    return copy.deepcopy(network, memo=moved)
