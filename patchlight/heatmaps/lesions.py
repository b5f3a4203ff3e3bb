"""A slide's findings: its hot patches joined into lesions, and measured."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist

from patchlight.heatmaps.scored_tissue import ScoredTissue

HOT_PROBABILITY = 0.5
MOST_LESIONS = 100
# Rounding can leave a pixel between neighbours, which growing and shrinking closes.
GROWTH_PX = 0.75


@dataclass(frozen=True)
class Lesion:
    """Hot patches that touch. `outline` is in level-0 pixels, clipped to the tissue.

    `peak_px` is the centre of the likeliest patch. A slide with no known scale has no sizes.
    """

    of_class: str
    outline: shapely.Geometry
    patches: int
    peak_px: tuple[int, int]
    peak_probability: float
    area_mm2: float | None
    diameter_mm: float | None

    def measurements(self) -> dict[str, float]:
        """What is known of it, under the exported names."""
        names = ("area_mm2", "diameter_mm", "peak_probability", "patches")
        values = {name: getattr(self, name) for name in names}
        return {name: round(value, 6) for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Findings:
    """A slide's number of lesions, their share of its tissue, and the largest of them in order.

    `unsure_patches` counts those whose probability is near a half.
    """

    lesions: list[Lesion]
    count: int
    positive_share: float
    unsure_patches: int = 0

    def describe(self) -> str:
        if not self.count:
            return f"No lesion: no patch has a probability over {HOT_PROBABILITY:.0%}."
        share = "under 0.01" if self.positive_share < 1e-4 else f"{100 * self.positive_share:.3g}"
        text = f"{self.count:,} lesion{'s' * (self.count > 1)}, in {share}% of the tissue."
        if longest := max(lesion.diameter_mm or 0 for lesion in self.lesions):
            text += f" Longest diameter {longest:.2f} mm."
        return text


def find_lesions(
    probabilities: Mapping[str, NDArray], coords: NDArray, footprint_px: int, tissue: ScoredTissue
) -> Findings:
    """A slide's lesions, from each patch's probability of every class that a lesion can be of."""
    shares = tissue.shares(coords, footprint_px)
    groups = [
        (name, patches)
        for name, likely in probabilities.items()
        for patches in hot_groups(likely, coords, footprint_px)
    ]
    sizes = np.array([shares[patches].sum() for _, patches in groups])
    mm = (tissue.overview.slide_mpp or 0) / 1000

    def measure(name: str, patches: NDArray) -> Lesion:
        outline = _outline(coords[patches], footprint_px)
        if shares[patches].min() < 1:
            outline = tissue.clip(outline)
        x, y = (coords[patches[0]] + footprint_px // 2).tolist()
        return Lesion(
            of_class=name,
            outline=outline,
            patches=len(patches),
            peak_px=(x, y),
            peak_probability=float(probabilities[name][patches[0]]),
            area_mm2=outline.area * mm**2 or None,
            diameter_mm=float(pdist(shapely.get_coordinates(outline.convex_hull)).max()) * mm
            or None,
        )

    largest = [measure(*groups[i]) for i in np.argsort(-sizes, kind="stable")[:MOST_LESIONS]]
    largest.sort(key=lambda lesion: (-round(lesion.outline.area), -lesion.peak_probability))
    share = float(sizes.sum() / shares.sum()) if sizes.any() else 0.0
    unsure = sum(
        np.sum(np.abs(likely - HOT_PROBABILITY) < 0.3) for likely in probabilities.values()
    )
    return Findings(largest, len(groups), share, int(unsure))


def hot_groups(probabilities: NDArray, coords: NDArray, footprint_px: int) -> list[NDArray]:
    """The indices of each set of hot patches that touch, if only at a corner, likeliest first."""
    hot = np.flatnonzero(probabilities > HOT_PROBABILITY)
    if not len(hot):
        return []
    boxes, run_of = _runs(coords[hot], footprint_px)
    pairs = shapely.STRtree(boxes).query(boxes)
    links = coo_array((np.ones(pairs.shape[1]), pairs), (len(boxes),) * 2)
    group_of = connected_components(links, directed=False)[1][run_of]
    order = np.lexsort((-probabilities[hot], group_of))
    return np.split(hot[order], np.flatnonzero(np.diff(group_of[order])) + 1)


def _outline(coords: NDArray, footprint_px: int) -> shapely.Geometry:
    merged = shapely.union_all(_runs(coords, footprint_px)[0])
    shrunk = merged.buffer(-GROWTH_PX, join_style="mitre").simplify(0, preserve_topology=False)
    return shapely.set_precision(shrunk, 1)


def _runs(coords: NDArray, side_px: int) -> tuple[NDArray, NDArray]:
    """A grown box for each unbroken row of patches, and each patch's box: far fewer shapes."""
    order = np.lexsort(coords.T)
    x, y = coords[order].T
    is_first = np.append(True, (np.diff(y) != 0) | (np.diff(x) > side_px + 1))
    is_last = np.roll(is_first, -1)
    far = side_px + GROWTH_PX
    boxes = shapely.box(
        x[is_first] - GROWTH_PX, y[is_first] - GROWTH_PX, x[is_last] + far, y[is_last] + far
    )
    return boxes, (np.cumsum(is_first) - 1)[np.argsort(order)]
