"""Merging hot patches into a few regions."""

import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.heatmaps.scores import PatchScores

HOT_PROBABILITY = 0.5
MOST_REGIONS = 10


def hot_regions(scores: PatchScores) -> list[shapely.Polygon]:
    """The largest connected areas of likely patches, in level-0 pixels. Attention gives none."""
    probabilities = scores.probabilities()
    if probabilities is None:
        return []
    is_hot = probabilities[:, scores.classes.index(scores.drawn_class)] >= HOT_PROBABILITY
    if not is_hot.any():
        return []
    runs = _runs(scores.coords[is_hot], scores.footprint_px)
    # Rounding can leave a pixel between neighbours, which growing and shrinking closes.
    merged = shapely.union_all(shapely.box(*(runs + np.array([-0.75, -0.75, 0.75, 0.75])).T))
    parts = shapely.get_parts(merged.buffer(-0.75, join_style="mitre"))
    largest = sorted(parts, key=lambda part: -part.area)[:MOST_REGIONS]
    return [shapely.transform(part.simplify(0), np.rint) for part in largest]


def _runs(coords: NDArray[np.int64], side_px: int) -> NDArray[np.int64]:
    """(left, top, right, bottom) of each unbroken row of patches: far fewer shapes to unite."""
    x, y = coords[np.lexsort(coords.T)].T
    is_first = np.append(True, (np.diff(y) != 0) | (np.diff(x) > side_px + 1))
    is_last = np.roll(is_first, -1)
    return np.column_stack([x[is_first], y[is_first], x[is_last] + side_px, y[is_last] + side_px])
