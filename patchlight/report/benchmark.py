"""A benchmark's results as a CSV of runs, and as one table in HTML, Markdown and LaTeX."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple
from urllib.parse import quote

from patchlight.atomic import write_text
from patchlight.cautions import Caution, CautionKind, most_serious_first
from patchlight.heatmaps.html import templates
from patchlight.models.catalog import find_record
from patchlight.report.cautions import result_cautions
from patchlight.report.methods import describe_folds, describe_training, parts_of_training
from patchlight.stats.intervals import number_text, paired_estimate
from patchlight.store.metrics import Difference, Metrics
from patchlight.store.records import write_rows
from patchlight.store.result import ResultRecord
from patchlight.tasks.base import Task
from patchlight.text import count, listing

# The figures of heatmaps: each key in benchmark.csv, its field in `PatchMetrics`, and its heading.
_LOCALISATION = (
    ("patch_average_precision", "average_precision", "Patch AP"),
    ("patch_average_precision_within_slides", "average_precision_within_slides", "AP in slides"),
    ("dice", "dice", "Dice"),
)
_LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}"}
    | {"±": r"$\pm$", "²": "$^2$"}
)
# A LaTeX table of more columns than this gets smaller type, so that it fits a page.
_MOST_ROOMY_COLUMNS = 5


@dataclass(frozen=True)
class Run:
    """One training of a benchmark."""

    features: str
    model: str
    seed: int

    @property
    def row(self) -> tuple[str, str]:
        """The row of the table that it shares with its other seeds."""
        return self.features, self.model

    def __str__(self) -> str:
        return f"{self.model} on {self.features}, seed {self.seed}"


@dataclass(frozen=True)
class RunResult:
    """A run's results, or the reason for its `failure`.

    Attributes:
        difference: This run minus the first row's run of the same seed, in the main measure.
    """

    run: Run
    folder: Path
    record: ResultRecord | None = None
    metrics: Metrics | None = None
    difference: Difference | None = None
    failure: str = ""

    @cached_property
    def figures(self) -> dict[str, float | None]:
        """Its numbers in benchmark.csv."""
        if self.record is None or self.metrics is None:
            return {}
        measure = self.metrics.measure
        figures = dict(self.metrics.main.measures)
        if self.metrics.validation is not None:
            figures[f"validation_{measure}"] = self.metrics.validation
        paired = self.difference
        figures[f"{measure}_difference"] = paired.difference if paired else None
        figures[f"{measure}_difference_lower"] = paired.interval[0] if paired else None
        figures[f"{measure}_difference_upper"] = paired.interval[1] if paired else None
        for key, field, _ in _LOCALISATION:
            figures[key] = getattr(self.metrics.patch, field)
        figures["seconds"] = self.record.training_seconds
        return figures


class _Column(NamedTuple):
    heading: str
    cell: Callable[[list[RunResult]], str]
    is_number: bool = True


@dataclass(frozen=True)
class Benchmark:
    """All runs' results, in the order of the table."""

    task: Task
    results: list[RunResult]

    @cached_property
    def rows(self) -> dict[str, list[RunResult]]:
        """The runs of each row of the table, by a name for the row."""
        rows = defaultdict(list)
        for result in self.results:
            features, model = result.run.row
            rows[f"{model} on {features}" if self._has_several_features else model].append(result)
        return rows

    @cached_property
    def columns(self) -> list[_Column]:
        """The table's columns. One that would be empty is left out."""
        main, *others = self.task.scoring.declared
        columns = []
        if self._has_several_features:
            columns.append(_Column("Features", lambda runs: runs[0].run.features, is_number=False))
        columns += [
            _Column("Model", _model_cell, is_number=False),
            _spread_column(main.name, main.key),
            _Column("Difference", _difference_cell),
            _spread_column("On validation", f"validation_{main.key}"),
            *(_spread_column(each.name, each.key) for each in others if each.in_benchmark),
            *(_spread_column(heading, key) for key, _, heading in _LOCALISATION),
            _Column("Seconds", _seconds_cell),
        ]
        return [each for each in columns if any(map(each.cell, self.rows.values()))]

    @cached_property
    def cells(self) -> list[list[str]]:
        """The table as text, with its headings first."""
        headings = [column.heading for column in self.columns]
        body = [[column.cell(runs) for column in self.columns] for runs in self.rows.values()]
        return [headings, *body]

    @cached_property
    def caption(self) -> str:
        """What was measured, on whom, and how to read the cells."""
        finished = [each for each in self.results if not each.failure]
        if not finished:
            return "No run has finished."
        record = finished[0].record
        metrics = finished[0].metrics
        assert record is not None
        assert metrics is not None
        who = count(metrics.main.n, metrics.main_level)
        if metrics.has_patients and metrics.main_level == "slide":
            who += f" of {count(metrics.patients, 'patient')}"
        seeds = len({result.run.seed for result in self.results})
        values = f"the mean ± standard deviation of {seeds} seeds" if seeds > 1 else "of one seed"
        sentences = [
            f"Predicting {metrics.target}, by {metrics.main_level}, in {who}.",
            describe_folds(record, self.task, metrics),
            f"Every model was tested alike, and figures are {values}.",
            _epoch_limit(finished),
            *dict.fromkeys(filter(None, map(_composition, finished))),
        ]
        measure = self.task.scoring.declared[0].name
        averaged = ", averaged over the seeds" if seeds > 1 else ""
        patches = [each.metrics.patch for each in finished if each.metrics]
        patch = max(patches, key=lambda each: each.n)
        by_heading = {
            "Difference": f"The difference in {measure} is from the first row, paired by "
            f"{metrics.unit}, with its 95% interval{averaged}. It is not adjusted for the number "
            "of comparisons.",
            "On validation": f"On validation is the {measure} of the validation part.",
            "Patch AP": "Patch AP is the average precision of all slides' patches together, for "
            f"which chance is {patch.positives / max(patch.n, 1):.3f}. Attention is ranked by its "
            "logit before the softmax.",
            "AP in slides": "AP in slides is the mean average precision within a positive slide.",
            "Dice": "Dice is of the patches with a probability over 0.5, if a model gives any.",
            "Seconds": "Seconds are one seed's time for training.",
        }
        sentences += [by_heading[heading] for heading in self.cells[0] if heading in by_heading]
        return " ".join(filter(None, sentences))

    @cached_property
    def cautions(self) -> list[Caution]:
        """Each kind of caution once, in the words of the first run that has it."""
        of_kind: dict[CautionKind, list[tuple[str, Caution]]] = defaultdict(list)
        for name, runs in self.rows.items():
            for result in runs:
                for caution in _cautions_of(result):
                    of_kind[caution.kind].append((name, caution))
        cautions = []
        for found in of_kind.values():
            first_row, first = found[0]
            rows = list(dict.fromkeys(name for name, _ in found))
            subject = "Every row" if len(rows) == len(self.rows) > 1 else listing(rows, 20)
            if any(caution != first for _, caution in found):
                subject += f" (each run has its own figures; these are of the first of {first_row})"
            cautions.append(first.about(subject))
        return most_serious_first(cautions)

    @property
    def _has_several_features(self) -> bool:
        return len({result.run.features for result in self.results}) > 1


def write_benchmark(root: Path, benchmark: Benchmark) -> dict[str, Any]:
    """Write benchmark.csv, .md, .tex and .html. Returns what a `Result` says of them."""
    runs = [_csv_row(root, result) for result in benchmark.results]
    write_rows(root / "benchmark.csv", runs)
    write_text(root / "benchmark.md", _markdown(benchmark))
    write_text(root / "benchmark.tex", _latex(benchmark))
    page = templates(__package__).get_template("benchmark.html")
    html = page.render(
        benchmark=benchmark,
        title=benchmark.task.display.title(),
        describe_training=describe_training,
        parts_of_training=parts_of_training,
        link=lambda result: quote(f"{result.folder.relative_to(root).as_posix()}/report.html"),
    )
    write_text(root / "benchmark.html", html)
    return {
        "runs": runs,
        "table": benchmark.cells,
        "caption": benchmark.caption,
        "cautions": [caution.text for caution in benchmark.cautions],
        "caution_codes": [caution.kind.code for caution in benchmark.cautions],
    }


def _csv_row(root: Path, result: RunResult) -> dict[str, object]:
    return {
        "features": result.run.features,
        "model": result.run.model,
        "seed": result.run.seed,
        **result.figures,
        "status": "failed" if result.failure else "done",
        "reason": result.failure,
        "folder": result.folder.relative_to(root).as_posix(),
    }


def _epoch_limit(results: Iterable[RunResult]) -> str:
    """How long the networks could train, which tells a quick trial from a full one."""
    models = [result.record.model for result in results if result.record and result.record.model]
    networks = [info for info in models if find_record(info.folds[0].kind).has_epochs]
    if not networks or any("epochs" in info.folds[0].tuned for info in networks):
        return ""
    most = max(info.schedule["epochs"] for info in networks)
    return f"No network ran more than {count(most, 'epoch')}."


def _composition(result: RunResult) -> str:
    """A sentence on a model that is more than one network, which a reader must know to judge it."""
    assert result.record is not None
    assert result.record.model is not None
    info = result.record.model
    parts = []
    if info.folds[0].members > 1:
        parts.append(f"an ensemble of {info.folds[0].members} networks")
    if find_record(info.folds[0].kind).is_blended(info.background is not None):
        parts.append("averaged with mean pooling")
    return f"The model {result.run.model} is {', '.join(parts)}." if parts else ""


def _cautions_of(result: RunResult) -> list[Caution]:
    if result.record is None or result.record.model is None or result.metrics is None:
        return []
    return result_cautions(result.metrics, result.record.model)


def _known(runs: Iterable[RunResult], key: str) -> list[float]:
    values = (result.figures.get(key) for result in runs)
    return [value for value in values if value is not None]


def _spread_column(heading: str, key: str) -> _Column:
    def cell(runs: list[RunResult]) -> str:
        values = _known(runs, key)
        if len(values) < 2:
            return "".join(map(number_text, values))
        return f"{number_text(fmean(values))} ± {number_text(stdev(values))}"

    return _Column(heading, cell)


def _model_cell(runs: list[RunResult]) -> str:
    failed = sum(bool(result.failure) for result in runs)
    note = f" ({failed} of {count(len(runs), 'seed')} failed)" if failed else ""
    return runs[0].run.model + note


def _difference_cell(runs: list[RunResult]) -> str:
    """The mean of the seeds' intervals is at least as wide as an interval of their mean."""
    paired = [result.difference for result in runs if result.difference]
    if not paired:
        return ""
    mean = {
        "difference": fmean(each.difference for each in paired),
        "interval": tuple(fmean(each.interval[end] for each in paired) for end in (0, 1)),
    }
    return str(paired_estimate(paired[0].having(**mean)))


def _seconds_cell(runs: list[RunResult]) -> str:
    seconds = _known(runs, "seconds")
    if not seconds:
        return ""
    mean = fmean(seconds)
    return f"{mean:,.0f}" if mean >= 10 else f"{mean:.1f}"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _markdown(benchmark: Benchmark) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~$&]", r"\\\g<0>", _one_line(text))

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(cells)} |"

    headings, *body = ([escaped(cell) for cell in row] for row in benchmark.cells)
    rule = ["---:" if column.is_number else "---" for column in benchmark.columns]
    return "\n".join([*map(line, [headings, rule, *body]), "", escaped(benchmark.caption), ""])


def _latex(benchmark: Benchmark) -> str:
    """A table that needs no package."""

    def escaped(text: str) -> str:
        return _one_line(text).translate(_LATEX_SIGNS)

    def number(text: str) -> str:
        return escaped(text).replace("-", "$-$").replace(r" $\pm$ ", r"\,$\pm$\,")

    def heading(text: str) -> str:
        """A heading of several words gets two lines, so that it does not widen its column."""
        first_words, _, last_word = escaped(text).rpartition(" ")
        return rf"\shortstack{{{first_words}\\{last_word}}}" if first_words else last_word

    columns = benchmark.columns
    headings, *body = benchmark.cells
    rows = []
    for row in body:
        pairs = zip(columns, row, strict=True)
        cells = [number(cell) if column.is_number else escaped(cell) for column, cell in pairs]
        rows.append(" & ".join(cells) + r" \\")
    size = r"\small" if len(columns) <= _MOST_ROOMY_COLUMNS else r"\scriptsize"
    alignment = "".join("r" if column.is_number else "l" for column in columns)
    lines = [
        r"\begin{table*}",
        r"\centering",
        rf"\caption{{{escaped(benchmark.caption)}}}",
        r"\medskip",
        size,
        r"\setlength{\tabcolsep}{3pt}",
        r"\renewcommand{\arraystretch}{1.3}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\hline\noalign{\smallskip}",
        " & ".join(map(heading, headings)) + r" \\",
        r"\hline",
        *rows,
        r"\hline",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
