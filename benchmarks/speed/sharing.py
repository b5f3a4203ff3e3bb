"""`export --to share`, first and again, now and in the last release.

Each release exports a result of its own: the mosaic slides, and one slide of 58 megapixels.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd

from benchmarks.accuracy.data import mosaic_cohort
from benchmarks.common import WORK, print_table
from benchmarks.speed.measuring import PROJECT, released_source, timed
from benchmarks.speed.slides import benchmark_slide

SLIDES = 24
FOLDER = WORK / "sharing"
# A small encoder and small patches, since a copy costs the same whatever made the scores.
ENCODING = ("--encoder", "resnet18.a1_in1k", "--patch-size", 64, "--mpp", 2)
STEPS = ("first", "again, unchanged", "again, with a picture damaged")


def results(name: str, source: Path, slides: int) -> dict[str, Path]:
    """The folders to export, made by the package in `source` if they are not there yet."""
    home = FOLDER / f"{slides} slides" / name
    trained = home / "trained"
    large = home / "large"
    if not (large / "report.html").exists():
        cohort = mosaic_cohort("train")
        table = pd.read_csv(cohort / "labels.csv").groupby("label").head(slides // 2)
        (home / "slides").mkdir(parents=True, exist_ok=True)
        table.to_csv(home / "labels.csv", index=False)
        for slide in table.slide:
            shutil.copy(next(cohort.glob(f"slides/{slide}.*")), home / "slides")
        training = ("--labels", home / "labels.csv", "--folds", 2, "--epochs", 2)
        timed(["run", home / "slides", *training, *ENCODING, "--out", trained], source)
        timed(["predict", trained, benchmark_slide("rgb", 0.5), "--out", large], source)
    return {f"{slides} small slides": trained, "One large slide": large}


def export_times(folder: Path, source: Path) -> list[float]:
    """The CPU seconds of each of the `STEPS`, from starting Python."""
    copy = folder / "share"
    shutil.rmtree(copy, ignore_errors=True)
    export = ["export", folder, "--to", "share"]
    costs = [timed(export, source), timed(export, source)]
    (copy / "slides" / "1" / "0-0-0.jpg").write_bytes(b"")
    costs.append(timed(export, source))
    shutil.rmtree(copy)
    return [cost.cpu_s for cost in costs]


def main(slides: str | int = SLIDES) -> None:
    release = released_source()
    ours = results("now", PROJECT, int(slides))
    theirs = results("release", release, int(slides))
    rows = []
    for what in ours:
        now = export_times(ours[what], PROJECT)
        released = export_times(theirs[what], release)
        for step, now_s, released_s in zip(STEPS, now, released, strict=True):
            figures = (now_s, released_s, now_s / released_s)
            rows.append([what, step, *(f"{figure:.2f}" for figure in figures)])
    print_table(["Result", "Export", "CPU s", "In the release", "Ratio"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
