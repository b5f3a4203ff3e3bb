"""The one style of all figures, and their SVG."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from pydantic import TypeAdapter

from patchlight.atomic import write_text
from patchlight.heatmaps.html import data_url
from patchlight.release import VERSION
from patchlight.store.records import digest, write_rows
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
    """A figure, and its data as the rows of a table. With no axes, it is a table alone.

    `source` is a digest of all that the figure shows, from `showing`. A figure with none is drawn
    every time.
    """

    axes: Axes | None
    rows: list[dict[str, Any]]
    source: str = ""


def showing(plots: Mapping[str, Plot], *data: Any) -> dict[str, Plot]:
    """The plots, each of which is drawn again only if `data`, records or JSON values, changes."""
    shown = digest(VERSION, matplotlib.__version__, TypeAdapter(Any).dump_json(data).decode())
    return {kind: plot._replace(source=digest(kind, shown)) for kind, plot in plots.items()}


def table(columns: Mapping[str, Iterable[Any]], **constant: Any) -> list[dict[str, Any]]:
    """Columns as rows. Every row starts with the `constant` cells."""
    rows = zip(*columns.values(), strict=True)
    return [constant | dict(zip(columns, row, strict=True)) for row in rows]


def write_plots(folder: Path, draw: Callable[[], Mapping[str, Plot]]) -> dict[str, str]:
    """Write what `draw` makes as NAME.svg and NAME.csv. Returns each SVG as a data URL."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Text stays text, and a browser has the fonts.
        plots = draw()
        pictures = _pictures(folder, plots)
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


def _pictures(folder: Path, plots: Mapping[str, Plot]) -> dict[str, str]:
    """Each figure's SVG. One that is in the folder, or is among them twice, is not drawn again."""
    pictures = {}
    by_source: dict[str, str] = {}
    for name, (axes, _, source) in plots.items():
        if axes is None:
            continue
        svg = None
        if source:
            svg = by_source.get(source) or _stored_svg(folder / f"{name}.svg", source)
        pictures[name] = by_source[source] = svg or _stamped(_drawing(axes), source)
    return pictures


def _drawing(axes: Axes) -> str:
    """The figure's SVG without its closing tag."""
    file = io.StringIO()
    assert isinstance(axes.figure, Figure)
    # `savefig` would draw the figure twice, the first time only to lay it out.
    FigureCanvasSVG(axes.figure).print_svg(file, metadata={"Date": None, "Creator": None})
    return file.getvalue().rpartition("</svg>")[0]


def _stamped(drawing: str, source: str) -> str:
    """The complete SVG, with a comment that holds only for this drawing of this data."""
    return f"{drawing}<!-- {digest(source, drawing)} -->\n</svg>\n"


def _stored_svg(path: Path, source: str) -> str | None:
    """The file's SVG, unless it is missing, damaged, edited or of other data."""
    try:
        svg = path.read_text("utf-8", errors="replace")
    except FileNotFoundError:
        return None
    drawing = svg.rpartition("<!-- ")[0]
    return svg if svg == _stamped(drawing, source) else None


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
