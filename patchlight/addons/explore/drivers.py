"""What drives a model: its outputs, split by tissue type."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from patchlight.addons.explore.collection import SlideCollection
from patchlight.addons.explore.pictures import layout_of, patch_at
from patchlight.addons.explore.records import Driver, Drivers, Patch, TypeEvidence
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.records import Scale
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.own_code import is_own_code
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Interval, read_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.store.recipe import require_origin
from patchlight.store.records import digest
from patchlight.store.result import open_result
from patchlight.tasks.catalog import task_of

if TYPE_CHECKING:
    from patchlight.pipeline.prediction.predictor import SavedModel

_NO_EVIDENCE = "the model's output is no sum of its patches' evidence, as the default model's is"
_OTHER_FEATURES = (
    "the features are no longer those that were scored. Run the folder's command again"
)
_DAMAGED = "the stored scores or weights are damaged. Run the folder's command again"
_NOT_STORED = "no patch scores are stored, as the features have no places"

# The number of patches in a gallery of the strongest evidence.
STRONGEST = 12


class NoEvidenceError(Exception):
    """A slide's output cannot be split by patch. The message is the cause, as a clause."""


@dataclass(frozen=True)
class PatchEvidence:
    """(patches, outputs) `parts`, which with the `baseline` add up to the slide's `outputs`.

    `strengths` rank patches across slides. They are 0 where the patches cannot be shown.
    """

    outputs: NDArray
    baseline: NDArray
    parts: NDArray
    strengths: NDArray
    ends: tuple[str, ...]

    @classmethod
    def of(
        cls, outputs: NDArray, evidence: NDArray, weights: NDArray | None, scale: Scale | None
    ) -> "PatchEvidence":
        baseline = np.zeros(len(outputs))
        if scale and scale.neutral:
            baseline += scale.neutral
        # The patches' evidence includes the mean grade or value. Left in, it would make every
        # common type look important.
        parts = evidence - np.outer(shares(weights, len(evidence)), baseline)
        ends = tuple(scale.ends) if scale else ()
        return cls(outputs, baseline, parts, strengths=np.zeros_like(parts), ends=ends)


def _strength(scores: PatchScores, index: int) -> NDArray:
    # With a background, weight rests on a few patches, and the evidence of the others is 0.
    if scores.logits is not None and scores.background:
        return scores.log_odds(index)
    return scores.signed_evidence(index) * len(scores.coords)


@dataclass(frozen=True)
class HeldOutResult:
    """A folder's model, and its predictions for patients whom it was not trained on."""

    folder: OutputFolder
    info: ModelInfo
    predictions: Mapping[str, SlidePrediction]

    @classmethod
    def find(cls, folder: OutputFolder) -> "HeldOutResult | None":
        result = open_result(folder) if folder.is_ours() else None
        if result is None or result.model is None:
            return None
        return cls(folder, result.model, result.predictions())

    def evidence(self, features: FeatureSet, slide: str) -> PatchEvidence:
        prediction = self.predictions.get(slide)
        if prediction is None or prediction.in_training or prediction.patient_in_training:
            raise NoEvidenceError("there is no prediction by a model that has not seen the patient")
        try:
            if self.folder.scores(slide).exists():
                return self._stored(features, slide)
            return self._scored_again(features, prediction)
        except InputError as error:
            raise NoEvidenceError(_DAMAGED) from error

    def _stored(self, features: FeatureSet, slide: str) -> PatchEvidence:
        scores = PatchScores.load(self.folder.scores(slide))
        layout = layout_of(features, slide)
        if scores.evidence is None:
            raise NoEvidenceError(_NO_EVIDENCE)
        are_same_patches = layout and np.array_equal(layout.coords, scores.coords)
        if scores.model_id != self.info.model_id or not are_same_patches:
            raise NoEvidenceError(_OTHER_FEATURES)
        found = PatchEvidence.of(scores.slide_logits, scores.evidence, scores.weight, scores.scale)
        strengths = [_strength(scores, index) for index in range(len(scores.classes))]
        return replace(found, strengths=np.transpose(strengths))

    def _scored_again(self, features: FeatureSet, prediction: SlidePrediction) -> PatchEvidence:
        """Score a slide with its fold's model. Features with no coordinates leave no scores."""
        from patchlight.features.bag_store import BagStore
        from patchlight.models.inference import score_bags
        from patchlight.pipeline.prediction.predictor import calibrated_evidence

        info = self.info
        slide = prediction.slide
        folds = [fold.name for fold in info.folds]
        if prediction.fold not in folds or is_own_code(info.model):
            raise NoEvidenceError(_NOT_STORED if info.has_maps else _NO_EVIDENCE)
        if not self._was_trained_with(features.files[slide]):
            raise NoEvidenceError(_OTHER_FEATURES)
        fold = folds.index(prediction.fold)
        task = task_of(info)
        bag = BagStore(features, [slide], info.needs_positions, in_memory=False).bag([slide])
        scores = score_bags(self._saved.folds[fold], [bag])[0]
        calibration = info.folds[fold].calibration
        evidence = calibrated_evidence(scores, calibration)
        if evidence is None:
            raise NoEvidenceError(_NO_EVIDENCE)
        scale = task.display.legend(prediction.of_slide.of_image, info, calibration).scale
        return PatchEvidence.of(
            calibration.apply(scores.bag_logits), evidence, scores.weights, scale
        )

    def _was_trained_with(self, file: StoredFeatures) -> bool:
        try:
            require_origin(file.origin, self.info.origin, "", "")
        except InputError:
            return False
        return digest(file.slide_id) in self.info.training_slides

    @cached_property
    def _saved(self) -> "SavedModel":
        from patchlight.pipeline.prediction.predictor import SavedModel

        return SavedModel.load(self.folder.model, self.info, "cpu")


@dataclass(frozen=True)
class _Extreme:
    """For each output, the row of a slide's strongest patch in one direction, and its strength."""

    rows: NDArray
    strengths: NDArray


@dataclass(frozen=True)
class SlideEvidence:
    """A slide's evidence summed by tissue type, as (types, outputs) `parts`, and its extremes."""

    outputs: NDArray
    baseline: NDArray
    parts: NDArray
    most_against: _Extreme
    most_for: _Extreme
    ends: tuple[str, ...]

    @classmethod
    def of(cls, patches: PatchEvidence, types: NDArray, type_count: int) -> "SlideEvidence":
        by_output = [np.bincount(types, part, type_count) for part in patches.parts.T]
        return cls(
            outputs=patches.outputs,
            baseline=patches.baseline,
            parts=np.transpose(by_output),
            most_against=_Extreme(patches.strengths.argmin(axis=0), -patches.strengths.min(axis=0)),
            most_for=_Extreme(patches.strengths.argmax(axis=0), patches.strengths.max(axis=0)),
            ends=patches.ends,
        )


def find_drivers(
    slides: SlideCollection, result: HeldOutResult, evidence: Mapping[str, SlideEvidence]
) -> Drivers:
    """Average each output's evidence by tissue type over the patients."""
    info = result.info
    each = list(evidence.values())
    patients = np.array([slides.patient(slide) for slide in evidence])
    _, patient_of = np.unique(patients, return_inverse=True)

    def by_patient(values: list[NDArray]) -> NDArray:
        """Each patient's mean over their slides."""
        means = np.zeros((patient_of.max() + 1, *values[0].shape))
        np.add.at(means, patient_of, values)
        return (means.T / np.bincount(patient_of)).T

    parts = by_patient([one.parts for one in each])
    outputs = by_patient([one.outputs for one in each])
    baselines = by_patient([one.baseline for one in each])
    most_against = {slide: one.most_against for slide, one in evidence.items()}
    most_for = {slide: one.most_for for slide, one in evidence.items()}
    ends = each[0].ends
    # With two classes, one's evidence is the negative of the other's, so one is shown.
    is_binary = not ends and len(info.classes) == 2
    shown = [info.positive or info.classes[1]] if is_binary else info.classes

    def driver(name: str, index: int) -> Driver:
        low, high = ends or (f"against {name}", f"for {name}")
        return Driver(
            output=name,
            ends=(low, high),
            baseline=baselines[:, index].mean(),
            mean_output=outputs[:, index].mean(),
            types=_type_evidence(parts[:, :, index]),
            strongest_against=_strongest(slides, most_against, index),
            strongest_for=_strongest(slides, most_for, index),
        )

    return Drivers(
        model_id=info.model_id,
        unit=task_of(info).display.output_unit,
        slides=len(each),
        patients=len(parts),
        outputs=tuple(driver(name, info.classes.index(name)) for name in shown),
        cautions=tuple(read_metrics(result.folder).cautions),
    )


def _type_evidence(parts: NDArray) -> tuple[TypeEvidence, ...]:
    """Summarise (patients, types) parts by type, from the most positive.

    A type's share of the variance is its covariance with the total, so the shares add up to 1.
    """
    total = parts.sum(axis=1) - parts.sum(axis=1).mean()
    variance = total @ total
    types = (
        TypeEvidence(
            type=index + 1,
            evidence=part.mean(),
            interval=_interval(part),
            share_of_variance=part @ total / variance if variance > 1e-12 else None,
        )
        for index, part in enumerate(parts.T)
    )
    return tuple(sorted(types, key=lambda one: -one.evidence))


def _interval(values: NDArray) -> Interval | None:
    from statsmodels.stats.weightstats import DescrStatsW

    return DescrStatsW(values).tconfint_mean() if len(values) > 1 else None


def _strongest(
    slides: SlideCollection, extremes: Mapping[str, _Extreme], output: int
) -> tuple[Patch, ...]:
    """Return the strongest patches, one per patient so that no large tumour fills the gallery."""
    strengths = {slide: extreme.strengths[output] for slide, extreme in extremes.items()}
    chosen: dict[str, Patch] = {}
    for slide in sorted(strengths, key=lambda slide: -strengths[slide]):
        if strengths[slide] <= 0 or len(chosen) == STRONGEST:
            break
        patch = patch_at(slides.features, slide, extremes[slide].rows[output])
        if patch:
            chosen.setdefault(slides.patient(slide), patch)
    return tuple(chosen.values())
