"""Rasterising patch values, blending their colours with a slide, and reading the slide for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, product
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from patchlight.errors import SlideError
from patchlight.heatmaps.style import OPACITY
from patchlight.tiling.glass import Mask
from patchlight.tiling.grid import Grid
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide, stored_pixels

TILE_PX = 256
# Smoothing takes this many samples along a patch's side. It is odd, so that the blur has a centre.
SAMPLES = 7
# Overlaps are measured with this many samples along a patch's side, on a raster of limited size.
OVERLAP_SAMPLES = 20
LARGEST_OVERLAP_RASTER_PX = 3000
# Enlarging a picture by less than this looks no worse than reading the slide again.
UNSEEN_ENLARGEMENT = 1.25
# A large slide with no pyramid would take minutes and gigabytes to read again.
MOST_READ_PIXELS = 150_000_000
# Dense tissue is nearly black in grey, and would hide the colours.
_LIGHTENED = np.rint(255 * np.linspace(0, 1, 256) ** 0.55).astype(np.uint8)
NUCLEUS_SURROUNDINGS_PX = 25
# For a pixel that is so many grey levels darker than its surroundings, how much it is spared.
_SPARED = np.interp(np.arange(256), (0, 12), (0, 215)).astype(np.uint8)
# Tissue that was not scored is grey, with a dark diagonal line every so many pixels.
_HATCH_SPACING_PX = 12
_HATCH_WIDTH_PX = 3
_HATCH_GREY = 70
_PALE_GREY = (128 + 0.4 * np.arange(256)).astype(np.uint8)
_WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


class Backdrop(NamedTuple):
    """A picture of the whole slide, and where it lies."""

    pixels: Pixels
    window: Window


def rasterise(
    values: NDArray,
    coords: NDArray,
    footprint_px: float,
    window: Window,
    convert: Callable[[NDArray], NDArray] = np.asarray,
) -> NDArray:
    """Rasterise patches: each pixel gets the mean value of the patches over it, or else NaN.

    The patches' edges cut the window into cells. The means are computed, and passed through
    `convert`, once for each cell and not for each pixel.
    """
    # A patch far smaller than a pixel touches no window, and must still show in its own.
    margin = window.downsample / 2 if footprint_px < window.downsample else 0
    inside = window.touches(coords - margin, footprint_px + 2 * margin)
    boxes = window.boxes(coords[inside], footprint_px)
    width, height = window.size_px
    x_edges = np.union1d(boxes[:, ::2], (0, width))
    y_edges = np.union1d(boxes[:, 1::2], (0, height))
    # From here on, the boxes are in cells.
    boxes[:, ::2] = x_edges.searchsorted(boxes[:, ::2])
    boxes[:, 1::2] = y_edges.searchsorted(boxes[:, 1::2])
    shape = (len(y_edges) - 1, len(x_edges) - 1)
    counts = _sum_over_boxes(np.ones(len(boxes)), boxes, shape)
    totals = _sum_over_boxes(values[inside], boxes, shape)
    means = np.divide(totals, counts, out=np.full(shape, np.nan), where=counts > 0.5)
    return convert(means).repeat(np.diff(x_edges), axis=1).repeat(np.diff(y_edges), axis=0)


def unshared_fractions(coords: NDArray, footprint_px: float) -> NDArray[np.float64]:
    """The fraction of its square that each patch keeps, if overlaps are divided equally."""
    extent_px = np.ptp(coords, axis=0)
    step = max(footprint_px / OVERLAP_SAMPLES, extent_px.max() / LARGEST_OVERLAP_RASTER_PX)
    width, height = np.ceil((extent_px + footprint_px) / step).astype(int)
    boxes = Window(tuple(coords.min(axis=0)), step, (width, height)).boxes(coords, footprint_px)
    patches_over_pixel = _sum_over_boxes(np.ones(len(boxes)), boxes, (height, width))
    sums = cv2.integral(1 / patches_over_pixel.clip(1))
    left, top, right, bottom = boxes.T
    kept = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return kept / ((right - left) * (bottom - top))


def _sum_over_boxes(values: NDArray, boxes: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray:
    """For each pixel, the sum of the values of the boxes that cover it.

    Only the boxes' corners are written and then integrated, so a large box costs no more.
    """
    left, top, right, bottom = boxes.T
    steps = np.zeros((shape[0] + 1, shape[1] + 1))
    corners = ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1))
    for rows, columns, sign in corners:
        np.add.at(steps, (rows, columns), sign * values)
    return cv2.integral(steps)[1:-1, 1:-1]


def between_centres(
    values: NDArray, coords: NDArray, footprint_px: int, window: Window, cuts: int = 1
) -> NDArray:
    """Rasterise as `rasterise` does, but interpolate from each patch's centre to the next.

    Overlapping patches have `cuts` cells along their side, and the cells' centres count instead.
    """
    top_left = np.array(window.origin_px)
    bottom_right = top_left + np.multiply(window.size_px, window.downsample)
    coarse = sampling_window(top_left, bottom_right, coords, footprint_px / cuts, SAMPLES)
    field = box_blurred(rasterise(values, coords, footprint_px, coarse), SAMPLES)
    matrix = _warp_matrix(coarse, window)
    fine = cv2.warpAffine(field, matrix, window.size_px, flags=_WARP_FLAGS)
    is_unscored = rasterise(values, coords, footprint_px, window, np.isnan)
    fine[is_unscored] = np.nan
    return fine


def sampling_window(
    top_left: NDArray, bottom_right: NDArray, coords: NDArray, side_px: float, samples: int
) -> Window:
    """A window around a box, with a margin of one square and pixels aligned to the first square."""
    step = side_px / samples
    anchor = coords[0] if len(coords) else top_left
    start = anchor + np.floor((top_left - side_px - anchor) / step) * step
    width, height = np.ceil((bottom_right + side_px - start) / step).astype(int).tolist()
    return Window(tuple(start), step, (width, height))


def box_blurred(field: NDArray, width: int) -> NDArray[np.float32]:
    """A box blur that ignores NaN."""
    kernel = (width, width)
    is_known = ~np.isnan(field)
    total = cv2.blur(np.where(is_known, field, 0).astype(np.float32), kernel)
    known_share = cv2.blur(is_known.astype(np.float32), kernel)
    return total / np.maximum(known_share, 1e-6)


def tint(pixels: Pixels, colours: Pixels, tissue: Mask, opacity: float = OPACITY) -> Pixels:
    """Blend RGBA colours into the pixels. Glass and cold tissue stay exactly as they are."""
    alpha = cv2.extractChannel(colours, 3) * tissue
    left, top, width, height = cv2.boundingRect(alpha)
    if not width:
        return pixels
    reach = NUCLEUS_SURROUNDINGS_PX // 2
    rows = slice(max(top - reach, 0), top + height + reach)
    columns = slice(max(left - reach, 0), left + width + reach)
    region = (rows, columns)
    original = pixels[region]

    # Yellow over pink would be a skin tone, so the stain fades to grey under the colours.
    lightened = cv2.LUT(cv2.cvtColor(original, cv2.COLOR_RGB2GRAY), _LIGHTENED)
    grey = cv2.cvtColor(lightened, cv2.COLOR_GRAY2RGB)
    faded = cv2.addWeighted(original, max(0, 1 - 2 * opacity), grey, min(1, 2 * opacity), 0)

    # Up to half opacity the colour multiplies the tissue, so that nuclei stay dark.
    solid = max(0, 2 * opacity - 1)
    brightness = cv2.convertScaleAbs(lightened, alpha=1 - solid, beta=255 * solid)
    rgb = cv2.cvtColor(colours[region], cv2.COLOR_RGBA2RGB)
    shaded = cv2.multiply(rgb, cv2.cvtColor(brightness, cv2.COLOR_GRAY2RGB), scale=1 / 255)
    coloured = cv2.addWeighted(faded, 1 - opacity, shaded, opacity, 0)

    # What is darker than its surroundings keeps most of its stain, so the tissue stays H&E.
    surroundings = cv2.blur(lightened, (NUCLEUS_SURROUNDINGS_PX, NUCLEUS_SURROUNDINGS_PX))
    spared = cv2.LUT(cv2.subtract(surroundings, lightened), _SPARED)
    taken = 255 - cv2.convertScaleAbs(spared, alpha=1 - solid)
    share = cv2.cvtColor(cv2.multiply(alpha[region], taken, scale=1 / 255), cv2.COLOR_GRAY2RGB)
    tinted = pixels.copy()
    tinted[region] = cv2.add(
        cv2.multiply(coloured, share, scale=1 / 255),
        cv2.multiply(original, 255 - share, scale=1 / 255),
    )
    return tinted


def hatched(pixels: Pixels, mask: Mask, window: Window) -> Pixels:
    """Make the masked pixels pale grey, and hatch them. The lines continue from tile to tile."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    if not width:
        return pixels
    region = np.s_[top : top + height, left : left + width]
    grey = cv2.LUT(cv2.cvtColor(pixels[region], cv2.COLOR_RGB2GRAY), _PALE_GREY)
    first_diagonal = left + top + round(sum(window.origin_px) / window.downsample)
    diagonals = first_diagonal + np.arange(width + height - 1)
    is_line = diagonals % _HATCH_SPACING_PX < _HATCH_WIDTH_PX
    # Each row has the pattern of the row above, moved by one pixel.
    grey[sliding_window_view(is_line, width)] = _HATCH_GREY
    marked = pixels.copy()
    cv2.copyTo(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), mask[region].view(np.uint8), marked[region])
    return marked


def slide_backdrop(overview: Overview, slide: Slide | None, size_px: int) -> Backdrop:
    """A picture of the slide whose longer side is `size_px`, or the slide's own if that is less."""
    size_px = min(size_px, max(overview.bounds[2:]))
    height, width = overview.pixels.shape[:2]
    scale = size_px / max(height, width)
    downsample = overview.downsample / scale
    is_too_coarse = scale > UNSEEN_ENLARGEMENT
    if slide and is_too_coarse and stored_pixels(slide, downsample) <= MOST_READ_PIXELS:
        with suppress(SlideError):  # A slide with a damaged tile still has its overview.
            return _read_backdrop(slide, size_px)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    pixels = np.asarray(cv2.resize(overview.pixels, size, interpolation=method), np.uint8)
    return Backdrop(pixels, Window(overview.origin_px, downsample, size))


def _read_backdrop(slide: Slide, size_px: int) -> Backdrop:
    x, y, slide_width, slide_height = slide.bounds
    # Each tile must start at an integer level-0 coordinate.
    downsample = math.ceil(TILE_PX * max(slide_width, slide_height) / size_px) / TILE_PX
    width = math.ceil(slide_width / downsample)
    height = math.ceil(slide_height / downsample)
    window = Window((x, y), downsample, (width, height))
    pixels = np.empty((height, width, 3), np.uint8)
    corners = product(range(0, height, TILE_PX), range(0, width, TILE_PX))
    for (top, left), tile in zip(corners, read_tiles(slide, tile_windows(window)), strict=True):
        pixels[top : top + TILE_PX, left : left + TILE_PX] = tile[: height - top, : width - left]
    return Backdrop(pixels, window)


def tile_windows(level: Window) -> list[Window]:
    """The square tiles that cover a window, row by row."""
    left, top = level.origin_px
    width, height = level.size_px
    step = level.downsample
    return [
        Window((left + x * step, top + y * step), step, (TILE_PX, TILE_PX))
        for y in range(0, height, TILE_PX)
        for x in range(0, width, TILE_PX)
    ]


def read_tiles(slide: Slide, tiles: list[Window]) -> Iterator[Pixels]:
    step = tiles[0].downsample
    corners = np.array([tile.origin_px for tile in tiles], np.int64)
    grid = Grid(corners, round(TILE_PX * step), TILE_PX, slide.mpp * step)
    return chain.from_iterable(slide.patches(grid))


def resampled(pixels: Pixels, overview: Overview, window: Window) -> Pixels:
    """Resample a picture of the overview's shape and position to another window."""
    warped = cv2.warpAffine(
        pixels,
        _warp_matrix(overview, window),
        window.size_px,
        flags=_WARP_FLAGS,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return np.asarray(warped, np.uint8)


def mask_within(mask: Mask, overview: Overview, window: Window) -> Mask:
    """Resample a mask of the overview's shape and position to another window."""
    # The mask's bytes are 0 or 1, so interpolation rounds to the nearer side of its edge.
    return resampled(np.ascontiguousarray(mask).view(np.uint8), overview, window) > 0


def _warp_matrix(source: Overview | Window, target: Window) -> NDArray:
    """The affine map from the centres of the target's pixels to the source's pixels."""
    scale = target.downsample / source.downsample
    x, y = np.subtract(target.origin_px, source.origin_px) / source.downsample + (scale - 1) / 2
    return np.array([[scale, 0, x], [0, scale, y]])
