"""Turning the `device` setting into devices, without importing torch where there is no GPU."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from patchlight.concurrency import available_cpus
from patchlight.errors import InputError
from patchlight.models.cuda import find_gpus
from patchlight.text import listing

log = logging.getLogger(__name__)

MOST_TORCH_THREADS = 8  # The models are small, and more threads only wait for each other.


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
    """Whether the processor has instructions for bfloat16. Only Linux is asked."""
    with suppress(OSError):
        flags = Path("/proc/cpuinfo").read_text().split()
        return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)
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
