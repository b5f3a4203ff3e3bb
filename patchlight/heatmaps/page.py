"""A slide's page: one HTML file that needs no network and names no file."""

import base64
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from isal import isal_zlib
from numpy.typing import NDArray

from patchlight.heatmaps.close_ups import close_ups, patch_pictures, support, top_sections
from patchlight.heatmaps.html import data_url, jpeg_bytes, mask_url, templates
from patchlight.heatmaps.layers import Layer, layers
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.outlines import number_place
from patchlight.heatmaps.raster import Backdrop
from patchlight.heatmaps.records import in_words
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import OPACITY, UNSCORED
from patchlight.tiling.overview import Window
from patchlight.tiling.slide import Slide

# The patches that are shown for a class and against it, and the limit for all classes together.
PATCHES_A_SIDE = 8
MOST_PICTURES = 48
# The page's size would otherwise grow with the classes. The likeliest are kept.
MOST_CLASSES = 8
# The findings' pictures share this many pixels, which keeps a page small enough to be mailed.
CLOSE_UP_PIXELS = 8_000_000
# JPEG qualities. Nuclei are read at full detail, and a reduced slide only shows the way.
FULL_DETAIL_QUALITY = 80
REDUCED_QUALITY = 72
_KEPT_FLOAT_BITS = np.uint32(0xFFFFF000)
_HALF_OF_DROPPED_BITS = np.uint32(0x800)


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
    """The values with which slide.html is rendered. Its scripts are given the entry `data`.

    Args:
        scores: The slide's patch scores.
        slide: The open slide, without which patches and findings have no pictures in the page.
        backdrop: A sharper picture of the slide than the stored overview.
        picture_url: Gives a patch's picture on a server. Without it, pictures are in the page.
        close_up_pixels: The budget of pixels for pictures of the findings.
        overview_url: The address of the stored overview, if that is not to be in the page.
        **more_data: Further entries of `data`.
    """
    overview = scores.overview
    has_full_detail = False
    if slide is None or backdrop is None:  # An enlarged overview would only make the file larger.
        backdrop = Backdrop(overview.pixels, Window.of(overview))
        overview_url = overview_url or data_url(overview.jpeg)
    else:
        has_full_detail = backdrop.window.downsample <= 1
        quality = FULL_DETAIL_QUALITY if has_full_detail else REDUCED_QUALITY
        overview_url = data_url(jpeg_bytes(backdrop.pixels, quality))

    arrays = _Arrays()
    classes = []
    top_patches: set[int] = set()
    shown = list(scores.slide_values())[:MOST_CLASSES] if scores.has_map else []
    for name in shown:
        top = top_sections(scores, name, min(PATCHES_A_SIDE, MOST_PICTURES // (2 * len(shown))))
        top_patches.update(*top.values())
        classes.append(
            {
                "name": name,
                "top": [{"heading": text, "patches": patches} for text, patches in top.items()],
                "layers": [arrays.layer(layer) for layer in layers(scores, name)],
            }
        )
    if picture_url:
        pictures = {patch: picture_url(patch) for patch in sorted(top_patches)}
    elif has_full_detail:  # The page then cuts its patches from its picture of the slide.
        pictures = {}
    else:
        pictures = _embedded_pictures(scores, slide, sorted(top_patches))

    sharp = close_ups(scores, slide, backdrop.window.downsample, close_up_pixels)
    listed = scores.findings.listed if scores.findings else []
    findings = [_finding_data(one, zoom) for one, zoom in zip(listed, sharp.zooms, strict=True)]
    lesion_count = len(scores.findings.lesions) if scores.findings else 0
    has_unscored = scores.has_map and scores.unscored.any()

    data = {
        "slide": scores.slide,
        "modelId": scores.model_id,
        "call": scores.summary.prediction or None,
        "outputs": scores.classes,
        "classes": classes,
        "x": arrays.add(scores.coords[:, 0].astype("<i4")),
        "y": arrays.add(scores.coords[:, 1].astype("<i4")),
        "arrays": arrays.packed,
        "footprint": scores.footprint_px,
        "cell": scores.cells.side_px,
        "corner": overview.qupath_corner,
        "mpp": overview.slide_mpp,
        "overview": _placement(backdrop.window),
        "tissue": _placement(Window.of(overview)) | {"url": mask_url(scores.tissue.mask)},
        "unscored": mask_url(scores.unscored) if has_unscored else None,
        "lesions": findings[:lesion_count],
        "candidates": findings[lesion_count:],
        "closeUps": [asdict(picture) for picture in sharp.pictures],
        "pictures": pictures,
        "hasFullDetail": has_full_detail,
    }
    return {
        "title": scores.slide,
        "scores": scores,
        "support": support(scores),
        "in_words": in_words,
        "overview_url": overview_url,
        "opacity": OPACITY,
        "unscored_name": UNSCORED,
        "data": data | more_data,
    }


def _finding_data(finding: Lesion, zoom: float | None) -> dict[str, Any]:
    return {
        "name": finding.of_class,
        "peak": finding.peak_px,
        "polygons": polygons_of(finding.outline),
        "numberPlace": [round(value) for value in number_place(finding.outline)],
        "zoom": zoom,
    }


def polygons_of(shape: shapely.Geometry) -> list[list[list[list[int]]]]:
    """An area as the coordinates of a GeoJSON MultiPolygon, rounded to pixels."""
    polygons = []
    for part in shapely.get_parts(shape):
        if part.area:
            rings = shapely.get_rings(part)
            polygons.append([np.rint(ring.coords)[:, :2].astype(int).tolist() for ring in rings])
    return polygons


def _placement(window: Window) -> dict[str, Any]:
    size = [side * window.downsample for side in window.size_px]
    return {"origin": window.origin_px, "size": size, "downsample": window.downsample}


class _Arrays:
    """The page's per-patch arrays, each stored once. `unpack` in slide.js reads them."""

    def __init__(self) -> None:
        self.packed: list[dict[str, str]] = []

    def add(self, array: NDArray) -> int:
        """Store an array, and return its index."""
        # The first bytes of all numbers come first, then the second bytes, which compresses better.
        planes = array.view(np.uint8).reshape(len(array), array.itemsize).T.tobytes()
        text = base64.b64encode(isal_zlib.compress(planes)).decode()
        entry = {"type": array.dtype.name, "data": text}
        if entry not in self.packed:
            self.packed.append(entry)
        return self.packed.index(entry)

    def layer(self, layer: Layer) -> dict[str, Any]:
        return {
            "kind": layer.kind,
            "title": layer.title,
            "isSigned": layer.is_signed,
            "unit": layer.unit,
            "ticks": layer.ticks,
            "cutoffs": [float(f"{value:.2g}") for value in layer.cutoffs],
            "values": self.add(np.rint(layer.values * 255).astype(np.uint8)),
            "raw": self.add(_rounded(layer.raw)),
            "colours": self.add(layer.palette.ravel()),
        }


def _rounded(values: NDArray) -> NDArray[np.float32]:
    """Round to a little more than the three digits that are shown, which halves the file."""
    bits = values.astype("<f4").view("<u4")
    return ((bits + _HALF_OF_DROPPED_BITS) & _KEPT_FLOAT_BITS).view("<f4")


def _embedded_pictures(
    scores: PatchScores, slide: Slide | None, patches: list[int]
) -> dict[int, str]:
    if slide is None or not patches:
        return {}
    pictures = patch_pictures(scores, slide, patches)
    return {
        patch: data_url(jpeg_bytes(picture, FULL_DETAIL_QUALITY)) for patch, picture in pictures
    }
