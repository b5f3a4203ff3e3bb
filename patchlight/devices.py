"""Turning the `device` setting into devices, and saying why a GPU cannot be used."""

import ctypes
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from patchlight.concurrency import available_cpus
from patchlight.errors import InputError, StoppedError, first_line
from patchlight.text import listing

log = logging.getLogger(__name__)

# Which GPUs this job has, and why torch cannot use one.
# The driver is asked itself, because a torch that is too new for it sees no GPU at all.

_NO_DEVICE, _STUB_LIBRARY = 100, 34
_MAJOR, _MINOR = 75, 76
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_OTHER_BUILD = "or build the image with that TORCH_INDEX"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    """The newest CUDA that the driver serves, its GPUs, and its error if it cannot start."""

    cuda: tuple[int, int]
    gpus: Sequence[Gpu]
    error: int = 0


def find_gpus() -> dict[str, str]:
    """Each GPU as "cuda:N", with the cause and remedy if torch cannot use it."""
    driver = ask_driver()
    if driver is None or not (driver.gpus or driver.error):
        return {}
    if driver.error:
        return {
            "cuda:0": f"NVIDIA's driver cannot start (CUDA error {driver.error}). See whether "
            "nvidia-smi works on this node, and tell its administrators."
        }
    import torch

    # torch.cuda.get_arch_list() is empty wherever CUDA cannot start.
    kernels = (torch._C._cuda_getArchFlags() or "").split() if torch.version.cuda else []
    return {
        f"cuda:{index}": why_unusable(gpu, driver, torch.version.cuda, kernels)
        for index, gpu in enumerate(driver.gpus)
    }


def why_unusable(gpu: Gpu, driver: Driver, build: str | None, kernels: Sequence[str]) -> str:
    """What keeps a torch built for this CUDA, with these kernels, off the GPU; or nothing."""
    if build is None:
        return f"This torch has no CUDA, so it cannot use the {gpu.name}. Install a CUDA build."
    causes, needed = [], int(build.split(".")[0])
    if is_old := driver.cuda[0] < needed:
        causes.append("the driver serves only CUDA {}.{}".format(*driver.cuda))
    if lacks_kernels := not any(_runs_on(kernel, gpu.capability) for kernel in kernels):
        causes.append("it has no kernels for compute capability {}.{}".format(*gpu.capability))
    if not causes:
        return ""
    remedy = f"Install a torch for CUDA {driver.cuda[0]}, {_OTHER_BUILD}"
    if gpu.capability < (7, 5):
        remedy = f"Install torch 2.14 or older for CUDA 12.6 (cu126), {_OTHER_BUILD}"
        remedy += f", and a driver of {_OLDEST_DRIVER[12]} or newer" * (driver.cuda[0] < 12)
    elif lacks_kernels:
        remedy = f"Install a torch for a newer CUDA, {_OTHER_BUILD}"
    elif is_old and needed in _OLDEST_DRIVER:
        remedy += f"; or update the driver to {_OLDEST_DRIVER[needed]} or newer"
    return (
        f"This torch, for CUDA {build}, cannot use the {gpu.name}: {', and '.join(causes)}. "
        f"{remedy}."
    )


def _runs_on(kernel: str, capability: tuple[int, int]) -> bool:
    """Compiled code serves later GPUs of its own generation, and PTX ("compute") any later one."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)(\w?)", kernel)
    if match is None:
        return False
    built_for = (int(match[2]), int(match[3]))
    if match[4] == "a":
        return built_for == capability
    return built_for <= capability and (match[1] == "compute" or built_for[0] == capability[0])


def ask_driver() -> Driver | None:
    """None where there is no driver. GPUs are those that CUDA_VISIBLE_DEVICES leaves."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None

    def number(function: str, *arguments: int) -> int:
        getattr(cuda, function)(ctypes.byref(value := ctypes.c_int()), *arguments)
        return value.value

    def gpu(index: int) -> Gpu:
        device, name = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (number("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
        return Gpu(name.value.decode(), (major, minor))

    version = divmod(number("cuDriverGetVersion") // 10, 100)
    if error := cuda.cuInit(0):
        return Driver(version, (), 0 if error in (_NO_DEVICE, _STUB_LIBRARY) else error)
    return Driver(version, [gpu(index) for index in range(number("cuDeviceGetCount"))])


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
