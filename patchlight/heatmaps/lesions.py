"""A slide's findings: its hot patches joined into lesions, and measured."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist
from scipy.special import logit
from skimage.morphology import remove_small_holes

from patchlight.heatmaps.paint import resampled, smooth_outline, unshared
from patchlight.heatmaps.summary import FalseAlarms, are_candidates, in_words
from patchlight.text import count
from patchlight.tiling.annotations import area_of
from patchlight.tiling.glass import Absorbance, Mask
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Pixels
from patchlight.tiling.tissue import FAT_CELL_UM, LEAST_GRAIN, find_tissue

# Another tool, or `--min-tissue 0`, may have kept a patch in which we find no tissue. Such a patch
# is painted whole, so that a fault of the mask can never hide a score.
LEAST_SHARE = 0.1
# In optical density: about ten grey levels below the glass.
LEAST_ABSORBANCE = 0.04
# In a coarser overview, fat is as pale as glass and shows only by its grain.
FAT_WALL_UM = 4.0


@dataclass(frozen=True)
class ScoredTissue:
    """The tissue of a scored slide, as masks that lie pixel for pixel on its overview.

    Paint and outlines keep to `mask`. `counted`, where it is given, is the part of it that is
    neither glass nor ink, and only that has an area.
    """

    mask: Mask
    overview: Overview
    counted: Mask | None = None

    @classmethod
    def find(cls, overview: Overview, coords: NDArray, footprint_px: int) -> "ScoredTissue":
        if overview.slide_mpp is None or overview.is_blank:
            return cls(np.ones(overview.pixels.shape[:2], bool), overview)
        found = find_tissue(overview)
        is_bare = cls(found.tissue, overview).shares(coords, footprint_px) < LEAST_SHARE
        bare = np.zeros_like(found.tissue)
        for left, top, right, bottom in overview.boxes(coords[is_bare], footprint_px).tolist():
            bare[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        counted = _without_glass(found.tissue | bare, overview) & ~found.ink
        return cls(counted | bare, overview, counted if bare.any() else None)

    def areas(self, coords: NDArray, footprint_px: int) -> NDArray[np.float64]:
        """Each patch's tissue in square level-0 pixels. Patches share what they have in common."""
        counted = self if self.counted is None else ScoredTissue(self.counted, self.overview)
        gaps = (np.diff(np.unique(axis)).min(initial=footprint_px) for axis in coords.T)
        alone = unshared(coords, footprint_px) if min(gaps) < footprint_px - 1 else 1
        return footprint_px**2 * alone * counted.shares(coords, footprint_px)

    def shares(self, coords: NDArray, footprint_px: int) -> NDArray[np.float64]:
        """How much of each patch is tissue, from 0 to 1."""
        grid = Grid(coords, footprint_px, footprint_px, self.overview.mpp)
        return tissue_share(grid, self.mask, self.overview)

    def within(self, window: Window) -> Mask:
        return resampled(self._grey, self.overview, window) > 127

    def clip(self, shape: shapely.Geometry) -> shapely.Geometry:
        """The part of an area, in level-0 pixels, that is tissue."""
        x0, y0, x1, y1 = shape.bounds
        ((left, top, right, bottom),) = self.overview.boxes([x0, y0], max(x1 - x0, y1 - y0) + 1)
        left, top = max(left - 1, 0), max(top - 1, 0)
        if (near := self.mask[top : bottom + 1, left : right + 1]).all():
            return shape
        origin, step = self.overview.origin_px, self.overview.downsample
        tissue = shapely.transform(
            area_of(near), lambda xy: (xy + np.array([left, top])) * step + origin
        )
        # A buffer of 0 drops the lines and points that are left where the two only touch.
        clipped = shape.intersection(tissue).buffer(0)
        return shape if clipped.is_empty else clipped

    @cached_property
    def _grey(self) -> Pixels:
        return self.mask * np.uint8(255)


def _without_glass(mask: Mask, overview: Overview) -> Mask:
    """The mask for tiling is generous: it takes in a rim of glass, and bridges tears and bays."""
    light = Absorbance.of(overview.pixels, overview.mpp)
    shows = light.green > LEAST_ABSORBANCE
    if overview.mpp > FAT_WALL_UM:
        shows |= light.grain > LEAST_GRAIN
    return remove_small_holes(mask & shows, max_size=light.pixels(FAT_CELL_UM) ** 2) & mask


HOT_PROBABILITY = 0.5
MOST_LESIONS = 100
SUREST = 1 - 1e-6
# Rounding can leave a pixel between neighbours, which growing and shrinking closes.
GROWTH_PX = 0.75


@dataclass(frozen=True)
class Lesion:
    """Hot patches that touch. `outline` is smooth, in level-0 pixels and clipped to the tissue.

    `peak_px` is the centre of the likeliest patch, whose index is `peak_patch`.
    A slide with no known scale has no sizes.
    """

    of_class: str
    outline: shapely.Geometry
    patches: int
    peak_patch: int
    peak_px: tuple[int, int]
    peak_probability: float
    area_mm2: float | None
    diameter_mm: float | None
    false_alarm_rate: float | None = None

    def measurements(self) -> dict[str, float]:
        """What is known of it, under the exported names."""
        names = ("area_mm2", "diameter_mm", "peak_probability", "patches", "false_alarm_rate")
        values = {name: getattr(self, name) for name in names}
        return {name: round(value, 6) for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class Findings:
    """What a slide's map shows.

    Attributes:
        lesions: The largest of the `count` lesions that background slides seldom show the like of.
        candidates: The strongest of the `candidate_count` others.
        positive_share: The share of the scored tissue that is hot, be it lesion or candidate.
        positive_mm2: That tissue's area.
        unsure_patches: How many have a probability near a half.
    """

    lesions: list[Lesion]
    count: int
    candidates: list[Lesion]
    candidate_count: int
    positive_share: float
    positive_mm2: float | None
    unsure_patches: int

    def describe(self) -> str:
        if not self.count + self.candidate_count:
            return f"No lesion: no patch has a probability over {HOT_PROBABILITY:.0%}."
        share = "under 0.01" if self.positive_share < 1e-4 else f"{100 * self.positive_share:.3g}"
        others = count(self.candidate_count, "candidate")
        if not self.count:
            return f"{others}, in {share}% of the tissue, but none stands out as a lesion."
        found = count(self.count, "lesion") + (f" and {others}" if self.candidate_count else "")
        longest = max(lesion.diameter_mm or 0 for lesion in self.lesions)
        size = f" Longest diameter {longest:.2f} mm." if longest else ""
        return f"{found}, in {share}% of the tissue.{size}"

    def describe_risk(self) -> str:
        """How often the clearest finding's like is a false alarm."""
        if not (rates := [found.false_alarm_rate for found in self.lesions or self.candidates]):
            return ""
        if None in rates:
            return "How often normal slides show the like has not been measured."
        how_many = in_words(min(filter(None, rates)))
        doubt = "" if self.lesions else " That does not clear this slide."
        return f"Of normal slides, {how_many} would show one as strong as the clearest.{doubt}"


def strongest_lesion(probabilities: Iterable[NDArray], coords: NDArray, footprint_px: int) -> float:
    """The greatest strength of any class's lesion, or 0."""
    groups = (p[rows] for p in probabilities for rows in hot_groups(p, coords, footprint_px))
    return max(map(_strength, groups), default=0.0)


def find_lesions(
    probabilities: Mapping[str, NDArray],
    coords: NDArray,
    footprint_px: int,
    tissue: ScoredTissue,
    false_alarms: FalseAlarms | None,
) -> Findings:
    """A slide's lesions, from each patch's probability of every class that a lesion can be of."""
    groups = [
        (name, patches)
        for name, likely in probabilities.items()
        for patches in hot_groups(likely, coords, footprint_px)
    ]
    strengths = np.array([_strength(probabilities[name][patches]) for name, patches in groups])
    rates = false_alarms.rates(strengths, len(coords)) if false_alarms else None
    is_candidate = np.zeros(len(groups), bool) if rates is None else are_candidates(rates)
    areas = tissue.areas(coords, footprint_px)
    sizes = np.array([areas[patches].sum() for _, patches in groups])
    mm = (tissue.overview.slide_mpp or 0) / 1000

    def measure(index: int) -> Lesion:
        (name, patches), likely = groups[index], probabilities[groups[index][0]]
        squares = tissue.clip(_squares(coords[patches], footprint_px))
        x, y = (coords[patches[0]] + footprint_px // 2).tolist()
        diameter_px = float(pdist(shapely.get_coordinates(squares.convex_hull)).max())
        return Lesion(
            of_class=name,
            outline=tissue.clip(smooth_outline(likely, patches, coords, footprint_px)),
            patches=len(patches),
            peak_patch=int(patches[0]),
            peak_px=(x, y),
            peak_probability=float(likely[patches[0]]),
            area_mm2=float(sizes[index]) * mm**2 if mm else None,
            diameter_mm=diameter_px * mm or None,
            false_alarm_rate=None if rates is None else float(rates[index]),
        )

    listed = np.lexsort((-strengths, -sizes.round() * ~is_candidate, is_candidate))[:MOST_LESIONS]
    unsure = sum(np.sum(np.abs(p - HOT_PROBABILITY) < 0.3) for p in probabilities.values())
    return Findings(
        lesions=[measure(index) for index in listed if not is_candidate[index]],
        count=int(np.sum(~is_candidate)),
        candidates=[measure(index) for index in listed if is_candidate[index]],
        candidate_count=int(is_candidate.sum()),
        positive_share=float(sizes.sum() / areas.sum()) if sizes.any() else 0.0,
        positive_mm2=float(sizes.sum()) * mm**2 if mm else None,
        unsure_patches=int(unsure),
    )


def _strength(probabilities: NDArray) -> float:
    return float(logit(probabilities.clip(max=SUREST)).sum())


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


def _squares(coords: NDArray, footprint_px: int) -> shapely.Geometry:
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
