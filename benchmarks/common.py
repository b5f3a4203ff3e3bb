"""Where benchmarks find their data, and how they keep results so that they can be resumed."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from patchlight.atomic import write_text

WORK = (Path(__file__).parent / "work").resolve()


def data_folder() -> Path:
    folder = Path(os.environ.get("PATCHLIGHT_DATA", "unset"))
    if not folder.is_dir():
        sys.exit("Set PATCHLIGHT_DATA to the folder of benchmark data; see benchmarks/README.md.")
    return folder


def remembered(name: str, compute: Callable[[], Any]) -> Any:
    """Compute a JSON value once. Delete its file under work/results to have it computed again."""
    path = WORK / "results" / f"{name}.json"
    if not path.exists():
        start = time.perf_counter()
        write_text(path, json.dumps(compute(), default=lambda array: array.tolist()))
        print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def spread(values: Iterable[float]) -> str:
    """The mean and standard deviation. Values that are NaN are left out."""
    numbers = np.array([value for value in values if not np.isnan(value)])
    if len(numbers) < 2:
        return f"{numbers[0]:.3f}" if len(numbers) else ""
    return f"{numbers.mean():.3f} ± {numbers.std(ddof=1):.3f}"


def column(runs: Iterable[dict[str, float]], figure: str) -> str:
    return spread(run[figure] for run in runs)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
