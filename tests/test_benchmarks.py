"""The benchmarks behind the manual's figures reach into the source, so they must keep up."""

import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[1]
# The first runs as it is imported, and the second needs LazySlide's own environment.
NOT_IMPORTED = ("__main__", "lazyslide_run")


def test_every_benchmark_imports():
    paths = [*PROJECT.glob("benchmarks/*.py"), *PROJECT.glob("benchmarks/*/*.py")]
    names = [
        ".".join(path.relative_to(PROJECT).with_suffix("").parts)
        for path in paths
        if path.stem not in NOT_IMPORTED
    ]
    subprocess.run([sys.executable, "-c", f"import {', '.join(names)}"], cwd=PROJECT, check=True)
