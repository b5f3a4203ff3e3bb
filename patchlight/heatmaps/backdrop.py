"""The slide's own pixels, on which a heatmap is painted."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np

from patchlight.errors import SlideError
from patchlight.tiling.grid import Grid
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide, stored_pixels

TILE_PX = 256
# Enlarging the overview by less than this looks no worse than reading the slide again.
UNSEEN_ENLARGEMENT = 1.25
# A large slide with no pyramid would take minutes and gigabytes to read again.
MOST_READ_PIXELS = 150_000_000


class Backdrop(NamedTuple):
    """A picture of the whole slide, and where it lies."""

    pixels: Pixels
    window: Window


def whole_slide(overview: Overview, slide: Slide | None, size_px: int) -> Backdrop:
    """The slide with a longer side of `size_px`, or its own if that is less."""
    size_px = min(size_px, max(overview.bounds[2:]))
    height, width = overview.pixels.shape[:2]
    scale = size_px / max(height, width)
    is_quick = slide and stored_pixels(slide, overview.downsample / scale) <= MOST_READ_PIXELS
    if slide and is_quick and scale > UNSEEN_ENLARGEMENT:
        with suppress(SlideError):  # A slide with a damaged tile still has its overview.
            return _read_whole(slide, size_px)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    pixels = np.asarray(cv2.resize(overview.pixels, size, interpolation=method), np.uint8)
    return Backdrop(pixels, Window(overview.origin_px, overview.downsample / scale, size))


def tile_windows(level: Window) -> list[Window]:
    """The square tiles that cover a window, row by row."""
    (left, top), step = level.origin_px, level.downsample
    return [
        Window((left + x * step, top + y * step), step, (TILE_PX, TILE_PX))
        for y in range(0, level.size_px[1], TILE_PX)
        for x in range(0, level.size_px[0], TILE_PX)
    ]


def read_tiles(slide: Slide, tiles: list[Window]) -> Iterator[Pixels]:
    step = tiles[0].downsample
    corners = np.array([tile.origin_px for tile in tiles], np.int64)
    grid = Grid(corners, round(TILE_PX * step), TILE_PX, slide.mpp * step)
    return chain.from_iterable(slide.patches(grid))


def resampled(pixels: Pixels, overview: Overview, window: Window) -> Pixels:
    """A picture that lies as the overview does, as seen through another window."""
    scale = window.downsample / overview.downsample
    x, y = np.subtract(window.origin_px, overview.origin_px) / overview.downsample + (scale - 1) / 2
    seen = cv2.warpAffine(
        pixels,
        np.array([[scale, 0, x], [0, scale, y]]),
        window.size_px,
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return np.asarray(seen, np.uint8)


def _read_whole(slide: Slide, size_px: int) -> Backdrop:
    x, y, *sides = slide.bounds
    # Each tile must start on a whole level-0 pixel.
    step = math.ceil(TILE_PX * max(sides) / size_px) / TILE_PX
    width, height = (math.ceil(side / step) for side in sides)
    window = Window((x, y), step, (width, height))
    tiles = np.stack(list(read_tiles(slide, tile_windows(window))))
    rows = tiles.reshape(math.ceil(height / TILE_PX), -1, TILE_PX, TILE_PX, 3).swapaxes(1, 2)
    return Backdrop(rows.reshape(len(rows) * TILE_PX, -1, 3)[:height, :width], window)
