"""Going on in a training folder of format version 1, which knew no background and no flow.

Its model is kept for as long as it is whole and of the same inputs. Any training is today's.
"""

import logging
from collections.abc import Collection
from typing import Any

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import splits_by_group
from patchlight.pipeline.evaluation.labelled import metrics_by_level
from patchlight.release import VERSION
from patchlight.store.metrics import Metrics
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import ResultRecord
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task

log = logging.getLogger(__name__)


def as_first_asked(
    asked: dict[str, Any], result: ResultRecord | None, settings: Settings
) -> dict[str, Any]:
    """What is asked, in the terms of a folder of version 1 if the user goes on with one."""
    if not result or result.kind != "train" or "background" in result.asked:
        return asked
    if settings.overwrite or settings.background is not None or settings.annotations:
        return asked
    if result.model and result.model.patchlight_version != VERSION:
        log.warning(
            "This folder is from an earlier patchlight. If its model is whole, that is kept, and "
            "--overwrite trains today's model on the same features."
        )
    asked = asked | {
        "positive": asked["positive"] if settings.positive else result.asked["positive"]
    }
    return {name: value for name, value in asked.items() if name != "background"}


def first_folds(
    asked: dict[str, Any], result: ResultRecord | None, cohort: Cohort, settings: Settings
) -> dict[str, str] | None:
    """The patients' folds, if the folder's model is of this request and does not record them."""
    if not (result and result.model) or result.model.splits_digest or result.asked != asked:
        return None
    splits = splits_by_group(cohort, lambda row: row.patient, settings.folds, settings.seed)
    folds = {cohort.rows[slide].patient: split.name for split in splits for slide in split.test}
    return {} if settings.folds_by_site else folds


def remeasured(metrics: Metrics, task: Task, predictions: Collection[SlidePrediction]) -> Metrics:
    """A training's metrics. Those of a release, or lost ones, are measured in today's way."""
    counts_slides_as_patients = metrics.main_level == "patient" and not metrics.has_patients
    if metrics.target and not counts_slides_as_patients:
        return metrics
    for baseline in metrics.mean_pooling_baseline.values():
        baseline.intervals.clear()  # Its predictions were not kept, so they cannot be renewed.
        if not metrics.flow:
            baseline.measures.pop("calibration_error", None)  # It had another definition.
    return metrics.without("patient") | metrics_by_level(task, predictions)
