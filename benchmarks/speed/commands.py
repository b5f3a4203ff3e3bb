"""Every daily command in turn, from the command line and from Python, on a small and a large study.

The small study is 40 fields of GlaS. The large one is 60 simulated slides of 16,384 patches, which
have features and no pixels. Python's calls share one process, as a notebook's do, so only the first
to need a library pays for importing it.
"""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import patchlight
from benchmarks.accuracy.data import large_bags
from benchmarks.accuracy.large_bags import GEOMETRY
from benchmarks.common import WORK, data_folder, print_table
from benchmarks.speed.measuring import timed

FIELDS = 40
EXPORTED_SLIDES = 5


class Study(NamedTuple):
    """`features` is an output folder of `extract` if there are `slides`."""

    features: Path
    labels: Path
    truth: Path
    slides: Path | None
    geometry: dict[str, Any]


class Step(NamedTuple):
    title: str
    command: str
    arguments: list[Path]
    options: dict[str, Any]

    def words(self) -> list[object]:
        words: list[object] = [self.command, *self.arguments]
        for name, value in self.options.items():
            values = value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}={each}" for each in values]
        return words


def small(folder: Path) -> Study:
    source = data_folder() / "glas"
    table = pd.read_csv(source / "labels.csv").sample(FIELDS, random_state=0)
    table.to_csv(folder / "labels.csv", index=False)
    (folder / "slides").mkdir()
    for path in (source / "images").iterdir():
        if path.stem in set(table.slide):
            shutil.copy2(path, folder / "slides")
    patchlight.extract(folder / "slides", labels=folder / "labels.csv", out=folder / "features")
    return Study(
        folder / "features", folder / "labels.csv", source / "truth", folder / "slides", {}
    )


def large(folder: Path) -> Study:
    bags = large_bags("train", 60, 128, 256)
    return Study(bags / "features", bags / "labels.csv", bags / "truth", None, GEOMETRY)


def steps(study: Study, out: Path) -> Iterator[Step]:
    labels = {"labels": study.labels}
    studied = labels | study.geometry
    trained = out / "trained"
    first_slides = list(pd.read_csv(study.labels).slide[:EXPORTED_SLIDES])

    def twice(step: Step) -> list[Step]:
        return [step, step._replace(title="again")]

    if study.slides:
        yield Step("`check`", "check", [study.slides], labels)
        yield Step("`tile`", "tile", [study.slides], labels | {"out": out / "tiled"})
        yield Step("`extract` again", "extract", [study.slides], labels | {"out": study.features})
    yield from twice(Step("`train`", "train", [study.features], studied | {"out": trained}))
    yield Step("`status`", "status", [trained], {})
    yield Step(
        "`evaluate` with outlines", "evaluate", [trained], labels | {"annotations": study.truth}
    )
    sources = [trained, study.features]
    yield from twice(Step("`predict`", "predict", sources, studied | {"out": out / "predicted"}))
    models = {"model": ["conjunctive", "mean-pooling"], "seeds": 1, "out": out / "table"}
    yield from twice(Step("`benchmark` of two models", "benchmark", sources[1:], studied | models))
    runs = sorted(out.glob("table/runs/*/*/seed-0"))
    yield Step("`compare`", "compare", runs, {"out": out / "compared"})
    yield Step("`explore`", "explore", [trained], {"out": out / "explored"})
    query = {"slide": first_slides[0], "out": out / "explored"}
    yield Step("`similar`", "similar", [trained], query)
    yield from twice(Step("`export --to share`", "export", [trained], {"to": "share"}))
    for kind in ("pdf", "ome-tiff", "tiles", "dicom") if study.slides else ("pdf", "ome-tiff"):
        title = f"`export --to {kind}`, {EXPORTED_SLIDES} slides"
        yield Step(title, "export", [trained], {"to": kind, "slides": first_slides})


def clock_s(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def from_command_line(step: Step) -> float:
    return timed(step.words()).clock_s


def from_python(step: Step) -> float:
    return clock_s(partial(getattr(patchlight, step.command), *step.arguments, **step.options))


def timings(study: Study, out: Path, run: Callable[[Step], float]) -> dict[str, str]:
    """Each step's seconds, followed in brackets by those of running it again."""
    cells: dict[str, str] = {}
    for step in steps(study, out):
        seconds = f"{run(step):.1f}"
        if step.title == "again":
            cells[next(reversed(cells))] += f" ({seconds})"
        else:
            cells[step.title] = seconds
    return cells


def one_slide(study: Study, trained: Path) -> str:
    """`Model.predict` of one slide, followed in brackets by that of a second slide."""
    model = patchlight.load_model(trained)
    paths = sorted((study.slides or study.features).iterdir())[:2]
    predict = partial(model.predict, labels=study.labels)
    first, second = (clock_s(partial(predict, path)) for path in paths)
    return f"{first:.1f} ({second:.1f})"


def main() -> None:
    columns = {}
    for make in (small, large):
        with tempfile.TemporaryDirectory(dir=WORK) as name:
            folder = Path(name)
            study = make(folder)
            by_command = timings(study, folder / "shell", from_command_line)
            by_call = timings(study, folder / "python", from_python)
            by_call["`Model.predict`"] = one_slide(study, folder / "python" / "trained")
        columns[f"{make.__name__}, command"] = by_command
        columns[f"{make.__name__}, Python"] = by_call
    table = pd.DataFrame(columns, index=list(columns["small, Python"])).fillna("")
    print_table(["Seconds", *table.columns], table.itertuples())
