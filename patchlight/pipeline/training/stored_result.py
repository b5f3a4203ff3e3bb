"""Whether a folder's finished training is complete, and when another may take its place."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.prediction.heatmap_files import needs_drawing
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import read_metrics
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import read_outcomes
from patchlight.store.records import digest
from patchlight.store.result import ResultRecord, read_result, refuse_replacing, stored_predictions
from patchlight.text import count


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


# Keeping a finished model from being replaced, unasked, by one of other features.
# A few slides that were added, scanned again or corrected make a model stale, and it is trained
# again. If most of its slides change, as with another --roi-class, it is another study.

_CAUSES = "another --roi, --roi-class, tissue setting, --views or encoder"


def feature_digests(features: FeatureSet, slides: Iterable[str]) -> dict[str, str]:
    digests = {}
    for slide in slides:
        file = features.files[slide]
        digests[slide] = digest(file.content_id, file.inputs and file.inputs.model_dump())
    return digests


def refuse_other_tiling(batch: SlideBatch) -> None:
    """Before extraction, which would replace the features that the model was trained on."""
    result = read_result(batch.folder)
    if not (result and result.kind == "train" and result.model):
        return
    earlier = read_outcomes(batch.folder)
    trained = [slide for slide in result.slides or earlier if slide in batch.slides]
    slides = {slide: batch.slides[slide] for slide in trained}
    changed = []
    for job in plan_slides(batch.folder, slides, batch.labels, batch.settings):
        before = earlier.get(job.slide, job).inputs
        is_stale = before and job.inputs and not before.still_hold(job.inputs)
        if is_stale or batch.settings.views > result.model.views:
            changed.append(job.slide)
    _refuse_if_most(batch.folder, changed, trained)


def refuse_other_features(folder: OutputFolder, new: ResultRecord, inputs_digest: str) -> None:
    old = read_result(folder)
    if not (old and old.kind == "train" and old.model) or old.model.inputs_digest == inputs_digest:
        return
    # An earlier release did not record its features, so any of them may have changed.
    trained = old.slides or new.slides
    changed = [slide for slide in trained if old.features.get(slide) != new.features.get(slide)]
    _refuse_if_most(folder, changed, trained)


def _refuse_if_most(folder: OutputFolder, changed: list[str], trained: Collection[str]) -> None:
    if len(changed) > len(trained) / 2:
        refuse_replacing(
            folder,
            f"holds a model of {count(len(trained), 'slide')}, and this one would be trained on "
            f"other features of them, as with {_CAUSES}",
        )
