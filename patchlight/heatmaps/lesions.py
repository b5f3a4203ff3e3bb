"""Joining a slide's hot patches into lesions and candidates, and measuring them on its tissue."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse.csgraph
import scipy.spatial.distance
import scipy.special
import shapely
from numpy.typing import NDArray

from patchlight.heatmaps.averaged import Cells
from patchlight.heatmaps.outlines import smooth_outline
from patchlight.heatmaps.records import (
    HOT_PROBABILITY,
    FalseAlarms,
    FindingsRecord,
    LesionRecord,
    are_rare,
)
from patchlight.heatmaps.scored_tissue import ScoredTissue

# A patch is unsure if its probability is closer than this to HOT_PROBABILITY.
UNSURE_MARGIN = 0.3
# The number of findings that are listed and outlined. All are counted.
MOST_LESIONS = 100
# Probabilities are clipped to this, so that their log-odds are finite.
HIGHEST_PROBABILITY = 1 - 1e-6
# Rounding can leave a pixel between neighbouring patches. Growing and shrinking closes the gap.
GROWTH_PX = 0.75

# The strongest finding of the predicted class carries the prediction. So does one that holds this
# share of the evidence for the class.
LEAST_EVIDENCE_SHARE = 0.2
# A detector's evidence lies in a few patches, which a second large focus may not have. It carries
# the prediction too if it has this share of the greatest strength, and the area of so many patches.
LEAST_RELATIVE_STRENGTH = 0.2
LEAST_FOCUS_PATCHES = 9


class Lesion(LesionRecord):
    """A lesion or candidate, with what is needed to draw it."""

    trace_outline: Callable[[], shapely.Geometry]
    """Tracing takes most of a finding's time, and only pictures need it."""
    peak_patch: int
    """The index of the patch at its peak."""
    strength: float
    """The sum of its patches' log-odds."""

    @cached_property
    def outline(self) -> shapely.Geometry:
        """Smooth, in level-0 pixels, and clipped to the tissue."""
        return self.trace_outline()

    @property
    def peak_px(self) -> tuple[int, int]:
        return self.x, self.y


@dataclass(frozen=True)
class Findings:
    """What a slide's heatmap shows.

    Attributes:
        lesions: The listed lesions. Those that carry the prediction come first.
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
        return self.record.describe()

    def describe_risk(self) -> str:
        return self.record.describe_risk()


@dataclass(frozen=True)
class LesionRule:
    """What decides which of a slide's findings are lesions.

    Attributes:
        false_alarms: What the model finds in background slides, if that was measured.
        predicted: The slide's predicted class, if that class can have lesions.
        evidence: Each patch's evidence for the predicted class, if the model has any.
        is_map_trusted: False if the model's maps have failed their check.
        explains_little: Whether most of the prediction comes from the slide's mean feature.
        has_prediction: Whether there is a prediction to judge by. With neither that nor rates,
            every finding is a lesion.
        extrapolates: Whether a slide of any size gets rates.
        is_tiled_otherwise: Whether the slide was tiled unlike the background slides, whose rates
            then do not hold for it.
    """

    false_alarms: FalseAlarms | None = None
    predicted: str | None = None
    evidence: NDArray | None = None
    is_map_trusted: bool = True
    explains_little: bool = False
    has_prediction: bool = True
    extrapolates: bool = False
    is_tiled_otherwise: bool = False


class _HotRegion(NamedTuple):
    """The indices of touching hot cells of one class, with the peak first, and of their patches."""

    of_class: str
    cells: NDArray
    patches: NDArray
    strength: float


class _Verdicts(NamedTuple):
    """For each hot region, whether it is a lesion, and on what grounds."""

    is_lesion: NDArray[np.bool_]
    carries_prediction: NDArray[np.bool_]
    rates: NDArray[np.float64] | None
    why_no_rates: str


def find_lesions(
    probabilities: Mapping[str, NDArray], cells: Cells, tissue: ScoredTissue, rule: LesionRule
) -> Findings:
    """A slide's findings, from the patches' probabilities of each class that can be a lesion."""
    maps = {name: cells.averaged(of_class) for name, of_class in probabilities.items()}
    coords = cells.coords
    side_px = cells.side_px
    cell_areas = tissue.areas(coords, side_px)
    regions = _hot_regions(maps, cells, tissue)
    verdicts = _judge(regions, cells, rule)
    region_areas = np.array([cell_areas[region.cells].sum() for region in regions])
    mm_per_px = (tissue.overview.slide_mpp or 0) / 1000

    def in_mm2(area_px: float) -> float | None:
        return float(area_px) * mm_per_px**2 if mm_per_px else None

    def measure(index: int) -> Lesion:
        region = regions[index]
        of_class = maps[region.of_class]
        peak = region.cells[0]
        x, y = (coords[peak] + side_px // 2).astype(int).tolist()
        squares = tissue.clip(_merged_squares(coords[region.cells], side_px))
        hull = shapely.get_coordinates(squares.convex_hull)
        diameter_px = float(scipy.spatial.distance.pdist(hull).max())
        # The area is 0 for a patch with no tissue, which is coloured and outlined all the same.
        outlined_area = region_areas[index] or squares.area
        return Lesion(
            of_class=region.of_class,
            area_mm2=in_mm2(region_areas[index]),
            diameter_mm=diameter_px * mm_per_px if mm_per_px else None,
            peak_probability=float(of_class[peak]),
            patches=len(region.patches),
            x=x,
            y=y,
            false_alarm_rate=None if verdicts.rates is None else float(verdicts.rates[index]),
            carries_prediction=bool(verdicts.carries_prediction[index]),
            trace_outline=partial(
                smooth_outline, of_class, region.cells, cells, tissue, outlined_area
            ),
            peak_patch=int(cells.patches_of(region.cells[:1])[0]),
            strength=region.strength,
        )

    # Lesions that carry the prediction come first, then the others, each by area and then by
    # strength. Candidates follow, by strength alone.
    is_lesion = verdicts.is_lesion
    strengths = np.array([region.strength for region in regions])
    ranked_areas = np.where(is_lesion, region_areas.round(), 0)
    order = np.lexsort((-strengths, -ranked_areas, ~verdicts.carries_prediction, ~is_lesion))
    listed = order[:MOST_LESIONS]
    lesions = [measure(index) for index in listed if is_lesion[index]]
    candidates = [measure(index) for index in listed if not is_lesion[index]]
    hot_area = region_areas.sum()
    record = FindingsRecord(
        lesions=int(is_lesion.sum()),
        positive_share=float(hot_area / cell_areas.sum()) if region_areas.any() else 0.0,
        largest=tuple(finding.stored() for finding in lesions + candidates),
        unsure_patches=sum(_count_unsure(of_class) for of_class in probabilities.values()),
        candidates=int(np.sum(~is_lesion)),
        positive_mm2=in_mm2(hot_area),
        predicted_class=rule.predicted,
        why_no_rates=verdicts.why_no_rates,
        explains_little=rule.explains_little,
    )
    return Findings(lesions, candidates, record)


def _hot_regions(
    maps: Mapping[str, NDArray], cells: Cells, tissue: ScoredTissue
) -> list[_HotRegion]:
    # Every patch has some tissue, but a cell of it may be glass, or overhang the slide.
    tissue_shares = np.ones(len(cells.coords))
    if cells.cuts > 1:
        tissue_shares = tissue.shares(cells.coords, cells.side_px)
    regions = []
    for name, of_class in maps.items():
        for group in hot_groups(of_class, cells.coords, cells.side_px):
            shares = tissue_shares[group]
            # The first cell is the peak, which a reader is sent to, so it should be mostly tissue.
            on_tissue = np.concatenate([group[shares > 0.5], group[(shares > 0) & (shares <= 0.5)]])
            if len(on_tissue):
                strength = _strength(of_class[group], cells)
                regions.append(_HotRegion(name, on_tissue, cells.patches_of(on_tissue), strength))
    return regions


def _judge(regions: list[_HotRegion], cells: Cells, rule: LesionRule) -> _Verdicts:
    """A finding is a lesion if it carries the prediction, or is rare in background slides."""
    rates = None
    why_no_rates = ""
    if rule.false_alarms:
        why_no_rates = rule.false_alarms.why_no_rates
        if not why_no_rates and rule.is_tiled_otherwise:
            why_no_rates = "that was measured on slides which were tiled with other settings"
        if not why_no_rates and not rule.extrapolates:
            why_no_rates = rule.false_alarms.why_too_large(cells.size)
        if not why_no_rates:
            strengths = np.array([region.strength for region in regions])
            rates = rule.false_alarms.rates(strengths, cells.size)
    carries = _carry_prediction(regions, cells, rule)
    if rates is not None:
        is_lesion = carries | are_rare(rates)
    elif rule.has_prediction:
        is_lesion = carries
    else:
        is_lesion = np.ones(len(regions), bool)
    return _Verdicts(is_lesion, carries, rates, why_no_rates)


def _carry_prediction(
    regions: list[_HotRegion], cells: Cells, rule: LesionRule
) -> NDArray[np.bool_]:
    """Which regions the slide's prediction rests on."""
    carries = np.zeros(len(regions), bool)
    own = {i: region for i, region in enumerate(regions) if region.of_class == rule.predicted}
    if not own:
        return carries
    strongest = max(own, key=lambda index: own[index].strength)
    carries[strongest] = True
    # A map that failed its check is hot here and there on any slide, in regions of every size.
    if not rule.is_map_trusted:
        return carries

    evidence_shares = np.zeros(len(cells.patch_coords))
    if rule.evidence is not None and rule.evidence.max() > 0:
        evidence_for = rule.evidence.clip(min=0)
        evidence_shares = evidence_for / evidence_for.sum()
    least_strength = LEAST_RELATIVE_STRENGTH * own[strongest].strength
    least_cells = LEAST_FOCUS_PATCHES * cells.cuts**2
    for index, region in own.items():
        is_large_focus = region.strength >= least_strength and len(region.cells) >= least_cells
        if is_large_focus or evidence_shares[region.patches].sum() >= LEAST_EVIDENCE_SHARE:
            carries[index] = True
    return carries


def strongest_lesion(probabilities: Iterable[NDArray], cells: Cells) -> float:
    """The strength of the strongest finding of any class, or 0 if there is none."""
    strengths = []
    for of_patches in probabilities:
        of_cells = cells.averaged(of_patches)
        for group in hot_groups(of_cells, cells.coords, cells.side_px):
            strengths.append(_strength(of_cells[group], cells))
    return max(strengths, default=0.0)


def hot_groups(probabilities: NDArray, coords: NDArray, footprint_px: float) -> list[NDArray]:
    """The indices of each set of hot patches that touch, if only at a corner, likeliest first."""
    hot = np.flatnonzero(probabilities > HOT_PROBABILITY)
    if not len(hot):
        return []
    boxes, box_of_patch = _row_boxes(coords[hot], footprint_px)
    touching = shapely.STRtree(boxes).query(boxes)
    graph = scipy.sparse.coo_array((np.ones(touching.shape[1]), touching), (len(boxes), len(boxes)))
    _, group_of_box = scipy.sparse.csgraph.connected_components(graph, directed=False)
    group_of_patch = group_of_box[box_of_patch]
    order = np.lexsort((-probabilities[hot], group_of_patch))
    group_starts = np.flatnonzero(np.diff(group_of_patch[order])) + 1
    return np.split(hot[order], group_starts)


def _strength(probabilities: NDArray, cells: Cells) -> float:
    """The sum of the patches' log-odds. Cells count by their area, so that overlap adds nothing."""
    log_odds = scipy.special.logit(probabilities.clip(max=HIGHEST_PROBABILITY))
    return float(log_odds.sum()) / cells.cuts**2


def _count_unsure(probabilities: NDArray) -> int:
    return int(np.sum(np.abs(probabilities - HOT_PROBABILITY) < UNSURE_MARGIN))


def _merged_squares(coords: NDArray, footprint_px: float) -> shapely.Geometry:
    """The area that these patches cover."""
    boxes, _ = _row_boxes(coords, footprint_px)
    shrunk = shapely.union_all(boxes).buffer(-GROWTH_PX, join_style="mitre")
    return shapely.set_precision(shrunk.simplify(0, preserve_topology=False), 1)


def _row_boxes(coords: NDArray, side_px: float) -> tuple[NDArray, NDArray]:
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
