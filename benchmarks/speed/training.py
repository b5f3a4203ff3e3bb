"""Whole `train` against the last release and a plain ABMIL loop, and its heatmaps' bytes."""

import tempfile
import timeit
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np

from benchmarks.accuracy import ocelot
from benchmarks.accuracy.data import large_bags
from benchmarks.common import WORK, data_folder, print_table
from benchmarks.make_large_bags import FOOTPRINT_PX
from benchmarks.speed.measuring import PROJECT, Cost, released_source, timed, timed_python
from patchlight.features.foreign import ForeignFile

ROUNDS = 3


def on_ocelot() -> list[object]:
    """The arguments of `train`, with the fields at hand for the heatmaps' close-ups."""
    return [ocelot.extracted(), f"--labels={data_folder()}/ocelot/labels.csv"]


def on_large_bags() -> list[object]:
    large = large_bags("train", 100, 64, 256)
    geometry = [f"--footprint-px={FOOTPRINT_PX}", "--slide-mpp=0.5"]
    return [large / "features", f"--labels={large}/labels.csv", *geometry]


def train(arguments: Iterable[object], source: Path = PROJECT) -> tuple[Cost, float]:
    """The cost from starting Python to the report, and the megabytes of the heatmaps' files."""
    with tempfile.TemporaryDirectory(dir=WORK) as out:
        cost = timed(["train", *arguments, "--out", out, "--device=cpu"], source)
        return cost, sum(path.stat().st_size for path in Path(out).glob("heatmaps/*")) / 1e6


def abmil_loop() -> Cost:
    script = Path(__file__).with_name("abmil_loop.py")
    labels = data_folder() / "ocelot" / "labels.csv"
    return timed_python([script, ocelot.extracted() / "features", labels])


def against_abmil() -> None:
    """The runs alternate, so that a change in the machine's speed affects both."""
    runs: dict[str, list[Cost]] = {"ABMIL loop": [], "train": [], "train --workers 1": []}
    arguments = [*on_ocelot(), "--heatmaps=none"]
    for _ in range(ROUNDS):
        runs["ABMIL loop"].append(abmil_loop())
        runs["train"].append(train(arguments)[0])
        runs["train --workers 1"].append(train([*arguments, "--workers=1"])[0])
    medians = {name: Cost(*np.median(costs, axis=0)) for name, costs in runs.items()}
    loop_s = medians["ABMIL loop"].cpu_s
    rows = [
        [name, f"{cost.cpu_s:.1f}", f"{cost.clock_s:.1f}", f"{cost.cpu_s / loop_s:.2f}"]
        for name, cost in medians.items()
    ]
    print_table(["OCELOT, no heatmaps", "CPU s", "Clock s", "CPU against the loop"], rows)


def against_release() -> None:
    rows = []
    for name, arguments in {"OCELOT": on_ocelot(), "Large bags": on_large_bags()}.items():
        released, released_mb = train(arguments, released_source())
        cost, megabytes = train(arguments)
        pairs = {
            "CPU s": (released.cpu_s, cost.cpu_s),
            "Clock s": (released.clock_s, cost.clock_s),
            "Heatmaps, MB": (released_mb, megabytes),
        }
        for measure, (then, now) in pairs.items():
            rows.append([name, measure, f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}"])
    print_table(["Whole train", "Measure", "Release", "Now", "Ratio"], rows)


def sample_ms(chunks: tuple[int, int] | None) -> float:
    """4,096 of 10,000 rows, from a file that the system has cached."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "slide.h5"), "w") as file:
            file.create_dataset("features", data=rng.random((10_000, 1024), "f4"), chunks=chunks)
        stored, rows = ForeignFile.open(path), np.sort(rng.choice(10_000, 4096, replace=False))
        return 1000 * min(timeit.repeat(lambda: stored[rows], number=1, repeat=20))


def main() -> None:
    against_abmil()
    against_release()
    whole, by_row = sample_ms(None), sample_ms((1, 1024))
    row = [f"{whole:.1f}", f"{by_row:.1f}", f"{by_row / whole:.2f}"]
    print_table(["One block, ms", "One-row chunks, ms", "Ratio"], [row])
