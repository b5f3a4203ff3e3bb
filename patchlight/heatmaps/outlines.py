"""A smooth outline around a finding, which encloses the area that the tables state."""

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.heatmaps.averaged import Cells
from patchlight.heatmaps.raster import SAMPLES, box_blurred, rasterise, sampling_window
from patchlight.heatmaps.records import HOT_PROBABILITY
from patchlight.heatmaps.scored_tissue import ScoredTissue
from patchlight.tiling.annotations import contours

# The contour's level is sought until the area is this near, as a share, or for so many rounds.
AREA_TOLERANCE = 0.015
MOST_ROUNDS = 10
# Cells of overlapping patches are many and small, and need fewer samples to look smooth.
SAMPLES_OF_CUT_PATCH = 3
# The height falls by this much from the peak of a region to its weakest edge, so that a region
# with no cold neighbour has contours of different areas too.
_SLOPE = 0.02


def smooth_outline(
    probabilities: NDArray, region: NDArray, cells: Cells, tissue: ScoredTissue, area_px: float
) -> shapely.Geometry:
    """A contour around the cells in `region`, clipped to the tissue, that encloses `area_px`."""
    side_px = cells.side_px
    samples = SAMPLES if cells.cuts == 1 else SAMPLES_OF_CUT_PATCH
    hot = cells.coords[region]
    window = sampling_window(hot.min(axis=0), hot.max(axis=0) + side_px, hot, side_px, samples)
    near = cells.within(window)
    # All of the region's cells get one height, or the outline would leave out the weaker ones.
    heights = np.where(np.isin(near, region), 1, probabilities[near].clip(max=HOT_PROBABILITY))
    field = rasterise(heights, cells.coords[near], side_px, window)
    covered = ~np.isnan(rasterise(np.ones(len(hot)), hot, side_px, window))
    in_reach = cv2.dilate(covered.astype(np.uint8), np.ones((samples, samples), np.uint8)) > 0
    blurred = box_blurred(field, samples) + _SLOPE * box_blurred(covered, samples)
    blurred *= in_reach & ~np.isnan(field)
    blurred = np.maximum(blurred, _bridges(covered, samples))

    def outline_at(level: float) -> shapely.Geometry:
        # Where the scored patches end, the outline must run along their edge.
        rings = contours(np.where(blurred > 0, blurred, 2 * level - 1 - _SLOPE), level)
        placed = shapely.transform(
            rings, lambda points: (points + 0.5) * window.downsample + window.origin_px
        )
        return tissue.clip(placed.simplify(window.downsample / 20))

    # The first level suits a region that is all tissue. At the tissue's edge, bisection follows.
    sample_count = covered.sum()
    level = float(np.partition(blurred.ravel(), -sample_count)[-sample_count]) - 1e-4
    too_low, too_high = 0.0, float(blurred.max())
    outlines = []
    for _ in range(MOST_ROUNDS):
        outlines.append(outline_at(level))
        excess = outlines[-1].area / area_px - 1
        if abs(excess) < AREA_TOLERANCE:
            break
        if excess > 0:
            too_low = level
        else:
            too_high = level
        level = (too_low + too_high) / 2
    return min(outlines, key=lambda outline: abs(outline.area - area_px))


def _bridges(covered: NDArray[np.bool_], samples: int) -> NDArray[np.uint8]:
    """Lines between the centres of cells that touch only at a corner, which blurring would part."""
    top_left, top_right = covered[:-1, :-1], covered[:-1, 1:]
    bottom_left, bottom_right = covered[1:, :-1], covered[1:, 1:]
    is_corner = (top_left == bottom_right) & (top_right == bottom_left) & (top_left != top_right)
    bridges = np.zeros(covered.shape, np.uint8)
    reach = samples // 2
    for y, x in np.argwhere(is_corner).tolist():
        left, right = x - reach, x + 1 + reach
        upper_x, lower_x = (left, right) if top_left[y, x] else (right, left)
        upper, lower = (upper_x, y - reach), (lower_x, y + 1 + reach)
        cv2.line(bridges, upper, lower, 1, samples // 3, cv2.LINE_4)
    return bridges


def number_place(outline: shapely.Geometry) -> tuple[float, float]:
    """Where a finding's number stands: at the top of its largest piece, and never at a speck."""
    largest = max(shapely.get_parts(outline), key=lambda piece: piece.area)
    points = shapely.get_coordinates(largest)
    x, y = points[points[:, 1].argmin()].tolist()
    return x, y
