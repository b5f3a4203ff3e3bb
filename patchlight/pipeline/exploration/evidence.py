"""Each patch's evidence, from a model that has not seen the patient."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.heatmaps.summary import Scale
from patchlight.models.own_code import is_own_code
from patchlight.pipeline.exploration.pictures import layout_of
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.store.recipe import require_origin
from patchlight.store.records import digest
from patchlight.store.result import read_result
from patchlight.tasks.catalog import task_of

if TYPE_CHECKING:
    from patchlight.pipeline.prediction.saved_model import SavedModel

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
        from patchlight.pipeline.prediction.saved_model import SavedModel

        return SavedModel.load(self.folder.model, self.info, "cpu")
