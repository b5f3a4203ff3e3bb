"""The whole process of extracting one slide with the default encoder, against LazySlide."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import WORK, print_table
from benchmarks.speed.slides import benchmark_slide
from patchlight.concurrency import available_cpus
from patchlight.models.devices import has_bfloat16
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import read_outcomes

COARSE = "--mpp=1 --patch-size=112"
SETTINGS = ("--precision=float32", "--precision=int8", COARSE, f"--precision=int8 {COARSE}")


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
        seconds, said = timed(python, "-P", script, slide, workers, f"{out}/slide.zarr")
    return int(said.split()[-1]) / seconds


def our_rate(slide: Path, flags: str, **variables: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        words = ["extract", slide, f"--out={out}", "--device=cpu", *flags.split()]
        seconds, _ = timed(sys.executable, "-m", "patchlight", *words, **variables)
        outcomes = read_outcomes(OutputFolder(Path(out))).values()
    return sum(outcome.patches or 0 for outcome in outcomes) / seconds


def main() -> None:
    python, slide = lazyslide_python(), benchmark_slide("rgb", 0.5)
    rates = {
        f"LazySlide, {workers} workers": lazyslide_rate(python, slide, workers)
        for workers in (0, available_cpus())
    }
    lazyslide = max(rates.values())
    with tempfile.TemporaryDirectory() as cache:
        for flags in (*SETTINGS, *["--precision=bfloat16"] * has_bfloat16()):
            # The first run prepares the encoder. bfloat16 uses what float32 has prepared.
            for run in ("first run", "")["bfloat16" in flags :]:
                rates[f"{flags} {run}"] = our_rate(slide, flags, PATCHLIGHT_CACHE=cache)
    bases = (rates[f"{SETTINGS[0]} "], lazyslide)
    rows = (
        [name, f"{rate:.1f}", *(f"{rate / base:.2f}" for base in bases)]
        for name, rate in rates.items()
    )
    print_table(["", "Patches a second", "To float32", "To LazySlide"], rows)
