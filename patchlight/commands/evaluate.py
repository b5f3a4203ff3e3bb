"""`evaluate`: a folder's predictions against labels and annotations."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Unpack

import numpy as np

from patchlight.cohort.labels import Labels
from patchlight.commands.arguments import (
    as_path,
    labels_for,
    settings_for,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.commands.keywords import AnyPath, EvaluateKeywords
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.labelled import (
    Levels,
    join_labels,
    metrics_by_level,
)
from patchlight.pipeline.evaluation.patch_metrics import patch_metrics
from patchlight.progress import Progress, silent
from patchlight.report.page import write_report
from patchlight.store.migration import stored_predictions
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import read_metrics, require_result, write_metrics
from patchlight.store.settings import Settings
from patchlight.tasks.catalog import task_of
from patchlight.text import count, listing

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def evaluate(
    folder: AnyPath,
    *,
    labels: AnyPath,
    annotations: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[EvaluateKeywords],
) -> Result:
    """Score a folder's predictions against labels, and its patches against annotations."""
    kind, info = require_result(as_path(folder))
    output = writable_folder(folder)
    resolved = settings_for(EvaluateKeywords, settings, config, output)
    task, predictions = task_of(info).showing(resolved.positive), stored_predictions(output)
    outcomes = read_outcomes(output)
    table = _read_labels(labels, outcomes, resolved, info.target)
    truth = _of_predicted(task.truth(table), predictions, table.source)

    levels = _by_tables_patients(join_labels(task, predictions.values(), truth), table)
    figures = metrics_by_level(task, levels)
    if kind == "train":
        metrics = read_metrics(output) | {"evaluation": figures}
    else:
        metrics = {"model_id": info.model_id, "kind": "evaluation", **figures}
    if annotations is not None:
        marked = as_path(annotations)
        patch = patch_metrics(output, marked, truth, task, resolved.annotation_class, progress)
        metrics["patch"] = metrics.get("patch", {}) | patch
    metrics = write_metrics(output, metrics)
    write_report(output, truth if kind == "predict" else None)
    return summarise(output.root, outcomes.values(), metrics)


def _read_labels(
    path: AnyPath, slides: Collection[str], settings: Settings, trained_on: str | None
) -> Labels:
    """The table. Without --target, the model's own column is preferred to one called 'label'."""
    settings = settings.model_copy(update={"site": None, "fold_column": None})
    if settings.target is None:
        with suppress(InputError):
            as_trained = settings.model_copy(update={"target": trained_on})
            return labels_for(path, slides, as_trained, need_labels=True)
    return labels_for(path, slides, settings, need_labels=True)


def _by_tables_patients(levels: Levels, table: Labels) -> Levels:
    """The levels by this table's patients, which `predict` may not have known."""
    slides = levels["slide"]
    patients = [table.rows[slide].patient for slide in slides.names]
    pairs = set(zip(patients, slides.patients, strict=True))
    if not table.has_patients or len(pairs) == len(set(patients)) == len(set(slides.patients)):
        return levels
    log.warning(
        "The slides were not predicted by this table's patients, so there are no figures by "
        "patient. Run 'patchlight predict' again with --labels."
    )
    return {"slide": replace(slides, patients=np.array(patients))}


def _of_predicted(
    given: dict[str, str], predicted: Mapping[str, SlidePrediction], source: str
) -> dict[str, str]:
    if missing := [slide for slide in given if slide not in predicted]:
        log.warning(
            "Not predicted, so left out: %s (%s).", count(len(missing), "slide"), listing(missing)
        )
    truth = {s: label for s, label in given.items() if s in predicted}
    if not truth:
        raise InputError(f"No slide has both a prediction and a label in {source}.")
    if seen := [slide for slide in truth if predicted[slide].in_training]:
        log.warning(
            "The figures flatter the model: it was trained on %s.", count(len(seen), "slide")
        )
    return truth
