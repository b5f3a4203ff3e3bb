"""A slide's page: one HTML file that needs no network and names no file."""

import base64
import zlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image

from patchlight.heatmaps.close_ups import close_ups, patch_pictures, support, top_sections
from patchlight.heatmaps.html import data_url, jpeg_bytes, mask_url, templates
from patchlight.heatmaps.layers import Layer, layers
from patchlight.heatmaps.paint import OPACITY, Backdrop
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.summary import in_words
from patchlight.tiling.overview import Window
from patchlight.tiling.slide import Slide

PATCHES_A_SIDE = 8
MOST_PICTURES = 48
# The page's size would otherwise grow with the classes. The likeliest are kept.
MOST_CLASSES = 8
# What the findings' pictures share, which keeps a page small enough to be mailed.
CLOSE_UP_PIXELS = 8_000_000
_KEPT_FLOAT_BITS = np.uint32(0xFFFFF000)


def write_page(scores: PatchScores, slide: Slide | None, backdrop: Backdrop, path: Path) -> None:
    path.write_text(render_page(scores, slide, backdrop), encoding="utf-8")


def shows_reviews(path: Path) -> bool:
    return b'<section id="readers"' in path.read_bytes()


def render_page(scores: PatchScores, slide: Slide | None, backdrop: Backdrop | None = None) -> str:
    template = templates(__package__).get_template("viewer.html")
    values = page_values(scores, slide, backdrop, close_up_pixels=CLOSE_UP_PIXELS)
    return template.render(values, script="lone_page", also=" file: 'self'")


def page_values(
    scores: PatchScores,
    slide: Slide | None,
    backdrop: Backdrop | None = None,
    picture_url: Callable[[int], str] | None = None,
    close_up_pixels: int = 0,
    overview_url: str = "",
    **more_data: Any,
) -> dict[str, Any]:
    """What slide.html is rendered with. Its scripts are given `data`, with `more_data` in it.

    The patches' pictures are inside the page, unless a server has a `picture_url` for each.
    So are the findings', if they are given `close_up_pixels` to share. So is the overview, unless
    it has an `overview_url`.
    """
    overview, findings = scores.overview, scores.findings
    if slide is None or backdrop is None:  # An enlarged overview would only make the file larger.
        backdrop = Backdrop(overview.pixels, Window.of(overview))
    shown, arrays = list(scores.slide_values())[: MOST_CLASSES * scores.has_map], _Arrays()
    most = min(PATCHES_A_SIDE, MOST_PICTURES // (2 * len(shown) or 1))
    sharp = close_ups(scores, slide, backdrop.window.downsample, close_up_pixels)
    top = {name: top_sections(scores, name, most) for name in shown}
    pictured = sorted(
        {patch for sides in top.values() for side in sides.values() for patch in side}
    )
    lesion_count = len(findings.lesions) if findings else 0
    found = [
        {"name": f.of_class, "peak": f.peak_px, "polygons": polygons_of(f.outline), "zoom": zoom}
        for f, zoom in zip(
            findings.lesions + findings.candidates if findings else [], sharp.zooms, strict=True
        )
    ]
    data = {
        "slide": scores.slide,
        "modelId": scores.model_id,
        "call": scores.summary.call or None,
        "outputs": scores.classes,
        "classes": [
            {
                "name": name,
                "top": [{"heading": text, "patches": side} for text, side in top[name].items()],
                "layers": [arrays.layer(layer) for layer in layers(scores, name)],
            }
            for name in shown
        ],
        "x": arrays.add(scores.coords[:, 0].astype("<i4")),
        "y": arrays.add(scores.coords[:, 1].astype("<i4")),
        "arrays": arrays.packed,
        "footprint": scores.footprint_px,
        "corner": overview.qupath_corner,
        "mpp": overview.slide_mpp,
        "overview": _placed(backdrop.window),
        "tissue": _placed(Window.of(overview)) | {"url": mask_url(scores.tissue.mask)},
        "lesions": found[:lesion_count],
        "candidates": found[lesion_count:],
        "closeUps": list(map(asdict, sharp.pictures)),
        "pictures": {p: picture_url(p) for p in pictured}
        if picture_url
        else _pictures(scores, slide, pictured),
    }
    return {
        "title": scores.slide,
        "scores": scores,
        "support": support(scores),
        "in_words": in_words,
        "overview_url": overview_url or data_url(jpeg_bytes(Image.fromarray(backdrop.pixels))),
        "opacity": OPACITY,
        "data": data | more_data,
    }


def polygons_of(shape: shapely.Geometry) -> list[list[list[list[int]]]]:
    """An area as the coordinates of a GeoJSON MultiPolygon, in whole pixels."""
    return [
        [np.rint(ring.coords)[:, :2].astype(int).tolist() for ring in shapely.get_rings(part)]
        for part in shapely.get_parts(shape)
        if part.area
    ]


def _placed(window: Window) -> dict[str, Any]:
    size = [side * window.downsample for side in window.size_px]
    return {"origin": window.origin_px, "size": size, "downsample": window.downsample}


class _Arrays:
    """Per-patch arrays, each stored once, compressed, with like bytes together."""

    def __init__(self) -> None:
        self.packed: list[dict[str, str]] = []

    def add(self, array: NDArray) -> int:
        planes = array.view(np.uint8).reshape(len(array), array.itemsize).T.tobytes()
        entry = {"type": array.dtype.name, "data": base64.b64encode(zlib.compress(planes)).decode()}
        if entry not in self.packed:
            self.packed.append(entry)
        return self.packed.index(entry)

    def layer(self, layer: Layer) -> dict[str, Any]:
        return {
            "kind": layer.kind,
            "title": layer.title,
            "isSigned": layer.is_signed,
            "ticks": layer.ticks,
            "cutoffs": [float(f"{value:.2g}") for value in layer.cutoffs],
            "values": self.add(np.rint(layer.values * 255).astype(np.uint8)),
            "raw": self.add(_rounded(layer.raw)),
            "colours": self.add(layer.palette.ravel()),
        }


def _rounded(values: NDArray) -> NDArray[np.float32]:
    """To a little more than the three digits that are shown, which halves the file."""
    return ((values.astype("<f4").view("<u4") + np.uint32(0x800)) & _KEPT_FLOAT_BITS).view("<f4")


def _pictures(scores: PatchScores, slide: Slide | None, wanted: list[int]) -> dict[int, str]:
    if slide is None or not wanted:
        return {}
    return {
        p: data_url(jpeg_bytes(picture)) for p, picture in patch_pictures(scores, slide, wanted)
    }
