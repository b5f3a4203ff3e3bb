"""Summaries of heatmaps of held-out slides, which give false-alarm rates without annotations."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.lesions import HOT_PROBABILITY, strongest_lesion
from patchlight.heatmaps.records import FalseAlarms, are_candidates
from patchlight.models.base import MILModel
from patchlight.models.inference import score_bags
from patchlight.tasks.calibration import softmax


class HeldOutMap(NamedTuple):
    """A held-out slide's heatmap in a few numbers.

    Attributes:
        is_background: Whether the slide's label is the background class.
        hot_share: The share of its patches that are hot.
        strongest: The strength of its strongest finding, or 0 if it has none.
    """

    is_background: bool
    patches: int
    hot_share: float
    strongest: float

    def judged(self, false_alarms: FalseAlarms | None) -> tuple[bool, float, bool]:
        """Whether the slide is background, its hot share, and whether it has a lesion."""
        return self.is_background, self.hot_share, self._has_lesion(false_alarms)

    def _has_lesion(self, false_alarms: FalseAlarms | None) -> bool:
        has_finding = self.strongest > 0
        if not has_finding or false_alarms is None:
            return has_finding
        rates = false_alarms.rates(np.array([self.strongest]), self.patches)
        return rates is None or not are_candidates(rates)[0]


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
    for slide in is_background:
        file = features.files[slide]
        if file.why_no_layout:
            continue
        logits = score_bags(models, [bags.bag([slide])])[0].instance_logits
        if logits is None:
            return
        # (classes other than the background, patches)
        probabilities = np.delete(softmax(logits), background, axis=1).T
        layout = file.layout()
        yield HeldOutMap(
            is_background=is_background[slide],
            patches=len(logits),
            hot_share=float(np.mean(probabilities.max(axis=0) > HOT_PROBABILITY)),
            strongest=strongest_lesion(probabilities, layout.coords, layout.footprint_px),
        )


def false_alarms_of(maps: Sequence[HeldOutMap]) -> FalseAlarms | None:
    """The strongest finding of each background slide. None if there are no heatmaps at all."""
    if not maps:
        return None
    normal = [each for each in maps if each.is_background]
    strengths = tuple(sorted(round(each.strongest, 4) for each in normal))
    mean_patches = fmean(each.patches for each in normal) if normal else 1.0
    return FalseAlarms(strengths, mean_patches)
