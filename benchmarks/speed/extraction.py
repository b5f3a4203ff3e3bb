"""The whole process of extracting one slide with the default encoder, against LazySlide."""

import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from benchmarks.common import WORK, print_table
from benchmarks.speed.slides import benchmark_slide
from patchlight.concurrency import available_cpus
from patchlight.devices import has_bfloat16
from patchlight.encoding.catalog import DEFAULT_ENCODER
from patchlight.encoding.load import load_encoder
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


def timed(*words: object) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([*map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def lazyslide_rate(python: Path, slide: Path, workers: int) -> float:
    script = Path(__file__).with_name("lazyslide_run.py")
    with tempfile.TemporaryDirectory() as out:
        seconds, said = timed(python, "-P", script, slide, workers, f"{out}/slide.zarr")
    return int(said.split()[-1]) / seconds


def our_rate(slide: Path, flags: str) -> float:
    with tempfile.TemporaryDirectory() as out:
        words = ["extract", slide, f"--out={out}", "--device=cpu", *flags.split()]
        seconds, _ = timed(sys.executable, "-m", "patchlight", *words)
        outcomes = read_outcomes(OutputFolder(Path(out))).values()
    return sum(outcome.patches or 0 for outcome in outcomes) / seconds


def main() -> None:
    python, slide = lazyslide_python(), benchmark_slide("rgb", 0.5)
    for size_px, precision in product((224, 112), ("float32", "int8")):
        load_encoder(DEFAULT_ENCODER, size_px, "cpu", 1, precision)  # Only a first run prepares it.
    rates = {}
    for flags in (*SETTINGS, *["--precision=bfloat16"] * has_bfloat16()):
        rates[flags] = our_rate(slide, flags)
        print(f"{flags}: {rates[flags]:.1f}", file=sys.stderr)
    rates["LazySlide"] = lazyslide_rate(python, slide, available_cpus())
    bases = (rates[SETTINGS[0]], rates["LazySlide"])
    rows = (
        [name, f"{rate:.1f}", *(f"{rate / base:.2f}" for base in bases)]
        for name, rate in rates.items()
    )
    print_table(["", "Patches a second", "To float32", "To LazySlide"], rows)
