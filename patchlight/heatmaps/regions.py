"""Merging hot patches into a few regions."""

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from patchlight.heatmaps.scores import PatchScores

HOT_PROBABILITY = 0.5
MOST_REGIONS = 10
GROWTH_PX = 0.75


def hot_regions(scores: PatchScores) -> list[shapely.Geometry]:
    """The largest connected areas of likely patches, in level-0 pixels. Attention gives none."""
    probabilities = scores.probabilities()
    if probabilities is None:
        return []
    is_hot = probabilities[:, scores.classes.index(scores.drawn_class)] >= HOT_PROBABILITY
    if not is_hot.any():
        return []
    runs = _runs(scores.coords[is_hot], scores.footprint_px)
    # Rounding can leave a pixel between neighbours, which growing and shrinking closes.
    boxes = shapely.box(*(runs + np.array([-GROWTH_PX, -GROWTH_PX, GROWTH_PX, GROWTH_PX])).T)
    group_of = _groups(boxes, runs)
    largest = np.argsort(-np.bincount(group_of, runs[:, 2] - runs[:, 0]), kind="stable")
    merged = (shapely.union_all(boxes[group_of == group]) for group in largest[:MOST_REGIONS])
    shrunk = (
        one.buffer(-GROWTH_PX, join_style="mitre").simplify(0, preserve_topology=False)
        for one in merged
    )
    return [shapely.transform(one, np.rint) for one in shrunk]


def _groups(boxes: NDArray, runs: NDArray[np.int64]) -> NDArray[np.int32]:
    """Which runs share an edge. Uniting only the largest groups saves nearly all of the work."""
    one, other = shapely.STRtree(boxes).query(boxes)
    shared = np.minimum(runs[one, 2:], runs[other, 2:]) - np.maximum(runs[one, :2], runs[other, :2])
    is_edge = shared.max(axis=1) > 1
    links = coo_array((np.ones(is_edge.sum()), (one[is_edge], other[is_edge])), (len(runs),) * 2)
    return connected_components(links, directed=False)[1]


def _runs(coords: NDArray[np.int64], side_px: int) -> NDArray[np.int64]:
    """(left, top, right, bottom) of each unbroken row of patches: far fewer shapes to unite."""
    x, y = coords[np.lexsort(coords.T)].T
    is_first = np.append(True, (np.diff(y) != 0) | (np.diff(x) > side_px + 1))
    is_last = np.roll(is_first, -1)
    return np.column_stack([x[is_first], y[is_first], x[is_last] + side_px, y[is_last] + side_px])
