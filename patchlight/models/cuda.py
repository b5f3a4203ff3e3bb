"""Which GPUs this job has, and why torch cannot use one.

The driver is asked itself, because a torch that is too new for it sees no GPU at all.
"""

import ctypes
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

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
