"""Putting patch values onto pixels, from the patches' stored coordinates."""

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.heatmaps.layers import Layer
from patchlight.tiling.overview import Window
from patchlight.tiling.planes import Mask
from patchlight.tiling.reader import Pixels

OPACITY = 0.5
# Dense tissue is nearly black in grey, and would hide the colours.
_LIGHTENED = [round(255 * (level / 255) ** 0.6) for level in range(256)]


def paint(
    values: NDArray, coords: NDArray[np.int64], footprint_px: float, window: Window
) -> NDArray[np.float64]:
    """The mean value of the patches over each pixel of the window, and NaN where there is none."""
    boxes = window.boxes(coords, footprint_px)
    shape = window.size_px[::-1]
    counts = _sum_over_boxes(np.ones(len(boxes)), boxes, shape)
    totals = _sum_over_boxes(values, boxes, shape)
    return np.divide(totals, counts, out=np.full(shape, np.nan), where=counts > 0.5)


def tint(
    pixels: Pixels, layer: Layer, painted: NDArray, tissue: Mask, opacity: float = OPACITY
) -> Pixels:
    """The pixels under their colours. Glass and cold tissue stay exactly as they are."""
    is_scored = ~np.isnan(painted)
    colours = layer.colours(np.where(is_scored, painted, 0).clip(0, 1))
    strength = colours[..., 3] * (tissue & is_scored)
    if not strength.any():
        return pixels
    bare = Image.fromarray(pixels)
    # Yellow over pink would be a skin tone, so the stain fades to grey under the paint.
    grey = bare.convert("L").point(_LIGHTENED).convert("RGB")
    under = Image.blend(bare, grey, min(1, 2 * opacity))
    heat = Image.blend(under, Image.fromarray(colours[..., :3]), opacity)
    return np.asarray(Image.composite(heat, bare, Image.fromarray(strength)))


def _sum_over_boxes(values: NDArray, boxes: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray:
    """Each pixel's sum over its boxes, integrated from their corners, whatever their size."""
    left, top, right, bottom = boxes.T
    steps = np.zeros((shape[0] + 1, shape[1] + 1))
    corners = ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1))
    for rows, columns, sign in corners:
        np.add.at(steps, (rows, columns), sign * values)
    return cv2.integral(steps)[1:-1, 1:-1]
