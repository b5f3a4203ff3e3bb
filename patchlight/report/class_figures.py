"""The figures of a classification."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from patchlight.report.plotting import GREY, Plot, new_axes, shortened, table
from patchlight.store.metrics import Performance
from patchlight.tasks.estimates import estimate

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
