"""How `explore` and `similar` grow with the number of slides, now and in the last release.

The bags are drawn from a few Gaussian clusters, and take 0.6 GB of disk. Start-up is the cost of
the same command on ten slides, which loads the same libraries.
"""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from benchmarks.common import WORK, print_table
from benchmarks.speed.measuring import PROJECT, Cost, released_source, timed
from patchlight.atomic import atomic

START_UP_SLIDES = 10
SIZES = (100, 1000, 3000)
SIDE = 14
WIDTH = 256
KINDS = 10
SITES = 8
FOLDER = WORK / "large" / "exploring"
COMMANDS = {
    "explore": ("explore", "--by", "site", "--by", "label"),
    "similar": ("similar", "--slide", "s0000"),
}


def bag(index: int) -> Path:
    """One slide's features, which all cohorts share."""
    path = FOLDER / "bags" / f"s{index:04d}.h5"
    if path.exists():
        return path
    cohort_rng = np.random.default_rng(0)
    centres = cohort_rng.normal(0, 0.5, (KINDS, WIDTH))
    site_shifts = cohort_rng.normal(0, 0.1, (SITES, WIDTH))
    rng = np.random.default_rng([1, index])
    kinds = rng.choice(KINDS, SIDE**2, p=rng.dirichlet(np.ones(KINDS)))
    means = centres + site_shifts[index % SITES] + rng.normal(0, 0.1, WIDTH)
    features = means[kinds] + rng.standard_normal((SIDE**2, WIDTH), np.float32)
    with atomic(path) as private, h5py.File(private, "w") as file:
        file["features"] = features.astype(np.float32)
        file["coords"] = 256 * np.indices((SIDE, SIDE)).reshape(2, -1).T
        file["coords"].attrs["patch_size_level0"] = 256
    return path


def cohort(slides: int) -> Path:
    """A folder with bags/ and labels.csv."""
    folder = FOLDER / f"{slides} slides"
    if (folder / "labels.csv").exists():
        return folder
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "bags").mkdir(parents=True)
    paths = [bag(index) for index in range(slides)]
    for path in paths:
        os.link(path, folder / "bags" / path.name)
    table = {
        "slide": [path.stem for path in paths],
        "patient": range(slides),
        "site": [f"h{index % SITES}" for index in range(slides)],
        "label": np.random.default_rng(0).integers(2, size=slides),
    }
    pd.DataFrame(table).to_csv(folder / "labels.csv", index=False)
    return folder


def cost(words: Sequence[str], slides: int, source: Path) -> Cost:
    folder = cohort(slides)
    for path in (folder / "bags").iterdir():
        path.read_bytes()  # The figures are for files in the system's cache.
    shutil.rmtree(folder / "out", ignore_errors=True)
    places = [folder / "bags", "--labels", folder / "labels.csv", "--out", folder / "out"]
    return timed([*words, *places, "--workers", 1], source)


def net_costs(words: Sequence[str], sizes: Sequence[int], source: Path) -> list[Cost]:
    """The cost for each number of slides, with the CPU time of start-up taken off."""
    cost(words, START_UP_SLIDES, source)  # Python compiles its modules on a first run.
    start_up_s = cost(words, START_UP_SLIDES, source).cpu_s
    costs = [cost(words, slides, source) for slides in sizes]
    return [one._replace(cpu_s=one.cpu_s - start_up_s) for one in costs]


def main(*chosen_sizes: str) -> None:
    sizes = [int(size) for size in chosen_sizes] or SIZES
    rows = []
    for name, words in COMMANDS.items():
        now = net_costs(words, sizes, PROJECT)
        released = net_costs(words, sizes, released_source())
        for slides, ours, theirs in zip(sizes, now, released, strict=True):
            thousands = (slides - START_UP_SLIDES) / 1000
            rows.append(
                [
                    name,
                    f"{slides:,}",
                    f"{ours.cpu_s / thousands:.1f}",
                    f"{theirs.cpu_s / thousands:.1f}",
                    f"{ours.cpu_s / theirs.cpu_s:.2f}",
                    f"{ours.peak_mb:.0f}",
                ]
            )
    header = ["", "Slides", "CPU s for 1,000 slides", "In the release", "Ratio", "Peak MB"]
    print_table(header, rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
