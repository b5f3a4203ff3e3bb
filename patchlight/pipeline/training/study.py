"""All that a cross-validation works from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import Split
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.models.bags import Bag
from patchlight.pipeline.prediction.novelty import NoveltyMeter, fit_novelty
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task


@dataclass(frozen=True)
class Study:
    """A task, and the cohort's features and folds.

    Attributes:
        inputs_digest: Identifies the features, and all that was asked.
        model_version: 1 to finish a training as the release that began it would have.
    """

    task: Task
    cohort: Cohort
    splits: list[Split]
    features: FeatureSet
    bags: BagStore
    settings: Settings
    inputs_digest: str
    model_version: int

    def labelled(self, slides: Iterable[str]) -> tuple[list[Bag], NDArray]:
        """The slides as bags, and the bags' targets."""
        groups = self.cohort.bags(slides)
        return list(map(self.bags.bag, groups)), self.task.targets(self.cohort.labels(groups))

    def novelty_meter(self, slides: Sequence[str]) -> NoveltyMeter | None:
        means = self.bags.means([slide] for slide in slides)
        return fit_novelty(means, [self.cohort.rows[s].patient for s in slides], self.settings.seed)
