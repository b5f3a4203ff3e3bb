"""A slide's heatmap as a PNG, with its findings, legend and scale bar."""

import json
from pathlib import Path

import cv2
import numpy as np
import shapely
from PIL import Image, ImageDraw

from patchlight.heatmaps.blending import blended
from patchlight.heatmaps.footer import Footer, font
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.outlines import number_place
from patchlight.heatmaps.png import write_png
from patchlight.heatmaps.raster import Backdrop, hatched
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import MOST_NUMBERED, UNSCORED, OverlayStyle
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

_OUTLINE = (10, 30, 15)
_WHITE = (255, 255, 255)


def write_overlay(scores: PatchScores, backdrop: Backdrop, path: Path, style: OverlayStyle) -> None:
    layer = main_layer(scores)
    bare, window = backdrop
    picture = blended(scores, layer, backdrop, style.opacity)
    notes = []
    if scores.findings:
        _outline_lesions(picture, scores.findings.lesions, window)
        notes = [scores.findings.describe(), scores.findings.describe_risk()]
    if style.side_by_side:
        gap = np.full((len(bare), max(4, bare.shape[1] // 100), 3), 255, np.uint8)
        picture = np.hstack([bare, gap, picture])

    footer = Footer(
        picture.shape[1],
        mpp=scores.overview.mpp * window.downsample / scores.overview.downsample,
        caption=_caption(scores),
        notes=notes,
        cautions=scores.summary.short_cautions,
    )
    title = f"{layer.title} ({layer.unit})" if layer.unit else layer.title
    footer.colour_bar(title, Image.fromarray(layer.legend()), layer.ticks)
    if scores.unscored.any():
        footer.swatch(UNSCORED, _hatching(footer.canvas.width // 4, window))

    texts = {
        "model_id": scores.model_id,
        "origin_px": json.dumps(window.origin_px),
        "downsample": json.dumps(window.downsample),
    }
    write_png(picture, np.asarray(footer.canvas), texts, path)


def _caption(scores: PatchScores) -> str:
    """The slide's name and prediction, with the same figures as on its page."""
    name = scores.drawn_class
    value = scores.slide_values()[name]
    if scores.scale:
        return f"{scores.slide}: predicted {name} {value}"
    facts = scores.summary.facts
    chances = facts.get("Probability", f"{name} {value}")
    rule = facts.get("Rule", "")
    return f"{scores.slide}: predicted {scores.predicted_class}. Probability: {chances}. {rule}"


def _hatching(side_px: int, window: Window) -> Image.Image:
    """A square that looks like tissue which was not scored."""
    tissue = np.full((side_px, side_px, 3), 180, np.uint8)
    return Image.fromarray(hatched(tissue, np.ones((side_px, side_px), bool), window))


def _outline_lesions(picture: Pixels, lesions: list[Lesion], window: Window) -> None:
    """Draw outlines, and numbers by which even a lesion of a few pixels can be found."""
    unit = max(1, round(max(window.size_px) / 800))
    outlines = shapely.transform(
        [lesion.outline for lesion in lesions],
        lambda points: (points - window.origin_px) / window.downsample - 0.5,
    )
    rings = shapely.get_rings(shapely.get_parts(outlines))
    lines = [np.rint(shapely.get_coordinates(ring)).astype(np.int32) for ring in rings]
    # A dark line alone is lost on dense tissue, and a light one on pale tissue.
    for colour, thickness in ((_WHITE, 1 + 2 * unit), (_OUTLINE, unit)):
        cv2.polylines(picture, lines, True, colour, thickness, cv2.LINE_AA)

    size = 8 + 10 * unit
    for number, outline in enumerate(outlines[:MOST_NUMBERED], 1):
        above = np.subtract(number_place(outline), (0, 0.8 * size))
        position = np.minimum(above, np.subtract(window.size_px, size))
        x, y = np.maximum(position, 0.7 * size).round().astype(int).tolist()
        _write_number(picture, number, (x, y), size, rim_px=unit + 1)


def _write_number(
    picture: Pixels, number: int, centre: tuple[int, int], size_px: int, rim_px: int
) -> None:
    x, y = centre
    left = max(x - size_px, 0)
    top = max(y - size_px, 0)
    around = np.s_[top : y + size_px, left : x + size_px]
    piece = Image.fromarray(picture[around])
    ImageDraw.Draw(piece).text(
        (x - left, y - top),
        str(number),
        fill=_OUTLINE,
        font=font(size_px),
        anchor="mm",
        stroke_width=rim_px,
        stroke_fill=_WHITE,
    )
    picture[around] = np.asarray(piece)
