"""The figures of each kind of target, and forest plots."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from patchlight.report.plotting import GREY, Plot, new_axes, shortened, table
from patchlight.stats.intervals import estimate
from patchlight.stats.survival import HIGH_RISK
from patchlight.store.metrics import Adjusted, Interval, Performance
from patchlight.tasks.scoring import Scoring

MOST_LABELLED_CLASSES = 12
_STYLES = ("-", ":", "--", "-.")
_UNDER_THE_AXIS: dict[str, Any] = {
    "xycoords": ("data", "axes fraction"),
    "textcoords": "offset points",
    "size": "small",
    "annotation_clip": False,
}
MOST_FOREST_LINES = 60
# A stored ROC curve is thinned, so a point of the full curve may lie this far from it.
_NEAR_THE_CURVE = 0.015


class _CurveKind(NamedTuple):
    """How ROC curves, or precision-recall curves, are drawn and tabulated."""

    x_column: str
    y_column: str
    measure: str
    draw_style: str
    legend_place: Any


_ROC = _CurveKind("false_positive_rate", "sensitivity", "auroc", "default", "lower right")
_PRECISION_RECALL = _CurveKind(
    "recall", "precision", "average_precision", "steps-post", "lower left"
)


def curves(results: Mapping[str, Performance]) -> dict[str, Plot]:
    """The ROC and precision-recall curves of some results, by the names of their files."""
    roc = new_axes("ROC", "1 - specificity", "Sensitivity")
    roc.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    first = next(iter(results.values()))
    sensitivity = first.measures.get("sensitivity")
    specificity = first.measures.get("specificity")
    if sensitivity is not None and specificity is not None:
        _draw_operating_point(roc, first, 1 - specificity, sensitivity)
    precision = new_axes("Precision and recall", "Recall", "Precision")
    return {
        "roc": _overlaid(roc, results, _ROC),
        "roc_band": Plot(None, _bands(roc, first, next(iter(results)))),
        "precision_recall": _overlaid(precision, results, _PRECISION_RECALL),
    }


def _draw_operating_point(roc: Axes, performance: Performance, x: float, y: float) -> None:
    """Mark the predictions that were made, and explain a dot that is not on the curve.

    The curve applies one threshold to all cases. Out-of-fold predictions use one for each fold.
    """
    roc.plot(x, y, "o", color="C0", mec="black", zorder=10)
    lines = [shapely.LineString(np.transpose(curve)) for curve in performance.curves.roc.values()]
    if shapely.dwithin(lines, shapely.Point(x, y), _NEAR_THE_CURVE).any():
        roc.set_title("ROC, with a dot at the threshold")
    else:
        roc.set_title("ROC, with a dot for the predictions")
        why = "The dot is off the curve: each fold has its own threshold."
        roc.annotate(why, (0.5, 0), (0, -46), "axes fraction", "offset points", ha="center", size=9)


def _overlaid(axes: Axes, results: Mapping[str, Performance], kind: _CurveKind) -> Plot:
    """Draw each result's curves. Colour shows the result or, if it has several, the class."""
    rows = []
    lines = []
    captions = []
    for number, (result, performance) in enumerate(results.items()):
        stored = performance.curves
        by_class = stored.roc if kind is _ROC else stored.precision_recall
        for k, (name, (x, y)) in enumerate(by_class.items()):
            if len(by_class) == 1:
                colour = f"C{number}"
                style = "-"
                caption = f"{shortened(result)}: {estimate(performance, kind.measure)}"
            else:
                colour = f"C{k}"
                style = _STYLES[number % len(_STYLES)]
                caption = f"{shortened(result)}, {shortened(name)}"
                if kind is _ROC and name in stored.auroc:
                    caption += f": {stored.auroc[name]:.3f}"
            lines += axes.plot(x, y, color=colour, ls=style, ds=kind.draw_style, zorder=9 - number)
            captions.append(caption)
            columns = {kind.x_column: x, kind.y_column: y}
            if kind is _ROC and stored.roc_thresholds.get(name):
                columns["threshold"] = stored.roc_thresholds[name]
            rows += table(columns, result=result, **{"class": name})
    if len(lines) <= MOST_LABELLED_CLASSES:
        axes.legend(lines, captions, loc=kind.legend_place)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return Plot(axes, rows)


def _bands(axes: Axes, performance: Performance, result: str) -> list[dict[str, Any]]:
    """Draw one result's ROC bands, since more would hide each other, and return their rows."""
    rows = []
    for k, (name, (x, lower, upper)) in enumerate(performance.curves.roc_band.items()):
        axes.fill_between(x, lower, upper, color=f"C{k}", alpha=0.15, linewidth=0)
        band = {"false_positive_rate": x, "lower": lower, "upper": upper}
        rows += table(band, result=result, **{"class": name})
    return rows


def decision_curve(results: Mapping[str, Performance]) -> Plot:
    """Each result's net benefit, beside that of acting on all cases and on none."""
    axes = new_axes("Decision curve", "Probability from which one would act", "Net benefit")
    rows = []
    for result, performance in results.items():
        if performance.curves.net_benefit:  # An earlier release stored none for the baseline.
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
        centres = np.arange(len(counts)) + 0.5
        names = [shortened(name) for name in matrix]
        axes.set_xticks(centres, names, rotation=90 if len("".join(names)) > 36 else 0)
        axes.set_yticks(centres, names)
        for (row, column), number in np.ndenumerate(counts):
            ink = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column + 0.5, row + 0.5, f"{number:,}", ha="center", va="center", c=ink)
    rows = []
    for label, predictions in matrix.items():
        rows += table({"prediction": predictions.keys(), "n": predictions.values()}, label=label)
    return Plot(axes, rows)


def reliability(performance: Performance) -> Plot:
    """A calibration plot, with the number of cases at each point."""
    assert performance.curves.reliability
    stated, observed, counts = performance.curves.reliability
    classes = list(performance.curves.roc)
    name = shortened(classes[0]) if len(performance.confusion) == 2 and classes else "a class"
    axes = new_axes("Calibration", f"Stated probability of {name}", "Observed share")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    axes.plot(stated, observed, "o-")
    for x, y, n in zip(stated, observed, counts, strict=True):
        axes.annotate(f"{n:,}", (x, y), (0, 6), textcoords="offset points", ha="center", size=8)
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.02, 1.08))
    return Plot(axes, table({"probability": stated, "observed": observed, "n": counts}))


def predicted_against_true(results: Mapping[str, Performance], target: str) -> Plot:
    name = shortened(target)
    rows = []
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
    axes = new_axes("Score by grade", "True grade", "Median score and quartiles")
    rows = []
    for number, (result, performance) in enumerate(results.items()):
        grades = list(performance.confusion)
        by_grade = performance.curves.score_by_grade
        low, median, high = np.transpose(list(by_grade.values()))
        places = [grades.index(grade) + 0.08 * number for grade in by_grade]
        whiskers = [median - low, high - median]
        axes.errorbar(places, median, whiskers, fmt="o-", label=f" {shortened(result)}")
        quartiles = {"lower_quartile": low, "median": median, "upper_quartile": high}
        rows += table({"grade": by_grade, **quartiles}, result=result)
    axes.set_xticks(range(len(grades)), map(shortened, grades))
    axes.legend(loc="upper left")
    return Plot(axes, rows)


def kaplan_meier(performance: Performance, target: str, title: str) -> dict[str, Plot]:
    """The risk groups' Kaplan-Meier curves, and the table of their numbers at risk."""
    axes, unit = _over_time(performance, target, title, "Share with no event")
    times = performance.curves.at_risk_times
    rows = []
    at_risk = []
    ticks = np.divide(times, unit)
    axes.annotate("At risk", (0, 0), (-8, -42), ha="right", **_UNDER_THE_AXIS)
    for number, (group, curve) in enumerate(performance.curves.kaplan_meier.items()):
        colour = "C1" if group == HIGH_RISK else "C0"
        below = -55 - 13 * number
        steps = np.divide(curve.time, unit)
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
    ratio = estimate(performance, "hazard_ratio")
    test = estimate(performance, "log_rank_p")
    # Under the numbers at risk, since the curves can pass through any corner of the plot.
    figures = f"Hazard ratio {ratio}, log-rank {test}"
    axes.annotate(figures, (0, 0), (-8, -90), ha="left", **_UNDER_THE_AXIS)
    axes.legend(loc="best")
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
    """Predicted against observed absolute risks at one horizon."""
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
    """Axes in years if the times' unit is known, and the number to divide a time by."""
    per_year = performance.curves.times_in_a_year
    x = f"Years ({shortened(target)})" if per_year else shortened(target)
    return new_axes(title, x, y, size=(4.6, 4.6)), per_year or 1


class Line(NamedTuple):
    """One line of a forest plot."""

    caption: str
    value: float
    interval: Interval


def of_groups(scoring: Scoring, groups: Mapping[str, Performance]) -> Axes | None:
    """A forest plot of the main measure in each group."""
    key = scoring.main_measure()
    lines = []
    for name, group in groups.items():
        value = group.measures.get(key)
        if value is not None:
            interval = group.intervals.get(key, (value, value))
            lines.append(Line(f"{name} ({group.n:,})", value, interval))
    return _forest("", lines, scoring.measures[key], scoring.chance)


def of_effects(scoring: Scoring, adjusted: Adjusted) -> Plot:
    """A forest plot of a regression's terms."""
    has_several_outcomes = len({effect.outcome for effect in adjusted.effects}) > 1
    lines = []
    rows = []
    for effect in adjusted.effects:
        caption = shortened(effect.term, 48)
        if has_several_outcomes:
            caption = f"{shortened(effect.outcome)}: {caption}"
        lines.append(Line(caption, effect.estimate, effect.interval))
        lower, upper = effect.interval
        rows.append(effect.model_dump(exclude={"interval"}) | {"lower": lower, "upper": upper})
    title = f"One regression on the {adjusted.n:,} with every value"
    axes = _forest(title, lines, scoring.effect, neutral=1 if scoring.is_effect_a_ratio else 0)
    if axes and scoring.is_effect_a_ratio:
        _use_log_scale(axes, min(row["lower"] for row in rows), max(row["upper"] for row in rows))
    return Plot(axes, rows)


def _use_log_scale(axes: Axes, low: float, high: float) -> None:
    """Show ratios from `low` to `high`, always including 1, and never beyond a hundredfold."""
    left = np.clip(low, 0.01, 1) / 1.2
    right = np.clip(high, 1, 100) * 1.2
    axes.set(xscale="log", xlim=(left, right))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def _forest(title: str, lines: Sequence[Line], measure: str, neutral: float) -> Axes | None:
    """A forest plot with a rule at `neutral`, unless there are no lines or too many."""
    if not 0 < len(lines) <= MOST_FOREST_LINES:
        return None
    axes = new_axes(
        title, f"{measure}, with its 95% interval", "", size=(9, 1.2 + 0.28 * len(lines))
    )
    axes.axvline(neutral, color=GREY, linewidth=0.8)
    for place, line in enumerate(lines):
        axes.plot(line.interval, [place, place], color="C0")
        axes.plot(line.value, place, "s", color="C0")
    axes.set_yticks(range(len(lines)), [line.caption for line in lines])
    axes.set(ylim=(len(lines) - 0.5, -0.5))
    values = axes.secondary_yaxis("right")
    texts = ("{:.2f} ({:.2f} to {:.2f})".format(line.value, *line.interval) for line in lines)
    values.set_ticks(range(len(lines)), list(texts))
    values.tick_params(length=0)
    values.spines[:].set_visible(False)
    return axes
