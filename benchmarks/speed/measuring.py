"""Measuring time and memory in a process of its own: of a command, or of a function."""

import compileall
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import WORK

PROJECT = Path(__file__).parents[2]
RELEASE = "21cf2fe"


class Cost(NamedTuple):
    cpu_s: float
    clock_s: float
    peak_mb: float


def released_source() -> Path:
    """A folder with the package as it was in the last release."""
    folder = WORK / RELEASE
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "patchlight"], cwd=PROJECT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def timed(words: Iterable[object], source: Path = PROJECT) -> Cost:
    """The cost of one patchlight command, from starting Python, with the package in `source`."""
    return timed_python(["-m", "patchlight", *words], source)


def timed_python(words: Iterable[object], source: Path = PROJECT) -> Cost:
    """The cost of running Python with these arguments, including the processes that it starts."""
    command = [sys.executable, "-P", *map(str, words)]
    _compile(source)
    environment = os.environ | {"PYTHONPATH": str(source)}
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        clock_s = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return Cost(usage.ru_utime + usage.ru_stime, clock_s, usage.ru_maxrss / 1024)


@cache
def _compile(source: Path) -> None:
    """pip compiles an installed package once, so no run should be timed with that."""
    compileall.compile_dir(source / "patchlight", quiet=1)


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
