"""The figures of a classification, from the numbers in metrics.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from patchlight.tasks.base import Metrics
from patchlight.tasks.plotting import new_axes, shortened

MOST_LABELLED_CLASSES = 12


def class_figures(level: Metrics, baseline: Metrics | None) -> dict[str, Axes]:
    kinds = ("roc", "precision_recall") if level["curves"]["roc"] else ()
    figures = {kind: _curves(kind, level, baseline) for kind in kinds}
    return figures | {
        "confusion": _confusion(level["confusion"]),
        "reliability": _reliability(level),
    }


def _curves(kind: str, level: Metrics, baseline: Metrics | None) -> Axes:
    if kind == "roc":
        axes, step = new_axes("ROC", "1 - specificity", "Sensitivity"), "default"
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8)
    else:
        axes, step = new_axes("Precision and recall", "Recall", "Precision"), "steps-post"
    lines: list[Any] = []
    names: list[str] = []
    for name, points in level["curves"][kind].items():
        (line,) = axes.plot(*points, drawstyle=step)
        lines, names = [*lines, line], [*names, shortened(name)]
        if baseline and name in baseline["curves"][kind]:
            style = {"color": line.get_color(), "linestyle": ":", "linewidth": 1.2}
            lines += axes.plot(*baseline["curves"][kind][name], drawstyle=step, **style)  # type: ignore[arg-type]
            names.append(f"{shortened(name)}, mean pooling")
    if 0 < len(lines) <= MOST_LABELLED_CLASSES:
        axes.legend(lines, names, loc="lower right" if kind == "roc" else "lower left")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return axes


def _confusion(confusion: Mapping[str, Mapping[str, int]]) -> Axes:
    axes = new_axes("Confusion matrix", "Prediction", "Label")
    counts = np.array([list(row.values()) for row in confusion.values()])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    if len(counts) <= MOST_LABELLED_CLASSES:
        centres, names = np.arange(len(counts)) + 0.5, [shortened(name) for name in confusion]
        axes.set_xticks(centres, names, rotation=90 if len("".join(names)) > 36 else 0)
        axes.set_yticks(centres, names)
        for (row, column), number in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(
                column + 0.5, row + 0.5, f"{number:,}", ha="center", va="center", color=colour
            )
    return axes


def _reliability(level: Metrics) -> Axes:
    axes = new_axes("Reliability", "Probability of the likeliest class", "Share that is right")
    stated, observed, counts = level["curves"]["reliability"]
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8)
    axes.plot(stated, observed, "o-")
    for x, y, number in zip(stated, observed, counts, strict=True):
        axes.annotate(
            f"{number:,}", (x, y), (0, 6), textcoords="offset points", ha="center", size=8
        )
    axes.set(xlim=(1 / len(level["confusion"]) - 0.04, 1.04), ylim=(-0.02, 1.08))
    return axes
