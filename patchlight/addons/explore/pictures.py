"""Small pictures of slides and patches, as data URLs for a page."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.addons.explore.collection import SlideCollection
from patchlight.addons.explore.records import Patch
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile
from patchlight.features.feature_set import FeatureSet
from patchlight.features.slide_files import Namesake, open_slide, why_no_pixels
from patchlight.features.stored import Layout
from patchlight.heatmaps.html import data_url, jpeg_bytes
from patchlight.heatmaps.raster import slide_backdrop
from patchlight.text import count, listing
from patchlight.tiling.overview import Overview, Window

PATCH_PX = 224
QUALITY = 80
# A patch that has fewer pixels than this in the stored overview shows no tissue there.
FEWEST_OVERVIEW_PX = 48


@dataclass(frozen=True)
class Thumbnail:
    """A slide's picture and where it lies. `types` is a grey PNG of its types' numbers, or 0."""

    url: str
    window: Window
    footprint_px: int | None
    types: str | None

    def box(self, patch: Patch) -> tuple[float, ...]:
        """Return a patch's left, top, width and height, in percent of the picture."""
        left, top = np.subtract((patch.x, patch.y), self.window.origin_px)
        side = self.footprint_px or 0
        width, height = self.window.size_px
        box = np.array([left, top, side, side])
        percent = 100 * box / self.window.downsample / [width, height, width, height]
        return tuple(percent.round(2).tolist())


def layout_of(features: FeatureSet, slide: str) -> Layout | None:
    file = features.files[slide]
    with suppress(SlideError):
        return None if file.why_no_layout else file.layout()
    return None


def patch_at(features: FeatureSet, slide: str, row: int) -> Patch | None:
    layout = layout_of(features, slide)
    if layout is None:
        return None
    x, y = layout.coords[row].tolist()
    return Patch(slide=slide, x=x, y=y)


def has_slide_file(features: FeatureSet, slide: str) -> bool:
    return Path(features.outcomes[slide].path).is_file()


def thumbnail(
    features: FeatureSet, slide: str, side_px: int, types: NDArray | None = None
) -> Thumbnail | None:
    """Return a slide's thumbnail, or None if it has neither a picture nor patch coordinates."""
    overview = _overview(features, slide)
    if overview is None:
        return None
    pixels, window = slide_backdrop(_halved(overview, side_px), None, side_px)
    layout = layout_of(features, slide)
    type_map = None
    if layout is not None and types is not None:
        type_map = _type_map(types, layout, window)
    return Thumbnail(_jpeg_url(pixels), window, layout.footprint_px if layout else None, type_map)


def patch_pictures(slides: SlideCollection, patches: Iterable[Patch]) -> dict[Patch, str]:
    """Each patch's picture, where there is one. Every slide is opened once."""
    by_slide = defaultdict(list)
    for patch in dict.fromkeys(patches):
        by_slide[patch.slide].append(patch)
    _, found = slides.each(
        "Cutting patches", lambda slide: _cut(slides.features, slide, by_slide[slide]), by_slide
    )
    return {patch: url for of_slide in found.values() for patch, url in of_slide.items()}


def missing_pictures(slides: SlideCollection, lacking: Iterable[str]) -> Iterator[str]:
    """Yield sentences on why patches cannot be shown. `lacking` has those patches' slides."""
    files = slides.features.files
    unplaced = defaultdict(list)
    for slide in slides.names:
        if cause := files[slide].why_no_layout:
            unplaced[cause].append(slide)
    for cause, names in unplaced.items():
        yield f"No patch can be shown for {count(len(names), 'slide')}: {cause}."
    placed = [slide for slide in slides.names if not files[slide].why_no_layout]
    absent = [slide for slide in placed if not has_slide_file(slides.features, slide)]
    if absent:
        yield (
            f"The files of {count(len(absent), 'slide')} are not found ({listing(absent, 3)}), so "
            "their patches have a coarse picture or none. Say where they are with --slide-folder."
        )
    outcomes = slides.features.outcomes
    namesakes = [slide for slide in placed if isinstance(outcomes[slide], Namesake)]
    if namesakes:
        why = why_no_pixels(outcomes[namesakes[0]])
        yield f"The patches of {listing(namesakes, 3)} have a coarse picture or none. {why}"
    unread = sorted(set(lacking) - {*absent, *namesakes})
    if unread:
        yield (
            f"Patches of {count(len(unread), 'slide')} cannot be read ({listing(unread, 3)}). The "
            "files are damaged, state no scale, or are not those that the features were made of."
        )


def missing_thumbnails(slides: SlideCollection) -> Iterator[str]:
    """Yield a sentence on slides with no picture. Only patchlight's feature files store one."""
    foreign = (s for s in slides.names if not isinstance(slides.features.files[s], FeatureFile))
    absent = [slide for slide in foreign if not has_slide_file(slides.features, slide)]
    if absent:
        yield (
            f"No tissue is shown for {count(len(absent), 'slide')}, whose files are not found. Say "
            "where they are with --slide-folder."
        )


def _overview(features: FeatureSet, slide: str) -> Overview | None:
    file = features.files[slide]
    with suppress(SlideError):
        if isinstance(file, FeatureFile) or not file.why_no_layout:
            return file.overview()
        with open_slide(features.outcomes[slide]) or nullcontext() as opened:
            return opened.overview() if opened else None
    return None


def _halved(overview: Overview, side_px: int) -> Overview:
    """Halve an overview while it stays as large as `side_px`. Any other factor is much slower."""
    pixels = overview.pixels
    downsample = overview.downsample
    while max(pixels.shape[:2]) >= 2 * side_px and min(pixels.shape[:2]) >= 2:
        height = pixels.shape[0] // 2
        width = pixels.shape[1] // 2
        even = pixels[: 2 * height, : 2 * width]
        pixels = np.asarray(cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA))
        downsample *= 2
    return replace(overview, pixels=pixels, downsample=downsample, unreadable=None)


def _type_map(types: NDArray, layout: Layout, window: Window) -> str:
    """Return a grey PNG in which each pixel is its patch's type number, or 0 off the patches."""
    numbers = np.zeros(window.size_px[::-1], np.uint8)
    side = layout.footprint_px
    stride = np.diff(np.unique(layout.coords[:, 0])).min(initial=side)
    # Where patches overlap, each one's middle is drawn last, or all would seem shifted.
    for part in dict.fromkeys((side, stride)):
        boxes = window.boxes(layout.coords + (side - part) / 2, part)
        for (left, top, right, bottom), index in zip(boxes.tolist(), types.tolist(), strict=True):
            numbers[top:bottom, left:right] = index + 1
    file = io.BytesIO()
    Image.fromarray(numbers).save(file, "PNG")
    return data_url(file.getvalue(), "image/png")


def _cut(features: FeatureSet, slide: str, patches: list[Patch]) -> dict[Patch, str]:
    """Return the patches' pictures, from the slide's file or else from its stored overview."""
    side = features.files[slide].layout().footprint_px
    pictures = {}
    with open_slide(features.outcomes[slide]) or nullcontext() as opened:
        if opened:
            mpp = opened.mpp * max(1, side / PATCH_PX)
            for patch in patches:
                with suppress(SlideError, InputError):
                    pictures[patch] = opened.read_region(patch.x, patch.y, side, side, mpp=mpp)
            return {patch: _jpeg_url(pixels) for patch, pixels in pictures.items()}
    overview = _overview(features, slide)
    if overview is None or overview.is_blank or side < FEWEST_OVERVIEW_PX * overview.downsample:
        return {}
    for patch in patches:
        left, top, right, bottom = overview.boxes((patch.x, patch.y), side)[0]
        pictures[patch] = overview.pixels[top:bottom, left:right]
    return {patch: _jpeg_url(pixels) for patch, pixels in pictures.items()}


def _jpeg_url(pixels: NDArray) -> str:
    return data_url(jpeg_bytes(pixels, QUALITY))
