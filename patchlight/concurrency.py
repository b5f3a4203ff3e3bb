"""The CPUs and memory that this job has, ways to keep them busy, and reporting progress."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# Is called with a stage's name, how much of the stage is done, and its total.
Progress = Callable[[str, float, int], None]

FILE_THREADS = 8
MOST_FILES_IN_BATCH = 64
NOTABLE_WAIT_S = 0.02
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Just under the largest block to which glibc's allocator adapts.
_LARGE_BLOCK_BYTES = 31 * 2**20
_END: Any = object()
_granted: ContextVar[int] = ContextVar("granted CPUs", default=0)


def available_cpus() -> int:
    """The CPUs that this work may use: --workers, or else those that were given to the job.

    On a cluster or in a container, the machine may have more.
    """
    if _granted.get():
        return _granted.get()
    import joblib  # It takes a tenth of a second, which `--help` should not wait for.

    cpus = joblib.cpu_count()
    granted = number_in("SLURM_CPUS_PER_TASK")
    return min(cpus, granted) if granted else cpus


@contextmanager
def granting(cpus: int) -> Iterator[None]:
    """Make `available_cpus` give this number, also in the threads of `threaded_map`."""
    token = _granted.set(cpus)
    try:
        yield
    finally:
        _granted.reset(token)


def free_memory() -> int:
    """The bytes that this job may still allocate, within Slurm's and a container's limits."""
    import psutil

    # psutil knows only the machine's memory, and no light library reads these limits.
    limits = []
    megabytes_per_node = number_in("SLURM_MEM_PER_NODE")
    if megabytes_per_node:
        limits.append(megabytes_per_node * 2**20)
    megabytes_per_cpu = number_in("SLURM_MEM_PER_CPU")
    if megabytes_per_cpu:
        limits.append(megabytes_per_cpu * 2**20 * available_cpus())
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, the file is absent or says "max".
            limits.append(int(Path(path).read_text()))

    free = psutil.virtual_memory().available
    if limits:
        used = psutil.Process().memory_info().rss
        free = min(free, min(limits) - used)
    return max(0, free)


@cache
def keep_freed_memory() -> None:
    """Let each batch or picture use the memory that the last one has freed.

    glibc keeps freed memory up to twice the largest block that it has seen freed, and returns the
    rest to the system. Getting it back, a page at a time, took a sixth of the time of drawing.
    """
    import numpy as np

    np.empty(_LARGE_BLOCK_BYTES, np.uint8)


def number_in(variable: str) -> int:
    """The number in an environment variable, such as one of Slurm's, or 0 if it holds none."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def threaded_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Generator[Result, None, None]:
    """`map` in threads and in order, at most `ahead` items in front of the caller.

    Closing the generator waits for its threads, so what they use can be released afterwards.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="patchlight")
    running: deque[Future[Result]] = deque()
    try:
        for item in items:
            running.append(pool.submit(copy_context().run, function, item))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_files(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` for small reads and writes, which on a network file system mostly wait.

    They go to threads only once they have proved to wait. On a local disk, threads would spend more
    time handing Python's lock to each other than reading.
    """
    items = list(items)
    results = []
    start_s = time.perf_counter()
    start_cpu_s = time.thread_time()
    for item in items:
        results.append(function(item))
        worked_s = time.thread_time() - start_cpu_s
        waited_s = time.perf_counter() - start_s - worked_s
        if waited_s > worked_s + NOTABLE_WAIT_S:
            break
    return results + _map_in_batches(function, items[len(results) :])


def _map_in_batches(function: Callable[[Item], Result], items: list[Item]) -> list[Result]:
    size = min(1 + len(items) // (4 * FILE_THREADS), MOST_FILES_IN_BATCH)
    batches = (items[start : start + size] for start in range(0, len(items), size))

    def of_batch(batch: list[Item]) -> list[Result]:
        return [function(item) for item in batch]

    results = threaded_map(of_batch, batches, FILE_THREADS, ahead=2 * FILE_THREADS)
    return list(chain.from_iterable(results))


def prefetch(items: Iterable[Item], ahead: int) -> Generator[Item, None, None]:
    """Advance an iterator in a thread of its own, at most `ahead` items in front of the caller."""
    iterator = iter(items)
    results = threaded_map(lambda _: next(iterator, _END), repeat(None), threads=1, ahead=ahead)
    with closing(results):
        for item in results:
            if item is _END:
                return
            yield item


def silent(stage: str, done: float, total: int) -> None:
    """A `Progress` that reports nothing."""
