"""All that a cross-validation works from."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import Split
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import ModelSpec, in_study
from patchlight.models.objective import Objective
from patchlight.pipeline.prediction.glances import Glance, glances
from patchlight.pipeline.prediction.novelty import NoveltyMeter, fit_novelty
from patchlight.pipeline.training.marks import PatchMarks
from patchlight.release import VERSION
from patchlight.store.model_info import Calibration
from patchlight.store.records import digest
from patchlight.store.settings import Settings
from patchlight.tasks.base import HeldOut, Task


@dataclass(frozen=True)
class Study:
    """A task, and the cohort's features and folds. `inputs_digest` identifies all but the folds."""

    task: Task
    cohort: Cohort
    splits: list[Split]
    features: FeatureSet
    bags: BagStore
    settings: Settings
    inputs_digest: str
    marks: PatchMarks

    @property
    def splits_digest(self) -> str:
        return digest([astuple(split) for split in self.splits])

    @property
    def stage_name(self) -> str:
        """What its unfinished work is called. Another version's folds are not mixed with ours."""
        return digest(self.inputs_digest, self.splits_digest, VERSION)

    @property
    def background(self) -> int | None:
        return self.task.outputs.index(self.task.background) if self.task.background else None

    @cached_property
    def spec(self) -> ModelSpec:
        """The network that --model means here, with the options that start it."""
        shape, options = (self.features.origin().dimensions,), self.settings.model_options()
        named = ModelSpec(self.settings.model, shape, len(self.task.outputs), options)
        return in_study(named, self.background)

    def labelled(self, slides: Sequence[str]) -> tuple[list[Bag], NDArray]:
        """The slides as bags, and the bags' targets."""
        return list(map(self.bags.bag, self.cohort.bags(slides))), self.targets(slides)

    def marked(self, slides: Sequence[str]) -> tuple[list[Bag], NDArray]:
        """The same, with these slides' marks and no others."""
        bags = [self.bags.bag(group, self.marks.by_slide) for group in self.cohort.bags(slides)]
        return bags, self.targets(slides)

    def targets(self, slides: Sequence[str]) -> NDArray:
        return self.task.targets(self.cohort.labels(self.cohort.bags(slides)))

    def parts(
        self, split: Split
    ) -> tuple[tuple[list[Bag], NDArray], tuple[list[Bag], NDArray], list[str]]:
        """A fold's training bags, its validation bags, and the patient of each."""
        patients = [self.cohort.rows[slides[0]].patient for slides in self.rows(split)]
        return self.marked(split.training), self.marked(split.validation), patients

    def rows(self, split: Split) -> list[list[str]]:
        """The slides of each of those bags."""
        return self.cohort.bags(split.training) + self.cohort.bags(split.validation)

    def glances(self, model: MILModel, slides: Iterable[str]) -> list[Glance]:
        if self.background is None:
            return []
        is_background = {s: self.cohort.rows[s].label == self.task.background for s in slides}
        return list(glances([model], self.features, self.bags, is_background, self.background))

    def objective(self, split: Split) -> Objective:
        return self.task.objective(self.targets(split.seen))

    def calibrate(
        self,
        bags: Sequence[Sequence[str]],
        outputs: NDArray,
        trained: Sequence[str],
        outputs_of: Callable[[list[Bag]], NDArray],
        doubt: float = math.inf,
    ) -> Calibration:
        """For a model of the slides `trained`, from its outputs for other bags of slides."""
        evidence = HeldOut(
            outputs=outputs.astype(np.float64),
            targets=self.task.targets(self.cohort.labels(bags)),
            patients=len({self.cohort.rows[slides[0]].patient for slides in bags}),
            doubt=doubt,
            of_trained=lambda: outputs_of(self.labelled(trained)[0]),
        )
        return self.task.calibrate(evidence, self.targets(trained), self.settings.coverage)

    def novelty_meter(self, slides: Sequence[str]) -> NoveltyMeter | None:
        means = self.bags.means([slide] for slide in slides)
        return fit_novelty(means, [self.cohort.rows[s].patient for s in slides], self.settings.seed)
