"""The one style of all figures, and their SVG."""

import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: dict[Any, Any] = {
    "svg.hashsalt": "patchlight",  # The same numbers give the same file.
    "svg.fonttype": "none",
    "text.parse_math": False,  # A class may be called $1$.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
    "legend.frameon": False,
    "legend.fontsize": "small",
}


def as_svg(draw: Callable[[], Mapping[str, Axes]]) -> dict[str, str]:
    """The figures that `draw` makes, by name."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Text stays text, and a browser has the fonts.
        return {name: _svg(axes) for name, axes in draw().items()}


def new_axes(title: str, x: str, y: str, size: tuple[float, float] = (4.6, 4.0)) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x, ylabel=y)
    return axes


def shortened(name: str) -> str:
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(name) <= 24 else f"{printable[:23]}…"


def _svg(axes: Axes) -> str:
    file = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()
