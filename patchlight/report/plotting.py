"""The one style of all figures, and their SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchlight.atomic import write_text
from patchlight.heatmaps.html import data_url
from patchlight.store.records import write_rows
from patchlight.text import listing

# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
GREY = "#bbbbbb"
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
LETTERS_IN_A_LINE = 56


class Plot(NamedTuple):
    """A figure, and its data as the rows of a table. With no axes, it is a table alone."""

    axes: Axes | None
    rows: list[dict[str, Any]]


def table(columns: Mapping[str, Iterable[Any]], **constant: Any) -> list[dict[str, Any]]:
    """Columns as rows. Every row starts with the `constant` cells."""
    rows = zip(*columns.values(), strict=True)
    return [constant | dict(zip(columns, row, strict=True)) for row in rows]


def write_plots(folder: Path, draw: Callable[[], Mapping[str, Plot]]) -> dict[str, str]:
    """Write what `draw` makes as NAME.svg and NAME.csv. Returns each SVG as a data URL."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Text stays text, and a browser has the fonts.
        plots = draw()
        pictures = {name: _svg(plot.axes) for name, plot in plots.items() if plot.axes}
    for name, svg in pictures.items():
        write_text(folder / f"{name}.svg", svg)
    for name, plot in plots.items():
        write_rows(folder / f"{name}.csv", plot.rows)
    return {name: data_url(svg.encode(), "image/svg+xml") for name, svg in pictures.items()}


def new_axes(title: str, x: str, y: str, size: tuple[float, float] = (4.6, 4.0)) -> Axes:
    axes = Figure(size, layout="constrained").add_subplot()
    axes.set(title=title, xlabel=x, ylabel=y)
    return axes


def shortened(name: str, most: int = 24) -> str:
    """A name as a label in a figure: printable, and at most `most` letters long."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(name) <= most else f"{printable[: most - 1]}…"


def _svg(axes: Axes) -> str:
    file = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def name_covariates(plots: Mapping[str, Plot], covariates: Sequence[str]) -> None:
    """Note at the top of each figure which covariates its predictions use, if they use any."""
    if not covariates:
        return
    columns = listing(map(shortened, covariates), 20)
    for name, plot in plots.items():
        if plot.axes is None:
            continue
        subject = "risk groups" if name.startswith("kaplan_meier") else "predictions"
        note = f"The {subject} combine the image with {columns}."
        plot.axes.figure.suptitle(textwrap.fill(note, LETTERS_IN_A_LINE), size="small")
