"""A slide's heatmap as a figure for a paper, drawn with matplotlib.

The axes count level-0 pixels. Each part of the figure is an artist of its own, with a `gid`.
"""

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import cycle, product
from typing import IO, Any

import cv2
import matplotlib
import matplotlib.style
import numpy as np
import shapely
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, get_font
from matplotlib.legend import Legend
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.patheffects import withStroke
from matplotlib.transforms import ScaledTranslation, Transform
from mpl_toolkits.axes_grid1.anchored_artists import (  # type: ignore[import-untyped]
    AnchoredSizeBar,
)

from patchlight.class_names import named_background
from patchlight.errors import InputError
from patchlight.heatmaps.footer import legible, usual_font_path
from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.lesions import Findings
from patchlight.heatmaps.outlines import number_place
from patchlight.heatmaps.raster import Backdrop, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import BACKGROUND_COLOUR, MOST_NUMBERED, UNSCORED, class_colours
from patchlight.text import same_text
from patchlight.tiling.annotations import area_of
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Box

# The longer side of an exported picture. Shrunk to one column, its text still has 6 points.
PICTURE_INCHES = 5.0
LEAST_DPI = 10
MOST_DPI = 1200
# Outlines are no finer than the pixels of a picture of this size.
OUTLINE_DETAIL_PX = 2000
# A mask has no more detail to give than this many samples along each of its pixels.
_SAMPLES_OF_MASK_PIXEL = 3

# The key lies below the picture. These are in inches.
_BAR_LENGTH = 2.2
_BAR_HEIGHT = 0.1
_GAP = 0.1
_SCALE_BAR_ROW = 0.22
_KEY_IN_ONE_ROW = 4.2
_LETTERS_IN_AN_INCH = 16
_LINE_SPACING = 1.25

# The widths of outlines, in points. Journals print no line that is thinner than the least.
_LINE_WIDTH = 0.8
_LEAST_LINE_WIDTH = 0.25
# Annotations' lines get thinner until they cover no more than this share of what they enclose.
_MOST_COVERED = 0.1

# These are for annotated classes that the model does not have.
_ANNOTATION_COLOURS = ("#d50000", "#7a00cc", "#ff7700", "#8a4b00")
_ANNOTATION_DASHES = ("solid", "dashed", "dotted")
_FILE_STYLE: dict[Any, Any] = {
    "font.size": 10.8,  # The key's text is "small", which makes it 9 points.
    "pdf.fonttype": 42,  # Journals refuse matplotlib's default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "patchlight",  # The same scores give the same file.
    "image.interpolation": "none",  # The file holds the pixels as they were read.
    "image.composite_image": False,  # The tissue and the map stay apart in a drawing program.
}
_NO_DATE: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


@dataclass(frozen=True)
class FigureStyle:
    """What a figure shows, and how.

    Attributes:
        region: The part of the slide, or None for all of its tissue.
        cmap: None for the colours of the slide's page.
    """

    region: Box | None
    cmap: Colormap | None
    dpi: float
    opacity: float

    @classmethod
    def of(
        cls,
        region: str | Sequence[float] | None,
        cmap: str | Colormap | None,
        dpi: float,
        opacity: float,
    ) -> "FigureStyle":
        """From a user's options. Raises InputError for one that cannot be used."""
        if not LEAST_DPI <= dpi <= MOST_DPI:
            raise InputError(
                f"--dpi is {dpi}. Give {LEAST_DPI} to {MOST_DPI}. To see more detail, give a "
                "smaller --region, or use '--to ome-tiff'."
            )
        if not 0 <= opacity <= 1:
            raise InputError(f"--opacity is {opacity:g}. Give a share from 0 to 1.")
        box = None if region is None else _box(region)
        return cls(box, _colour_map(cmap) if isinstance(cmap, str) else cmap, dpi, opacity)


def _box(region: str | Sequence[float]) -> Box:
    try:
        numbers = region.split(",") if isinstance(region, str) else region
        box = Box(*(round(float(number)) for number in numbers))
    except (TypeError, ValueError, OverflowError):
        box = Box(0, 0, 0, 0)
    if min(box.width, box.height) < 1:
        raise InputError(
            f"--region is {region!r}. Give X,Y,W,H: the top-left corner, and a width and a height "
            "above 0, in level-0 pixels, as in --region 2000,1500,800,600."
        )
    return box


def _colour_map(name: str) -> Colormap:
    if name in matplotlib.colormaps:
        return matplotlib.colormaps[name]
    by_lower_case = {known.lower(): known for known in matplotlib.colormaps}
    near = get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f"Did you mean '{by_lower_case[near[0]]}'?" if near else "Try viridis or coolwarm."
    raise InputError(f"--cmap is '{name}', which is no colour map of matplotlib. {hint}")


def window_over(box: Box, longer_side_px: float) -> Window:
    """A window that covers the box, with this many pixels along its longer side."""
    downsample = max(box.width, box.height) / math.ceil(longer_side_px)
    width = math.ceil(round(box.width / downsample, 6))
    height = math.ceil(round(box.height / downsample, 6))
    return Window(box.corner, downsample, (width, height))


def picture_px(axes: Axes, box: Box, dpi: float) -> int:
    """How many pixels the box's longer side needs, to be printed in these axes at `dpi`."""
    width, height = _inches(axes)
    inches_per_px = min(width / box.width, height / box.height)
    return math.ceil(dpi * inches_per_px * max(box.width, box.height))


def draw_figure(
    axes: Axes,
    scores: PatchScores,
    output: str,
    box: Box,
    tissue: Backdrop,
    annotations: Mapping[str, shapely.Geometry],
    style: FigureStyle,
) -> None:
    """Draw an output's heatmap inside the box, with the outline of each annotated class."""
    layer = main_layer(scores, output)
    if style.cmap:
        palette = style.cmap(np.linspace(0, 1, len(layer.palette)), bytes=True)
        layer = replace(layer, palette=palette)
    window = window_over(box, OUTLINE_DETAIL_PX)
    axes.imshow(tissue.pixels, origin="upper", extent=_extent(tissue.window), gid="tissue")
    _draw_map(axes, scores, layer, tissue, style.opacity)

    keyed = _draw_unscored(axes, scores, box)
    if scores.findings:
        keyed += _draw_findings(axes, scores.findings, output, window)
    keyed += _draw_annotations(axes, annotations, _pens(list(annotations), scores), window)

    axes.set(xlim=(box.x, box.x + box.width), ylim=(box.y + box.height, box.y), aspect="equal")
    axes.set(xticks=[], yticks=[])
    axes.grid(visible=False)
    axes.spines[:].set(linewidth=0.5, color="0.5")
    _draw_scale_bar(axes, box, scores.overview.slide_mpp)
    room, height = _inches(axes)
    taken = _draw_colour_bar(axes, layer, min(_BAR_LENGTH, 0.9 * room))
    if keyed:
        is_beside = min(room, height * box.width / box.height) >= _KEY_IN_ONE_ROW
        beside = (_BAR_LENGTH + 3 * _GAP, -_SCALE_BAR_ROW - _GAP)
        _draw_legend(axes, keyed, beside if is_beside else (0, -taken))


def name_figure(axes: Axes, scores: PatchScores, output: str) -> None:
    """Put the slide's name and its predicted value above the picture."""
    what = "predicted" if scores.scale else "probability of"
    title, font = _spelt(f"{scores.slide}: {what} {output} {scores.slide_values()[output]}")
    font.set_size("medium")
    room, _ = _inches(axes)
    lines = textwrap.fill(title, max(16, round(0.9 * room * _LETTERS_IN_AN_INCH)))
    axes.set_title(lines, fontproperties=font, parse_math=False)


@contextmanager
def figure_file(file: IO[bytes], format: str) -> Iterator[Axes]:
    """Yield axes of the printed size, and then save their figure as "pdf" or "svg"."""
    with matplotlib.style.context(["default", _FILE_STYLE]):
        figure = Figure((PICTURE_INCHES, PICTURE_INCHES))
        yield figure.add_axes((0, 0, 1, 1))
        figure.savefig(
            file,
            format=format,
            bbox_inches="tight",
            pad_inches=0.03,
            metadata=_NO_DATE[format],
        )


def _draw_map(
    axes: Axes, scores: PatchScores, layer: Layer, tissue: Backdrop, opacity: float
) -> None:
    """Draw the colours as the PNG blends them with the stain, and nothing where there are none."""
    pixels, window = tissue
    colours = layer.rendered(scores.coords, scores.footprint_px, window)
    is_tissue = scores.tissue.within(window)
    # Plain transparency would turn a dense tumour mustard, and mix the stain into every colour.
    blended = cv2.cvtColor(tint(pixels, colours, is_tissue, opacity), cv2.COLOR_RGB2RGBA)
    is_coloured = is_tissue & (colours[..., 3] > 0)
    blended[~is_coloured] = (255, 255, 255, 0)
    axes.imshow(blended, origin="upper", extent=_extent(window), gid="map")


def _draw_unscored(axes: Axes, scores: PatchScores, box: Box) -> list[Artist]:
    """Hatch the tissue that has no score. Returns the artist, if there is such tissue."""
    mask_px = max(box.width, box.height) / scores.overview.downsample
    window = window_over(box, min(OUTLINE_DETAIL_PX, _SAMPLES_OF_MASK_PIXEL * mask_px))
    mask = scores.unscored_within(window)
    if not mask.any():
        return []
    in_window = area_of(mask).simplify(0.7)
    area = shapely.transform(in_window, lambda xy: xy * window.downsample + window.origin_px)
    patch = PathPatch(
        _path([area]),
        facecolor=(0.75, 0.75, 0.75, 0.7),
        edgecolor="0.3",
        linewidth=0,
        hatch="////",
        label=UNSCORED,
        gid="unscored",
    )
    return [axes.add_artist(patch)]


def _draw_findings(axes: Axes, findings: Findings, output: str, window: Window) -> list[Artist]:
    """Outline an output's lesions and candidates, and number the lesions as lesions.csv does."""
    lesions = [one.outline for one in findings.lesions if one.of_class == output]
    candidates = [one.outline for one in findings.candidates if one.of_class == output]
    pen = {"color": "black", "zorder": 1.5, "path_effects": _halo(_LINE_WIDTH)}
    label = f"predicted {output} lesion"
    keyed = _draw_outlines(axes, lesions, window, "lesions", label, linewidth=_LINE_WIDTH, **pen)
    pen |= {"linewidth": 0.5, "linestyle": (0, (3, 3)), "path_effects": _halo(0.5)}
    keyed += _draw_outlines(axes, candidates, window, "candidates", "candidate", **pen)

    shown = _area(window)
    _, top, _, bottom = shown.bounds
    for number, lesion in enumerate(findings.lesions[:MOST_NUMBERED], 1):
        in_sight = lesion.outline.intersection(shown)
        if lesion.of_class != output or not in_sight.area:
            continue
        x, y = number_place(in_sight)
        has_room_above = y - top > (bottom - top) / 20
        axes.annotate(
            str(number),
            (x, y),
            (0, 1 if has_room_above else -3),
            textcoords="offset points",
            horizontalalignment="center",
            verticalalignment="bottom" if has_room_above else "top",
            fontsize="small",
            bbox={"boxstyle": "round,pad=0.12", "facecolor": "white", "linewidth": 0},
            annotation_clip=False,
            gid=f"lesion-{number}",
        )
    return keyed


def _pens(names: Sequence[str], scores: PatchScores) -> dict[str, dict[str, Any]]:
    """A line for each annotated class. The model's classes have the viewer's colours."""
    of_model = class_colours(() if scores.scale else scores.classes, scores.background)
    known = {same_text(name): colour for name, colour in of_model.items()}
    background = named_background([*names], "diagnosis")
    if background:
        known.setdefault(same_text(background), BACKGROUND_COLOUR)
    taken = {known.get(same_text(name)) for name in names}
    every_pen = product(_ANNOTATION_DASHES, _ANNOTATION_COLOURS)
    spare = cycle(pen for pen in every_pen if pen[0] != "solid" or pen[1] not in taken)
    pens = {}
    for name in names:
        if same_text(name) in known:
            dashes, colour = "solid", known[same_text(name)]
        else:
            dashes, colour = next(spare)
        pens[name] = {"color": colour, "linestyle": dashes}
    return pens


def _draw_annotations(
    axes: Axes,
    annotations: Mapping[str, shapely.Geometry],
    pens: Mapping[str, dict[str, Any]],
    window: Window,
) -> list[Artist]:
    """Outline each class on its own side of the border, so that none hides its neighbour's line."""
    shown = _area(window)
    in_sight = {name: shape.intersection(shown).buffer(0) for name, shape in annotations.items()}
    left, top, right, bottom = shown.bounds
    width, height = _inches(axes)
    points_per_px = 72 * min(width / (right - left), height / (bottom - top))

    keyed: list[Artist] = []
    for number, (name, shape) in enumerate(annotations.items(), 1):
        area = in_sight[name]
        if area.is_empty:
            continue
        fitting = _MOST_COVERED * points_per_px * area.area / area.length
        visible = min(max(fitting, _LEAST_LINE_WIDTH), _LINE_WIDTH)
        # The outer half of the line is clipped away.
        pen = pens[name] | {"linewidth": 2 * visible}
        if visible == _LINE_WIDTH:
            pen["path_effects"] = _halo(2 * visible)
        label = f"annotated {name}".strip()
        for artist in _draw_outlines(axes, [shape], window, f"annotations-{number}", label, **pen):
            artist.set_clip_path(_path([area.simplify(window.downsample / 4)]), axes.transData)
            keyed.append(artist)
    return keyed


def _halo(line_width: float) -> list[withStroke]:
    """A white rim, since a dark line alone is lost on dense tissue."""
    return [withStroke(linewidth=line_width + 0.6, foreground="white")]


def _draw_outlines(
    axes: Axes,
    shapes: Sequence[shapely.Geometry],
    window: Window,
    gid: str,
    label: str,
    **pen: Any,
) -> list[Artist]:
    """Outline the shapes as one artist. Returns it, if any of them shows in the window."""
    left, right, bottom, top = _extent(window)
    # The margin keeps the cut edges out of sight.
    margin = max(right - left, bottom - top) / 20
    shown = _area(window)
    near = shapely.intersection(np.array(shapes, object), shown.buffer(margin))
    if not shapely.intersects(shapely.get_rings(shapely.get_parts(near)), shown).any():
        return []
    patch = PathPatch(
        _path(shapely.simplify(near, window.downsample / 4)),
        fill=False,
        joinstyle="round",
        label=label,
        gid=gid,
        **pen,
    )
    return [axes.add_artist(patch)]


def _path(areas: Sequence[shapely.Geometry]) -> Path:
    """One path of all rings. Holes run the other way round, so that they are not filled."""
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(areas)))
    return Path.make_compound_path(*(Path(ring.coords, closed=True) for ring in rings))


def _draw_scale_bar(axes: Axes, box: Box, slide_mpp: float | None) -> None:
    """Draw a bar below the picture: a round length in microns or, with no scale, in pixels."""
    per_px = slide_mpp or 1
    longest = min(max(box.width, box.height) / 4, box.width * 0.7) * per_px
    power = 10 ** math.floor(math.log10(longest))
    length = max(step * power for step in (1, 2, 5) if step * power <= longest * (1 + 1e-9))
    if not slide_mpp:
        label = f"{length:g} px"
    elif length >= 1000:
        label = f"{length / 1000:g} mm"
    else:
        label = f"{length:g} µm"
    bar = AnchoredSizeBar(
        axes.transData,
        length / per_px,
        label,
        "upper right",
        pad=0,
        borderpad=0,
        sep=3,
        frameon=False,
        bbox_to_anchor=(1, 0),
        bbox_transform=axes.transAxes
        + ScaledTranslation(0, -_GAP / 2, axes.figure.dpi_scale_trans),
        fontproperties=FontProperties(size="small"),
    )
    (line,) = bar.size_bar.get_children()
    line.set(linewidth=2)
    bar.set_gid("scale-bar")
    axes.add_artist(bar).set_clip_on(False)


def _draw_colour_bar(axes: Axes, layer: Layer, inches: float) -> float:
    """Draw the colours below the scale bar. Returns the inches taken below the picture."""
    place = (0, -_SCALE_BAR_ROW - _GAP - _BAR_HEIGHT, inches, _BAR_HEIGHT)
    strip = axes.inset_axes(place, transform=_in_inches(axes), gid="colour-bar")
    strip.imshow(layer.legend(), extent=(0, 1, 0, 1), aspect="auto")
    strip.spines[:].set(linewidth=0.5, color="0.5")
    strip.grid(visible=False)
    strip.set_yticks([])
    # An end such as "+31 higher risk" has its words below its number.
    ticks = [re.sub(r"(?<=\d) ", "\n", tick, count=1) for tick in layer.ticks]
    strip.set_xticks(np.linspace(0, 1, len(ticks)), ticks, fontsize="small", parse_math=False)
    strip.tick_params(length=2, width=0.5, pad=2)
    first, *_, last = strip.get_xticklabels()
    first.set_horizontalalignment("left")
    last.set_horizontalalignment("right")

    # What follows a colon or a unit is an explanation, which in a paper the caption gives.
    name, _, _ = layer.title.partition(": ")
    unit, _, _ = layer.unit.partition(" (")
    label, font = _spelt(f"{name} [{unit}]" if unit else name)
    lines = textwrap.wrap(label, max(16, round(inches * _LETTERS_IN_AN_INCH)))
    strip.set_xlabel("\n".join(lines), fontproperties=font, labelpad=2, parse_math=False)
    rows = len(lines) + max(tick.count("\n") + 1 for tick in ticks)
    text_inches = rows * _LINE_SPACING * font.get_size_in_points() / 72
    return _SCALE_BAR_ROW + 2 * _GAP + _BAR_HEIGHT + text_inches


def _draw_legend(axes: Axes, artists: list[Artist], corner: tuple[float, float]) -> None:
    """Name the artists, in a legend whose top-left corner is given in inches."""
    legend = Legend(
        axes,
        artists,
        [""] * len(artists),
        loc="upper left",
        bbox_to_anchor=corner,
        bbox_transform=_in_inches(axes),
        fontsize="small",
        frameon=False,
        borderpad=0,
        borderaxespad=0,
        labelspacing=0.3,
        handlelength=1.4,
    )
    for text, artist in zip(legend.get_texts(), artists, strict=True):
        label, font = _spelt(str(artist.get_label()))
        text.set(text=textwrap.fill(label, 40), fontproperties=font, parse_math=False)
    legend.set_gid("legend")
    for handle in legend.get_patches():
        if not handle.get_fill():  # A thin line would not show its colour.
            handle.set_linewidth(_LINE_WIDTH)
    # As an artist, and not as the axes' one legend, it stays when a user adds their own.
    axes.add_artist(legend).set_clip_on(False)


def _spelt(text: str) -> tuple[str, FontProperties]:
    """A user's text on one line, and a small font that has its letters."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    spelt, font = legible(printable, 10)
    family = None if font.path == usual_font_path() else [get_font(font.path).family_name]
    return spelt, FontProperties(family=family, size="small")


def _extent(window: Window) -> tuple[float, float, float, float]:
    """The window's left, right, bottom and top in level-0 pixels."""
    left, top = window.origin_px
    width, height = window.size_px
    return left, left + width * window.downsample, top + height * window.downsample, top


def _area(window: Window) -> shapely.Polygon:
    left, right, bottom, top = _extent(window)
    return shapely.box(left, top, right, bottom)


def _inches(axes: Axes) -> tuple[float, float]:
    """The width and height that the axes may fill."""
    place = axes.get_position(original=True).transformed(axes.figure.transSubfigure)
    return place.width / axes.figure.dpi, place.height / axes.figure.dpi


def _in_inches(axes: Axes) -> Transform:
    """Inches from the picture's lower left corner, so the key fits a slide of any shape."""
    return axes.figure.dpi_scale_trans + ScaledTranslation(0, 0, axes.transAxes)  # type: ignore[arg-type]
