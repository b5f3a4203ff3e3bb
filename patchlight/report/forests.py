"""Forest plots: of the main measure in subgroups and sites, and of a regression's terms."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from patchlight.report.plotting import GREY, Plot, new_axes, shortened
from patchlight.store.metrics import Adjusted, Interval, Performance
from patchlight.tasks.scoring import Scoring

MOST_LINES = 60


class Line(NamedTuple):
    caption: str
    value: float
    interval: Interval


def of_groups(scoring: Scoring, groups: Mapping[str, Performance]) -> Axes | None:
    key = scoring.main_measure()
    lines = [
        Line(f"{name} ({group.n:,})", value, group.intervals.get(key, (value, value)))
        for name, group in groups.items()
        if (value := group.measures.get(key)) is not None
    ]
    return _forest("", lines, scoring.measures[key], scoring.chance)


def of_effects(scoring: Scoring, adjusted: Adjusted) -> Plot:
    is_ratio, are_several = (
        scoring.effect.endswith("ratio"),
        len({e.outcome for e in adjusted.effects}) > 1,
    )
    lines = [
        Line(
            f"{shortened(e.outcome)}: " * are_several + shortened(e.term, 48),
            e.estimate,
            e.interval,
        )
        for e in adjusted.effects
    ]
    title = f"One regression on the {adjusted.n:,} with every value"
    if (axes := _forest(title, lines, scoring.effect, int(is_ratio))) and is_ratio:
        low, high = min(line.interval[0] for line in lines), max(line.interval[1] for line in lines)
        axes.set(xscale="log", xlim=(min(max(low, 0.01), 1) / 1.2, max(min(high, 100), 1) * 1.2))
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    rows = [
        e.model_dump(exclude={"interval"}) | {"lower": e.interval[0], "upper": e.interval[1]}
        for e in adjusted.effects
    ]
    return Plot(axes, rows)


def _forest(title: str, lines: Sequence[Line], measure: str, neutral: float) -> Axes | None:
    if not 0 < len(lines) <= MOST_LINES:
        return None
    axes = new_axes(
        title, f"{measure}, with its 95% interval", "", size=(9, 1.2 + 0.28 * len(lines))
    )
    axes.axvline(neutral, color=GREY, linewidth=0.8)
    for place, line in enumerate(lines):
        axes.plot(line.interval, [place] * 2, color="C0")
        axes.plot(line.value, place, "s", color="C0")
    axes.set_yticks(range(len(lines)), [line.caption for line in lines])
    axes.set(ylim=(len(lines) - 0.5, -0.5))
    values = axes.secondary_yaxis("right")
    texts = ("{:.2f} ({:.2f} to {:.2f})".format(line.value, *line.interval) for line in lines)
    values.set_ticks(range(len(lines)), list(texts))
    values.tick_params(length=0)
    values.spines[:].set_visible(False)
    return axes
