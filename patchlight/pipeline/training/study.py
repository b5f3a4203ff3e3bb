"""All that a cross-validation works from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import Split
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.models.bags import Bag
from patchlight.models.base import MILModel
from patchlight.models.catalog import ModelSpec, find_record, in_study
from patchlight.models.fold import FoldBags
from patchlight.models.mean_pooling import LinearModel
from patchlight.models.objective import Objective
from patchlight.pipeline.prediction.held_out_maps import HeldOutMap, glances
from patchlight.pipeline.prediction.novelty import NoveltyMeter, fit_novelty
from patchlight.pipeline.training.annotations import PatchAnnotations
from patchlight.release import VERSION
from patchlight.settings import Settings
from patchlight.store.model_info import CLINICAL, COMBINED, Calibration, Fitted
from patchlight.store.predictions import Covariates
from patchlight.store.records import digest
from patchlight.tasks.base import FOLD_TEMPERATURE_SD, HeldOut, Task
from patchlight.tasks.clinical import fit_clinical, with_covariates


class Tried(NamedTuple):
    """A model's raw outputs for some bags of slides that it has not seen.

    `outputs_of` gives those of any bags. `folds` says which fold's model gave each, if several did.
    """

    bags: list[list[str]]
    outputs: NDArray
    outputs_of: Callable[[list[Bag]], NDArray]
    folds: NDArray | None = None


class Baseline(NamedTuple):
    """A fold's mean pooling alone."""

    model: LinearModel
    tried: Tried
    calibration: Calibration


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
    marks: PatchAnnotations
    covariates: dict[str, Covariates]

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

    def glances(self, model: MILModel, slides: Iterable[str]) -> list[HeldOutMap]:
        if self.background is None:
            return []
        is_background = {s: self.cohort.rows[s].label == self.task.background for s in slides}
        return list(glances([model], self.features, self.bags, is_background, self.background))

    def objective(self, split: Split) -> Objective:
        return self.task.objective(self.targets(split.seen))

    def fit(self, tried: Tried, trained: Sequence[str], doubt: float) -> Fitted:
        """The calibration of a model of the slides `trained`, and its clinical models."""
        held_out, targets = self.held_out(tried, trained, doubt), self.targets(trained)
        calibrate = partial(self.task.calibrate, trained=targets, coverage=self.settings.coverage)
        if not self.settings.covariate:
            return Fitted(calibration=calibrate(held_out))
        seen, unseen = (
            [[self.covariates[slide] for slide in bag] for bag in bags]
            for bags in (self.cohort.bags(trained), tried.bags)
        )
        clinical, combined = fit_clinical(self.task, (seen, targets), unseen, held_out)
        assert held_out.of_trained
        # The clinical model has so few weights that its own patients can calibrate it.
        alone = with_covariates(clinical, held_out.of_trained(), seen)[CLINICAL]
        patients = len(self.cohort.patients(trained))
        others = {
            CLINICAL: calibrate(HeldOut(alone, targets, patients, FOLD_TEMPERATURE_SD, alone.copy)),
            COMBINED: calibrate(combined),
        }
        return Fitted(calibration=calibrate(held_out), clinical=clinical, other_calibrations=others)

    def calibrate(self, tried: Tried, trained: Sequence[str], doubt: float) -> Calibration:
        held_out = self.held_out(tried, trained, doubt)
        return self.task.calibrate(held_out, self.targets(trained), self.settings.coverage)

    def held_out(self, tried: Tried, trained: Sequence[str], doubt: float) -> HeldOut:
        return HeldOut(
            outputs=tried.outputs.astype(np.float64),
            targets=self.task.targets(self.cohort.labels(tried.bags)),
            patients=len({self.cohort.rows[slides[0]].patient for slides in tried.bags}),
            doubt=doubt,
            of_trained=cache(lambda: tried.outputs_of(self.labelled(trained)[0])),
            folds=tried.folds,
        )

    @cached_property
    def baselines(self) -> list[Baseline]:
        return list(map(self.baseline, self.splits))

    def baseline(self, split: Split) -> Baseline:
        """Mean pooling, fitted and calibrated as in the fold's own model."""
        data = FoldBags.of(find_record(self.spec.name).members, *self.parts(split))
        fitted = data.mean_pooling(self.objective(split), self.spec.classes)
        assert fitted
        (model, logits), rows = fitted, self.rows(split)
        tried = Tried([rows[row] for row in np.concatenate(data.parts)], logits, model.of_bags)
        return Baseline(model, tried, self.calibrate(tried, split.seen, FOLD_TEMPERATURE_SD))

    def novelty_meter(self, slides: Sequence[str]) -> NoveltyMeter | None:
        means = self.bags.means([slide] for slide in slides)
        return fit_novelty(means, [self.cohort.rows[s].patient for s in slides], self.settings.seed)
