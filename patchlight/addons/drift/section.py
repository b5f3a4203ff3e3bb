"""What drift adds to the report and metrics of a `predict` folder."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from patchlight.addons.drift.measures import measure_drift
from patchlight.errors import InputError
from patchlight.report.cohort_summary import with_training_cohort
from patchlight.report.sections import NewPredictions, PagePart, ReportSection
from patchlight.store.drift import Drift, Group
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.result import FinishedResult, open_result
from patchlight.tasks.base import Task

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

    from patchlight.report.plotting import Plot

MOST_SCANNERS = 6
MOST_TICKS = 5


def drift_figure(figures: Path, drift: Drift | None) -> str | None:
    """Write drift.svg and drift.csv, and return the SVG's URL. That needs two weeks of slides."""
    if drift is None or len(drift.weeks) < 2:
        return None
    from patchlight.report.plotting import write_plots

    return write_plots(figures, lambda: {"drift": _plot(drift)})["drift"]


def _plot(drift: Drift) -> "Plot":
    """A panel for the number of slides and for each measure, with a line for each scanner."""
    from matplotlib.figure import Figure

    from patchlight.report.plotting import Plot

    rows = math.ceil((len(drift.measures) + 1) / 2)
    figure = Figure((10, 0.6 + 1.9 * rows), layout="constrained")
    for number, name in enumerate(["slides", *drift.measures], 1):
        axes = figure.add_subplot(rows, 2, number, sharex=next(iter(figure.axes), None))
        _draw_lines(axes, drift, name)
        if name in drift.measures:
            _draw_references(axes, drift, name)
        if name not in drift.measures or drift.measures[name].is_share:
            top = max(axes.get_ylim()[1], 0.1)
            axes.set_ylim(-0.05 * top, 1.03 * top)
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        lines, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, lines, strict=True))
    figure.legend(list(handles.values()), list(handles), loc="outside upper center", ncols=4)
    data = [
        {"week": str(group.week), "scanner": group.scanner or "all", "slides": group.slides}
        | group.values
        for group in (*drift.weeks, *drift.scanner_weeks)
    ]
    return Plot(figure.axes[0], data)


def _draw_lines(axes: "Axes", drift: Drift, name: str) -> None:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    from patchlight.report.plotting import COLOURS, shortened

    def line(groups: list[Group], label: str, colour: str, width: float) -> None:
        values = [g.slides if name == "slides" else g.values.get(name) for g in groups]
        weeks = [group.week for group in groups]
        axes.plot(weeks, values, "o-", ms=2 * width, lw=width, color=colour, label=label)  # type: ignore[arg-type]

    busiest = sorted(drift.scanners, key=lambda group: -group.slides)[:MOST_SCANNERS]
    if len(busiest) == 1:  # Its line would be the same as that of all slides.
        busiest = []
    for scanner, colour in zip(busiest, COLOURS, strict=False):
        own = [group for group in drift.scanner_weeks if group.scanner == scanner.scanner]
        label = str(scanner.scanner)
        # Shorten from the front, since the serial number that identifies a scanner comes last.
        line(own, shortened(label[::-1])[::-1], colour, 1)
    line(list(drift.weeks), "All slides", "black", 1.8)
    weeks_per_tick = math.ceil(len(drift.weeks) / MOST_TICKS)
    ticks = [group.week for group in drift.weeks[::weeks_per_tick]]
    axes.set_xticks(ticks, map(str, ticks))  # type: ignore[arg-type]
    axes.tick_params(labelsize="small")
    measure = drift.measures.get(name)
    axes.set_title(shortened(measure.heading) if measure else "Slides", loc="left", size="medium")
    if measure is None:
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    elif measure.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def _draw_references(axes: "Axes", drift: Drift, name: str) -> None:
    """Draw the training cohort's level, and shade the weeks of each sustained change."""
    from matplotlib.dates import date2num

    if drift.training and name in drift.training.values:
        level = drift.training.values[name]
        label = "Training cohort"
        axes.axhline(level, color="grey", linestyle="--", linewidth=1, label=label, zorder=1)
        if quartiles := drift.training.quartiles.get(name):
            axes.axhspan(*quartiles, color="#eeeeee", zorder=0)
    for change in drift.changes:
        if change.measure == name:
            first, last = date2num([change.first_week, change.last_week])
            style = {"color": "#ffd9a8", "alpha": 0.6, "linewidth": 0, "zorder": 0.5}
            axes.axvspan(first - 3.5, last + 3.5, label="Sustained change").set(**style)


class DriftSection(ReportSection):
    def prediction_metrics(self, new: NewPredictions, earlier: Metrics) -> Metrics:
        info = _with_known_cohort(new.info, new.model_folder)
        return Metrics(drift=measure_drift(info, new.predictions, new.outcomes, earlier.drift))

    def page_part(self, result: FinishedResult, task: Task, metrics: Metrics) -> PagePart | None:
        if metrics.drift is None:
            return None
        figure = drift_figure(result.folder.figures, metrics.drift)
        return PagePart(__package__, "drift.html", {"drift_figure": figure})


def _with_known_cohort(info: ModelInfo, model_folder: Path) -> ModelInfo:
    """If the model has no summary of its cohort, make one from the predictions beside it."""
    if info.training_cohort:
        return info
    training = OutputFolder(model_folder.parent)
    with suppress(InputError):
        predictions = open_result(training).predictions().values()
        if predictions and all(p.fold and p.model_id == info.model_id for p in predictions):
            return with_training_cohort(info, predictions, read_outcomes(training))
    return info
