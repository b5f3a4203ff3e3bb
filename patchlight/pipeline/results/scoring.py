"""Scoring a patient's slides with a model, and drawing what it found."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError, SlideError
from patchlight.heatmaps.lesions import Findings
from patchlight.heatmaps.scores import PatchScores
from patchlight.models.base import MILModel
from patchlight.models.inference import BagScores, bag_logits, score_bags
from patchlight.pipeline.features.bag_store import BagStore
from patchlight.pipeline.features.source import FeatureSet
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.results.maps import MapId, map_id, needs_drawing, write_maps
from patchlight.pipeline.results.predictions import (
    SET_SEPARATOR,
    LesionRow,
    SlideFindings,
    SlidePrediction,
    is_unlike,
    softmax,
)
from patchlight.pipeline.training.calibration import Calibration
from patchlight.pipeline.training.model_info import RUNS_HOT, ModelInfo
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
            drawn = self._drawn(prediction, own)
            findings = _recorded(drawn.findings) if drawn and drawn.findings else None
            predictions.append(prediction.model_copy(update={"findings": findings}))
        return predictions

    def _drawn(self, prediction: SlidePrediction, scores: BagScores) -> PatchScores | None:
        """The patch scores behind the slide's heatmaps, which are drawn unless they are there."""
        slide, file = prediction.slide, self.found.files[prediction.slide]
        if file.why_no_layout:
            return None
        if not needs_drawing(self.folder, slide, file, self.info.model_id, self.positive):
            with suppress(InputError):
                return PatchScores.load(self.folder.scores(slide))
        wanted = map_id(self.info.model_id, file, self.positive)
        try:
            patch_scores = self._patch_scores(prediction, scores, wanted)
            write_maps(self.folder, patch_scores, self.found.outcomes[slide])
        except SlideError as error:
            log.warning("%s has no heatmap: %s", slide, error)
            return None
        return patch_scores

    def _patch_scores(
        self, prediction: SlidePrediction, scores: BagScores, wanted: MapId
    ) -> PatchScores:
        def cooled(logits: NDArray[np.float32] | None) -> NDArray[np.float32] | None:
            return None if logits is None else logits / np.float32(self.calibration.temperature)

        file = self.found.files[prediction.slide]
        layout = file.layout()
        # Logits that depend on the rest of the bag say nothing of the patch.
        own = scores.instance_logits if self.info.independent_patches else None
        # The temperature was fitted on slides. Models of version 1 gave it to their patches too.
        own = cooled(own) if self.info.format_version == 1 else own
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
            logits=own if self.info.gives_patch_probability else None,
            score=None if self.info.gives_patch_probability else own,
            background=self.info.background_class,
            weight=_weights(scores, self.info),
            evidence=cooled(scores.evidence),
        )

    def _likeliest_finding(self, logits: NDArray[np.float32]) -> str:
        by_class = dict(zip(self.info.classes, logits.tolist(), strict=True))
        by_class.pop(self.info.background_class or "", None)
        return max(by_class, key=by_class.__getitem__)


def _recorded(findings: Findings) -> SlideFindings:
    rows = [
        {"of_class": lesion.of_class, "x": lesion.peak_px[0], "y": lesion.peak_px[1]}
        | lesion.measurements()
        for lesion in findings.lesions
    ]
    return SlideFindings(
        lesions=findings.count,
        positive_share=findings.positive_share,
        largest=tuple(map(LesionRow.model_validate, rows)),
    )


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
        *([RUNS_HOT] if info.runs_hot else []),
    ]
    return lines | ({"Caution": " ".join(cautions)} if cautions else {})
