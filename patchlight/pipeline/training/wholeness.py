"""Whether a training's result is all there."""

from contextlib import suppress

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.pipeline.prediction.heatmap_files import needs_drawing
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import read_metrics
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import find_model
from patchlight.store.result import read_result


def is_finished(folder: OutputFolder, features: FeatureSet, inputs_digest: str) -> bool:
    """Whether the folder holds the model of these inputs, with its predictions and heatmaps."""
    model = (result := read_result(folder)) and result.model
    if not model or model.inputs_digest != inputs_digest or damage(folder):
        return False
    return not any(
        needs_drawing(folder, slide, features.files[slide], model, model.positive)
        for slide in stored_predictions(folder)
    )


def damage(folder: OutputFolder) -> str:
    """What is wrong with a finished training's model, predictions or metrics, or nothing."""
    result = read_result(folder)
    if not (result and result.model and result.is_complete):
        return "The result is not complete"
    try:
        info = find_model(folder.model)[1]
        info.read_weights(folder.model)
    except InputError:
        return "The model is missing or damaged"
    if info.patchlight_version == VERSION and not info.training_patients:
        return "The record of the training patients is missing or damaged"
    with suppress(InputError):
        by_slide = read_metrics(folder).slide
        is_all = by_slide and by_slide.n == len(stored_predictions(folder))
        if is_all and info.model_id == result.model.model_id:
            return ""
    return "The predictions or metrics are missing or damaged"
