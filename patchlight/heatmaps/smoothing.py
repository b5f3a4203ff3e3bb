"""Values between the patches' centres, and the smooth outlines that they give."""

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.heatmaps.paint import paint
from patchlight.tiling.contours import contours
from patchlight.tiling.overview import Window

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
