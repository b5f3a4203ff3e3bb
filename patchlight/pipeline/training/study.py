"""All that a cross-validation works from."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass

from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import Split
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.models.bags import Bag
from patchlight.pipeline.prediction.novelty import NoveltyMeter, fit_novelty
from patchlight.pipeline.training.marks import PatchMarks
from patchlight.store.records import digest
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
    marks: PatchMarks

    @property
    def splits_digest(self) -> str:
        return digest([astuple(split) for split in self.splits])

    @property
    def stage_name(self) -> str:
        """What its unfinished work is called.

        Version 1 had one way to deal folds, and left them out.
        """
        if self.model_version == 1:
            return self.inputs_digest
        return digest(self.inputs_digest, self.splits_digest)

    def labelled(self, slides: Sequence[str]) -> tuple[list[Bag], NDArray]:
        """The slides as bags, and the bags' targets."""
        return list(map(self.bags.bag, self.cohort.bags(slides))), self.targets(slides)

    def marked(self, slides: Sequence[str]) -> tuple[list[Bag], NDArray]:
        """The same, with these slides' marks and no others."""
        bags = [self.bags.bag(own, self.marks.by_slide) for own in self.cohort.bags(slides)]
        return bags, self.targets(slides)

    def targets(self, slides: Sequence[str]) -> NDArray:
        return self.task.targets(self.cohort.labels(self.cohort.bags(slides)))

    def novelty_meter(self, slides: Sequence[str]) -> NoveltyMeter | None:
        means = self.bags.means([slide] for slide in slides)
        return fit_novelty(means, [self.cohort.rows[s].patient for s in slides], self.settings.seed)
