"""`explore` and `similar` on 1,000 bags of 4,096 × 256, and on a tenth of the patches.

The bags are drawn from a few Gaussian clusters, and take 4.6 GB of disk.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from benchmarks.common import WORK, print_table

SLIDES, SIDE, WIDTH, KINDS, SITES = 1000, 64, 256, 10, 8
FOLDER = WORK / "large" / "exploring"


def write_bags(folder: Path, patches: int) -> None:
    if (folder / "labels.csv").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bags").mkdir(parents=True)
    rng, rows = np.random.default_rng(0), []
    centres, shifts = rng.normal(0, 0.5, (KINDS, WIDTH)), rng.normal(0, 0.1, (SITES, WIDTH))
    noise = rng.standard_normal((20 * SIDE**2, WIDTH), np.float32)
    for index in range(SLIDES):
        kinds = rng.choice(KINDS, patches, p=rng.dirichlet(np.ones(KINDS)))
        means = (centres + shifts[index % SITES] + rng.normal(0, 0.1, WIDTH)).astype(np.float32)
        with h5py.File(folder / "bags" / f"s{index:04d}.h5", "w") as file:
            file["features"] = means[kinds] + noise[rng.integers(len(noise), size=patches)]
            file["coords"] = 256 * np.indices((SIDE, SIDE)).reshape(2, -1).T[:patches]
            file["coords"].attrs["patch_size_level0"] = 256
        rows.append(
            {
                "slide": f"s{index:04d}",
                "patient": index,
                "site": f"h{index % SITES}",
                "label": rng.integers(2),
            }
        )
    pd.DataFrame(rows).to_csv(folder / "labels.csv", index=False)


def measured(*words: object) -> tuple[float, float, float]:
    """A whole command's CPU seconds, seconds on the clock, and peak resident megabytes."""
    command, start = [sys.executable, "-m", "patchlight", *map(str, words)], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0, command
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start, usage.ru_maxrss / 1024


def main(*chosen: str) -> None:
    commands = {
        "explore": ["explore", "--by", "site", "--by", "label"],
        "similar": ["similar", "--slide", "s0000"],
        "similar --at": ["similar", "--slide", "s0000", "--at", "300,300"],
    }
    rows = []
    for name in chosen or commands:
        words, figures = commands[name], []
        for patches in (SIDE**2 // 10, SIDE**2):
            write_bags(folder := FOLDER / str(patches), patches)
            for path in (folder / "bags").iterdir():
                path.read_bytes()  # The figures are for files in the system's cache.
            places = [folder / "bags", "--labels", folder / "labels.csv", "--out", folder / "out"]
            figures.append(measured(*words, *places))
        (few_cpu, _, few_mb), (cpu, clock, mb) = figures
        cells = (
            f"{cpu:.1f}",
            f"{clock:.1f}",
            f"{mb:.0f}",
            f"{cpu / few_cpu:.1f}",
            f"{mb / few_mb:.2f}",
        )
        rows.append([name, *cells])
    print_table(
        ["", "CPU s", "Clock s", "Peak MB", "CPU against a tenth", "Memory against a tenth"], rows
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
