"""`evaluate`: a folder's predictions against labels and annotations."""

import logging
from typing import Any

from patchlight.addons.review.agreement import labels_changed_after_call
from patchlight.cautions import named
from patchlight.cohort.cohort import account, flow, write_accounts
from patchlight.cohort.columns import columns_text
from patchlight.concurrency import Progress, silent
from patchlight.errors import InputError
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    changed_covariates,
    names_own_target,
    read_truth,
    settings_for,
    stopping_on_disk_errors,
    takes_settings,
    writable_folder,
)
from patchlight.pipeline.evaluation.labelled import (
    Checked,
    check_overlap,
    check_predicted,
    metrics_by_level,
    relabelled,
    without_seen_labels,
)
from patchlight.pipeline.evaluation.patch_metrics import patch_metrics
from patchlight.pipeline.evaluation.with_table import with_table
from patchlight.pipeline.prediction.outputs import at_horizons
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.training.request import remeasured
from patchlight.report.cautions import metrics_of, predictions_id, with_cautions
from patchlight.report.page import write_report
from patchlight.settings import NO_COLUMN, TIME_SETTINGS, Settings
from patchlight.store.config import flag, is_given, resolve_settings
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import write_predictions
from patchlight.store.result import Kind, migrate_predictions, require_result, stored_predictions
from patchlight.tasks.catalog import task_of

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
@takes_settings
def evaluate(
    folder: AnyPath,
    *,
    labels: AnyTable,
    annotations: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Score a folder's predictions against labels and annotations.

    Args:
        folder: An output folder.
        labels: A CSV, TSV or Excel table: slide, patient, label.
        annotations: Outlines or masks, by slide.
        config: A YAML file of settings. A flag beats it.
    """
    kind, info = require_result(as_path(folder))
    output = writable_folder(folder)
    resolved = settings_for(
        "evaluate",
        settings,
        config,
        output,
        not_inherited=_asked_anew(settings_for("evaluate", settings, config), info),
    )
    if not resolved.site and resolve_settings({}, folder=output).site == NO_COLUMN:
        resolved = resolved.model_copy(update={"site": NO_COLUMN})
    outcomes, earlier = read_outcomes(output), read_metrics(output)
    if annotations is None:
        _refuse_annotation_options(resolved)
    stored = stored_predictions(output)
    table = read_truth(labels, outcomes, resolved, info, predictions=stored)
    _refuse_other_covariates(changed_covariates(labels, stored, resolved, info), kind)
    task = task_of(info).showing(resolved.positive).against(table, resolved)
    if resolved.prevalence:
        task.require_threshold("--prevalence")
    stored = {s: at_horizons(task, info, p) for s, p in stored.items()}
    read = task.truth(table, table.rows)
    log.info("%s", columns_text(read.columns))
    checked = check_overlap(output, relabelled(stored, read, table), table)
    predictions = without_seen_labels(checked.predictions, output)
    truth = {p.slide: p.label for p in predictions if p.label is not None}
    seen = {p.slide for p in predictions if p.was_seen}
    accounts = account(outcomes, table, read.rows, truth, untested="not_predicted", seen=seen)

    figures = metrics_by_level(task, predictions) | Metrics(
        flow=flow(accounts), columns=read.columns
    )
    if kind == "predict" and not _could_check_patients(info, checked, figures.has_patients):
        figures |= Metrics(are_patients_checked=False)
    figures = with_table(figures, task, predictions, table, resolved)
    if map_check := check_predicted(predictions, task.background):
        figures |= Metrics(map_check=map_check)
    if swayed := labels_changed_after_call([output], predictions):
        figures |= Metrics(labels_changed_after_call=swayed)
    if kind == "train":
        figures |= Metrics(changed_labels=[s for s in truth if truth[s] != stored[s].label])
        metrics = metrics_of(info, task_of(info), "cross-validation") | earlier
        metrics = remeasured(metrics, task_of(info), stored.values()) | Metrics(evaluation=figures)
    else:
        about = Metrics(predictions_id=predictions_id(predictions))
        metrics = metrics_of(info, task, "evaluation") | about | figures
        metrics |= Metrics(drift=earlier.drift)
    metrics = _with_other_endpoints(metrics, earlier, figures.endpoint)
    if annotations is not None:
        patch = patch_metrics(output, as_path(annotations), truth, task, resolved, progress)
        metrics |= Metrics(patch=metrics.patch | patch)
    if kind == "predict":
        migrate_predictions(output)
        write_predictions(output, predictions)
        write_prediction_tables(output, task, predictions)
        write_accounts(output, accounts)
    write_metrics(output, with_cautions(metrics, info, predictions, outcomes.values(), output))
    write_report(output)
    return summarise(output.root, outcomes.values(), read_metrics(output))


def _could_check_patients(info: ModelInfo, checked: Checked, has_patients: bool) -> bool:
    """Whether a slide of a training patient would have been recognised, if either side has any."""
    if has_patients or info.patient_pattern:
        return checked.are_patients_known
    return not info.has_patients


def _refuse_annotation_options(settings: Settings) -> None:
    for name in ("annotation_class", "annotation_value"):
        if is_given(settings, name) and getattr(settings, name):
            raise InputError(f"{flag(name)} needs --annotations. Give that too, or leave it out.")


def _refuse_other_covariates(slides: list[str], kind: Kind) -> None:
    """The figures would be of other predictions than those that this table stands for."""
    if slides:
        raise InputError(
            f"The table has other covariates for {named(slides)} than they were predicted with. "
            f"Run 'patchlight {kind}' with this table first. To score the predictions as they "
            "are, leave the covariates' columns out of the table."
        )


def _asked_anew(given: Settings, info: ModelInfo) -> list[str]:
    """The training's settings that say nothing of this table."""
    is_own = names_own_target(given, info)
    return ["by", "site", "time_unit", *(() if is_own else TIME_SETTINGS)]


def _with_other_endpoints(metrics: Metrics, earlier: Metrics, endpoint: str) -> Metrics:
    """The metrics, with the latest evaluation of each endpoint but this one."""
    was_evaluated = earlier.kind == "evaluation"
    parts = [
        *[earlier.without("other_endpoints", "cautions", "caution_codes", "drift")] * was_evaluated,
        *earlier.evaluations,
    ]
    others = {part.endpoint: part for part in parts if part.endpoint not in ("", endpoint)}
    return metrics.having(other_endpoints=others) if others else metrics.without("other_endpoints")
