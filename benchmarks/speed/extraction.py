"""The whole process of extracting one slide, against LazySlide and against the encoder alone."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import patchlight
from benchmarks.common import WORK, print_table
from benchmarks.speed.slides import benchmark_slide
from patchlight.concurrency import available_cpus
from patchlight.models.encoders.load import load_encoder

ENCODER = "resnet18.a1_in1k"
ALONE_PATCHES = 512


def lazyslide_python() -> Path:
    python = WORK / "lazyslide" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    if subprocess.run([python, "-c", "import lazyslide, timm"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", "lazyslide", "timm"], check=True)
    return python


def timed(*words: object, **variables: str) -> tuple[float, str]:
    start, environment = time.perf_counter(), os.environ | variables
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def lazyslide_rate(python: Path, slide: Path, workers: int) -> float:
    script = Path(__file__).with_name("lazyslide_run.py")
    with tempfile.TemporaryDirectory() as out:
        seconds, said = timed(python, "-P", script, slide, ENCODER, workers, f"{out}/slide.zarr")
    return int(said.split()[-1]) / seconds


def our_rate(slide: Path, is_first_run: bool = False) -> float:
    with tempfile.TemporaryDirectory() as out:
        variables = {"PATCHLIGHT_CACHE": f"{out}/cache"} if is_first_run else {}
        words = (
            "-m",
            "patchlight",
            "extract",
            slide,
            "--out",
            out,
            "--encoder",
            ENCODER,
            "--device",
            "cpu",
        )
        seconds, _ = timed(sys.executable, *words, **variables)
        return _patches(Path(out)) / seconds


def steady_rate(slide: Path) -> float:
    """Between a tenth and nine tenths of the slide, by the progress that a user sees."""
    marks: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as out:
        patchlight.extract(
            slide, out=out, encoder=ENCODER, device="cpu",
            progress=lambda stage, done, total: marks.append((time.perf_counter(), done)),
        )  # fmt: skip
        (start, first), *_, (end, last) = (mark for mark in marks if 0.1 < mark[1] < 0.9)
        return (last - first) * _patches(Path(out)) / (end - start)


def alone_rate() -> float:
    encoder = load_encoder(ENCODER, 224, "cpu", available_cpus())
    patches = np.random.default_rng(0).integers(0, 256, (ALONE_PATCHES, 224, 224, 3), np.uint8)
    list(encoder.encode([patches[:16]]))
    start = time.perf_counter()
    list(encoder.encode([patches]))
    return ALONE_PATCHES / (time.perf_counter() - start)


def _patches(out: Path) -> int:
    return int((out / "slides.csv").read_text().strip().rpartition(",")[2])


def main() -> None:
    python, rows = lazyslide_python(), []
    for slide in (benchmark_slide("rgb", 0.5), benchmark_slide("ycbcr", 0.25)):
        alone, steady, whole = alone_rate(), steady_rate(slide), our_rate(slide)
        theirs = {n: lazyslide_rate(python, slide, n) for n in sorted({0, 1, available_cpus()})}
        best = max(theirs.values())
        tried = ", ".join(f"{rate:.1f} ({workers})" for workers, rate in theirs.items())
        first = our_rate(slide, is_first_run=True)
        ratios = (f"{v:.2f}" for v in (whole / best, first / best, steady / alone))
        rows.append([slide.stem, tried, f"{whole:.1f}", *ratios])
    header = [
        "Slide",
        "LazySlide (workers)",
        "patchlight",
        "Ratio",
        "First run",
        "Steady / encoder alone",
    ]
    print_table(header, rows)
