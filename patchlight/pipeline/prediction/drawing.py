"""The step after predicting: a slide's heatmaps, and the lesions that they show."""

import logging
from contextlib import suppress

from patchlight.errors import InputError, SlideError
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.lesions import Findings
from patchlight.heatmaps.scores import PatchScores
from patchlight.models.inference import BagScores
from patchlight.pipeline.prediction.heatmap_files import needs_drawing, write_heatmaps
from patchlight.pipeline.prediction.predictor import Predictor
from patchlight.store.folder import OutputFolder
from patchlight.store.predictions import LesionRow, SlideFindings, SlidePrediction

log = logging.getLogger(__name__)


def draw_slide(
    folder: OutputFolder,
    features: FeatureSet,
    predictor: Predictor,
    prediction: SlidePrediction,
    scores: BagScores,
) -> SlidePrediction:
    """Write the slide's heatmaps unless they are there. Gives the prediction with its findings."""
    slide, file = prediction.slide, features.files[prediction.slide]
    if file.why_no_layout or not predictor.info.has_maps:
        return prediction
    if not needs_drawing(folder, slide, file, predictor.info, predictor.task.positive):
        with suppress(InputError):
            return _with_findings(prediction, PatchScores.load(folder.scores(slide)).findings)
    try:
        patch_scores = predictor.patch_scores(prediction, scores, file)
        write_heatmaps(folder, patch_scores, features.outcomes[slide])
    except SlideError as error:
        log.warning("%s has no heatmap: %s", slide, error)
        return prediction
    return _with_findings(prediction, patch_scores.findings)


def _with_findings(prediction: SlidePrediction, findings: Findings | None) -> SlidePrediction:
    if findings is None:
        return prediction
    rows = [
        {"of_class": lesion.of_class, "x": lesion.peak_px[0], "y": lesion.peak_px[1]}
        | lesion.measurements()
        for lesion in findings.lesions + findings.candidates
    ]
    recorded = SlideFindings(
        lesions=findings.count,
        positive_share=findings.positive_share,
        candidates=findings.candidate_count,
        positive_mm2=findings.positive_mm2,
        unsure_patches=findings.unsure_patches,
        largest=tuple(map(LesionRow.model_validate, rows)),
    )
    return prediction.model_copy(update={"findings": recorded})
