"""Bounding the thread pools of the numerical libraries, which by default count the machine's CPUs.

Their idle threads also spin, so two jobs that share some cores can each take several times as long.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from threadpoolctl import ThreadpoolController

from patchlight.concurrency import available_cpus, granting, number_in

MOST_THREADS = 8  # The models are small, and more threads only wait for each other.


class _Pool(NamedTuple):
    """A loaded library's threads. `is_serial` says that patchlight wants only one of them."""

    threads: int
    set_threads: Callable[[int], object]
    is_serial: bool


def thread_variables(threads: int) -> dict[str, str]:
    """The environment that bounds each library as it is loaded, here or in another process."""
    return {
        # torch and scikit-learn.
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "PASSIVE",
        # numpy's and SciPy's products are small, and OpenCV is called from several threads at once.
        "OPENBLAS_NUM_THREADS": "1",
        "OPENCV_FOR_THREADS_NUM": "1",
    }


@contextmanager
def use_cpus(cpus: int | None) -> Iterator[None]:
    """Bound every thread pool by `cpus`, or else by the job's CPUs.

    A library may be imported before the block or inside it. Afterwards each has the threads that it
    would have had without the block, so that a notebook's other work is not slowed.
    """
    outside = available_cpus()
    granted = cpus or outside
    threads = min(granted, MOST_THREADS)
    earlier = _loaded_pools()
    for pool in earlier.values():
        pool.set_threads(1 if pool.is_serial else threads)
    try:
        with granting(granted), _environment(thread_variables(threads)):
            yield
    finally:
        for name, pool in _loaded_pools().items():
            variable = "OPENBLAS_NUM_THREADS" if pool.is_serial else "OMP_NUM_THREADS"
            unbounded = number_in(variable) or outside
            pool.set_threads(earlier[name].threads if name in earlier else unbounded)


@contextmanager
def at_most_torch_threads(threads: int) -> Iterator[None]:
    """Give torch fewer threads, for work that is too small to share or is shared already."""
    import torch

    earlier = torch.get_num_threads()
    torch.set_num_threads(min(earlier, max(1, threads)))
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def _loaded_pools() -> dict[str, _Pool]:
    pools = {}
    for library in ThreadpoolController().lib_controllers:
        is_blas = library.user_api == "blas"
        pools[library.filepath] = _Pool(library.num_threads, library.set_num_threads, is_blas)
    if "cv2" in sys.modules:
        import cv2

        pools["cv2"] = _Pool(cv2.getNumThreads(), cv2.setNumThreads, is_serial=True)
    # torch comes last, because it may share OpenMP or its BLAS with the libraries above.
    if "torch" in sys.modules:
        import torch

        pools["torch"] = _Pool(torch.get_num_threads(), torch.set_num_threads, is_serial=False)
    return pools


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(earlier)
