"""Results within each value of a column, from the predictions that are there."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from patchlight.cohort.cells import measurements, number
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.labelled import Levels, labelled_levels, main_level
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import Task
from patchlight.text import same_id

NOT_GIVEN = "(not given)"
MOST_SUBGROUPS = 100


def subgroups_of(labels: Labels) -> dict[str, dict[str, str]]:
    """For each column of --by, each slide's subgroup. Many different numbers make quartiles."""
    rows = labels.labelled(labels.rows)
    columns: dict[str, dict[str, str | None]] = defaultdict(dict)
    for slide, row in rows.items():
        for column, cell in row.subgroups.items():
            columns[column][slide] = cell
    groups = {}
    for column, cells in columns.items():
        values = [cell for cell in cells.values() if cell is not None]
        names = _quartiles(values) or _spellings(values)
        if len(set(names.values())) > MOST_SUBGROUPS:
            raise InputError(
                f"--by {column} has {len(set(names.values())):,} values; the limit is "
                f"{MOST_SUBGROUPS}. Add a column that groups them."
            )
        groups[column] = {
            s: NOT_GIVEN if cell is None else names[cell] for s, cell in cells.items()
        }
    return groups


def metrics_by_column(
    task: Task, predictions: Collection[SlidePrediction], labels: Labels
) -> dict[str, Any]:
    """What --by adds to the metrics: subgroups, and whether the model adds to those columns."""
    if not (groups := subgroups_of(labels)):
        return {}
    levels = labelled_levels(task, predictions)
    labelled = levels[main_level(levels)]
    first_slide = dict(
        zip(levels["slide"].patients[::-1], levels["slide"].names[::-1], strict=True)
    )
    slides = (
        labelled.names
        if labelled is levels["slide"]
        else map(first_slide.__getitem__, labelled.names)
    )
    adjusted = task.adjusted(labelled, [labels.rows[slide].subgroups for slide in slides])
    return {"subgroups": _subgroup_metrics(task, levels, groups)} | (
        {"adjusted": adjusted} if adjusted else {}
    )


def _subgroup_metrics(
    task: Task, levels: Levels, groups: Mapping[str, Mapping[str, str]]
) -> dict[str, Any]:
    """The metrics of each subgroup: by patient, unless a patient's slides differ."""
    slides, metrics = levels["slide"], {}
    for column, group_of in groups.items():
        of_slides = [group_of[slide] for slide in slides.names]
        of_patient = dict(zip(slides.patients, of_slides, strict=True))
        agree = [of_patient[patient] for patient in slides.patients] == of_slides
        level = main_level(levels) if agree else "slide"
        names = np.array(
            of_slides if level == "slide" else [of_patient[p] for p in levels[level].names]
        )
        by_name = {
            name: task.metrics(levels[level].select(names == name))
            for name in _ordered(names.tolist())
        }
        for figures in by_name.values():
            figures.pop("curves", None)
        metrics[column] = {"level": level, "groups": by_name}
    return metrics


def _ordered(names: Iterable[str]) -> list[str]:
    return sorted(
        set(names), key=lambda name: (name == NOT_GIVEN, number(name.split()[0]) or 0, name)
    )


def _spellings(values: list[str]) -> dict[str, str]:
    usual = {same_id(value): value for value, _ in reversed(Counter(values).most_common())}
    return {value: usual[same_id(value)] for value in values}


def _quartiles(values: list[str]) -> dict[str, str] | None:
    if (numbers := measurements(values)) is None:
        return None
    quartile = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
    spans = {
        k: "{:g} to {:g}".format(*np.sort(numbers[quartile == k])[[0, -1]]) for k in set(quartile)
    }
    return {value: spans[k] for value, k in zip(values, quartile, strict=True)}
