"""Paired differences between results on the same patients."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np

from patchlight.cautions import Caution, CautionKind
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.labelled import Levels, labelled_levels, main_level
from patchlight.release import VERSION
from patchlight.store.metrics import Comparison, Level, Pair, Performance
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.estimates import p_text
from patchlight.tasks.paired import differences
from patchlight.tasks.scoring import LabelledPredictions, Scoring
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
    return comparison.cautioned([*_of_other_folds(folds), *cautions])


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
