"""`evaluate`: a folder's predictions against labels and annotations."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from patchlight.cautions import named
from patchlight.cohort.cohort import Account, account, flow, write_accounts
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress, silent
from patchlight.errors import InputError
from patchlight.file_index import file_index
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
    check_overlap,
    check_predicted,
    metrics_by_level,
    relabelled,
    without_seen_labels,
)
from patchlight.pipeline.evaluation.with_table import with_table
from patchlight.pipeline.prediction.outputs import at_horizons
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.training import earlier_releases
from patchlight.report.cautions import metrics_of, predictions_id, with_cautions
from patchlight.report.page import write_report
from patchlight.report.sections import with_label_metrics
from patchlight.settings import NO_COLUMN, TIME_SETTINGS, Settings
from patchlight.store.config import flag, is_given, resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.predictions import SlidePrediction, write_predictions
from patchlight.store.result import FinishedResult, Kind, open_result
from patchlight.tasks.base import Task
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
        labels: A CSV, TSV or Excel table with the columns slide, patient and label.
        annotations: A folder of outlines or masks, named like the slides, to score heatmaps with.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    result = open_result(OutputFolder(as_path(folder))).finished()
    output = writable_folder(folder)
    resolved = _settings(result, settings, config)
    with file_index(output.root):
        return _evaluate(result, labels, annotations, resolved, progress)


def _evaluate(
    result: FinishedResult,
    labels: AnyTable,
    annotations: AnyPath | None,
    resolved: Settings,
    progress: Progress,
) -> Result:
    output = result.folder
    info = result.model
    outcomes = read_outcomes(output)
    earlier = result.metrics()
    if annotations is None:
        refuse_annotation_options(resolved)

    stored = result.predictions()
    table = read_truth(labels, outcomes, resolved, info, predictions=stored)
    _refuse_other_covariates(changed_covariates(labels, stored, resolved, info), result.kind)
    task = task_of(info).with_positive(resolved.positive).against(table, resolved)
    if resolved.prevalence:
        task.require_threshold("--prevalence")
    stored = {slide: at_horizons(task, info, prediction) for slide, prediction in stored.items()}
    scored = _score(result, task, stored, outcomes, table, resolved)

    if result.kind == "train":
        metrics = _training_metrics(info, earlier, stored, scored)
    else:
        metrics = _prediction_metrics(info, task, earlier, scored)
    metrics = _with_other_endpoints(metrics, earlier, scored.figures.endpoint)
    if annotations is not None:
        # Imported only now, so that a refusal does not wait for SciPy.
        from patchlight.pipeline.evaluation.patch_metrics import patch_metrics

        patch = patch_metrics(output, as_path(annotations), scored.truth, task, resolved, progress)
        metrics |= Metrics(patch=metrics.patch | patch)

    if result.kind == "predict":  # A training's tables keep the labels that it was trained with.
        _store_labels(output, task, scored)
    metrics = with_cautions(metrics, info, scored.predictions, outcomes.values(), output)
    write_metrics(output, metrics)
    write_report(output)
    return summarise(output.root, outcomes.values(), read_metrics(output))


@dataclass(frozen=True)
class _Scored:
    """Predictions that were scored against a label table.

    Attributes:
        predictions: With the table's labels, except on slides that the model knows from training.
        truth: The label of each slide that counts in the figures.
        accounts: What became of each slide and table row.
    """

    predictions: list[SlidePrediction]
    truth: dict[str, str]
    accounts: list[Account]
    figures: Metrics


def _settings(result: FinishedResult, given: Mapping[str, Any], config: AnyPath | None) -> Settings:
    """The settings, with only those of the folder that also apply to a new table."""
    not_inherited = ["by", "site", "time_unit"]
    if not names_own_target(settings_for("evaluate", given, config), result.model):
        not_inherited += TIME_SETTINGS
    settings = settings_for("evaluate", given, config, result.folder, not_inherited=not_inherited)
    # The name of a site column is not inherited, but the choice to use none is.
    if not settings.site and resolve_settings({}, folder=result.folder).site == NO_COLUMN:
        settings = settings.model_copy(update={"site": NO_COLUMN})
    return settings


def _score(
    result: FinishedResult,
    task: Task,
    stored: dict[str, SlidePrediction],
    outcomes: dict[str, Outcome],
    table: Labels,
    settings: Settings,
) -> _Scored:
    """Give the predictions the table's labels, and measure them. This writes nothing."""
    folder = result.folder
    labelled = task.truth(table, table.rows)
    log.info("%s", columns_text(labelled.columns))
    checked = check_overlap(result.record, relabelled(stored, labelled, table), table)
    predictions = without_seen_labels(checked.predictions, folder)
    truth = {p.slide: p.label for p in predictions if p.label is not None}
    seen = {p.slide for p in predictions if p.was_seen}
    accounts = account(outcomes, table, labelled.rows, truth, untested="not_predicted", seen=seen)

    figures = metrics_by_level(task, predictions)
    figures |= Metrics(flow=flow(accounts), columns=labelled.columns)
    could_check = checked.could_find_patients(result.model, figures.has_patients)
    if result.kind == "predict" and not could_check:
        figures |= Metrics(are_patients_checked=False)
    figures = with_table(figures, task, predictions, table, settings)
    map_check = check_predicted(predictions, task.background)
    if map_check:
        figures |= Metrics(map_check=map_check)
    figures = with_label_metrics(figures, [folder], predictions)
    return _Scored(predictions, truth, accounts, figures)


def _training_metrics(
    info: ModelInfo, earlier: Metrics, stored: Mapping[str, SlidePrediction], scored: _Scored
) -> Metrics:
    """A training keeps its own figures, and gets the new ones as its `evaluation`."""
    changed = [slide for slide, label in scored.truth.items() if label != stored[slide].label]
    evaluation = scored.figures | Metrics(changed_labels=changed)
    trained_task = task_of(info)
    metrics = metrics_of(info, trained_task, "cross-validation") | earlier
    metrics = earlier_releases.current_metrics(metrics, trained_task, stored.values())
    return metrics | Metrics(evaluation=evaluation)


def _prediction_metrics(info: ModelInfo, task: Task, earlier: Metrics, scored: _Scored) -> Metrics:
    """In a `predict` folder, the new figures replace the earlier ones."""
    metrics = metrics_of(info, task, "evaluation")
    metrics |= Metrics(predictions_id=predictions_id(scored.predictions))
    return metrics | scored.figures | Metrics(drift=earlier.drift)


def _store_labels(folder: OutputFolder, task: Task, scored: _Scored) -> None:
    open_result(folder, for_writing=True)
    write_predictions(folder, scored.predictions)
    write_prediction_tables(folder, task, scored.predictions)
    write_accounts(folder, scored.accounts)


def refuse_annotation_options(settings: Settings) -> None:
    for name in ("annotation_class", "annotation_value"):
        if is_given(settings, name) and getattr(settings, name):
            raise InputError(f"{flag(name)} needs --annotations. Give that too, or leave it out.")


def _refuse_other_covariates(slides: list[str], kind: Kind) -> None:
    """Refuse a table whose covariates would have given other predictions than the stored ones."""
    if slides:
        raise InputError(
            f"The table has other covariates for {named(slides)} than they were predicted with. "
            f"Run 'patchlight {kind}' with this table first. To score the predictions as they "
            "are, leave the covariates' columns out of the table."
        )


def _with_other_endpoints(metrics: Metrics, earlier: Metrics, endpoint: str) -> Metrics:
    """The metrics, with the latest evaluation of each endpoint but this one."""
    parts = []
    if earlier.kind == "evaluation":
        parts.append(earlier.without("other_endpoints", "cautions", "caution_codes", "drift"))
    parts += earlier.evaluations
    others = {part.endpoint: part for part in parts if part.endpoint not in ("", endpoint)}
    if others:
        return metrics.having(other_endpoints=others)
    return metrics.without("other_endpoints")
