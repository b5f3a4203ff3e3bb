"""`compare`: several results on the same patients."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from patchlight.cautions import CautionKind
from patchlight.commands.arguments import (
    as_path,
    require_table,
    settings_for,
    stopping_on_disk_errors,
)
from patchlight.commands.keywords import AnyPath, AnyTable, CompareKeywords
from patchlight.commands.result import Result
from patchlight.commands.truth import read_truth
from patchlight.errors import InputError
from patchlight.pipeline.cautions import result_cautions
from patchlight.pipeline.evaluation.comparison import compare_predictions
from patchlight.pipeline.evaluation.labelled import relabelled
from patchlight.pipeline.evaluation.overlap import check_overlap, without_seen_labels
from patchlight.progress import Progress, silent
from patchlight.report.methods import describe_model
from patchlight.report.page import write_comparison
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.metrics import read_metrics
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.store.result import require_result
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.text import listing


@stopping_on_disk_errors()
def compare(
    *folders: AnyPath,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[CompareKeywords],
) -> Result:
    """Compare results on the slides that they share, with paired differences and overlaid curves.

    Without `labels`, each has those that it was trained with, or last evaluated against.
    """
    require_table(labels, settings)
    resolved = settings_for(CompareKeywords, settings, config).model_copy(update={"site": None})
    roots = [as_path(folder).absolute() for folder in folders]
    if len({root.resolve() for root in roots}) < max(len(roots), 2):
        raise InputError("Give two or more different output folders to compare.")
    check_writable(as_path(out))
    sources = {
        name: (root, *require_result(root)) for name, root in zip(_names(roots), roots, strict=True)
    }
    first, _, info = next(iter(sources.values()))
    task = task_of(info).showing(resolved.positive)
    metrics = read_metrics(OutputFolder(first))
    # Only what every result has is compared, under the name that its labels have.
    details = task.details | {"horizons": (), "time_unit": tuple(filter(None, [metrics.time_unit]))}
    task = replace(task, target=metrics.target or task.target, details=details)
    results, cautions = {}, []
    for done, (name, (root, _, info)) in enumerate(sources.items()):
        progress("Reading results", done, len(sources))
        folder = OutputFolder(root)
        stored = _in_order_of(task, name, info, stored_predictions(folder))
        predictions, table = list(stored.values()), None
        if labels is not None:
            table = read_truth(labels, stored, resolved, info, predictions=stored)
            task = task.against(table, resolved.model_copy(update={"horizon": ()}))
            predictions = relabelled(stored, task.truth(table, table.rows), table)
        elif not any(prediction.label for prediction in predictions):
            raise InputError(
                f"{root} has no labels. Give a table with --labels, or run 'patchlight evaluate' "
                "on it."
            )
        checked = check_overlap(folder, predictions, table)
        results[name] = without_seen_labels(checked.predictions, folder)
        own = result_cautions(read_metrics(folder), info)
        if not checked.are_patients_known and any(p.listed_patient for p in predictions):
            own.append(CautionKind.PATIENTS_NOT_CHECKED())
        cautions += [caution.about(name) for caution in own]
    described = {name: describe_model(info) for name, (*_, info) in sources.items()}
    comparison = compare_predictions(task, results, cautions).having(descriptions=described)
    covariates = {name: info.covariates for name, (*_, info) in sources.items()}
    comparison = comparison.having(covariates=covariates)
    write_comparison(as_path(out), task, comparison)
    progress("Reading results", len(sources), len(sources))
    return Result(as_path(out), {"done": comparison.slides}, {}, comparison.document())


def _names(roots: list[Path]) -> list[str]:
    """Each folder's own name, with as few of its parents' as tell it from the others."""
    parts = [root.resolve().parts for root in roots]
    depth = 1
    while len({path[-depth:] for path in parts}) < len(parts):
        depth += 1
    return ["/".join(path[-depth:]) for path in parts]


def _in_order_of(
    task: Task, name: str, info: ModelInfo, predictions: Mapping[str, SlidePrediction]
) -> dict[str, SlidePrediction]:
    """A result's predictions with its outputs in the task's order, if it has the same ones."""
    if (info.task, set(info.classes), info.details.get("grades")) != (
        task.name,
        set(task.outputs),
        task.details.get("grades"),
    ):
        raise InputError(
            f"{name} is a {info.task} of {listing(info.classes)}, and the first result a "
            f"{task.name} of {listing(task.outputs)}. Only results of one task can be compared."
        )

    theirs, places = task_of(info), [info.classes.index(output) for output in task.outputs]

    def ordered(bag: BagPrediction) -> BagPrediction:
        logits = tuple(bag.logits[place] for place in places)
        return bag.model_copy(
            update={"logits": logits, "prediction": task.restated(bag.prediction, theirs)}
        )

    return {
        slide: p.with_bags(ordered).model_copy(
            update={"label": p.label and task.restated(p.label, theirs)}
        )
        for slide, p in predictions.items()
    }
