"""Summaries of heatmaps of held-out slides, which give false-alarm rates without annotations."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.averaged import Cells
from patchlight.heatmaps.lesions import strongest_lesion
from patchlight.heatmaps.records import HOT_PROBABILITY, FalseAlarms, are_rare
from patchlight.models.base import MILModel
from patchlight.models.inference import BagScores, score_bags
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.tasks.calibration import softmax

# Small slides can then share a pass through the model, and few slides' scores are in memory.
SCORED_TOGETHER = 32


class HeldOutMap(NamedTuple):
    """A held-out slide's heatmap in a few numbers.

    Attributes:
        is_background: Whether the slide's label is the background class.
        patches: Its size, in patches that would not overlap.
        hot_share: The share of its patches that are hot.
        strongest: The strength of its strongest finding, or 0 if it has none.
    """

    is_background: bool
    patches: float
    hot_share: float
    strongest: float

    def judged(self, false_alarms: FalseAlarms | None) -> tuple[bool, float, bool]:
        """Whether the slide is background, its hot share, and whether its map marks it."""
        return self.is_background, self.hot_share, self._raises_alarm(false_alarms)

    def _raises_alarm(self, false_alarms: FalseAlarms | None) -> bool:
        has_finding = self.strongest > 0
        if not has_finding or false_alarms is None:
            return has_finding
        rates = false_alarms.rates(np.array([self.strongest]), self.patches)
        return rates is None or bool(are_rare(rates)[0])


def summarise_maps(
    models: Sequence[MILModel],
    features: FeatureSet,
    bags: BagStore,
    is_background: Mapping[str, bool],
    background: int,
) -> Iterator[HeldOutMap]:
    """Summarise the heatmap of each slide in `is_background` whose patches have positions.

    `background` is the number of the background class.
    """
    if not models[0].independent_instances:
        return
    placed = [slide for slide in is_background if not features.files[slide].why_no_layout]
    for slide, scores in _each_scored(models, bags, placed):
        logits = scores.instance_logits
        if logits is None:
            return
        # (classes other than the background, patches)
        probabilities = np.delete(softmax(logits), background, axis=1).T
        layout = features.files[slide].layout()
        cells = Cells.of(layout.coords, layout.footprint_px)
        yield HeldOutMap(
            is_background=is_background[slide],
            patches=cells.size,
            hot_share=float(np.mean(probabilities.max(axis=0) > HOT_PROBABILITY)),
            strongest=strongest_lesion(probabilities, cells),
        )


def _each_scored(
    models: Sequence[MILModel], bags: BagStore, slides: Sequence[str]
) -> Iterator[tuple[str, BagScores]]:
    for start in range(0, len(slides), SCORED_TOGETHER):
        some = slides[start : start + SCORED_TOGETHER]
        yield from zip(some, score_bags(models, [bags.bag([slide]) for slide in some]), strict=True)


def false_alarms_of(maps: Sequence[HeldOutMap]) -> FalseAlarms | None:
    """The strongest finding of each background slide. None if there are no heatmaps at all."""
    if not maps:
        return None
    normal = [each for each in maps if each.is_background]
    strengths = tuple(sorted(round(each.strongest, 4) for each in normal))
    sizes = [each.patches for each in normal] or [1.0]
    return FalseAlarms(strengths, fmean(sizes), float(max(sizes)))


def false_alarms_by_area(info: ModelInfo, calibration: Calibration) -> FalseAlarms | None:
    """A calibration's false alarms, with strengths and sizes in patches that would not overlap.

    Models of format 3 or before counted each overlapping patch in full.
    """
    stored = calibration.false_alarms
    if stored is None or stored.most_patches or info.tissue is None:
        return stored
    own_share = (1 - info.tissue.overlap) ** 2
    strengths = tuple(strength * own_share for strength in stored.strengths)
    return FalseAlarms(strengths, stored.patches * own_share)
