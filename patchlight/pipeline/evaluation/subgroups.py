"""Results within each value of a column, from the predictions that are there."""

from typing import Any, NamedTuple

import numpy as np

from patchlight.cohort.labels import Labels
from patchlight.cohort.vocabulary import number
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.labelled import Levels, main_level
from patchlight.store.metrics import Subgroups
from patchlight.tasks.base import Task

NOT_GIVEN = "(not given)"
MOST_SUBGROUPS = 100


class Grouping(NamedTuple):
    """A column's subgroups in their order, and each slide's."""

    names: list[str]
    of_slide: dict[str, str]


def subgroups_of(labels: Labels) -> dict[str, Grouping]:
    """For each column of --by. Many different numbers make quartiles."""
    groupings = {}
    for column, reading in labels.subgroups(labels.rows).items():
        values = reading.of_slide
        name_of = quartiles(list(values.values())) or {value: value for value in values.values()}
        ordered = sorted(name_of, key=lambda value: (number(str(value)) or 0, name_of[value]))
        if len(names := dict.fromkeys(map(name_of.__getitem__, ordered))) > MOST_SUBGROUPS:
            raise InputError(
                f"--by {column} has {len(names):,} values; the limit is {MOST_SUBGROUPS}. Add a "
                "column that groups them."
            )
        of_slide = {s: name_of.get(values.get(s), NOT_GIVEN) for s in labels.rows}
        groupings[column] = Grouping([*names, NOT_GIVEN], of_slide)
    return groupings


def by_subgroup(task: Task, levels: Levels, grouping: Grouping) -> Subgroups:
    """The metrics of each subgroup: by patient, unless a patient's slides differ."""
    slides = levels["slide"]
    of_slides = [grouping.of_slide[slide] for slide in slides.names]
    of_patient = dict(zip(slides.patients, of_slides, strict=True))
    agree = [of_patient[patient] for patient in slides.patients] == of_slides
    level = main_level(levels) if agree else "slide"
    of_rows = of_slides if level == "slide" else [of_patient[p] for p in levels[level].names]
    rows = {name: np.array(of_rows) == name for name in grouping.names if name in of_rows}
    groups = {name: task.scoring.performance(levels[level].select(rows[name])) for name in rows}
    return Subgroups(level=level, groups={name: groups[name].without("curves") for name in groups})


def quartiles(values: list[Any]) -> dict[Any, str] | None:
    if not values or (numbers := np.array(values)).dtype.kind != "f":
        return None
    quartile = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
    spans = {
        k: "{:g} to {:g}".format(*np.sort(numbers[quartile == k])[[0, -1]]) for k in set(quartile)
    }
    return {value: spans[k] for value, k in zip(values, quartile, strict=True)}
