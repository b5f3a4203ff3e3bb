"""The report's figures, as SVG, from the numbers in metrics.json."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: dict[Any, Any] = {
    "svg.hashsalt": "patchlight",  # The same numbers give the same file.
    "text.parse_math": False,  # A class may be called $1$.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(_COLOURS)})",
    "legend.frameon": False,
    "legend.fontsize": "small",
}
MOST_LABELLED_CLASSES = 12

Level = Mapping[str, Any]


def draw_figures(level: Level, baseline: Level | None, sites: Level | None) -> dict[str, bytes]:
    with matplotlib.rc_context(_STYLE):
        figures = {
            "roc": _curves("roc", level, baseline),
            "precision_recall": _curves("precision_recall", level, baseline),
            "confusion": _confusion(level["confusion"]),
            "reliability": _reliability(level),
        }
        if not level["curves"]["roc"]:
            del figures["roc"], figures["precision_recall"]
        if sites:
            figures["sites"] = _sites(sites)
        return {name: _svg(axes) for name, axes in figures.items()}


def _axes(title: str, x: str, y: str, size: tuple[float, float] = (4.6, 4.0)) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x, ylabel=y)
    return axes


def _curves(kind: str, level: Level, baseline: Level | None) -> Axes:
    if kind == "roc":
        axes, step = _axes("ROC", "1 - specificity", "Sensitivity"), "default"
        axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8)
    else:
        axes, step = _axes("Precision and recall", "Recall", "Precision"), "steps-post"
    lines: list[Any] = []
    names: list[str] = []
    for name, points in level["curves"][kind].items():
        (line,) = axes.plot(*points, drawstyle=step)
        lines, names = [*lines, line], [*names, _short(name)]
        if baseline and name in baseline["curves"][kind]:
            style = {"color": line.get_color(), "linestyle": ":", "linewidth": 1.2}
            lines += axes.plot(*baseline["curves"][kind][name], drawstyle=step, **style)  # type: ignore[arg-type]
            names.append(f"{_short(name)}, mean pooling")
    if 0 < len(lines) <= MOST_LABELLED_CLASSES:
        axes.legend(lines, names, loc="lower right" if kind == "roc" else "lower left")
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return axes


def _confusion(confusion: Mapping[str, Mapping[str, int]]) -> Axes:
    axes = _axes("Confusion matrix", "Prediction", "Label")
    counts = np.array([list(row.values()) for row in confusion.values()])
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    axes.invert_yaxis()
    if len(counts) <= MOST_LABELLED_CLASSES:
        centres, names = np.arange(len(counts)) + 0.5, [_short(name) for name in confusion]
        axes.set_xticks(centres, names, rotation=90 if len("".join(names)) > 36 else 0)
        axes.set_yticks(centres, names)
        for (row, column), number in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(
                column + 0.5, row + 0.5, f"{number:,}", ha="center", va="center", color=colour
            )
    return axes


def _reliability(level: Level) -> Axes:
    axes = _axes("Reliability", "Probability of the likeliest class", "Share that is right")
    stated, found, counts = level["curves"]["reliability"]
    axes.plot([0, 1], [0, 1], color="#bbbbbb", linewidth=0.8)
    axes.plot(stated, found, "o-")
    for x, y, number in zip(stated, found, counts, strict=True):
        axes.annotate(
            f"{number:,}", (x, y), (0, 6), textcoords="offset points", ha="center", size=8
        )
    axes.set(xlim=(1 / len(level["confusion"]) - 0.04, 1.04), ylim=(-0.02, 1.08))
    return axes


def _sites(sites: Level) -> Axes:
    axes = _axes("Does the site explain the result?", "AUROC", "", size=(7.5, 2.2))
    named = {
        "Mean pooling, sites mixed": sites["linear_auroc_sites_mixed"],
        "Mean pooling, sites kept apart": sites["linear_auroc_sites_apart"],
        "The site alone, with no image": sites["site_alone_auroc"],
    }
    known = {name: value for name, value in named.items() if value is not None}
    bars = axes.barh(list(known), list(known.values()), color=_COLOURS[: len(known)])
    axes.bar_label(bars, fmt="%.3f", padding=3)
    axes.axvline(0.5, color="#bbbbbb", linewidth=0.8)
    axes.set(xlim=(0, 1.08))
    axes.invert_yaxis()
    return axes


def _short(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(name) <= 24 else f"{printable[:23]}…"


def _svg(axes: Axes) -> bytes:
    file = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Text stays text, and a browser has the fonts.
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            axes.figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
