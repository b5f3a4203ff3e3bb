"""`evaluate`."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from patchlight.errors import InputError
from patchlight.pipeline.cohort.labels import Labels
from patchlight.pipeline.commands.arguments import (
    AnyPath,
    as_path,
    labels_for,
    settings_for,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.commands.result import Result, summarise
from patchlight.pipeline.extraction.outcomes import read_outcomes
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.report.page import write_report
from patchlight.pipeline.results.levels import main_level, read_levels, read_metrics, write_metrics
from patchlight.pipeline.results.metrics import Scored, level_metrics
from patchlight.pipeline.results.patch_metrics import patch_metrics
from patchlight.pipeline.results.predictions import PredictionTable
from patchlight.pipeline.results.record import require_result
from patchlight.pipeline.settings import EvaluateSettings, Settings
from patchlight.pipeline.text import count, listing, same_text
from patchlight.pipeline.training.cohort import find_class

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def evaluate(
    folder: AnyPath,
    *,
    labels: AnyPath,
    annotations: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Score a folder's predictions against labels, and its patches against annotations."""
    kind, info = require_result(as_path(folder))
    output = writable_folder(folder)
    resolved = settings_for(EvaluateSettings, settings, config, output)
    rows = PredictionTable.read(output.table("predictions")).rows
    outcomes = read_outcomes(output)
    table = _read_labels(labels, outcomes, resolved, info.target)
    truth = _truth(table, {row["slide"]: row for row in rows}, info.classes)
    positive = find_class(resolved.positive, info.classes) if resolved.positive else info.positive

    levels = _by_tables_patients(read_levels(output, truth, positive), table)
    figures: dict[str, Any] = {name: level_metrics(scored) for name, scored in levels.items()}
    figures |= {"main_level": main_level(levels), "positive": positive}
    if kind == "train":
        metrics = read_metrics(output) | {"evaluation": figures}
    else:
        about = {"model_id": info.model_id, "kind": "evaluation", "classes": info.classes}
        metrics = about | figures
    if annotations is not None:
        if positive is None:
            raise InputError(f"Say with --positive which of {listing(info.classes)} is annotated.")
        metrics["patch"] = metrics.get("patch", {}) | patch_metrics(
            output,
            as_path(annotations),
            truth,
            positive,
            info.background_class,
            resolved.annotation_class,
            progress,
        )
    metrics = write_metrics(output, metrics)
    write_report(output, truth if kind == "predict" else None)
    return summarise(output.root, outcomes.values(), metrics)


def _read_labels(
    path: AnyPath, slides: Collection[str], settings: Settings, trained_on: str | None
) -> Labels:
    """Without --target, the model's own column is preferred to one called 'label'."""
    settings = settings.model_copy(update={"site": None, "fold_column": None})
    if settings.target is None:
        with suppress(InputError):
            as_trained = settings.model_copy(update={"target": trained_on})
            return labels_for(path, slides, as_trained, need_labels=True)
    return labels_for(path, slides, settings, need_labels=True)


def _by_tables_patients(levels: dict[str, Scored], table: Labels) -> dict[str, Scored]:
    """`predict` may not have known which slides share a patient."""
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


def _truth(
    table: Labels, predicted: dict[str, dict[str, str]], classes: tuple[str, ...]
) -> dict[str, str]:
    """Each predicted slide's label, spelt as the model spells it."""
    known = {same_text(name): name for name in classes}
    given = {s: row.label for s, row in table.rows.items() if row.label and not row.exclude}
    if unknown := sorted({label for label in given.values() if same_text(label) not in known}):
        raise InputError(
            f"{table.source} has labels that the model does not know: {listing(unknown)}. Its "
            f"classes are {listing(classes)}. Rename or exclude them, or check --target."
        )
    if missing := [slide for slide in given if slide not in predicted]:
        log.warning(
            "Not predicted, so left out: %s (%s).", count(len(missing), "slide"), listing(missing)
        )
    truth = {s: known[same_text(label)] for s, label in given.items() if s in predicted}
    if not truth:
        raise InputError(f"No slide has both a prediction and a label in {table.source}.")
    if seen := [slide for slide in truth if predicted[slide].get("in_training") == "True"]:
        log.warning(
            "The figures flatter the model: it was trained on %s.", count(len(seen), "slide")
        )
    return truth
