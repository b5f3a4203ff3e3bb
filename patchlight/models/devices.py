"""Turning the `device` setting into devices, without importing torch where there is no GPU."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchlight.concurrency import available_cpus
from patchlight.errors import InputError, StoppedError, first_line
from patchlight.models.cuda import find_gpus
from patchlight.text import listing

log = logging.getLogger(__name__)

MOST_TORCH_THREADS = 8  # The models are small, and more threads only wait for each other.
# cuBLAS and cuDNN allocate for themselves, and have their own words for a failure.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|ALLOC(ATION)?_FAILED|NOT_INITIALIZED"
    r"|unable to find (an engine|a valid cuDNN)",
    re.IGNORECASE,
)


def resolve_devices(device: str) -> list[str]:
    """The devices meant by "auto", "cpu", "cuda" (every GPU) or "cuda:N"."""
    if device == "cpu":
        return ["cpu"]
    gpus = {name: why for name, why in find_gpus().items() if device in ("auto", "cuda", name)}
    usable = [name for name, why in gpus.items() if not why]
    problems = " ".join(dict.fromkeys(filter(None, gpus.values())))
    if usable or device == "auto":
        if problems:
            log.warning("%s Going on with %s.", problems, listing(usable) or "the CPU, slowly")
        return usable or ["cpu"]
    raise InputError(
        f"--device {device} was asked for. {problems}"
        if problems
        else f"--device {device} was asked for, but there is no such GPU. In a container, pass "
        "--gpus all (Docker) or --nv (Apptainer); otherwise use --device cpu."
    )


def has_bfloat16() -> bool:
    return _has_instructions("avx512_bf16", "amx_bf16", "bf16")


def has_vnni() -> bool:
    """Whether the processor has a dot product of bytes: VNNI, or Arm's like of it."""
    return _has_instructions("avx512_vnni", "avx_vnni", "asimddp")


def _has_instructions(*flags: str) -> bool:
    """Whether the processor has any of these. Only Linux is asked."""
    with suppress(OSError):
        return not set(flags).isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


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


def free_gpu_memory(device: str) -> int:
    """The bytes that torch can still use. The driver counts torch's own cache as taken."""
    from torch import cuda

    cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    is_said = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error))
    return bool(is_said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def stopping_without_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise StoppedError(
            f"The model has run out of memory ({first_line(error)[:200]}). Free the device of "
            "other jobs, or give it more memory; on a GPU, --device cpu also helps. Then run the "
            "command again; finished work is kept."
        ) from error
