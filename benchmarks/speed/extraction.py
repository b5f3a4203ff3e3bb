"""The whole process of extracting one slide, against LazySlide and against the encoder alone."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import patchlight
from benchmarks.common import WORK, data_folder, print_table
from benchmarks.speed.slides import benchmark_slide
from patchlight.concurrency import available_cpus
from patchlight.models.devices import has_bfloat16
from patchlight.models.encoders.catalog import DEFAULT_ENCODER
from patchlight.models.encoders.load import load_encoder
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import read_outcomes

ENCODER = "resnet18.a1_in1k"
ALONE_PATCHES, TILE_STEP = 512, 20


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


def our_rate(slide: Path, precision: str = "auto", is_first_run: bool = False) -> float:
    with tempfile.TemporaryDirectory() as out:
        variables = {"PATCHLIGHT_CACHE": f"{out}/cache"} if is_first_run else {}
        flags = [f"--out={out}", f"--encoder={ENCODER}", "--device=cpu", f"--precision={precision}"]
        seconds, _ = timed(
            sys.executable, "-m", "patchlight", "extract", slide, *flags, **variables
        )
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
    return sum(outcome.patches or 0 for outcome in read_outcomes(OutputFolder(out)).values())


def bfloat16_row(name: str) -> list[str]:
    """Its speed on one core, and how far it moves the features of real tiles."""
    tiles = sorted((data_folder() / "tiles" / "train").glob("*/*"))[::TILE_STEP]
    patches = np.stack([Image.open(tile).convert("RGB").resize((224, 224)) for tile in tiles])
    rates, unit = [], []
    for precision in ("float32", "bfloat16"):
        encoder, start = load_encoder(name, 224, "cpu", 1, precision), time.process_time()
        features = np.concatenate(list(encoder.encode([patches])))
        rates.append(len(patches) / (time.process_time() - start))
        unit.append(features / np.linalg.norm(features, axis=1, keepdims=True))
    cosines = np.prod(unit, axis=0).sum(axis=1)
    figures = (f"{cosines.mean():.4f}", f"{cosines.min():.4f}")
    return [name, f"{len(tiles)}", *(f"{rate:.1f}" for rate in rates), *figures]


def main() -> None:
    python, slide = lazyslide_python(), benchmark_slide("rgb", 0.5)
    print(f"The steady rate is {steady_rate(slide) / alone_rate():.2f} of the encoder's alone.\n")
    rates = {
        f"LazySlide, {workers} workers": lazyslide_rate(python, slide, workers)
        for workers in sorted({0, 1, available_cpus()})
    }
    best = max(rates.values())
    rates["patchlight"] = our_rate(slide)
    rates["Its first run"] = our_rate(slide, is_first_run=True)
    if has_bfloat16():
        rates["With bfloat16"] = our_rate(slide, "bfloat16")
    rows = ([name, f"{rate:.1f}", f"{rate / best:.2f}"] for name, rate in rates.items())
    print_table(["", "Patches a second", "Ratio"], rows)
    if has_bfloat16():
        header = ["Encoder", "Tiles", "float32", "bfloat16", "Mean cosine", "Lowest"]
        print_table(header, map(bfloat16_row, (DEFAULT_ENCODER, ENCODER, "dinov2-s")))
