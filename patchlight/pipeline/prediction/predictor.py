"""Scoring a patient's slides with a model. It reads features, and writes and draws nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.features.bag_store import BagStore
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.models.base import MILModel
from patchlight.models.inference import BagScores, bag_logits, score_bags
from patchlight.models.mean_pooling import LinearModel
from patchlight.pipeline.prediction.calls import call, raw_outputs
from patchlight.pipeline.prediction.heatmap_files import heatmap_digest
from patchlight.pipeline.prediction.novelty import NoveltyMeter
from patchlight.pipeline.prediction.summary import slide_summary
from patchlight.store.model_info import Calibration, Fitted, ModelInfo
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import softmax


@dataclass(frozen=True)
class Predictor:
    """One fold's model for its own test slides, or all folds' together for new ones."""

    info: ModelInfo
    task: Task
    models: Sequence[MILModel]
    fitted: Fitted
    meter: NoveltyMeter | None
    baseline: LinearModel | None

    def predict(
        self,
        bags: BagStore,
        patient: str,
        slides: Sequence[str],
        covariates: Mapping[str, Covariates],
    ) -> list[tuple[SlidePrediction, BagScores]]:
        """Each of a patient's slides' prediction, with its patches' scores."""
        groups = [[slide] for slide in slides] + [list(slides)] * (len(slides) > 1)
        each = list(map(bags.bag, groups))
        scores = score_bags(self.models, each[: len(slides)])
        image = [of_slide.bag_logits for of_slide in scores]
        if len(slides) > 1:
            image.append(bag_logits(self.models, each[-1:])[0])
        outputs = raw_outputs(
            self.fitted,
            np.array(image),
            self.baseline.of_bags(each) if self.baseline else None,
            [[covariates.get(slide, {}) for slide in group] for group in groups],
        )
        calls = [call(self.task, self.fitted, outputs, row) for row in range(len(groups))]
        predictions = [
            SlidePrediction(
                slide=slide,
                patient=patient,
                model_id=self.info.model_id,
                of_slide=of_slide,
                of_patient=calls[-1],
                novelty=self.meter.novelty(bags.means([[slide]])).item() if self.meter else None,
                covariates=covariates.get(slide, {}),
            )
            for slide, of_slide in zip(slides, calls, strict=False)
        ]
        return list(zip(predictions, scores, strict=True))

    def patch_scores(
        self, prediction: SlidePrediction, scores: BagScores, file: StoredFeatures
    ) -> PatchScores:
        """A slide's scores in their places, with all else that its heatmaps show."""
        info, layout, calibration = self.info, file.layout(), self.fitted.calibration
        legend = self.task.display.legend(prediction.of_slide.of_image, info, calibration)
        # Logits that depend on the rest of the bag say nothing of the patch.
        logits = scores.instance_logits if info.independent_patches else None
        if logits is not None and (legend.scale or info.calibrates_patch_probability):
            neutral, unit = (legend.scale.neutral, legend.scale.unit) if legend.scale else (0, 1)
            logits = ((calibration.apply(logits) - neutral) / unit).astype(np.float32)
        return PatchScores(
            slide=prediction.slide,
            model_id=info.model_id,
            inputs_digest=heatmap_digest(file, self.task.positive),
            classes=self.task.outputs,
            drawn_class=legend.drawn,
            scale=legend.scale,
            slide_logits=np.array(prediction.of_slide.of_image.logits, np.float32),
            summary=slide_summary(self.task, info, prediction),
            coords=layout.coords,
            footprint_px=layout.footprint_px,
            overview=file.overview(),
            logits=logits if info.gives_patch_probability else None,
            score=None if info.gives_patch_probability else logits,
            background=self.task.background,
            false_alarms=calibration.false_alarms,
            weight=_weights(scores, info),
            evidence=calibrated_evidence(scores, calibration),
        )


def calibrated_evidence(scores: BagScores, calibration: Calibration) -> NDArray[np.float32] | None:
    """The calibrated evidence. Each patch has its share of the offset, so that it adds up."""
    if scores.evidence is None:
        return None
    offsets = np.outer(shares(scores.weights, len(scores.evidence)), calibration.offset or 0)
    return (scores.evidence / np.array(calibration.temperature) + offsets).astype(np.float32)


def _weights(scores: BagScores, info: ModelInfo) -> NDArray[np.float32] | None:
    """The patches' weights. Logits that are no prediction stand in if there is nothing else."""
    if info.independent_patches or scores.weights is not None or scores.evidence is not None:
        return scores.weights
    assert scores.instance_logits is not None
    logits = scores.instance_logits
    return softmax(logits[:, -1] if logits.shape[1] == 2 else logits.max(axis=1)).astype(np.float32)
