"""The PNG overlay."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from isal import isal_zlib
from PIL import Image, ImageDraw, PngImagePlugin

from patchlight.errors import InputError
from patchlight.heatmaps.footer import Footer, font
from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.paint import OPACITY, Backdrop, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

SMALLEST_PX, LARGEST_PX = 100, 8000
MOST_NUMBERED = 10
_PNG_SIGNATURE, _PNG_RGB, _PNG_LESS_ROW_ABOVE = b"\x89PNG\r\n\x1a\n", bytes([8, 2, 0, 0, 0]), 2
_OUTLINE = (10, 30, 15)
_LEGEND_TISSUE = (228, 190, 215)


@dataclass(frozen=True)
class OverlayStyle:
    """How the PNG looks: the slide's longer side, and whether the bare slide is on its left."""

    size_px: int = 2000
    opacity: float = OPACITY
    side_by_side: bool = False

    def __post_init__(self) -> None:
        if not SMALLEST_PX <= self.size_px <= LARGEST_PX:
            raise InputError(
                f"--size is {self.size_px}. Give {SMALLEST_PX} to {LARGEST_PX} pixels, or use "
                "'--to ome-tiff' for a larger picture."
            )
        if not 0 <= self.opacity <= 1:
            raise InputError(f"--opacity is {self.opacity:g}. Give a share from 0 to 1.")


def write_overlay(scores: PatchScores, backdrop: Backdrop, path: Path, style: OverlayStyle) -> None:
    layer = main_layer(scores)
    bare, window = backdrop
    painted = layer.painted(scores.coords, scores.footprint_px, window)
    picture = Image.fromarray(tint(bare, painted, scores.tissue.within(window), style.opacity))
    if findings := scores.findings:
        _mark_lesions(picture, findings.lesions, window)
    if style.side_by_side:
        gap = np.full((len(bare), max(4, picture.width // 100), 3), 255, np.uint8)
        picture = Image.fromarray(np.hstack([bare, gap, np.asarray(picture)]))

    name = scores.drawn_class
    value = scores.slide_values()[name]
    caption = (
        f"predicted {name} {value}" if scores.scale else f"slide probability of {name} {value}"
    )
    footer = Footer(
        picture,
        mpp=scores.overview.mpp * window.downsample / scores.overview.downsample,
        caption=f"{scores.slide}: {caption}",
        notes=[findings.describe(), findings.describe_risk()] if findings else [],
        cautions=scores.summary.short_cautions,
    )
    footer.colour_bar(layer.title, _legend(layer, style.opacity), layer.ticks)

    place = {"origin_px": json.dumps(window.origin_px), "downsample": json.dumps(window.downsample)}
    _write_png(np.asarray(footer.canvas), {"model_id": scores.model_id, **place}, path)


def _write_png(pixels: Pixels, texts: dict[str, str], path: Path) -> None:
    """ISA-L compresses tissue in a quarter of the time that OpenCV and Pillow take with zlib."""
    rows = pixels.reshape(len(pixels), -1)
    filtered = np.full((len(rows), 1 + rows.shape[1]), _PNG_LESS_ROW_ABOVE, np.uint8)
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    chunks = [
        (b"IHDR", struct.pack(">II", pixels.shape[1], len(pixels)) + _PNG_RGB),
        *((b"tEXt", f"{key}\0{text}".encode("latin-1")) for key, text in texts.items()),
        (b"IDAT", isal_zlib.compress(filtered.data, 1)),
        (b"IEND", b""),
    ]
    with path.open("wb") as file:
        file.write(_PNG_SIGNATURE)
        for kind, data in chunks:
            PngImagePlugin.putchunk(file, kind, data)


def _mark_lesions(picture: Image.Image, lesions: list[Lesion], window: Window) -> None:
    """Outlines, and numbers by which a lesion of a few pixels is found in the whole slide."""
    draw, unit = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 800))
    outlines = shapely.transform(
        [lesion.outline for lesion in lesions],
        lambda points: (points - window.origin_px) / window.downsample - 0.5,
    )
    rings = [
        np.rint(ring.coords).ravel().tolist()
        for ring in shapely.get_rings(shapely.get_parts(outlines))
    ]
    # A dark line alone is lost on dense tissue, and a light one on pale tissue.
    for colour, width in (("white", 2 + 2 * unit), (_OUTLINE, 2 * unit)):
        for ring in rings:
            draw.line(ring, colour, width, joint="curve")
    size = 8 + 10 * unit
    for number, outline in enumerate(outlines[:MOST_NUMBERED], 1):
        corners = shapely.get_coordinates(outline)
        above = corners[corners[:, 1].argmin()] - (0, 0.8 * size)
        x, y = np.maximum(np.minimum(above, np.subtract(picture.size, size)), 0.7 * size).tolist()
        halo: dict[str, Any] = {"stroke_width": unit + 1, "stroke_fill": "white"}
        draw.text((x, y), str(number), _OUTLINE, font(size), "mm", **halo)


def _legend(layer: Layer, opacity: float) -> Image.Image:
    """The colours as they look on a pale stain."""
    tissue = np.full((1, 256, 3), _LEGEND_TISSUE, np.uint8)
    values = np.linspace(0, 1, 256)[None]
    return Image.fromarray(tint(tissue, layer.colours(values), np.ones((1, 256), bool), opacity))
