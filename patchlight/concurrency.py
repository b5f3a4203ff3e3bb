"""The CPUs and memory that this job has, ways to keep them busy, and reporting progress."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import repeat, takewhile
from pathlib import Path
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

FILE_THREADS = 8
CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_END: Any = object()


def available_cpus() -> int:
    """The CPUs given to this job, which on a cluster or in a container are not the machine's."""
    import joblib  # It takes a tenth of a second, which `--help` should not wait for.

    cpus, granted = joblib.cpu_count(), os.environ.get("SLURM_CPUS_PER_TASK", "")
    return min(cpus, int(granted) or cpus) if granted.isdecimal() else cpus


def free_memory() -> int:
    """The bytes that this job may still take. No light library knows a container's or Slurm's."""
    import psutil

    limits = [
        int(megabytes) * 2**20 * times
        for name, times in (("NODE", 1), ("CPU", available_cpus()))
        if (megabytes := os.environ.get(f"SLURM_MEM_PER_{name}", "")).isdecimal() and int(megabytes)
    ]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # With no limit it is absent, or says "max".
            limits.append(int(Path(path).read_text()))
    used = psutil.Process().memory_info().rss
    return max(0, min([psutil.virtual_memory().available, *(limit - used for limit in limits)]))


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
            running.append(pool.submit(function, item))
            if len(running) > ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_files(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`map` for small reads and writes, which on a network file system mostly wait."""
    return list(threaded_map(function, items, FILE_THREADS, ahead=8 * FILE_THREADS))


def prefetch(items: Iterable[Item], ahead: int) -> Generator[Item, None, None]:
    """Advance an iterator in a thread of its own, at most `ahead` items in front of the caller."""
    iterator = iter(items)
    with closing(threaded_map(lambda _: next(iterator, _END), repeat(None), 1, ahead)) as results:
        yield from takewhile(lambda item: item is not _END, results)


Progress = Callable[[str, float, int], None]
"""Called with a stage's name, how much of it is done, and its total."""


def silent(stage: str, done: float, total: int) -> None:
    """Report nothing."""
