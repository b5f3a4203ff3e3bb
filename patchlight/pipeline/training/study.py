"""A study: the task, cohort, features and folds that a cross-validation works from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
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
from patchlight.pipeline.evaluation.confounders import cohort_rows
from patchlight.pipeline.prediction.held_out_maps import HeldOutMap, summarise_maps
from patchlight.pipeline.prediction.novelty import NoveltyMeter, fit_novelty
from patchlight.pipeline.training.annotations import PatchAnnotations
from patchlight.release import VERSION
from patchlight.settings import Settings
from patchlight.store.model_info import CLINICAL, COMBINED, Calibration, Fitted
from patchlight.store.predictions import Covariates
from patchlight.store.records import digest
from patchlight.tasks.base import FOLD_TEMPERATURE_SD, HeldOut, Task
from patchlight.tasks.clinical import fit_clinical, with_covariates

# Labels are taken to be the slides' own if they differ in more than this share of the patients who
# have several slides. A few such patients may only be mistakes in a table of patients' labels.
DIFFERING_SHARE = 0.1


class HeldOutBags(NamedTuple):
    """A model's raw outputs for held-out bags.

    Attributes:
        bags: The slides of each bag.
        outputs_of: Computes the same model's outputs for any bags.
        folds: The fold whose model gave each output, if the outputs are from several.
    """

    bags: list[list[str]]
    outputs: NDArray
    outputs_of: Callable[[list[Bag]], NDArray]
    folds: NDArray | None = None


class FoldParts(NamedTuple):
    """A fold's training and validation bags with their targets.

    `slides` and `patients` are of each training bag, and then of each validation bag.
    """

    training: tuple[list[Bag], NDArray]
    validation: tuple[list[Bag], NDArray]
    slides: list[list[str]]
    patients: list[str]


class Baseline(NamedTuple):
    """A fold's mean-pooling baseline, with its held-out outputs and their calibration."""

    model: LinearModel
    held_out: HeldOutBags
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
    annotations: PatchAnnotations
    covariates: dict[str, Covariates]

    @property
    def splits_digest(self) -> str:
        return digest([(s.name, s.training, s.validation, s.test) for s in self.splits])

    @property
    def staging_name(self) -> str:
        """The name of its unfinished work. The version keeps other releases' folds out."""
        return digest(self.inputs_digest, self.splits_digest, VERSION)

    @property
    def background(self) -> int | None:
        """The number of the background class, if there is one."""
        return self.task.outputs.index(self.task.background) if self.task.background else None

    @cached_property
    def spec(self) -> ModelSpec:
        """The network that --model means here, with the options that build it."""
        return self.spec_with(self.settings)

    def spec_with(self, settings: Settings) -> ModelSpec:
        shape = (self.features.origin().dimensions,)
        named = ModelSpec(settings.model, shape, len(self.task.outputs), settings.model_options())
        return in_study(named, self.background)

    @cached_property
    def is_cross_validated(self) -> bool:
        """Whether some fold trains on each test slide, so that no test set is kept apart."""
        tested = {slide for split in self.splits for slide in split.test}
        seen = {slide for split in self.splits for slide in split.seen}
        return tested <= seen

    def main_measure(
        self, bags: list[list[str]], outputs: NDArray, calibration: Calibration
    ) -> float | None:
        """The task's main measure of raw outputs for these bags, or None if it is not defined."""
        if not bags:
            return None
        rows = cohort_rows(self.task, self.cohort, [("", slides) for slides in bags])
        predictions = np.fromiter((self.task.predict(row, calibration) for row in outputs), object)
        return self.task.scoring.main(replace(rows, predictions=predictions, within=None))

    @cached_property
    def has_slide_labels(self) -> bool:
        """Whether each slide was labelled for itself, as shown by patients whose labels differ."""
        seen = {slide for split in self.splits for slide in split.seen}
        several = [slides for slides in self.cohort.patients(seen) if len(slides) > 1]
        differing = [slides for slides in several if len(self.cohort.bags(slides)) > 1]
        return len(differing) > DIFFERING_SHARE * len(several)

    def grouped(self, slides: Iterable[str]) -> list[list[str]]:
        """The slides of each bag.

        A patient's label may be earned by any one of their slides, so those are one bag. A slide's
        own label says more, so such a slide is a bag by itself.
        """
        return _each_alone(slides) if self.has_slide_labels else self.cohort.bags(slides)

    def labelled(self, slides: Sequence[str]) -> tuple[list[Bag], NDArray]:
        """The slides as bags, and the bags' targets."""
        bags = [self.bags.bag(group) for group in self.grouped(slides)]
        return bags, self.targets(slides)

    def targets(self, slides: Sequence[str]) -> NDArray:
        """The targets of the bags that these slides form."""
        return self.task.targets(self.cohort.labels(self.grouped(slides)))

    def parts(self, split: Split, trains_on_slides: bool = False) -> FoldParts:
        """A fold's bags. With `trains_on_slides`, each training slide is a bag of its own."""
        training = _each_alone(split.training) if trains_on_slides else self.grouped(split.training)
        validation = self.grouped(split.validation)
        slides = training + validation
        patients = [self.cohort.rows[of_bag[0]].patient for of_bag in slides]
        return FoldParts(self._annotated(training), self._annotated(validation), slides, patients)

    def _annotated(self, groups: list[list[str]]) -> tuple[list[Bag], NDArray]:
        """The bags of these groups of slides, with their patch annotations, and their targets."""
        bags = [self.bags.bag(slides, self.annotations.by_slide) for slides in groups]
        return bags, self.task.targets(self.cohort.labels(groups))

    def summarise_maps(self, model: MILModel, slides: Iterable[str]) -> list[HeldOutMap]:
        """Summaries of these held-out slides' heatmaps, if the task has a background class."""
        if self.background is None:
            return []
        is_background = {s: self.cohort.rows[s].label == self.task.background for s in slides}
        return list(
            summarise_maps([model], self.features, self.bags, is_background, self.background)
        )

    def objective(self, split: Split) -> Objective:
        return self.task.objective(self.targets(split.seen))

    def calibrate_with_covariates(
        self, outputs: HeldOutBags, trained: Sequence[str], temperature_sd: float
    ) -> Fitted:
        """The calibration of a model that was trained on `trained`, and its clinical models."""
        held_out = self.held_out(outputs, trained, temperature_sd)
        targets = self.targets(trained)
        calibrate = partial(self.task.calibrate, trained=targets, coverage=self.settings.coverage)
        if not self.settings.covariate:
            return Fitted(calibration=calibrate(held_out))
        of_trained = self._covariates_of(self.grouped(trained))
        of_held_out = self._covariates_of(outputs.bags)
        clinical, combined = fit_clinical(self.task, (of_trained, targets), of_held_out, held_out)
        assert held_out.of_trained
        # The clinical model has so few weights that its own patients can calibrate it.
        clinical_outputs = with_covariates(clinical, held_out.of_trained(), of_trained)[CLINICAL]
        own_patients = HeldOut(
            outputs=clinical_outputs,
            targets=targets,
            patients=len(self.cohort.patients(trained)),
            temperature_sd=FOLD_TEMPERATURE_SD,
            of_trained=clinical_outputs.copy,
        )
        others = {CLINICAL: calibrate(own_patients), COMBINED: calibrate(combined)}
        return Fitted(calibration=calibrate(held_out), clinical=clinical, other_calibrations=others)

    def _covariates_of(self, bags: Iterable[Sequence[str]]) -> list[list[Covariates]]:
        covariates = []
        for slides in bags:
            covariates.append([self.covariates[slide] for slide in slides])
        return covariates

    def held_out(
        self, outputs: HeldOutBags, trained: Sequence[str], temperature_sd: float
    ) -> HeldOut:
        """The outputs with their targets, in the form that a task calibrates on."""

        @cache
        def of_trained() -> NDArray:
            bags, _ = self.labelled(trained)
            return outputs.outputs_of(bags)

        return HeldOut(
            outputs=outputs.outputs.astype(np.float64),
            targets=self.task.targets(self.cohort.labels(outputs.bags)),
            patients=len({self.cohort.rows[slides[0]].patient for slides in outputs.bags}),
            temperature_sd=temperature_sd,
            of_trained=of_trained,
            folds=outputs.folds,
        )

    def calibrate(
        self, outputs: HeldOutBags, trained: Sequence[str], temperature_sd: float
    ) -> Calibration:
        """The calibration of a model that was trained on `trained`, with no covariates."""
        held_out = self.held_out(outputs, trained, temperature_sd)
        return self.task.calibrate(held_out, self.targets(trained), self.settings.coverage)

    @cached_property
    def baselines(self) -> list[Baseline]:
        return [self.baseline(split) for split in self.splits]

    def baseline(self, split: Split) -> Baseline:
        """Mean pooling, fitted and calibrated as in the fold's own model."""
        members = find_record(self.spec.name).members
        parts = self.parts(split)
        data = FoldBags.of(
            members, parts.training, parts.validation, parts.patients, split.has_given_validation
        )
        fitted = data.mean_pooling(self.objective(split), self.spec.classes)
        assert fitted
        model, logits = fitted
        outputs = HeldOutBags(
            [parts.slides[row] for row in np.concatenate(data.parts)], logits, model.of_bags
        )
        return Baseline(model, outputs, self.calibrate(outputs, split.seen, FOLD_TEMPERATURE_SD))

    def novelty_meter(self, slides: Sequence[str]) -> NoveltyMeter | None:
        means = self.bags.means([slide] for slide in slides)
        return fit_novelty(means, [self.cohort.rows[s].patient for s in slides], self.settings.seed)


def _each_alone(slides: Iterable[str]) -> list[list[str]]:
    return [[slide] for slide in sorted(slides)]
