"""A slide's heatmap as a PNG, with its findings, legend and scale bar."""

import json
import struct
from pathlib import Path

import numpy as np
import shapely
from isal import isal_zlib
from PIL import Image, ImageDraw, PngImagePlugin

from patchlight.heatmaps.footer import Footer, font
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.outlines import number_place
from patchlight.heatmaps.raster import Backdrop, hatched, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import MOST_NUMBERED, UNSCORED, OverlayStyle
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

_OUTLINE = (10, 30, 15)
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The end of the header: 8 bits, RGB, deflate, the standard filters, and no interlacing.
_PNG_RGB = bytes([8, 2, 0, 0, 0])
# The filter that stores each row as its difference from the row above.
_PNG_FILTER_UP = 2


def write_overlay(scores: PatchScores, backdrop: Backdrop, path: Path, style: OverlayStyle) -> None:
    layer = main_layer(scores)
    bare, window = backdrop
    colours = layer.rendered(scores.coords, scores.footprint_px, window)
    pixels = tint(bare, colours, scores.tissue.within(window), style.opacity)
    unscored = scores.unscored_within(window)
    picture = Image.fromarray(hatched(pixels, unscored, window))
    notes = []
    if scores.findings:
        _outline_lesions(picture, scores.findings.lesions, window)
        notes = [scores.findings.describe(), scores.findings.describe_risk()]
    if style.side_by_side:
        gap = np.full((len(bare), max(4, picture.width // 100), 3), 255, np.uint8)
        picture = Image.fromarray(np.hstack([bare, gap, np.asarray(picture)]))

    footer = Footer(
        picture,
        mpp=scores.overview.mpp * window.downsample / scores.overview.downsample,
        caption=_caption(scores),
        notes=notes,
        cautions=scores.summary.short_cautions,
    )
    title = f"{layer.title} ({layer.unit})" if layer.unit else layer.title
    footer.colour_bar(title, Image.fromarray(layer.legend()), layer.ticks)
    if unscored.any():
        footer.swatch(UNSCORED, _hatching(footer.canvas.width // 4, window))

    texts = {
        "model_id": scores.model_id,
        "origin_px": json.dumps(window.origin_px),
        "downsample": json.dumps(window.downsample),
    }
    _write_png(np.asarray(footer.canvas), texts, path)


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


def _outline_lesions(picture: Image.Image, lesions: list[Lesion], window: Window) -> None:
    """Draw outlines, and numbers by which even a lesion of a few pixels can be found."""
    draw = ImageDraw.Draw(picture)
    unit = max(1, round(max(picture.size) / 800))
    outlines = shapely.transform(
        [lesion.outline for lesion in lesions],
        lambda points: (points - window.origin_px) / window.downsample - 0.5,
    )
    rings = shapely.get_rings(shapely.get_parts(outlines))
    lines = [np.rint(ring.coords).ravel().tolist() for ring in rings]
    # A dark line alone is lost on dense tissue, and a light one on pale tissue.
    for line in lines:
        draw.line(line, "white", 2 + 2 * unit, joint="curve")
    for line in lines:
        draw.line(line, _OUTLINE, 1 + unit, joint="curve")

    size = 8 + 10 * unit
    for number, outline in enumerate(outlines[:MOST_NUMBERED], 1):
        above = np.subtract(number_place(outline), (0, 0.8 * size))
        position = np.minimum(above, np.subtract(picture.size, size))
        x, y = np.maximum(position, 0.7 * size).tolist()
        draw.text(
            (x, y),
            str(number),
            fill=_OUTLINE,
            font=font(size),
            anchor="mm",
            stroke_width=unit + 1,
            stroke_fill="white",
        )


def _write_png(pixels: Pixels, texts: dict[str, str], path: Path) -> None:
    """Write RGB pixels and text chunks as a PNG."""
    # No imaging library compresses with ISA-L, which is why this is written out. On a TCGA slide of
    # 2000 x 1606 pixels it took 19 ms of CPU time for 5.4 MB. At fast settings, imagecodecs took
    # 84 ms for 5.4 MB, OpenCV 95 ms for 5.5 MB, and Pillow 172 ms for 5.1 MB.
    height, width, _ = pixels.shape
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _PNG_FILTER_UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    with path.open("wb") as file:
        file.write(_PNG_SIGNATURE)
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">II", width, height) + _PNG_RGB)
        for key, text in texts.items():
            PngImagePlugin.putchunk(file, b"tEXt", f"{key}\0{text}".encode("latin-1"))
        PngImagePlugin.putchunk(file, b"IDAT", isal_zlib.compress(filtered.data, 1))
        PngImagePlugin.putchunk(file, b"IEND", b"")
