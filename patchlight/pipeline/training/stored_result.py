"""Whether a folder's training is complete, and whether one on other features may replace it.

If a few slides were added, scanned again or corrected, the model is stale and is trained again. If
most slides have other features, as with another --roi-class, it is another study, and replacing
the model needs --overwrite.
"""

from collections.abc import Collection, Iterable

from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.prediction.heatmap_files import lacks_heatmaps
from patchlight.release import VERSION
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import read_outcomes
from patchlight.store.records import digest
from patchlight.store.result import ResultRecord, StoredResult, open_result, refuse_replacing
from patchlight.text import count

_CAUSES = "another --roi, --roi-class, tissue setting, --views or encoder"


def is_finished(
    folder: OutputFolder, features: FeatureSet, inputs_digest: str, settings: Settings
) -> bool:
    """Whether the folder holds the model of these inputs, with its predictions and heatmaps."""
    result = open_result(folder)
    model = result.model
    if model is None or model.inputs_digest != inputs_digest or damage(result):
        return False
    return not any(
        lacks_heatmaps(
            folder,
            slide,
            features.files[slide],
            model,
            model.positive,
            drawn=settings.draws_heatmaps,
        )
        for slide in result.predictions()
    )


def damage(result: StoredResult) -> str:
    """What is wrong with a finished training's model, predictions or metrics, or "" if nothing."""
    if result.record is None or result.model is None or not result.record.is_complete:
        return "The result is not complete"
    try:
        _, info = find_model(result.folder.model)
        info.read_weights(result.folder.model)
    except InputError:
        return "The model is missing or damaged"
    if info.patchlight_version == VERSION and not info.training_patients:
        return "The record of the training patients is missing or damaged"
    if not _has_every_prediction(result) or info.model_id != result.model.model_id:
        return "The predictions or metrics are missing or damaged"
    return ""


def _has_every_prediction(result: StoredResult) -> bool:
    """Whether as many predictions can be read as the metrics have counted."""
    try:
        by_slide = result.metrics().slide
        return by_slide is not None and by_slide.n == len(result.predictions())
    except InputError:
        return False


def feature_digests(features: FeatureSet, slides: Iterable[str]) -> dict[str, str]:
    """For each slide, a digest of its features and of how they were made."""
    digests = {}
    for slide in slides:
        file = features.files[slide]
        inputs = file.inputs.model_dump() if file.inputs else None
        digests[slide] = digest(file.content_id, inputs)
    return digests


def refuse_other_tiling(batch: SlideBatch) -> None:
    """Refuse an extraction that would replace most features that the model was trained on."""
    result = open_result(batch.folder)
    if result.kind != "train" or result.record is None or result.model is None:
        return
    earlier = read_outcomes(batch.folder)
    known = result.record.slides or tuple(earlier)
    trained = {slide: batch.slides[slide] for slide in known if slide in batch.slides}
    needs_more_views = batch.settings.views > result.model.views
    changed = []
    for planned in plan_slides(batch.folder, trained, batch.labels, batch.settings):
        before = earlier.get(planned.slide, planned).inputs
        is_stale = before and planned.inputs and not before.still_hold(planned.inputs)
        if is_stale or needs_more_views:
            changed.append(planned.slide)
    _refuse_if_most_changed(batch.folder, changed, trained)


def refuse_other_features(result: StoredResult, new: ResultRecord, inputs_digest: str) -> None:
    """Refuse a training in which most of the stored model's slides have other features."""
    old = result.record
    if old is None or old.kind != "train" or old.model is None:
        return
    if old.model.inputs_digest == inputs_digest:
        return
    # If the record lists no slides and no features, any of them may have changed.
    trained = old.slides or new.slides
    changed = [slide for slide in trained if old.features.get(slide) != new.features.get(slide)]
    _refuse_if_most_changed(result.folder, changed, trained)


def _refuse_if_most_changed(
    folder: OutputFolder, changed: list[str], trained: Collection[str]
) -> None:
    if len(changed) > len(trained) / 2:
        refuse_replacing(
            folder,
            f"holds a model of {count(len(trained), 'slide')}, and this one would be trained on "
            f"other features of them, as with {_CAUSES}",
        )
