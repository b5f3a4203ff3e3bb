"""Turning the `device` setting into devices, without importing torch where there is no GPU."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from patchlight.concurrency import available_cpus
from patchlight.errors import InputError

MOST_TORCH_THREADS = 8  # The models are small, and more threads only wait for each other.


def resolve_devices(device: str) -> list[str]:
    """The devices meant by "auto", "cpu", "cuda" (every GPU) or "cuda:N"."""
    if device == "cpu":
        return ["cpu"]
    gpus = [f"cuda:{index}" for index in range(_gpu_count())]
    if device == "auto":
        return gpus or ["cpu"]
    chosen = [gpu for gpu in gpus if device in ("cuda", gpu)]
    if not chosen:
        raise InputError(
            f"--device {device} was asked for, but torch sees {len(gpus)} GPUs. In a container, "
            "pass --gpus all (Docker) or --nv (Apptainer); otherwise use --device cpu."
        )
    return chosen


@contextmanager
def use_cpus(cpus: int | None) -> Iterator[None]:
    """Give torch a thread for each CPU of the job, where it would take the machine's."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(min(cpus or available_cpus(), MOST_TORCH_THREADS))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _gpu_count() -> int:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
