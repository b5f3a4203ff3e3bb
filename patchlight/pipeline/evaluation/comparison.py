"""Paired differences between results on the same patients."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from patchlight.errors import InputError
from patchlight.pipeline.evaluation.labelled import labelled_levels, main_level
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import LabelledPredictions, Metrics, Task
from patchlight.tasks.intervals import difference, resampled
from patchlight.text import count, listing


def paired_differences(
    task: Task, results: Mapping[str, LabelledPredictions], metrics: Mapping[str, Metrics]
) -> list[dict[str, Any]]:
    """Each result minus each later one, in every measure that has an interval in both."""
    samples = {
        name: resampled(own.patients, task.strata(own.targets), task.statistic(own))
        for name, own in results.items()
    }
    pairs = []
    for names in combinations(results, 2):
        levels = [metrics[name] for name in names]
        differences = {
            key: difference(
                [level[key] for level in levels],
                [level["intervals"][key] for level in levels],
                [samples[name][key] for name in names],
            )
            for key in task.measures
            if key in samples[names[0]]
            and all(key in level["intervals"] and level[key] is not None for level in levels)
        }
        pairs.append({"first": names[0], "second": names[1], "measures": differences})
    return pairs


def compare_predictions(
    task: Task, results: Mapping[str, Collection[SlidePrediction]]
) -> dict[str, Any]:
    """The results' metrics and differences, on the labelled slides that all of them have."""
    labelled = {
        name: {m.slide: m for m in own if m.label is not None} for name, own in results.items()
    }
    shared = sorted(set.intersection(*map(set, labelled.values())))
    if not shared:
        raise InputError(
            f"No labelled slide is in all of {listing(results)}, so nothing can be paired."
        )
    if differing := [s for s in shared if len({own[s].label for own in labelled.values()}) > 1]:
        raise InputError(
            f"The results disagree about the label of {count(len(differing), 'slide')}: "
            f"{listing(differing)}. Give one table for all with --labels."
        )
    levels = {
        name: labelled_levels(task, map(own.__getitem__, shared)) for name, own in labelled.items()
    }
    groupings = {
        tuple(np.unique(own["slide"].patients, return_inverse=True)[1]) for own in levels.values()
    }
    level = (
        "patient"
        if len(groupings) == 1 and set(map(main_level, levels.values())) == {"patient"}
        else "slide"
    )
    # The result that knows of most slides that share a patient says what is drawn together.
    patients = min(
        (own[level].patients for own in levels.values()), key=lambda names: len(set(names))
    )
    paired = {name: replace(own[level], patients=patients) for name, own in levels.items()}
    metrics = {name: task.metrics(own) for name, own in paired.items()}
    return {
        **task.identity(),
        "level": level,
        "slides": len(shared),
        "patients": len(set(patients)),
        "left_out": {name: sorted(own.keys() - set(shared)) for name, own in labelled.items()},
        "results": metrics,
        "differences": paired_differences(task, paired, metrics),
    }
