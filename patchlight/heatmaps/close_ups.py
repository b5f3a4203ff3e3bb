"""Sharp pictures of a slide's findings, for a page that cannot read the slide itself."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from patchlight.errors import SlideError
from patchlight.heatmaps.html import data_url, jpeg_bytes
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide, stored_pixels

LARGEST_SIDE_PX, PATCH_SIDE_PX, QUALITY = 1100, 300, 70
# A lesion gets this many times the pixels of a faint candidate.
LESION_SHARE = 4
UNSEEN_ENLARGEMENT = 1.25
# A large lesion in a slide with no pyramid would take long to read.
MOST_READ_PIXELS = 40_000_000


@dataclass(frozen=True)
class CloseUp:
    """A square of the slide, and the closest zoom at which it is sharp, unless it is at all."""

    x: int
    y: int
    side: int
    zoom: float | None
    url: str


@dataclass(frozen=True)
class CloseUps:
    """The pictures, coarse before fine, and the closest zoom at which each finding may open."""

    pictures: list[CloseUp]
    zooms: list[float | None]


def close_ups(scores: PatchScores, slide: Slide | None, backdrop: float, pixels: int) -> CloseUps:
    """A picture of each listed finding, where the backdrop's downsample is too coarse for it.

    The findings share `pixels`. One that is too large to be shown in full detail also gets a
    picture of its likeliest patch.
    """
    findings, patch_px = scores.findings, scores.footprint_px
    listed = findings.lesions + findings.candidates if findings else []
    finest = max(1, patch_px / PATCH_SIDE_PX)
    if not (findings and slide and pixels) or backdrop <= finest * UNSEEN_ENLARGEMENT:
        return CloseUps([], [None] * len(listed))
    shares = [LESION_SHARE] * len(findings.lesions) + [1] * len(findings.candidates)
    wholes, peaks, zooms = [], [], []
    for finding, share in zip(listed, shares, strict=True):
        most_px = min(LARGEST_SIDE_PX, math.sqrt(pixels * share / sum(shares)))
        centre, side = _square_around(finding, min(3 * patch_px, most_px * finest))
        downsample = max(finest, side / most_px)
        is_detailed = downsample <= finest * UNSEEN_ENLARGEMENT
        zoom = None if is_detailed else _sharp_zoom(min(downsample, backdrop))
        if downsample < backdrop:
            wholes += _read(slide, centre, side, downsample, zoom)
        if not is_detailed:
            peaks += _read(slide, finding.peak_px, patch_px, finest, None)
        zooms.append(zoom)
    return CloseUps(sorted(wholes, key=lambda picture: -picture.side) + peaks, zooms)


def _square_around(finding: Lesion, least_px: float) -> tuple[tuple[float, float], int]:
    left, top, right, bottom = finding.outline.bounds
    side = max(1.4 * (right - left), 1.4 * (bottom - top), least_px)
    return ((left + right) / 2, (top + bottom) / 2), round(side)


def _sharp_zoom(downsample: float) -> float:
    """In the quarters by which the map zooms."""
    return math.floor(4 * math.log2(UNSEEN_ENLARGEMENT / downsample)) / 4


def _read(
    slide: Slide, centre: tuple[float, float], side: int, downsample: float, zoom: float | None
) -> list[CloseUp]:
    """The square's picture, unless it is damaged or would take too long."""
    x, y, size_px = (
        round(centre[0] - side / 2),
        round(centre[1] - side / 2),
        round(side / downsample),
    )
    if stored_pixels(slide, downsample) * side**2 / math.prod(slide.bounds[2:]) <= MOST_READ_PIXELS:
        with suppress(SlideError):
            grid = Grid(np.array([[x, y]]), side, size_px, slide.mpp * side / size_px)
            (batch,) = slide.patches(grid)
            url = data_url(jpeg_bytes(Image.fromarray(batch[0]), QUALITY))
            return [CloseUp(x, y, side, zoom, url)]
    return []
