"""Scoring and drawing one slide against the last release, by its patches and its canvas.

The bags have two made-up features, so that the time is nearly all drawing. What `predict` takes
for a slide of one patch is left out of every time.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from benchmarks.common import WORK, print_table
from benchmarks.speed.measuring import PROJECT, RELEASE, Cost, released_source, timed

FOLDER = WORK / "heatmap"
SIDE_PX = 224
OPTIONS = (f"--footprint-px={SIDE_PX}", "--slide-mpp=0.25", "--workers=1", "--device=cpu")
TRAINING_BAGS = 40


class Case(NamedTuple):
    patches: int
    width_px: int
    overlap: float = 0.0


ONE_PATCH = Case(1, SIDE_PX)
CASES = (
    Case(150_000, 200_000),
    Case(150_000, 100_000, overlap=0.5),
    Case(150_000, 632_000),
    Case(1_500_000, 632_000),
)


def write_bag(path: Path, is_hot: NDArray[np.bool_], columns: int, stride_px: int) -> None:
    """Tissue in a band across the canvas. The first feature is high in the hot patches."""
    rng = np.random.default_rng(list(path.name.encode()))
    features = rng.normal(size=(len(is_hot), 2))
    features[:, 0] += 8 * is_hot
    row, column = np.divmod(np.arange(len(is_hot)), columns)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"] = features.astype(np.float32)
        file["coords"] = np.column_stack([column, row]) * stride_px


def slide_of(case: Case) -> Path:
    """A folder with one slide, which has a few hot areas with ragged edges."""
    folder = FOLDER / "-".join(map(str, case))
    if not folder.exists():
        stride_px = round(SIDE_PX * (1 - case.overlap))
        columns = case.width_px // stride_px
        row, column = np.divmod(np.arange(case.patches), columns)
        noise = np.random.default_rng(0).normal(0, 0.5, case.patches)
        is_hot = 2 * np.sin(column / 60) * np.sin(row / 30) + noise > 1
        write_bag(folder / "slide.h5", is_hot, columns, stride_px)
    return folder


def released_model() -> Path:
    """A model that the release has trained, so that both can predict with it."""
    out = FOLDER / "trained"
    if not (out / "report.html").exists():
        rows = ["slide,patient,label"]
        for number in range(TRAINING_BAGS):
            has_tumour = number % 2 == 1
            is_hot = np.arange(25) < (5 if has_tumour else 0)
            write_bag(FOLDER / "bags" / f"s{number}.h5", is_hot, 5, SIDE_PX)
            rows.append(f"s{number},p{number},{'tumor' if has_tumour else 'normal'}")
        labels = FOLDER / "labels.csv"
        labels.write_text("\n".join(rows))
        words = ["train", FOLDER / "bags", f"--labels={labels}", f"--out={out}", "--folds=2"]
        timed([*words, *OPTIONS], released_source())
    return out / "model"


def predicted(case: Case, source: Path) -> tuple[Cost, int]:
    """The cost of `predict`, and the bytes of the slide's heatmaps and scores."""
    with tempfile.TemporaryDirectory() as out:
        words = ["predict", released_model(), slide_of(case), f"--out={out}", *OPTIONS]
        cost = timed(words, source)
        files = [*Path(out, "heatmaps").iterdir(), *Path(out, "scores").iterdir()]
        return cost, sum(file.stat().st_size for file in files)


def main() -> None:
    idle_then, _ = predicted(ONE_PATCH, released_source())
    idle_now, _ = predicted(ONE_PATCH, PROJECT)
    rows = []
    for case in CASES:
        then, bytes_then = predicted(case, released_source())
        now, bytes_now = predicted(case, PROJECT)
        seconds_then = then.cpu_s - idle_then.cpu_s
        seconds_now = now.cpu_s - idle_now.cpu_s
        rows.append(
            [
                f"{case.patches:,}",
                f"{case.width_px:,}",
                f"{case.overlap:.0%}",
                f"{seconds_then:.1f}",
                f"{seconds_now:.1f}",
                f"{seconds_now / seconds_then:.2f}",
                f"{bytes_now / bytes_then:.2f}",
                f"{now.peak_mb - idle_now.peak_mb:.0f}",
            ]
        )
    of_case = ["Patches", "Canvas width, px", "Overlap"]
    times = [f"{RELEASE}, CPU s", "Now, CPU s", "Ratio"]
    print_table([*of_case, *times, "Ratio of bytes", "MB above idle"], rows)
