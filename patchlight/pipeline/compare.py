"""`compare`: several results on the same patients."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from patchlight.cautions import Caution, CautionKind
from patchlight.concurrency import Progress, silent
from patchlight.errors import InputError
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    read_truth,
    require_table,
    settings_for,
    stopping_on_disk_errors,
    takes_settings,
)
from patchlight.pipeline.evaluation.labelled import (
    Levels,
    check_overlap,
    labelled_levels,
    main_level,
    relabelled,
    without_seen_labels,
)
from patchlight.pipeline.result import Result
from patchlight.release import VERSION
from patchlight.report.cautions import result_cautions
from patchlight.report.methods import describe_model
from patchlight.report.page import write_comparison
from patchlight.stats.intervals import p_text
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.metrics import Comparison, Level, Pair, Performance, read_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.store.result import require_result, stored_predictions
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.tasks.scoring import LabelledPredictions, Scoring, differences
from patchlight.text import count, listing


def paired_differences(
    scoring: Scoring,
    results: Mapping[str, LabelledPredictions],
    performances: Mapping[str, Performance],
) -> list[Pair]:
    """Each result minus each later one, in every measure that has an interval in both."""
    scored = {name: (results[name], performances[name]) for name in results}
    pairs = []
    for first, second in combinations(results, 2):
        measures = differences(scoring, scored[first], scored[second])
        pairs.append(_concluded(scoring, Pair(first=first, second=second, measures=measures)))
    return pairs


def _concluded(scoring: Scoring, pair: Pair) -> Pair:
    """Say which result is better in the main measure, in which higher is always better."""
    key = scoring.main_measure()
    measure, paired = scoring.measures[key], pair.measures.get(key)
    better = None
    if paired is None:
        conclusion = f"{pair.first} and {pair.second} cannot be compared in {measure}."
    elif paired.interval[0] <= 0 <= paired.interval[1]:
        conclusion = f"Neither {pair.first} nor {pair.second} is clearly better in {measure}."
    else:
        names = (pair.first, pair.second)
        better, worse = names if paired.difference > 0 else names[::-1]
        conclusion = (
            f"{better} is better than {worse} in {measure}, by {abs(paired.difference):.3f} "
            f"({p_text(paired.p_value)})."
        )
    return pair.having(better=better, conclusion=conclusion)


def compare_predictions(
    task: Task, results: Mapping[str, Collection[SlidePrediction]], cautions: list[Caution]
) -> Comparison:
    """The results' metrics and differences, on the labelled slides that all of them have."""
    labelled = {name: {p.slide: p for p in results[name] if p.label} for name in results}
    shared = sorted(set.intersection(*map(set, labelled.values())))
    if not shared:
        raise InputError(
            f"No labelled slide is in all of {listing(results)}, so nothing can be paired."
        )
    if differing := [s for s in shared if len({labelled[name][s].label for name in results}) > 1]:
        raise InputError(
            f"The results disagree about the label of {count(len(differing), 'slide')}: "
            f"{listing(differing)}. Give one table for all with --labels."
        )
    level, paired = _paired(
        {n: labelled_levels(task, map(labelled[n].__getitem__, shared)) for n in results}
    )
    performances = {name: task.scoring.performance(result) for name, result in paired.items()}
    left_out = {name: sorted(labelled[name].keys() - set(shared)) for name in results}
    seen = {p.slide for predictions in results.values() for p in predictions if p.was_seen}
    first = next(iter(paired.values()))
    comparison = Comparison(
        format_version=1,
        patchlight_version=VERSION,
        kind="comparison",
        task=task.name,
        classes=task.outputs,
        positive=task.positive,
        has_patients=len(set(first.patients) - set(shared)) > 0,
        models={name: labelled[name][shared[0]].model_id for name in results},
        level=level,
        slides=len(shared),
        patients=len(set(first.patients)),
        left_out=left_out,
        in_training=sorted(seen),
        results=performances,
        differences=paired_differences(task.scoring, paired, performances),
    )
    folds = {name: [labelled[name][slide].fold for slide in shared] for name in results}
    pairs = [_unless_folds_differ(pair, folds) for pair in comparison.differences]
    return comparison.having(differences=pairs).cautioned([*_of_other_folds(folds), *cautions])


def _unless_folds_differ(pair: Pair, folds: Mapping[str, list[str | None]]) -> Pair:
    """A lead may come from easier folds, so it then shows no better model."""
    of_pair = {name: folds[name] for name in (pair.first, pair.second)}
    if pair.better is None or not any(_of_other_folds(of_pair)):
        return pair
    conclusion = (
        f"Of {pair.first} and {pair.second}, {pair.better} scores higher. As their folds differ, "
        "that does not show that it is the better model."
    )
    return pair.having(better=None, conclusion=conclusion)


def _of_other_folds(folds: Mapping[str, list[str | None]]) -> Iterator[Caution]:
    """From each result's fold of each slide. Only trainings have folds, whose names may differ."""
    trained = {name: of_slides for name, of_slides in folds.items() if all(of_slides)}
    divisions = set()
    for of_slides in trained.values():
        number = {fold: index for index, fold in enumerate(dict.fromkeys(of_slides))}
        divisions.add(tuple(number[fold] for fold in of_slides))
    if len(divisions) < 2:
        return
    sizes = {name: len(set(of_slides)) for name, of_slides in trained.items()}
    if len(set(sizes.values())) > 1:
        said = listing(f"{name} has {count(size, 'fold')}" for name, size in sizes.items())
    else:
        said = f"{listing(trained)} divide the slides differently"
    yield CautionKind.OTHER_FOLDS(folds=said)


def _paired(results: Mapping[str, Levels]) -> tuple[Level, dict[str, LabelledPredictions]]:
    """The results by patient if they agree on who those are, and otherwise by slide."""
    each = results.values()
    groupings = {tuple(np.unique(r["slide"].patients, return_inverse=True)[1]) for r in each}
    is_agreed = len(groupings) == 1 and set(map(main_level, each)) == {"patient"}
    level: Level = "patient" if is_agreed else "slide"
    # The result that knows of most slides that share a patient says what is drawn together.
    patients = min((r[level].patients for r in each), key=lambda names: len(set(names)))
    return level, {name: replace(r[level], patients=patients) for name, r in results.items()}


@stopping_on_disk_errors()
@takes_settings
def compare(
    *folders: AnyPath,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Compare results on the same patients, with paired differences.

    Without a table, each result has the labels that it was trained with, or last evaluated against.

    Args:
        folders: Two or more output folders.
        out: The output folder.
        labels: A table: slide and, as needed, patient, label, mpp and exclude.
        config: A YAML file of settings. A flag beats it.
    """
    require_table(labels, settings)
    resolved = settings_for("compare", settings, config).model_copy(update={"site": None})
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
