"""What drives a model: its outputs, taken apart by tissue type."""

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
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.heatmaps.summary import Scale
from patchlight.own_code import is_own_code
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Interval, read_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.store.recipe import require_origin
from patchlight.store.records import digest
from patchlight.store.result import read_result, stored_predictions
from patchlight.tasks.catalog import task_of

if TYPE_CHECKING:
    from patchlight.pipeline.prediction.predictor import SavedModel

_NO_EVIDENCE = "the model's output is no sum of its patches' evidence, as the default model's is"
_OTHER_FEATURES = (
    "the features are no longer those that were scored. Run the folder's command again"
)
_DAMAGED = "the stored scores or weights are damaged. Run the folder's command again"
_NOT_STORED = "no patch scores are stored, as the features have no places"


class NoEvidenceError(Exception):
    """A slide's output cannot be taken apart. The message is the cause, as part of a sentence."""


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
        baseline = np.zeros(len(outputs)) + (scale.neutral if scale and scale.neutral else 0)
        # A grade's or value's mean is shared among the patches, and would flatter any common type.
        parts = evidence - np.outer(shares(weights, len(evidence)), baseline)
        return cls(
            outputs, baseline, parts, np.zeros_like(parts), tuple(scale.ends) if scale else ()
        )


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
        result = read_result(folder) if folder.is_ours() else None
        if result is None or result.model is None:
            return None
        return cls(folder, result.model, stored_predictions(folder))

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
        scores, layout = PatchScores.load(self.folder.scores(slide)), layout_of(features, slide)
        if scores.evidence is None:
            raise NoEvidenceError(_NO_EVIDENCE)
        are_same_patches = layout and np.array_equal(layout.coords, scores.coords)
        if scores.model_id != self.info.model_id or not are_same_patches:
            raise NoEvidenceError(_OTHER_FEATURES)
        found = PatchEvidence.of(scores.slide_logits, scores.evidence, scores.weight, scores.scale)
        strengths = [_strength(scores, index) for index in range(len(scores.classes))]
        return replace(found, strengths=np.transpose(strengths))

    def _scored_again(self, features: FeatureSet, prediction: SlidePrediction) -> PatchEvidence:
        """Features with no places leave no scores file, but their fold's model is still there."""
        from patchlight.features.bag_store import BagStore
        from patchlight.models.inference import score_bags
        from patchlight.pipeline.prediction.predictor import calibrated_evidence

        info, slide, folds = self.info, prediction.slide, [fold.name for fold in self.info.folds]
        if prediction.fold not in folds or is_own_code(info.model):
            raise NoEvidenceError(_NOT_STORED if info.has_maps else _NO_EVIDENCE)
        if not self._was_trained_with(features.files[slide]):
            raise NoEvidenceError(_OTHER_FEATURES)
        fold, task = folds.index(prediction.fold), task_of(info)
        bag = BagStore(features, [slide], info.needs_positions, in_memory=False).bag([slide])
        scores, calibration = (
            score_bags(self._saved.folds[fold], [bag])[0],
            info.folds[fold].calibration,
        )
        if (evidence := calibrated_evidence(scores, calibration)) is None:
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


STRONGEST = 12


@dataclass(frozen=True)
class SlideEvidence:
    """What is kept of a slide's evidence: (types, outputs) `parts`, and its extreme patches.

    `rows` and `strengths` are (2, outputs), for the patch most against and the one most for.
    """

    outputs: NDArray
    baseline: NDArray
    parts: NDArray
    rows: NDArray
    strengths: NDArray
    ends: tuple[str, ...]

    @classmethod
    def of(cls, patches: PatchEvidence, types: NDArray, type_count: int) -> "SlideEvidence":
        parts = np.transpose([np.bincount(types, part, type_count) for part in patches.parts.T])
        rows = np.array([patches.strengths.argmin(axis=0), patches.strengths.argmax(axis=0)])
        strengths = np.take_along_axis(patches.strengths, rows, axis=0)
        return cls(patches.outputs, patches.baseline, parts, rows, strengths, patches.ends)


def find_drivers(
    slides: SlideCollection, result: HeldOutResult, evidence: Mapping[str, SlideEvidence]
) -> Drivers:
    info, patients = result.info, np.array([slides.patient(slide) for slide in evidence])
    each, patient_of = list(evidence.values()), np.unique(patients, return_inverse=True)[1]

    def by_patient(values: list[NDArray]) -> NDArray:
        """Each patient's mean over their slides."""
        means = np.zeros((patient_of.max() + 1, *values[0].shape))
        np.add.at(means, patient_of, values)
        return (means.T / np.bincount(patient_of)).T

    parts, outputs = by_patient([e.parts for e in each]), by_patient([e.outputs for e in each])
    baselines, ends = by_patient([e.baseline for e in each]), each[0].ends
    # Of two classes, each one's evidence is the other's with its sign turned.
    is_mirrored = not ends and len(info.classes) == 2
    shown = [info.positive or info.classes[1]] if is_mirrored else info.classes

    def driver(name: str, index: int) -> Driver:
        low, high = ends or (f"against {name}", f"for {name}")
        return Driver(
            output=name,
            ends=(low, high),
            baseline=baselines[:, index].mean(),
            mean_output=outputs[:, index].mean(),
            types=_types(parts[:, :, index]),
            strongest_against=_strongest(slides, evidence, index, is_for=False),
            strongest_for=_strongest(slides, evidence, index, is_for=True),
        )

    return Drivers(
        model_id=info.model_id,
        slides=len(each),
        patients=len(parts),
        outputs=tuple(driver(name, info.classes.index(name)) for name in shown),
        cautions=tuple(read_metrics(result.folder).cautions),
    )


def _types(parts: NDArray) -> tuple[TypeEvidence, ...]:
    """From (patients, types) parts. The covariances with their sum add up to its variance."""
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
    slides: SlideCollection, evidence: Mapping[str, SlideEvidence], output: int, is_for: bool
) -> tuple[Patch, ...]:
    """At most one of each patient, so that one large tumour cannot fill the gallery."""
    side, sign = int(is_for), 1 if is_for else -1
    strengths = {slide: sign * e.strengths[side, output] for slide, e in evidence.items()}
    chosen: dict[str, Patch] = {}
    for slide in sorted(strengths, key=lambda slide: -strengths[slide]):
        if strengths[slide] <= 0 or len(chosen) == STRONGEST:
            break
        if patch := patch_at(slides.features, slide, evidence[slide].rows[side, output]):
            chosen.setdefault(slides.patient(slide), patch)
    return tuple(chosen.values())
