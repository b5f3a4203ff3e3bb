"""Putting patch values onto a slide's own pixels, and between the patches' centres."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.errors import SlideError
from patchlight.tiling.annotations import contours
from patchlight.tiling.glass import Mask
from patchlight.tiling.grid import Grid
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide, stored_pixels

OPACITY = 0.5
SHARING_SAMPLES, MOST_SHARING_PX = 20, 3000
# Dense tissue is nearly black in grey, and would hide the colours.
_LIGHTENED = np.rint(255 * np.linspace(0, 1, 256) ** 0.65).astype(np.uint8)


def paint(
    values: NDArray,
    coords: NDArray[np.int64],
    footprint_px: float,
    window: Window,
    shown_as: Callable[[NDArray], NDArray] = np.asarray,
) -> NDArray:
    """The mean value of the patches over each pixel of the window, and NaN where there is none.

    The work, with `shown_as`, is done once for each cell between the patches' edges.
    """
    # A patch far smaller than a pixel touches no window, and must still show in its own.
    margin = window.downsample / 2 if footprint_px < window.downsample else 0
    inside = window.touches(coords - margin, footprint_px + 2 * margin)
    values, (width, height) = values[inside], window.size_px
    boxes = window.boxes(coords[inside], footprint_px)
    across, down = np.union1d(boxes[:, ::2], (0, width)), np.union1d(boxes[:, 1::2], (0, height))
    boxes[:, ::2], boxes[:, 1::2] = (
        across.searchsorted(boxes[:, ::2]),
        down.searchsorted(boxes[:, 1::2]),
    )
    shape = (len(down) - 1, len(across) - 1)
    counts = _sum_over_boxes(np.ones(len(boxes)), boxes, shape)
    totals = _sum_over_boxes(values, boxes, shape)
    cells = shown_as(np.divide(totals, counts, out=np.full(shape, np.nan), where=counts > 0.5))
    return cells.repeat(np.diff(across), axis=1).repeat(np.diff(down), axis=0)


def unshared(coords: NDArray[np.int64], footprint_px: int) -> NDArray[np.float64]:
    """How much of its square is each patch's own, if patches share what they have in common."""
    corner, step = coords.min(axis=0), footprint_px / SHARING_SAMPLES
    step = max(step, np.ptp(coords, axis=0).max() / MOST_SHARING_PX)
    width, height = np.ceil((np.ptp(coords, axis=0) + footprint_px) / step).astype(int)
    boxes = Window(tuple(corner), step, (width, height)).boxes(coords, footprint_px)
    sums = cv2.integral(1 / _sum_over_boxes(np.ones(len(boxes)), boxes, (height, width)).clip(1))
    left, top, right, bottom = boxes.T
    inside = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return inside / ((right - left) * (bottom - top))


def tint(pixels: Pixels, colours: Pixels, tissue: Mask, opacity: float = OPACITY) -> Pixels:
    """The pixels under their RGBA colours. Glass and cold tissue stay exactly as they are."""
    strength = colours[..., 3] * tissue
    left, top, width, height = cv2.boundingRect(strength)
    if not width:
        return pixels
    warm = np.s_[top : top + height, left : left + width]
    bare, tinted = pixels[warm], pixels.copy()
    # Yellow over pink would be a skin tone, so the stain fades to grey under the paint.
    grey = cv2.cvtColor(
        cv2.LUT(cv2.cvtColor(bare, cv2.COLOR_RGB2GRAY), _LIGHTENED), cv2.COLOR_GRAY2RGB
    )
    under = cv2.addWeighted(bare, max(0, 1 - 2 * opacity), grey, min(1, 2 * opacity), 0)
    # Up to half opacity the colour is a filter and not a sheet, so that nuclei stay dark.
    solid = max(0, 2 * opacity - 1)
    light = cv2.convertScaleAbs(grey, alpha=1 - solid, beta=255 * solid)
    hues = cv2.multiply(cv2.cvtColor(colours[warm], cv2.COLOR_RGBA2RGB), light, scale=1 / 255)
    heat = cv2.addWeighted(under, 1 - opacity, hues, opacity, 0)
    share = cv2.cvtColor(strength[warm], cv2.COLOR_GRAY2RGB)
    tinted[warm] = cv2.add(
        cv2.multiply(heat, share, scale=1 / 255), cv2.multiply(bare, 255 - share, scale=1 / 255)
    )
    return tinted


def _sum_over_boxes(values: NDArray, boxes: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray:
    """Each pixel's sum over its boxes, integrated from their corners, whatever their size."""
    left, top, right, bottom = boxes.T
    steps = np.zeros((shape[0] + 1, shape[1] + 1))
    corners = ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1))
    for rows, columns, sign in corners:
        np.add.at(steps, (rows, columns), sign * values)
    return cv2.integral(steps)[1:-1, 1:-1]


TILE_PX = 256
# Enlarging the overview by less than this looks no worse than reading the slide again.
UNSEEN_ENLARGEMENT = 1.25
# A large slide with no pyramid would take minutes and gigabytes to read again.
MOST_READ_PIXELS = 150_000_000


class Backdrop(NamedTuple):
    """A picture of the whole slide, and where it lies."""

    pixels: Pixels
    window: Window


def slide_backdrop(overview: Overview, slide: Slide | None, size_px: int) -> Backdrop:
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


# Along a patch's side. It is odd, so that a blur of one side has a middle.
SAMPLES = 7


def between_centres(values: NDArray, coords: NDArray, footprint_px: int, window: Window) -> NDArray:
    """As `paint`, but running evenly from each patch's centre to the next."""
    corner, (width, height) = np.array(window.origin_px), window.size_px
    coarse = _around(
        corner, corner + np.multiply(window.size_px, window.downsample), coords, footprint_px
    )
    scale = window.downsample / coarse.downsample
    x, y = (corner - coarse.origin_px) / coarse.downsample + (scale - 1) / 2
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    field = _blurred(paint(values, coords, footprint_px, coarse))
    fine = cv2.warpAffine(
        field, np.array([[scale, 0, x], [0, scale, y]]), (width, height), flags=flags
    )
    fine[paint(values, coords, footprint_px, window, np.isnan)] = np.nan
    return fine


def smooth_outline(
    probabilities: NDArray, patches: NDArray, coords: NDArray, footprint_px: int
) -> shapely.Geometry:
    """The contour of the probabilities around some hot patches that encloses as much as they do."""
    inside = coords[patches]
    window = _around(inside.min(axis=0), inside.max(axis=0) + footprint_px, inside, footprint_px)
    near = np.flatnonzero(window.touches(coords, footprint_px))
    is_lesion = np.isin(near, patches)
    # The lesion's own height is evened out, or its outline would leave its weaker patches.
    heights = np.where(is_lesion, 1, probabilities[near].clip(max=0.5))
    field = paint(heights, coords[near], footprint_px, window)
    covered = ~np.isnan(paint(np.ones(len(inside)), inside, footprint_px, window))
    reach = cv2.dilate(covered.astype(np.uint8), np.ones((SAMPLES, SAMPLES), np.uint8)) > 0
    blurred = _blurred(field) * (reach & ~np.isnan(field))
    level = np.partition(blurred.ravel(), -covered.sum())[-covered.sum()] - 1e-4
    # Where the scored patches end, the outline must run along their edge.
    rings = contours(np.where(blurred > 0, blurred, 2 * level - 1), level)
    placed = shapely.transform(rings, lambda xy: (xy + 0.5) * window.downsample + window.origin_px)
    return placed.simplify(window.downsample / 20)


def _around(low: NDArray, high: NDArray, coords: NDArray, footprint_px: int) -> Window:
    """A window a patch wider than a box, whose pixels' edges are those of the first patch."""
    step, anchor = footprint_px / SAMPLES, coords[0] if len(coords) else low
    start = anchor + np.floor((low - footprint_px - anchor) / step) * step
    width, height = np.ceil((high + footprint_px - start) / step).astype(int).tolist()
    return Window(tuple(start), step, (width, height))


def _blurred(painted: NDArray) -> NDArray[np.float32]:
    """The mean over a patch's side, of whatever is painted there."""
    known = ~np.isnan(painted)
    total, share = (
        cv2.blur(a.astype(np.float32), (SAMPLES, SAMPLES)) for a in (np.nan_to_num(painted), known)
    )
    return total / np.maximum(share, 1e-6)
