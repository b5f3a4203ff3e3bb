"""Measuring a function's memory in a process of its own."""

import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import psutil


def private_mb(process: psutil.Process) -> float:
    """Resident memory without mapped files, which the system takes back when it needs to."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def in_own_process(work: Callable[[], object]) -> tuple[float, float, float]:
    """Private MB when idle and at the peak, and CPU seconds. `work` must be picklable."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, work).result()


def _watched(work: Callable[[], object]) -> tuple[float, float, float]:
    process, finished = psutil.Process(), threading.Event()
    samples = [private_mb(process)]

    def watch() -> None:
        while not finished.wait(0.01):
            samples.append(private_mb(process))

    threading.Thread(target=watch, daemon=True).start()
    start = time.process_time()
    work()
    finished.set()
    return samples[0], max(samples), time.process_time() - start
