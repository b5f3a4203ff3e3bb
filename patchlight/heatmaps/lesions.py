"""Joining a slide's hot patches into lesions and candidates, and measuring them on its tissue."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from pydantic import ConfigDict
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import pdist
from scipy.special import logit
from skimage.morphology import remove_small_holes

from patchlight.heatmaps.raster import resampled, smooth_outline, unshared_fractions
from patchlight.heatmaps.records import (
    FalseAlarms,
    FindingsRecord,
    LesionRecord,
    are_candidates,
    in_words,
)
from patchlight.text import count
from patchlight.tiling.annotations import area_of
from patchlight.tiling.glass import Absorbance, Mask
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Pixels
from patchlight.tiling.tissue import FAT_CELL_UM, LEAST_GRAIN, find_tissue

HOT_PROBABILITY = 0.5
# A patch is unsure if its probability is closer than this to HOT_PROBABILITY.
UNSURE_MARGIN = 0.3
# The number of findings that are listed and outlined. All are counted.
MOST_LESIONS = 100
# Probabilities are clipped to this, so that their log-odds are finite.
HIGHEST_PROBABILITY = 1 - 1e-6
# Rounding can leave a pixel between neighbouring patches. Growing and shrinking closes the gap.
GROWTH_PX = 0.75

# Another tool, or `--min-tissue 0`, may have kept a patch in which we find less tissue than this.
# All of such a patch is coloured, so that a fault of the mask can never hide a score.
LEAST_SHARE = 0.1
# In optical density: about ten grey levels below the glass.
LEAST_ABSORBANCE = 0.04
# In an overview that is coarser than this, fat is as pale as glass and shows only by its grain.
FAT_WALL_UM = 4.0


@dataclass(frozen=True)
class ScoredTissue:
    """The tissue of a scored slide, as masks of the same shape as its overview.

    Attributes:
        mask: The area to which colours and outlines are clipped.
        counted: The part of `mask` that is neither glass nor ink, and so counts towards areas.
            None if all of `mask` counts.
    """

    mask: Mask
    overview: Overview
    counted: Mask | None = None

    @classmethod
    def find(cls, overview: Overview, coords: NDArray, footprint_px: int) -> "ScoredTissue":
        if overview.slide_mpp is None or overview.is_blank:
            return cls(np.ones(overview.pixels.shape[:2], bool), overview)
        found = find_tissue(overview)
        is_empty = cls(found.tissue, overview).shares(coords, footprint_px) < LEAST_SHARE
        empty_patches = np.zeros_like(found.tissue)
        for left, top, right, bottom in overview.boxes(coords[is_empty], footprint_px).tolist():
            empty_patches[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        counted = _without_glass(found.tissue | empty_patches, overview) & ~found.ink
        if not empty_patches.any():
            return cls(counted, overview)
        return cls(counted | empty_patches, overview, counted)

    def areas(self, coords: NDArray, footprint_px: int) -> NDArray[np.float64]:
        """Each patch's tissue in square level-0 pixels. Overlaps are divided among the patches."""
        counted = self if self.counted is None else ScoredTissue(self.counted, self.overview)
        stride_px = min(np.diff(np.unique(axis)).min(initial=footprint_px) for axis in coords.T)
        may_overlap = stride_px < footprint_px - 1
        own_fractions = unshared_fractions(coords, footprint_px) if may_overlap else 1
        return footprint_px**2 * own_fractions * counted.shares(coords, footprint_px)

    def shares(self, coords: NDArray, footprint_px: int) -> NDArray[np.float64]:
        """How much of each patch is tissue, from 0 to 1."""
        grid = Grid(coords, footprint_px, footprint_px, self.overview.mpp)
        return tissue_share(grid, self.mask, self.overview)

    def within(self, window: Window) -> Mask:
        """The mask, resampled to the window's pixels."""
        return resampled(self._grey, self.overview, window) > 127

    def clip(self, shape: shapely.Geometry) -> shapely.Geometry:
        """The part of an area, in level-0 pixels, that is tissue. With no tissue, all of it."""
        x0, y0, x1, y1 = shape.bounds
        side_px = max(x1 - x0, y1 - y0) + 1
        left, top, right, bottom = self.overview.boxes([x0, y0], side_px)[0]
        left = max(left - 1, 0)
        top = max(top - 1, 0)
        nearby = self.mask[top : bottom + 1, left : right + 1]
        if nearby.all():
            return shape

        def to_level_0(points: NDArray) -> NDArray:
            in_overview = points + np.array([left, top])
            return in_overview * self.overview.downsample + self.overview.origin_px

        tissue = shapely.transform(area_of(nearby), to_level_0)
        # A buffer of 0 drops the lines and points that are left where the two only touch.
        clipped = shape.intersection(tissue).buffer(0)
        return shape if clipped.is_empty else clipped

    @cached_property
    def _grey(self) -> Pixels:
        return self.mask * np.uint8(255)


def _without_glass(mask: Mask, overview: Overview) -> Mask:
    """Tighten the mask for tiling, which takes in a rim of glass and bridges tears and bays."""
    absorbance = Absorbance.of(overview.pixels, overview.mpp)
    is_visible = absorbance.green > LEAST_ABSORBANCE
    if overview.mpp > FAT_WALL_UM:
        is_visible |= absorbance.grain > LEAST_GRAIN
    fat_cell_px = absorbance.pixels(FAT_CELL_UM)
    return remove_small_holes(mask & is_visible, max_size=fat_cell_px**2) & mask


class Lesion(LesionRecord):
    """A lesion or candidate, with what is needed to draw it."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    outline: shapely.Geometry
    """Smooth, in level-0 pixels, and clipped to the tissue."""
    peak_patch: int
    """The index of its likeliest patch."""

    @property
    def peak_px(self) -> tuple[int, int]:
        return self.x, self.y


@dataclass(frozen=True)
class Findings:
    """What a slide's heatmap shows.

    Attributes:
        lesions: The listed lesions, largest first.
        candidates: The listed candidates, strongest first.
        record: The totals and the listed findings, as they are stored.
    """

    lesions: list[Lesion]
    candidates: list[Lesion]
    record: FindingsRecord

    @property
    def listed(self) -> list[Lesion]:
        """The lesions and candidates, in the order of their numbers."""
        return self.lesions + self.candidates

    def describe(self) -> str:
        """How many findings there are and how large they are, in words."""
        record = self.record
        if not record.lesions and not record.candidates:
            return f"No lesion: no patch has a probability over {HOT_PROBABILITY:.0%}."
        if record.positive_share < 1e-4:
            share = "under 0.01%"
        else:
            share = f"{100 * record.positive_share:.3g}%"
        candidates = count(record.candidates, "candidate")
        if not record.lesions:
            return f"{candidates}, in {share} of the tissue, but none stands out as a lesion."
        found = count(record.lesions, "lesion")
        if record.candidates:
            found += f" and {candidates}"
        text = f"{found}, in {share} of the tissue."
        longest_mm = max(lesion.diameter_mm or 0 for lesion in self.lesions)
        if longest_mm:
            text += f" Longest diameter {longest_mm:.2f} mm."
        return text

    def describe_risk(self) -> str:
        """How often a normal slide has a finding as strong as the clearest one, in words."""
        clearest = self.lesions if self.lesions else self.candidates
        if not clearest:
            return ""
        rates = [finding.false_alarm_rate for finding in clearest]
        if None in rates:
            return "How often normal slides show such a finding has not been measured."
        how_many = in_words(min(rate for rate in rates if rate))
        text = f"Of normal slides, {how_many} would show one as strong as the clearest."
        if not self.lesions:
            text += " That does not clear this slide."
        return text


class _HotRegion(NamedTuple):
    """The indices of touching hot patches of one class, likeliest first."""

    of_class: str
    patches: NDArray


def find_lesions(
    probabilities: Mapping[str, NDArray],
    coords: NDArray,
    footprint_px: int,
    tissue: ScoredTissue,
    false_alarms: FalseAlarms | None,
) -> Findings:
    """A slide's findings, from the patches' probabilities of each class that can be a lesion."""
    regions = []
    for name, of_class in probabilities.items():
        for patches in hot_groups(of_class, coords, footprint_px):
            regions.append(_HotRegion(name, patches))
    strengths = np.array([_strength(probabilities[name][patches]) for name, patches in regions])
    rates = false_alarms.rates(strengths, len(coords)) if false_alarms else None
    is_candidate = np.zeros(len(regions), bool) if rates is None else are_candidates(rates)
    patch_areas = tissue.areas(coords, footprint_px)
    region_areas = np.array([patch_areas[region.patches].sum() for region in regions])
    mm_per_px = (tissue.overview.slide_mpp or 0) / 1000

    def in_mm2(area_px: float) -> float | None:
        return float(area_px) * mm_per_px**2 if mm_per_px else None

    def measure(index: int) -> Lesion:
        name, patches = regions[index]
        peak = int(patches[0])
        x, y = (coords[peak] + footprint_px // 2).tolist()
        squares = tissue.clip(_merged_squares(coords[patches], footprint_px))
        diameter_px = float(pdist(shapely.get_coordinates(squares.convex_hull)).max())
        return Lesion(
            of_class=name,
            area_mm2=in_mm2(region_areas[index]),
            diameter_mm=diameter_px * mm_per_px if mm_per_px else None,
            peak_probability=float(probabilities[name][peak]),
            patches=len(patches),
            x=x,
            y=y,
            false_alarm_rate=None if rates is None else float(rates[index]),
            outline=tissue.clip(smooth_outline(probabilities[name], patches, coords, footprint_px)),
            peak_patch=peak,
        )

    # Lesions come first, by area and then by strength. Candidates follow, by strength alone.
    ranked_areas = np.where(is_candidate, 0, region_areas.round())
    listed = np.lexsort((-strengths, -ranked_areas, is_candidate))[:MOST_LESIONS]
    lesions = [measure(index) for index in listed if not is_candidate[index]]
    candidates = [measure(index) for index in listed if is_candidate[index]]
    hot_area = region_areas.sum()
    record = FindingsRecord(
        lesions=int(np.sum(~is_candidate)),
        positive_share=float(hot_area / patch_areas.sum()) if region_areas.any() else 0.0,
        largest=tuple(finding.stored() for finding in lesions + candidates),
        unsure_patches=sum(_count_unsure(of_class) for of_class in probabilities.values()),
        candidates=int(is_candidate.sum()),
        positive_mm2=in_mm2(hot_area),
    )
    return Findings(lesions, candidates, record)


def strongest_lesion(probabilities: Iterable[NDArray], coords: NDArray, footprint_px: int) -> float:
    """The strength of the strongest finding of any class, or 0 if there is none."""
    strengths = []
    for of_class in probabilities:
        for patches in hot_groups(of_class, coords, footprint_px):
            strengths.append(_strength(of_class[patches]))
    return max(strengths, default=0.0)


def hot_groups(probabilities: NDArray, coords: NDArray, footprint_px: int) -> list[NDArray]:
    """The indices of each set of hot patches that touch, if only at a corner, likeliest first."""
    hot = np.flatnonzero(probabilities > HOT_PROBABILITY)
    if not len(hot):
        return []
    boxes, box_of_patch = _row_boxes(coords[hot], footprint_px)
    touching = shapely.STRtree(boxes).query(boxes)
    graph = coo_array((np.ones(touching.shape[1]), touching), (len(boxes), len(boxes)))
    _, group_of_box = connected_components(graph, directed=False)
    group_of_patch = group_of_box[box_of_patch]
    order = np.lexsort((-probabilities[hot], group_of_patch))
    group_starts = np.flatnonzero(np.diff(group_of_patch[order])) + 1
    return np.split(hot[order], group_starts)


def _strength(probabilities: NDArray) -> float:
    """The sum of the patches' log-odds."""
    return float(logit(probabilities.clip(max=HIGHEST_PROBABILITY)).sum())


def _count_unsure(probabilities: NDArray) -> int:
    return int(np.sum(np.abs(probabilities - HOT_PROBABILITY) < UNSURE_MARGIN))


def _merged_squares(coords: NDArray, footprint_px: int) -> shapely.Geometry:
    """The area that these patches cover."""
    boxes, _ = _row_boxes(coords, footprint_px)
    shrunk = shapely.union_all(boxes).buffer(-GROWTH_PX, join_style="mitre")
    return shapely.set_precision(shrunk.simplify(0, preserve_topology=False), 1)


def _row_boxes(coords: NDArray, side_px: int) -> tuple[NDArray, NDArray]:
    """A slightly grown box for each unbroken row of patches, and the index of each patch's box.

    There are far fewer rows than patches, which makes the geometry fast.
    """
    order = np.lexsort(coords.T)
    x, y = coords[order].T
    is_first = np.append(True, (np.diff(y) != 0) | (np.diff(x) > side_px + 1))
    is_last = np.roll(is_first, -1)
    reach = side_px + GROWTH_PX
    boxes = shapely.box(
        x[is_first] - GROWTH_PX, y[is_first] - GROWTH_PX, x[is_last] + reach, y[is_last] + reach
    )
    box_in_order = np.cumsum(is_first) - 1
    return boxes, box_in_order[np.argsort(order)]
