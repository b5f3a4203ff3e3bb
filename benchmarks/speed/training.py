"""Whole `train` against an earlier release, and drawing a sample from another tool's file."""

import os
import resource
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import h5py
import numpy as np

from benchmarks.accuracy import ocelot
from benchmarks.accuracy.data import large_bags
from benchmarks.common import WORK, data_folder, print_table
from benchmarks.make_large_bags import FOOTPRINT_PX
from patchlight.features.foreign import ForeignFile

PROJECT, RELEASE = Path(__file__).parents[2], "ac81b6c"


def released_source() -> Path:
    folder = WORK / RELEASE
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "patchlight"], cwd=PROJECT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def studies() -> dict[str, list[object]]:
    """The arguments of `train`."""
    large = large_bags("train", 100, 64, 256)
    geometry = [f"--footprint-px={FOOTPRINT_PX}", "--slide-mpp=0.5"]
    return {
        "OCELOT": [ocelot.extracted(), f"--labels={data_folder()}/ocelot/labels.csv"],
        "Large bags": [large / "features", f"--labels={large}/labels.csv", "--folds=3", *geometry],
    }


def train_cpu_s(source: Path, arguments: list[object]) -> float:
    """From starting Python to the report, with every heatmap."""
    before = _children_cpu_s()
    with tempfile.TemporaryDirectory() as out:
        words = ["-m", "patchlight", "train", *map(str, arguments), "--out", out]
        subprocess.run(
            [sys.executable, "-P", *words, "--workers=1", "--device=cpu"],
            env=os.environ | {"PYTHONPATH": str(source)},
            capture_output=True,
            check=True,
        )
    return _children_cpu_s() - before


def _children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def sample_ms(chunks: tuple[int, int] | None) -> float:
    """4,096 of 10,000 rows, from a file that the system has cached."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "slide.h5"), "w") as file:
            file.create_dataset("features", data=rng.random((10_000, 1024), "f4"), chunks=chunks)
        stored, rows = ForeignFile.open(path), np.sort(rng.choice(10_000, 4096, replace=False))
        return 1000 * min(timeit.repeat(lambda: stored[rows], number=1, repeat=20))


def main() -> None:
    rows = []
    for name, arguments in studies().items():
        then, now = (train_cpu_s(source, arguments) for source in (released_source(), PROJECT))
        rows.append([name, f"{then:.0f}", f"{now:.0f}", f"{now / then:.2f}"])
    print_table(["", f"{RELEASE}, CPU s", "Now, CPU s", "Ratio"], rows)
    whole, by_row = sample_ms(None), sample_ms((1, 1024))
    row = [f"{whole:.1f}", f"{by_row:.1f}", f"{by_row / whole:.2f}"]
    print_table(["One block, ms", "One-row chunks, ms", "Ratio"], [row])
