"""Going on in a training folder that an earlier release wrote.

Its model is kept for as long as it is complete and its inputs are the same. Whenever a model has
to be trained, it is today's. The first release (format 1) recorded no background class, no folds
and no flow of slides.
"""

import logging
from collections.abc import Collection
from typing import Any

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import splits_by_group
from patchlight.pipeline.evaluation.labelled import metrics_by_level
from patchlight.release import VERSION
from patchlight.settings import Settings
from patchlight.store.metrics import Metrics
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import StoredResult
from patchlight.tasks.base import Task

log = logging.getLogger(__name__)

# Every model had this default, which was not recorded.
EARLIER_LEARNING_RATE = 0.001


def wrote(result: StoredResult) -> bool:
    """Whether an earlier release wrote the result."""
    return result.record is not None and result.record.patchlight_version != VERSION


def knows_background(result: StoredResult) -> bool:
    """Whether the result records which class is the background."""
    return result.record is not None and "background" in result.record.asked


def warn_of_replacement(result: StoredResult) -> None:
    if result.record and wrote(result):
        log.warning(
            "This folder's training is from patchlight %s. Today's model takes its place.",
            result.record.patchlight_version,
        )


def comparable_request(
    asked: dict[str, Any], result: StoredResult, settings: Settings
) -> dict[str, Any]:
    """`asked` as an earlier release would have recorded it, if the user goes on in its folder."""
    if result.record is None or result.kind != "train" or settings.overwrite:
        return asked
    if wrote(result):
        asked = {name: value for name, value in asked.items() if name != "learning_rate"}
        if settings.learning_rate not in (None, EARLIER_LEARNING_RATE):
            asked["learning_rate"] = settings.learning_rate
    if knows_background(result) or settings.background is not None or settings.annotations:
        return asked
    if result.model and result.model.patchlight_version != VERSION:
        log.warning(
            "This folder is from an earlier patchlight. If its model is complete, that is kept, "
            "and --overwrite trains today's model on the same features."
        )
    comparable = {name: value for name, value in asked.items() if name != "background"}
    if not settings.positive:
        comparable["positive"] = result.record.asked["positive"]
    return comparable


def unrecorded_folds(
    asked: dict[str, Any], result: StoredResult, cohort: Cohort, settings: Settings
) -> dict[str, str] | None:
    """Each patient's fold as the model's release assigned it.

    Returns None unless the folder's model is of this request and does not record its folds.
    """
    if result.record is None or result.model is None:
        return None
    if result.model.splits_digest or result.record.asked != asked:
        return None
    splits = splits_by_group(
        cohort, lambda row: row.patient, settings.folds, settings.seed_of_folds
    )
    if settings.folds_by_site:
        return {}
    return {cohort.rows[slide].patient: split.name for split in splits for slide in split.test}


def current_metrics(
    metrics: Metrics, task: Task, predictions: Collection[SlidePrediction]
) -> Metrics:
    """A training's metrics. If they are lost or outdated, they are measured in today's way."""
    counts_slides_as_patients = metrics.main_level == "patient" and not metrics.has_patients
    if metrics.target and not counts_slides_as_patients:
        return metrics
    for baseline in metrics.mean_pooling_baseline.values():
        baseline.intervals.clear()  # Its predictions were not kept, so these cannot be renewed.
        if not metrics.flow:
            baseline.measures.pop("calibration_error", None)  # It had another definition.
    return metrics.without("patient") | metrics_by_level(task, predictions)
