"""`compare`: the metrics of several results on the same patients, and their paired differences."""

from collections.abc import Collection, Mapping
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
from patchlight.settings import Settings
from patchlight.stats.intervals import p_text
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.metrics import Comparison, Level, Pair, Performance
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.store.result import FinishedResult, open_result
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.tasks.scoring import LabelledPredictions, Scoring, differences
from patchlight.text import count, listing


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

    Without a table, each result keeps the labels that it was trained with or last evaluated on.

    Args:
        folders: Two or more output folders.
        out: The output folder.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    require_table(labels, settings)
    resolved = settings_for("compare", settings, config).model_copy(update={"site": None})
    roots = [as_path(folder).absolute() for folder in folders]
    has_repeats = len({root.resolve() for root in roots}) < len(roots)
    if len(roots) < 2 or has_repeats:
        raise InputError("Give two or more different output folders to compare.")
    check_writable(as_path(out))
    sources = {}
    for name, root in zip(distinct_names(roots), roots, strict=True):
        sources[name] = open_result(OutputFolder(root)).finished()
    task, comparison = comparison_of(sources, labels, resolved, progress)
    write_comparison(as_path(out), task, comparison)
    progress("Reading results", len(sources), len(sources))
    return Result(as_path(out), {"done": comparison.slides}, {}, comparison.document())


def comparison_of(
    sources: Mapping[str, FinishedResult],
    labels: AnyTable | None,
    settings: Settings,
    progress: Progress,
) -> tuple[Task, Comparison]:
    """The named results' task, and their comparison. This writes nothing."""
    task = _compared_task(next(iter(sources.values())), settings.positive)
    results = {}
    cautions = []
    for done, (name, source) in enumerate(sources.items()):
        folder = source.folder
        info = source.model
        progress("Reading results", done, len(sources))
        stored = _in_order_of(task, name, info, source.predictions())
        predictions = list(stored.values())
        table = None
        if labels is not None:
            table = read_truth(labels, read_outcomes(folder), settings, info, predictions=stored)
            task = task.against(table, settings.model_copy(update={"horizon": ()}))
            predictions = relabelled(stored, task.truth(table, table.rows), table)
        elif not any(prediction.label for prediction in predictions):
            raise InputError(
                f"{folder.root} has no labels. Give a table with --labels, or run 'patchlight "
                "evaluate' on it."
            )
        checked = check_overlap(source.record, predictions, table)
        results[name] = without_seen_labels(checked.predictions, folder)
        own = result_cautions(source.metrics(), info)
        has_patients = any(each.listed_patient for each in predictions)
        if source.kind == "predict" and not checked.could_find_patients(info, has_patients):
            own.append(CautionKind.PATIENTS_NOT_CHECKED())
        cautions += [caution.about(name) for caution in own]

    comparison = compare_predictions(task, results, cautions).having(
        descriptions={name: describe_model(source.model) for name, source in sources.items()},
        covariates={name: source.model.covariates for name, source in sources.items()},
    )
    return task, comparison


def distinct_names(roots: list[Path]) -> list[str]:
    """Each folder's name, with as few of its parents' names as make all the names distinct."""
    parts = [root.resolve().parts for root in roots]
    depth = 1
    while len({path[-depth:] for path in parts}) < len(parts):
        depth += 1
    return ["/".join(path[-depth:]) for path in parts]


def _compared_task(first: FinishedResult, positive: str | None) -> Task:
    """The first result's task, with the target and time unit that its metrics have.

    Risks at horizons are not compared, because the results may have different horizons.
    """
    task = task_of(first.model).with_positive(positive)
    metrics = first.metrics()
    time_unit = (metrics.time_unit,) if metrics.time_unit else ()
    details = task.details | {"horizons": (), "time_unit": time_unit}
    return replace(task, target=metrics.target or task.target, details=details)


def _in_order_of(
    task: Task, name: str, info: ModelInfo, predictions: Mapping[str, SlidePrediction]
) -> dict[str, SlidePrediction]:
    """A result's predictions with its outputs in the task's order, if it has the same ones."""
    is_same_task = (
        info.task == task.name
        and set(info.classes) == set(task.outputs)
        and info.details.get("grades") == task.details.get("grades")
    )
    if not is_same_task:
        raise InputError(
            f"{name} is a {info.task} of {listing(info.classes)}, and the first result a "
            f"{task.name} of {listing(task.outputs)}. Only results of one task can be compared."
        )

    own_task = task_of(info)
    order = [info.classes.index(output) for output in task.outputs]

    def reordered(bag: BagPrediction) -> BagPrediction:
        logits = tuple(bag.logits[index] for index in order)
        in_words = task.restated(bag.prediction, own_task)
        return bag.model_copy(update={"logits": logits, "prediction": in_words})

    restated = {}
    for slide, prediction in predictions.items():
        label = prediction.label
        if label:
            label = task.restated(label, own_task)
        restated[slide] = prediction.with_bags(reordered).model_copy(update={"label": label})
    return restated


def compare_predictions(
    task: Task, results: Mapping[str, Collection[SlidePrediction]], cautions: list[Caution]
) -> Comparison:
    """The results' metrics and differences, on the labelled slides that all of them have."""
    labelled = {}
    seen = set()
    for name, predictions in results.items():
        labelled[name] = {each.slide: each for each in predictions if each.label}
        seen |= {each.slide for each in predictions if each.was_seen}
    shared = _shared_slides(labelled)

    levels = {}
    folds = {}
    for name, by_slide in labelled.items():
        levels[name] = labelled_levels(task, [by_slide[slide] for slide in shared])
        folds[name] = [by_slide[slide].fold for slide in shared]
    level, paired = _paired(levels)
    performances = {name: task.scoring.performance(result) for name, result in paired.items()}
    left_out = {name: sorted(labelled[name].keys() - set(shared)) for name in results}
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
    pairs = [_unless_folds_differ(pair, folds) for pair in comparison.differences]
    about_folds = _caution_about_folds(folds)
    if about_folds is not None:
        cautions = [about_folds, *cautions]
    return comparison.having(differences=pairs).cautioned(cautions)


def _shared_slides(labelled: Mapping[str, Mapping[str, SlidePrediction]]) -> list[str]:
    """The slides that every result has. Refuses results that disagree about a slide's label."""
    shared = sorted(set.intersection(*(set(by_slide) for by_slide in labelled.values())))
    if not shared:
        raise InputError(
            f"No labelled slide is in all of {listing(labelled)}, so nothing can be paired."
        )
    differing = []
    for slide in shared:
        labels = {by_slide[slide].label for by_slide in labelled.values()}
        if len(labels) > 1:
            differing.append(slide)
    if differing:
        raise InputError(
            f"The results disagree about the label of {count(len(differing), 'slide')}: "
            f"{listing(differing)}. Give one table for all with --labels."
        )
    return shared


def _paired(results: Mapping[str, Levels]) -> tuple[Level, dict[str, LabelledPredictions]]:
    """The results by patient if they group the slides into the same patients, or else by slide."""
    groupings = set()
    for levels in results.values():
        _, patient_numbers = np.unique(levels["slide"].patients, return_inverse=True)
        groupings.add(tuple(patient_numbers))
    are_by_patient = all(main_level(levels) == "patient" for levels in results.values())
    level: Level = "patient" if len(groupings) == 1 and are_by_patient else "slide"

    chosen = {name: levels[level] for name, levels in results.items()}
    # Intervals treat a patient's slides as one cluster. The result with the fewest patients knows
    # most about which slides share one, so its patients are used for all results.
    patients = min((each.patients for each in chosen.values()), key=lambda names: len(set(names)))
    return level, {name: replace(each, patients=patients) for name, each in chosen.items()}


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
    measure = scoring.measures[key]
    paired = pair.measures.get(key)
    better = None
    if paired is None:
        conclusion = f"{pair.first} and {pair.second} cannot be compared in {measure}."
    elif paired.interval[0] <= 0 <= paired.interval[1]:
        conclusion = f"Neither {pair.first} nor {pair.second} is clearly better in {measure}."
    else:
        better = pair.first if paired.difference > 0 else pair.second
        worse = pair.second if paired.difference > 0 else pair.first
        conclusion = (
            f"{better} is better than {worse} in {measure}, by {abs(paired.difference):.3f} "
            f"({p_text(paired.p_value)})."
        )
    return pair.having(better=better, conclusion=conclusion)


def _unless_folds_differ(pair: Pair, folds: Mapping[str, list[str | None]]) -> Pair:
    """Name no better result if the two have different folds, since one's folds may be easier."""
    of_pair = {name: folds[name] for name in (pair.first, pair.second)}
    if pair.better is None or _caution_about_folds(of_pair) is None:
        return pair
    conclusion = (
        f"Of {pair.first} and {pair.second}, {pair.better} scores higher. As their folds differ, "
        "that does not show that it is the better model."
    )
    return pair.having(better=None, conclusion=conclusion)


def _caution_about_folds(folds: Mapping[str, list[str | None]]) -> Caution | None:
    """A caution if trainings divide the slides into different folds, given each slide's fold."""
    trained = {name: of_slides for name, of_slides in folds.items() if all(of_slides)}
    divisions = set()
    for of_slides in trained.values():
        # Folds are numbered in order of appearance, since only their names may differ.
        number = {fold: index for index, fold in enumerate(dict.fromkeys(of_slides))}
        divisions.add(tuple(number[fold] for fold in of_slides))
    if len(divisions) < 2:
        return None
    sizes = {name: len(set(of_slides)) for name, of_slides in trained.items()}
    if len(set(sizes.values())) > 1:
        difference = listing(f"{name} has {count(size, 'fold')}" for name, size in sizes.items())
    else:
        difference = f"{listing(trained)} divide the slides differently"
    return CautionKind.OTHER_FOLDS(folds=difference)
