"""Putting patch values onto pixels, from the patches' stored coordinates."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.heatmaps.layers import Layer
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

OPACITY = 0.58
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


def tint(pixels: Pixels, layer: Layer, painted: NDArray[np.float64]) -> Pixels:
    """Grey under the colours, so that a stain's pink is never mistaken for a score."""
    tissue = Image.fromarray(pixels)
    colours = Image.fromarray(layer.colours(painted.clip(0, 1)))
    heat = Image.blend(tissue.convert("L").point(_LIGHTENED).convert("RGB"), colours, OPACITY)
    return np.asarray(Image.composite(heat, tissue, Image.fromarray(~np.isnan(painted))))


def _sum_over_boxes(values: NDArray, boxes: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray:
    """Marks four corners a box and integrates, so the cost does not grow with the boxes' size."""
    left, top, right, bottom = boxes.T
    steps = np.zeros((shape[0] + 1, shape[1] + 1))
    corners = ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1))
    for rows, columns, sign in corners:
        np.add.at(steps, (rows, columns), sign * values)
    return steps.cumsum(0).cumsum(1)[:-1, :-1]
