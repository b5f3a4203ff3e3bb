"""Small pictures of slides and patches, as URLs that lie inside a page."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.addons.explore.collection import SlideCollection
from patchlight.addons.explore.records import Patch
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile
from patchlight.features.feature_set import FeatureSet
from patchlight.features.slide_files import open_slide
from patchlight.features.stored import Layout
from patchlight.heatmaps.html import data_url, jpeg_bytes
from patchlight.heatmaps.paint import slide_backdrop
from patchlight.text import count, listing
from patchlight.tiling.overview import Overview, Window

PATCH_PX, QUALITY = 224, 80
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
        """A patch's left, top, width and height, in percent of the picture."""
        window, side = self.window, self.footprint_px or 0
        box = np.r_[np.subtract((patch.x, patch.y), window.origin_px), side, side]
        return tuple((100 * box / window.downsample / np.tile(window.size_px, 2)).round(2).tolist())


def layout_of(features: FeatureSet, slide: str) -> Layout | None:
    file = features.files[slide]
    with suppress(SlideError):
        return None if file.why_no_layout else file.layout()
    return None


def patch_at(features: FeatureSet, slide: str, row: int) -> Patch | None:
    if (layout := layout_of(features, slide)) is None:
        return None
    x, y = layout.coords[row].tolist()
    return Patch(slide=slide, x=x, y=y)


def has_slide_file(features: FeatureSet, slide: str) -> bool:
    return Path(features.outcomes[slide].path).is_file()


def thumbnail(
    features: FeatureSet, slide: str, side_px: int, types: NDArray | None = None
) -> Thumbnail | None:
    """None if there is neither a picture of the slide nor a place for its patches."""
    if (overview := _overview(features, slide)) is None:
        return None
    (pixels, window), layout = slide_backdrop(overview, None, side_px), layout_of(features, slide)
    drawn = None if layout is None or types is None else _type_numbers(types, layout, window)
    url = data_url(jpeg_bytes(Image.fromarray(pixels), QUALITY))
    return Thumbnail(url, window, layout.footprint_px if layout else None, drawn)


def patch_pictures(slides: SlideCollection, patches: Iterable[Patch]) -> dict[Patch, str]:
    """Each patch's picture, where there is one. Every slide is opened once."""
    by_slide = defaultdict(list)
    for patch in dict.fromkeys(patches):
        by_slide[patch.slide].append(patch)
    found = slides.each(
        "Cutting patches", lambda s: _cut(slides.features, s, by_slide[s]), by_slide
    )[1]
    return {patch: url for of_slide in found.values() for patch, url in of_slide.items()}


def missing_pictures(slides: SlideCollection, lacking: Iterable[str]) -> Iterator[str]:
    """Why there are no places or pixels. `lacking` are slides of patches that gave no picture."""
    files, unplaced = slides.features.files, defaultdict(list)
    for slide in slides.names:
        if cause := files[slide].why_no_layout:
            unplaced[cause].append(slide)
    for cause, names in unplaced.items():
        yield f"No patch can be shown for {count(len(names), 'slide')}: {cause}."
    placed = [slide for slide in slides.names if not files[slide].why_no_layout]
    if absent := [slide for slide in placed if not has_slide_file(slides.features, slide)]:
        yield (
            f"The files of {count(len(absent), 'slide')} are not found ({listing(absent, 3)}), so "
            "their patches have a coarse picture or none. Say where they are with --slide-folder."
        )
    if unread := sorted(set(lacking) - set(absent)):
        yield (
            f"Patches of {count(len(unread), 'slide')} cannot be read ({listing(unread, 3)}). The "
            "files are damaged, state no scale, or are not those that the features were made of."
        )


def missing_thumbnails(slides: SlideCollection) -> Iterator[str]:
    """Only patchlight's own feature files hold a picture of their slide."""
    foreign = (s for s in slides.names if not isinstance(slides.features.files[s], FeatureFile))
    if absent := [slide for slide in foreign if not has_slide_file(slides.features, slide)]:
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


def _type_numbers(types: NDArray, layout: Layout, window: Window) -> str:
    numbers, side = np.zeros(window.size_px[::-1], np.uint8), layout.footprint_px
    stride = np.diff(np.unique(layout.coords[:, 0])).min(initial=side)
    # Where patches overlap, each one's middle is drawn last, or all would seem shifted.
    for part in dict.fromkeys((side, stride)):
        boxes = window.boxes(layout.coords + (side - part) / 2, part)
        for left, top, right, bottom, index in np.c_[boxes, types].tolist():
            numbers[top:bottom, left:right] = index + 1
    Image.fromarray(numbers).save(file := io.BytesIO(), "PNG")
    return data_url(file.getvalue(), "image/png")


def _cut(features: FeatureSet, slide: str, patches: list[Patch]) -> dict[Patch, str]:
    side, pictures = features.files[slide].layout().footprint_px, {}
    with open_slide(features.outcomes[slide]) or nullcontext() as opened:
        overview = None if opened else _overview(features, slide)
        for patch in patches:
            if opened:
                mpp = opened.mpp * max(1, side / PATCH_PX)
                with suppress(SlideError, InputError):
                    pictures[patch] = opened.read_region(patch.x, patch.y, side, side, mpp=mpp)
            elif (
                overview
                and not overview.is_blank
                and side >= FEWEST_OVERVIEW_PX * overview.downsample
            ):
                left, top, right, bottom = overview.boxes((patch.x, patch.y), side)[0]
                pictures[patch] = overview.pixels[top:bottom, left:right]
    return {
        p: data_url(jpeg_bytes(Image.fromarray(pixels), QUALITY)) for p, pixels in pictures.items()
    }
