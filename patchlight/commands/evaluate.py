"""`evaluate`: a folder's predictions against labels and annotations."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, Unpack

from patchlight.cohort.accounting import account, flow, write_accounts
from patchlight.cohort.labels import Labels
from patchlight.commands.arguments import (
    as_path,
    labels_for,
    settings_for,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.commands.keywords import AnyPath, AnyTable, EvaluateKeywords
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError
from patchlight.pipeline.cautions import predictions_id, with_cautions
from patchlight.pipeline.evaluation.agreement import labels_changed_after_call
from patchlight.pipeline.evaluation.labelled import metrics_by_level, relabelled
from patchlight.pipeline.evaluation.patch_metrics import patch_metrics
from patchlight.pipeline.evaluation.subgroups import metrics_by_column
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.progress import Progress, silent
from patchlight.report.page import write_report
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import migrate_predictions, stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import SlidePrediction, write_predictions
from patchlight.store.result import read_metrics, require_result, write_metrics
from patchlight.store.settings import Settings
from patchlight.tasks.catalog import task_of

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def evaluate(
    folder: AnyPath,
    *,
    labels: AnyTable,
    annotations: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[EvaluateKeywords],
) -> Result:
    """Score a folder's predictions against labels, and its patches against annotations."""
    kind, info = require_result(as_path(folder))
    output = writable_folder(folder)
    resolved = settings_for(EvaluateKeywords, settings, config, output, not_inherited=["by"])
    task, stored = task_of(info).showing(resolved.positive), stored_predictions(output)
    outcomes = read_outcomes(output)
    table = read_truth(labels, outcomes, resolved, info)
    predictions = relabelled(stored, task, table, info if kind == "predict" else None)
    truth = {made.slide: made.label for made in predictions if made.label is not None}
    accounts = account(outcomes, table, truth, untested="not_predicted")

    figures = metrics_by_level(task, predictions) | {"flow": flow(accounts)}
    figures |= metrics_by_column(task, predictions, table)
    if swayed := labels_changed_after_call([output], predictions):
        figures["labels_changed_after_call"] = swayed
    if kind == "train":
        changed = [s for s, label in truth.items() if label != stored[s].label]
        metrics = _cross_validation(output, info, stored) | {
            "evaluation": figures | {"changed_labels": changed}
        }
    else:
        about = {
            "model_id": info.model_id,
            "kind": "evaluation",
            "predictions_id": predictions_id(predictions),
        }
        metrics = about | figures | {"has_patients": table.has_patients}
    if annotations is not None:
        patch = patch_metrics(
            output, as_path(annotations), truth, task, resolved.annotation_class, progress
        )
        metrics["patch"] = metrics.get("patch", {}) | patch
    if kind == "predict":
        migrate_predictions(output)
        write_predictions(output, predictions)
        write_prediction_tables(output, task, predictions)
        write_accounts(output, accounts)
    metrics = write_metrics(output, with_cautions(metrics, info, predictions, outcomes.values()))
    write_report(output)
    return summarise(output.root, outcomes.values(), metrics)


def _cross_validation(
    folder: OutputFolder, info: ModelInfo, stored: Mapping[str, SlidePrediction]
) -> dict[str, Any]:
    """The training's own metrics. An earlier release's are measured again, in today's way."""
    metrics = read_metrics(folder)
    if "flow" in metrics:
        return metrics
    metrics = {key: value for key, value in metrics.items() if key != "patient"}
    for baseline in metrics.get("mean_pooling_baseline", {}).values():
        baseline.pop("calibration_error", None)
    about = {"model_id": info.model_id, "kind": "cross-validation"}
    return metrics | about | metrics_by_level(task_of(info), stored.values())


def read_truth(
    path: AnyTable, slides: Collection[str], settings: Settings, info: ModelInfo
) -> Labels:
    """The table. Without --target, the model's own column is preferred to one called 'label'."""
    event = settings.event or next(iter(info.details.get("event", ())), None)
    settings = settings.model_copy(update={"site": None, "fold_column": None, "event": event})
    if not settings.target:
        as_trained = settings.model_copy(update={"target": task_of(info).columns()})
        try:
            return labels_for(path, slides, as_trained, need_labels=True)
        except InputError as error:
            with suppress(InputError):
                return labels_for(path, slides, settings, need_labels=True)
            raise error from None
    return labels_for(path, slides, settings, need_labels=True)
