"""Keeping a finished model from being replaced, unasked, by one of other features.

A few slides that were added, scanned again or corrected make a model stale, and it is trained
again. If most of its slides change, as with another --roi-class, it is another study.
"""

from collections.abc import Collection, Iterable

from patchlight.features.feature_set import FeatureSet
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import read_outcomes
from patchlight.store.records import digest
from patchlight.store.result import ResultRecord, read_result, refuse_replacing
from patchlight.text import count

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
