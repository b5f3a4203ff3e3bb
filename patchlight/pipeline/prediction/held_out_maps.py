"""What a model's maps show on slides that it has not seen, for which no annotation is needed."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.lesions import HOT_PROBABILITY, strongest_lesion
from patchlight.heatmaps.summary import FalseAlarms, are_candidates
from patchlight.models.base import MILModel
from patchlight.models.inference import score_bags
from patchlight.tasks.calibration import softmax


class HeldOutMap(NamedTuple):
    """A slide's map in a few numbers."""

    is_background: bool
    patches: int
    hot_share: float
    strongest: float

    def judged(self, false_alarms: FalseAlarms | None) -> tuple[bool, float, bool]:
        """Whether it is background, its hot share, and whether it has a lesion."""
        strength = np.array([self.strongest])
        rates = false_alarms.rates(strength, self.patches) if false_alarms else None
        has_lesion = self.strongest > 0 and (rates is None or not are_candidates(rates)[0])
        return self.is_background, self.hot_share, has_lesion


def glances(
    models: Sequence[MILModel],
    features: FeatureSet,
    bags: BagStore,
    is_background: Mapping[str, bool],
    background: int,
) -> Iterator[HeldOutMap]:
    """At each of these slides' maps. A slide whose patches have no places has none."""
    for slide in is_background:
        if models[0].independent_instances and not features.files[slide].why_no_layout:
            logits = score_bags(models, [bags.bag([slide])])[0].instance_logits
            if logits is None:
                return
            likely, layout = (
                np.delete(softmax(logits), background, 1).T,
                features.files[slide].layout(),
            )
            hot_share = float(np.mean(likely.max(axis=0) > HOT_PROBABILITY))
            strongest = strongest_lesion(likely, layout.coords, layout.footprint_px)
            yield HeldOutMap(is_background[slide], len(logits), hot_share, strongest)


def false_alarms_of(seen: Sequence[HeldOutMap]) -> FalseAlarms | None:
    """None if there are no maps at all."""
    normal = [glance for glance in seen if glance.is_background]
    strengths = tuple(sorted(round(glance.strongest, 4) for glance in normal))
    return FalseAlarms(strengths, fmean([g.patches for g in normal] or [1])) if seen else None
