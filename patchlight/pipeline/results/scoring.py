"""Scoring a patient's slides with a model, and drawing what it found."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import SlideError
from patchlight.heatmaps.scores import PatchScores
from patchlight.models.base import MILModel
from patchlight.models.inference import BagScores, bag_logits, score_bags
from patchlight.pipeline.features.bag_store import BagStore
from patchlight.pipeline.features.source import FeatureSet
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.results.maps import MapId, map_id, needs_drawing, write_maps
from patchlight.pipeline.results.predictions import (
    SET_SEPARATOR,
    SlidePrediction,
    is_unlike,
    softmax,
)
from patchlight.pipeline.training.calibration import Calibration
from patchlight.pipeline.training.cohort import background_class
from patchlight.pipeline.training.model_info import ModelInfo
from patchlight.pipeline.training.novelty import NoveltyMeter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scorer:
    """One fold for its own test slides, or all folds together for new ones."""

    folder: OutputFolder
    found: FeatureSet
    info: ModelInfo
    models: Sequence[MILModel]
    calibration: Calibration
    meter: NoveltyMeter | None
    positive: str | None

    def score_patient(
        self, store: BagStore, patient: str, facts: Mapping[str, Mapping[str, object]]
    ) -> list[SlidePrediction]:
        """`facts` holds, for each of the patient's slides, further fields of its prediction."""
        slides, classes = list(facts), self.info.classes
        scores = score_bags(self.models, [store.bag([slide]) for slide in slides])
        joined = scores[0].bag_logits
        if len(slides) > 1:
            joined = bag_logits(self.models, [store.bag(slides)])[0]
        predictions = []
        for slide, own in zip(slides, scores, strict=True):
            novelty = self.meter.novelty(store.mean([slide])[None]).item() if self.meter else None
            prediction = SlidePrediction(
                slide=slide,
                patient=patient,
                model_id=self.info.model_id,
                of_slide=self.calibration.call(own.bag_logits, classes),
                of_patient=self.calibration.call(joined, classes),
                novelty=novelty,
                **facts[slide],  # type: ignore[arg-type]
            )
            self._draw(prediction, own)
            predictions.append(prediction)
        return predictions

    def _draw(self, prediction: SlidePrediction, scores: BagScores) -> None:
        file, outcome = self.found.files[prediction.slide], self.found.outcomes[prediction.slide]
        if not needs_drawing(
            self.folder, prediction.slide, file, self.info.model_id, self.positive
        ):
            return
        wanted = map_id(self.info.model_id, file, self.positive)
        try:
            write_maps(self.folder, self._patch_scores(prediction, scores, wanted), outcome)
        except SlideError as error:
            log.warning("%s has no heatmap: %s", prediction.slide, error)

    def _patch_scores(
        self, prediction: SlidePrediction, scores: BagScores, wanted: MapId
    ) -> PatchScores:
        def cooled(logits: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
            return None if logits is None else logits / np.float32(self.calibration.temperature)

        file = self.found.files[prediction.slide]
        layout = file.layout()
        return PatchScores(
            slide=prediction.slide,
            model_id=wanted.model_id,
            basis=wanted.basis,
            classes=self.info.classes,
            drawn_class=self.positive or self._likeliest_finding(scores.bag_logits),
            slide_logits=np.array(prediction.of_slide.logits, np.float32),
            summary=_summary(prediction, self.info),
            coords=layout.coords,
            footprint_px=layout.footprint_px,
            overview=file.overview(),
            # Logits that depend on the rest of the bag are no prediction about the patch.
            logits=cooled(scores.instance_logits) if self.info.independent_patches else None,
            weight=_weights(scores, self.info),
            evidence=cooled(scores.evidence),
        )

    def _likeliest_finding(self, logits: NDArray[np.float32]) -> str:
        by_class = dict(zip(self.info.classes, logits.tolist(), strict=True))
        by_class.pop(background_class(self.info.classes) or "", None)
        return max(by_class, key=by_class.__getitem__)


def _weights(scores: BagScores, info: ModelInfo) -> NDArray[np.float32] | None:
    """Logits that are no prediction, with nothing else to draw, are shown as attention."""
    if info.independent_patches or scores.weights is not None or scores.evidence is not None:
        return scores.weights
    assert scores.instance_logits is not None
    logits = scores.instance_logits
    return softmax(logits[:, -1] if logits.shape[1] == 2 else logits.max(axis=1)).astype(np.float32)


def _summary(prediction: SlidePrediction, info: ModelInfo) -> dict[str, str]:
    call = prediction.of_slide
    lines = {"Prediction": call.prediction}
    if call.threshold not in (None, 0.5):
        lines["Threshold"] = f"{info.classes[1]} from {call.threshold:.2f}"
    if call.prediction_set:
        lines[f"{info.coverage:.0%} set"] = SET_SEPARATOR.join(call.prediction_set)
    if prediction.fold is not None:
        lines["Label"] = str(prediction.label)
        lines["Scored by"] = f"fold {prediction.fold}, which did not see this patient"
    cautions = [
        *(["This slide is unlike the training cohort."] if is_unlike(prediction.novelty) else []),
        *(["The model was trained on this slide."] if prediction.in_training else []),
    ]
    return lines | ({"Caution": " ".join(cautions)} if cautions else {})
