"""The CPU time of two jobs that share two cores, against that of one job alone."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from benchmarks.common import print_table
from benchmarks.speed.measuring import Cost
from benchmarks.speed.training import abmil_loop, on_large_bags, on_ocelot, train

JOBS: dict[str, Callable[[], Cost]] = {
    # It has one thread, so its ratio is what the hardware alone does to a second job.
    "ABMIL loop, as a control": abmil_loop,
    "train on OCELOT": lambda: train([*on_ocelot(), "--heatmaps=none"])[0],
    "train on large bags": lambda: train(on_large_bags())[0],
}


def main() -> None:
    on_ocelot()  # The inputs are made once, and not by two jobs at a time.
    on_large_bags()
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    rows = []
    for name, job in JOBS.items():
        alone_s = job().cpu_s
        with ThreadPoolExecutor(2) as pool:
            running = [pool.submit(job), pool.submit(job)]
        shared_s = fmean(each.result().cpu_s for each in running)
        rows.append([name, f"{alone_s:.1f}", f"{shared_s:.1f}", f"{shared_s / alone_s:.2f}"])
    os.sched_setaffinity(0, cores)
    print_table(["", "Alone, CPU s", "Each of two, CPU s", "Ratio"], rows)
