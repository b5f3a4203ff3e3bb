"""Putting patch values onto pixels, from the patches' stored coordinates."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.tiling.overview import Window
from patchlight.tiling.planes import Mask
from patchlight.tiling.reader import Pixels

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
