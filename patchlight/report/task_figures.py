"""The figures of each kind of target, and forest plots."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from patchlight.report.plotting import GREY, Plot, new_axes, shortened, table
from patchlight.stats.intervals import estimate
from patchlight.store.metrics import Adjusted, Interval, Performance
from patchlight.tasks.scoring import Scoring

MOST_LABELLED_CLASSES = 12
_STYLES = ("-", ":", "--", "-.")


def curves(results: Mapping[str, Performance]) -> dict[str, Plot]:
    roc = new_axes("ROC", "1 - specificity", "Sensitivity")
    roc.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    first = next(iter(results.values())).measures
    if (
        first.get("sensitivity") is not None
        and (specificity := first.get("specificity")) is not None
    ):
        roc.plot(
            1 - specificity, first["sensitivity"] or 0, "o", color="C0", mec="black", zorder=10
        )
        roc.set_title("ROC, with a dot at the calls")
    precision = new_axes("Precision and recall", "Recall", "Precision")
    return {
        "roc": _overlaid(roc, results, is_roc=True),
        "roc_band": Plot(None, list(_bands(roc, results))),
        "precision_recall": _overlaid(precision, results, is_roc=False),
    }


def _overlaid(axes: Axes, results: Mapping[str, Performance], is_roc: bool) -> Plot:
    """With one curve for each result, colour tells the results; with more, the classes."""
    x_name, y_name = ("false_positive_rate", "sensitivity") if is_roc else ("recall", "precision")
    steps, rows, legend = "default" if is_roc else "steps-post", [], []
    for number, (result, performance) in enumerate(results.items()):
        by_class = performance.curves.roc if is_roc else performance.curves.precision_recall
        for k, (name, (x, y)) in enumerate(by_class.items()):
            value = estimate(performance, "auroc" if is_roc else "average_precision")
            colour, style, caption = number, "-", f"{shortened(result)}: {value}"
            if len(by_class) > 1:
                colour, style = k, _STYLES[number % len(_STYLES)]
                area = performance.curves.auroc.get(name) if is_roc else None
                caption = f"{shortened(result)}, {shortened(name)}"
                caption += "" if area is None else f": {area:.3f}"
            (line,) = axes.plot(x, y, color=f"C{colour}", ls=style, ds=steps, zorder=9 - number)
            legend.append((line, caption))
            thresholds = performance.curves.roc_thresholds.get(name) if is_roc else None
            columns = {x_name: x, y_name: y} | ({"threshold": thresholds} if thresholds else {})
            rows += table(columns, result=result, **{"class": name})
    if len(legend) <= MOST_LABELLED_CLASSES:
        axes.legend(*zip(*legend, strict=True), loc="lower right" if is_roc else "lower left")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return Plot(axes, rows)


def _bands(axes: Axes, results: Mapping[str, Performance]) -> Iterator[dict[str, Any]]:
    """Draw the first result's bands, since more would hide each other, and give their rows."""
    result, performance = next(iter(results.items()))
    for k, (name, (x, lower, upper)) in enumerate(performance.curves.roc_band.items()):
        axes.fill_between(x, lower, upper, color=f"C{k}", alpha=0.15, linewidth=0)
        band = {"false_positive_rate": x, "lower": lower, "upper": upper}
        yield from table(band, result=result, **{"class": name})


def decision_curve(results: Mapping[str, Performance]) -> Plot:
    axes, rows = (
        new_axes("Decision curve", "Probability from which one would act", "Net benefit"),
        [],
    )
    for result, performance in results.items():
        if performance.curves.net_benefit:  # The baseline of a release has none.
            thresholds, benefit, of_all = performance.curves.net_benefit
            axes.plot(thresholds, benefit, label=f" {shortened(result)}")
            columns = {"threshold": thresholds, "net_benefit": benefit, "acting_on_all": of_all}
            rows += table(columns, result=result)
    axes.plot(
        thresholds, of_all, color="#555555", linestyle="--", linewidth=1, label="Acting on all"
    )
    axes.axhline(0, color=GREY, linewidth=1, label="Acting on none")
    top = max(row["net_benefit"] for row in rows) * 1.1 + 0.01
    axes.set(xlim=(0, 1), ylim=(-0.15 * top, top))
    axes.legend(loc="best")
    return Plot(axes, rows)


def confusion(matrix: Mapping[str, Mapping[str, int]]) -> Plot:
    axes = new_axes("Confusion matrix", "Prediction", "Label")
    counts = np.array([list(row.values()) for row in matrix.values()])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    if len(counts) <= MOST_LABELLED_CLASSES:
        centres, names = np.arange(len(counts)) + 0.5, [shortened(name) for name in matrix]
        axes.set_xticks(centres, names, rotation=90 if len("".join(names)) > 36 else 0)
        axes.set_yticks(centres, names)
        for (row, column), number in np.ndenumerate(counts):
            ink = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, f"{number:,}", ha="center", va="center", c=ink)
    cells = ((label, *cell) for label, row in matrix.items() for cell in row.items())
    return Plot(axes, [{"label": true, "prediction": called, "n": n} for true, called, n in cells])


def reliability(performance: Performance) -> Plot:
    assert performance.curves.reliability
    drawn, (stated, observed, counts) = list(performance.curves.roc), performance.curves.reliability
    name = shortened(drawn[0]) if len(performance.confusion) == 2 and drawn else "a class"
    axes = new_axes("Calibration", f"Stated probability of {name}", "Observed share")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    axes.plot(stated, observed, "o-")
    for x, y, n in zip(stated, observed, counts, strict=True):
        axes.annotate(f"{n:,}", (x, y), (0, 6), textcoords="offset points", ha="center", size=8)
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.02, 1.08))
    return Plot(axes, table({"probability": stated, "observed": observed, "n": counts}))


def predicted_against_true(results: Mapping[str, Performance], target: str) -> Plot:
    name, rows = shortened(target), []
    axes = new_axes("Predicted against true", f"True {name}", f"Predicted {name}")
    for number, (result, performance) in enumerate(results.items()):
        true, predicted = performance.curves.predicted_against_true
        caption = f" {shortened(result)}: r = {estimate(performance, 'pearson')}"
        alpha = 0.3 if number else 0.6
        axes.scatter(true, predicted, 9, alpha=alpha, lw=0, label=caption, zorder=9 - number)
        rows += table({"true": true, "predicted": predicted}, result=result)
    axes.axline((true[0], true[0]), slope=1, color=GREY, linewidth=0.8)
    axes.set(ylim=max(axes.get_ylim(), axes.get_xlim(), key=np.ptp))
    axes.legend(loc="upper left")
    return Plot(axes, rows)


def residuals(performance: Performance) -> Plot:
    true, predicted = np.array(performance.curves.predicted_against_true)
    axes = new_axes("Errors", "Predicted value", "True minus predicted")
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.scatter(predicted, true - predicted, 9, alpha=0.6, linewidths=0)
    return Plot(axes, table({"predicted": predicted, "error": true - predicted}))


def score_by_grade(results: Mapping[str, Performance]) -> Plot:
    axes, rows = new_axes("Score by grade", "True grade", "Median score and quartiles"), []
    for number, (result, performance) in enumerate(results.items()):
        grades, by_grade = list(performance.confusion), performance.curves.score_by_grade
        low, median, high = np.transpose(list(by_grade.values()))
        places = [grades.index(grade) + 0.08 * number for grade in by_grade]
        reach = [median - low, high - median]
        axes.errorbar(places, median, reach, fmt="o-", label=f" {shortened(result)}")
        quartiles = {"lower_quartile": low, "median": median, "upper_quartile": high}
        rows += table({"grade": by_grade, **quartiles}, result=result)
    axes.set_xticks(range(len(grades)), map(shortened, grades))
    axes.legend(loc="upper left")
    return Plot(axes, rows)


_UNDER_THE_AXIS: dict[str, Any] = {
    "xycoords": ("data", "axes fraction"),
    "textcoords": "offset points",
    "size": "small",
    "annotation_clip": False,
}


def kaplan_meier(performance: Performance, target: str, title: str) -> dict[str, Plot]:
    axes, unit = _over_time(performance, target, title, "Share with no event")
    times, rows, at_risk = performance.curves.at_risk_times, [], []
    ticks = np.divide(times, unit)
    axes.annotate("At risk", (0, 0), (-8, -42), ha="right", **_UNDER_THE_AXIS)
    for number, (group, curve) in enumerate(performance.curves.kaplan_meier.items()):
        colour, below, steps = (
            "C1" if group == "high" else "C0",
            -55 - 13 * number,
            np.divide(curve.time, unit),
        )
        axes.step(steps, curve.survival, where="post", color=colour, label=f"{group} risk")
        axes.fill_between(
            steps, curve.lower, curve.upper, step="post", color=colour, alpha=0.15, lw=0
        )
        heights = np.take(curve.survival, np.searchsorted(curve.time, curve.censored, "right") - 1)
        axes.plot(np.divide(curve.censored, unit), heights, "|", color=colour, ms=5, mew=0.6)
        axes.annotate(group, (0, 0), (-20, below), ha="right", c=colour, **_UNDER_THE_AXIS)
        for tick, n in zip(ticks, curve.at_risk, strict=True):
            axes.annotate(f"{n:,}", (tick, 0), (0, below), ha="center", c=colour, **_UNDER_THE_AXIS)
        at_risk += table({"time": times, "at_risk": curve.at_risk}, risk_group=group)
        rows += table(curve.model_dump(exclude={"at_risk", "censored"}), risk_group=group)
    ratio, test = (estimate(performance, key) for key in ("hazard_ratio", "log_rank_p"))
    title = f"Hazard ratio {ratio}\nLog-rank {test}"
    axes.legend(loc="lower left", title=title, title_fontsize="small", alignment="left")
    axes.set(ylim=(0, 1.02), xticks=ticks)
    return {"kaplan_meier": Plot(axes, rows), "at_risk": Plot(None, at_risk)}


def time_dependent_auroc(results: Mapping[str, Performance], target: str) -> Plot:
    axes, unit = _over_time(next(iter(results.values())), target, "Time-dependent AUROC", "AUROC")
    rows = []
    axes.axhline(0.5, color=GREY, linewidth=0.8)
    for result, performance in results.items():
        times, areas = performance.curves.time_dependent_auroc
        caption = f" {shortened(result)}: c-index {estimate(performance, 'c_index')}"
        axes.plot(np.divide(times, unit), areas, "o-", markersize=4, label=caption)
        rows += table({"time": times, "auroc": areas}, result=result)
    axes.set(ylim=(0, 1.02))
    axes.legend(loc="lower left")
    return Plot(axes if rows else None, rows)


def calibration(at_horizon: Performance, horizon: str) -> Plot:
    expected, observed, lower, upper, sizes = np.array(at_horizon.curves.risk_calibration)
    axes = new_axes(
        f"Calibration at {horizon}",
        "Predicted risk, in groups of even size",
        "Observed risk",
        size=(4.6, 4.6),
    )
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    axes.errorbar(expected, observed, np.abs([observed - lower, upper - observed]), fmt="o-", lw=1)
    ends = (-0.01, min(1.1 * max(*expected, *upper), 1) + 0.01)
    axes.set(xlim=ends, ylim=ends)
    columns = {"expected": expected, "observed": observed, "lower": lower, "upper": upper}
    return Plot(axes, table(columns | {"n": sizes.astype(int)}))


def _over_time(performance: Performance, target: str, title: str, y: str) -> tuple[Axes, float]:
    """Axes in years if the times' unit is known, and what a time is divided by for them."""
    unit = performance.curves.times_in_a_year
    return new_axes(
        title, f"Years ({shortened(target)})" if unit else shortened(target), y, size=(4.6, 4.6)
    ), unit or 1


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
