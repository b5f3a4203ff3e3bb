"""The hardware that a job can use: its GPUs and why torch cannot use one, its CPUs, its memory.

NVIDIA's driver is queried directly, because a torch that is too new for it sees no GPU at all.
"""

import ctypes
import logging
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from patchlight.errors import InputError, StoppedError, first_line
from patchlight.text import listing

log = logging.getLogger(__name__)

# Error codes and device attributes of the CUDA driver API.
_NO_DEVICE = 100
_STUB_LIBRARY = 34
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
# The oldest driver that supports each major version of CUDA.
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
# cuBLAS and cuDNN allocate their own memory, and have their own messages when that fails.
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|ALLOC(ATION)?_FAILED|NOT_INITIALIZED"
    r"|unable to find (an engine|a valid cuDNN)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver: the newest CUDA that it supports, its GPUs, and its error if it failed."""

    cuda: tuple[int, int]
    gpus: Sequence[Gpu]
    error: int = 0


@dataclass(frozen=True)
class _Build:
    """A published build of torch, the compute capabilities that it runs on, and how to get it."""

    cuda_major: int
    oldest_gpu: tuple[int, int]
    newest_gpu: tuple[int, int]
    how: str

    def suits(self, gpu: Gpu) -> bool:
        return self.oldest_gpu <= gpu.capability <= self.newest_gpu


# The best first. The image pins a torch that has no build for CUDA 12.8.
_BUILDS = (
    _Build(
        cuda_major=13,
        oldest_gpu=(7, 5),
        newest_gpu=(12, 9),
        how="Install torch for CUDA 13.0 (cu130), or build the image without TORCH_INDEX",
    ),
    _Build(
        cuda_major=12,
        oldest_gpu=(5, 0),
        newest_gpu=(9, 9),
        how="Install torch 2.14 or older for CUDA 12.6 (cu126), or build the image with that "
        "TORCH_INDEX",
    ),
    _Build(
        cuda_major=12,
        oldest_gpu=(10, 0),
        newest_gpu=(12, 9),
        how="Install torch 2.7 to 2.11 for CUDA 12.8 (cu128), since later releases have no such "
        "build",
    ),
)


def find_gpus() -> dict[str, str]:
    """Each GPU as "cuda:N", with the cause and remedy if torch cannot use it, and otherwise ""."""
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
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    kernels = flags.split() if flags else []
    return {
        f"cuda:{index}": why_unusable(gpu, driver, torch.version.cuda, kernels)
        for index, gpu in enumerate(driver.gpus)
    }


def why_unusable(gpu: Gpu, driver: Driver, build: str | None, kernels: Sequence[str]) -> str:
    """Why a torch built for CUDA `build` with these kernels cannot use the GPU, or "" if it can."""
    if build is None:
        return f"This torch has no CUDA, so it cannot use the {gpu.name}. {_remedy(gpu, driver)}"
    needed_major = int(build.split(".")[0])
    driver_major, driver_minor = driver.cuda
    is_driver_too_old = driver_major < needed_major
    lacks_kernels = not any(_runs_on(kernel, gpu.capability) for kernel in kernels)
    causes = []
    if is_driver_too_old:
        causes.append(f"the driver serves only CUDA {driver_major}.{driver_minor}")
    if lacks_kernels:
        causes.append("it has no kernels for compute capability {}.{}".format(*gpu.capability))
    if not causes:
        return ""

    remedy = _remedy(gpu, driver)
    if not lacks_kernels and needed_major in _OLDEST_DRIVER:
        remedy += f" Or keep this torch, and {_update_driver(needed_major)}."
    return (
        f"This torch, for CUDA {build}, cannot use the {gpu.name}: {', and '.join(causes)}. "
        f"{remedy}"
    )


def _remedy(gpu: Gpu, driver: Driver) -> str:
    """The build of torch that suits both the GPU and the driver, or else the driver that it needs.

    It does not depend on the torch that is installed, so no remedy leads to another.
    """
    builds = [build for build in _BUILDS if build.suits(gpu)]
    if not builds:
        if gpu.capability < min(build.oldest_gpu for build in _BUILDS):
            return "No torch that patchlight supports runs on it. Use another GPU."
        return "Install the newest torch, for the newest CUDA, and the newest driver."
    served = [build for build in builds if build.cuda_major <= driver.cuda[0]]
    if served:
        return f"{served[0].how}."
    return f"{builds[-1].how}; also {_update_driver(builds[-1].cuda_major)}."


def _update_driver(cuda_major: int) -> str:
    return f"update the driver to {_OLDEST_DRIVER[cuda_major]} or newer"


def _runs_on(kernel: str, capability: tuple[int, int]) -> bool:
    """Whether kernels of an architecture, such as "sm_80", run on a GPU of this capability."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)(\w?)", kernel)
    if match is None:
        return False
    kind, major, minor, suffix = match.groups()
    built_for = (int(major), int(minor))
    if suffix == "a":  # These use features of exactly one architecture.
        return built_for == capability
    if kind == "compute":  # PTX is compiled when it is loaded, for any later GPU.
        return built_for <= capability
    return built_for <= capability and built_for[0] == capability[0]


def ask_driver() -> Driver | None:
    """The driver, with the GPUs that CUDA_VISIBLE_DEVICES allows. None if there is no driver."""
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None

    def query(function: Callable[..., int], *arguments: int) -> int:
        """Call a driver function that writes an integer to its first argument."""
        result = ctypes.c_int()
        function(ctypes.byref(result), *arguments)
        return result.value

    def describe_gpu(index: int) -> Gpu:
        device = query(cuda.cuDeviceGet, index)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major = query(cuda.cuDeviceGetAttribute, _CAPABILITY_MAJOR, device)
        minor = query(cuda.cuDeviceGetAttribute, _CAPABILITY_MINOR, device)
        return Gpu(name.value.decode(), (major, minor))

    version = divmod(query(cuda.cuDriverGetVersion) // 10, 100)  # 12040 is 12.4.
    error = cuda.cuInit(0)
    if error in (_NO_DEVICE, _STUB_LIBRARY):
        return Driver(version, ())
    if error:
        return Driver(version, (), error)
    return Driver(version, [describe_gpu(index) for index in range(query(cuda.cuDeviceGetCount))])


def resolve_devices(device: str) -> list[str]:
    """The devices meant by "auto", "cpu", "cuda" (every GPU) or "cuda:N"."""
    if device == "cpu":
        return ["cpu"]
    gpus = {name: why for name, why in find_gpus().items() if device in ("auto", "cuda", name)}
    usable = [name for name, why in gpus.items() if not why]
    reasons = [why for why in gpus.values() if why]
    problems = " ".join(dict.fromkeys(reasons))
    if usable:
        if problems:
            log.warning("%s Going on with %s.", problems, listing(usable))
        return usable
    if device == "auto":
        if problems:
            log.warning("%s Going on with the CPU, slowly.", problems)
        return ["cpu"]
    if problems:
        raise InputError(f"--device {device} was asked for. {problems}")
    raise InputError(
        f"--device {device} was asked for, but there is no such GPU. In a container, pass "
        "--gpus all (Docker) or --nv (Apptainer); otherwise use --device cpu."
    )


def has_bfloat16() -> bool:
    return _has_instructions("avx512_bf16", "amx_bf16", "bf16")


def has_vnni() -> bool:
    """Whether the processor has int8 dot products: VNNI, or its equivalent on Arm."""
    return _has_instructions("avx512_vnni", "avx_vnni", "asimddp")


def _has_instructions(*flags: str) -> bool:
    """Whether /proc/cpuinfo lists any of these flags. It is False on systems other than Linux."""
    with suppress(OSError):
        return not set(flags).isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def free_gpu_memory(device: str) -> int:
    """The bytes that torch can still use. The driver counts torch's own cache as taken."""
    from torch import cuda

    cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
    return cuda.mem_get_info(device)[0] + cached


def is_out_of_memory(error: BaseException) -> bool:
    import torch

    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None


@contextmanager
def stopping_without_memory() -> Iterator[None]:
    """Turn running out of memory into a StoppedError that names the remedies."""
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
