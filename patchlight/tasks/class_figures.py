"""The figures of a classification, from the numbers in metrics.json."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from patchlight.tasks.base import Metrics, Plot
from patchlight.tasks.intervals import with_interval
from patchlight.tasks.plotting import GREY, new_axes, shortened

MOST_LABELLED_CLASSES = 12
_STYLES = ("-", ":", "--", "-.")


def curves(levels: Mapping[str, Metrics]) -> dict[str, Plot]:
    if not all(level["curves"]["roc"] for level in levels.values()):
        return {}
    roc = new_axes("ROC", "1 - specificity", "Sensitivity")
    roc.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    precision = new_axes("Precision and recall", "Recall", "Precision")
    return {
        "roc": _overlaid(roc, "roc", levels, ("false_positive_rate", "sensitivity")),
        "roc_band": Plot(None, list(_bands(roc, levels))),
        "precision_recall": _overlaid(
            precision, "precision_recall", levels, ("recall", "precision")
        ),
    }


def _overlaid(
    axes: Axes, kind: str, levels: Mapping[str, Metrics], columns: tuple[str, str]
) -> Plot:
    """With one curve for each result, colour tells the results; with more, the classes."""
    rows, legend = [], []
    for number, (result, level) in enumerate(levels.items()):
        by_class = level["curves"][kind]
        for k, (name, points) in enumerate(by_class.items()):
            colour, style = (
                (number, "-") if len(by_class) == 1 else (k, _STYLES[number % len(_STYLES)])
            )
            steps = "default" if kind == "roc" else "steps-post"
            (line,) = axes.plot(
                *points, color=f"C{colour}", linestyle=style, drawstyle=steps, zorder=9 - number
            )
            legend.append((line, _caption(result, name, level, kind)))
            pairs = (dict(zip(columns, xy, strict=True)) for xy in zip(*points, strict=True))
            rows += [{"result": result, "class": name, **pair} for pair in pairs]
    if len(legend) <= MOST_LABELLED_CLASSES:
        axes.legend(
            *zip(*legend, strict=True), loc="lower right" if kind == "roc" else "lower left"
        )
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return Plot(axes, rows)


def _caption(result: str, name: str, level: Metrics, kind: str) -> str:
    if len(level["curves"][kind]) == 1:
        value = with_interval(level, "auroc" if kind == "roc" else "average_precision")
        return f"{shortened(result)}: {value}"
    area = level["curves"].get("auroc", {}).get(name) if kind == "roc" else None
    return f"{shortened(result)}, {shortened(name)}" + ("" if area is None else f": {area:.3f}")


def _bands(axes: Axes, levels: Mapping[str, Metrics]) -> Iterator[dict[str, Any]]:
    """Draw the first result's bands, since more would hide each other, and give their rows."""
    result, level = next(iter(levels.items()))
    for k, (name, band) in enumerate(level["curves"].get("roc_band", {}).items()):
        axes.fill_between(*band, color=f"C{k}", alpha=0.15, linewidth=0)
        for x, low, high in zip(*band, strict=True):
            yield {
                "result": result,
                "class": name,
                "false_positive_rate": x,
                "lower": low,
                "upper": high,
            }


def confusion(level: Metrics) -> Plot:
    table = level["confusion"]
    axes = new_axes("Confusion matrix", "Prediction", "Label")
    counts = np.array([list(row.values()) for row in table.values()])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    if len(counts) <= MOST_LABELLED_CLASSES:
        centres, names = np.arange(len(counts)) + 0.5, [shortened(name) for name in table]
        axes.set_xticks(centres, names, rotation=90 if len("".join(names)) > 36 else 0)
        axes.set_yticks(centres, names)
        for (row, column), number in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(
                column + 0.5, row + 0.5, f"{number:,}", ha="center", va="center", color=colour
            )
    cells = ((label, *cell) for label, row in table.items() for cell in row.items())
    return Plot(
        axes, [{"label": label, "prediction": called, "n": n} for label, called, n in cells]
    )


def reliability(level: Metrics) -> Plot:
    drawn = list(level["curves"]["roc"])
    name = shortened(drawn[0]) if len(level["confusion"]) == 2 and drawn else "a class"
    axes = new_axes("Calibration", f"Stated probability of {name}", "Observed share")
    stated, observed, counts = level["curves"]["reliability"]
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    axes.plot(stated, observed, "o-")
    points = list(zip(stated, observed, counts, strict=True))
    for x, y, number in points:
        axes.annotate(
            f"{number:,}", (x, y), (0, 6), textcoords="offset points", ha="center", size=8
        )
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.02, 1.08))
    return Plot(axes, [{"probability": x, "observed": y, "n": n} for x, y, n in points])
