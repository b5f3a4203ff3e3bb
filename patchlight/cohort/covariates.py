"""The clinical columns that a model takes beside the image, in training and for new patients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from patchlight.cohort.columns import Column, Reading, require_read
from patchlight.cohort.labels import Labels
from patchlight.cohort.selection import same_value
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.store.metrics import ColumnRead
from patchlight.store.model_info import ModelInfo, Term
from patchlight.store.predictions import Covariates
from patchlight.text import listing

MOST_GROUPS = 50


def training_covariates(labels: Labels, slides: Collection[str]) -> dict[str, Covariates]:
    """Each labelled slide's covariates. A column that cannot be one is refused."""
    readings = {reading.column.name: reading for reading in labels.covariates(slides)}
    for name, reading in readings.items():
        values = reading.column.values
        if name in labels.columns.of_label:
            raise InputError(f"--covariate {name} is what is predicted. Leave it out.")
        if len(values) < 2:
            raise InputError(
                f"--covariate {name} is {'the same' if values else 'empty'} in every labelled "
                "slide, so it can tell nothing. Leave it out."
            )
        if not isinstance(reading.taken_for, str) and len(values) > MOST_GROUPS:
            raise InputError(
                f"--covariate {name} has {len(values):,} groups; the limit is {MOST_GROUPS}. Merge "
                "them with --recode, or leave it out."
            )
    groups = (reading for reading in readings.values() if not isinstance(reading.taken_for, str))
    require_read(labels.source, (reading.with_spellings_questioned() for reading in groups))
    return _by_slide(readings, labels.labelled(slides))


def new_covariates(
    labels: Labels | None, slides: Collection[str], info: ModelInfo
) -> tuple[dict[str, Covariates], list[ColumnRead]]:
    """The covariates of new slides as the model knows them, and how their columns were read."""
    if not info.clinical:
        return {}, []
    found = {key(name): name for name in labels.columns.covariates} if labels else {}
    if labels is None or any(key(name) not in found for name in info.covariates):
        lacking = listing((name for name in info.covariates if key(name) not in found), 20)
        raise InputError(
            f"This model also needs each patient's {lacking}. Give --labels a table that has "
            "columns of those names; it needs no label, and a cell may be empty."
        )
    # A new patient has covariates whether or not it has a label.
    rows = [
        replace(r, label="new") for s, r in labels.rows.items() if s in slides and not r.exclude
    ]
    readings = {
        name: _as_trained(
            Column(found[key(name)], rows, labels.recoded[found[key(name)]]),
            [term for term in info.clinical.terms if term.column == name],
        )
        for name in info.covariates
    }
    require_read(labels.source, readings.values())
    return _by_slide(readings, slides), [reading.summary() for reading in readings.values()]


def _as_trained(column: Column, terms: Sequence[Term]) -> Reading:
    if not terms[0].span:
        known = {same_value(str(term.group)): term.group for term in terms}
        meanings = {v: known[same_value(v)] for v in column.values if same_value(v) in known}
        expected = f"the model's groups ({listing(known.values(), MOST_GROUPS)})"
        return Reading(column, meanings, expected, "the covariate's group '{}'".format)
    (low, high), reading = terms[0].span, column.numbers("a covariate")
    # Among a few new patients, an ordinary value such as 77 may stand apart by chance.
    reading = reading.accepting([v for v, n in reading.meanings.items() if low <= n <= high])
    numbers = [reading.meanings[v] for v in column.cells.values() if v not in reading.unread]
    if len(far := list(filter(terms[0].is_far, numbers))) > max(len(numbers) / 2, 2):
        raise InputError(
            f"Most values of '{column.name}', such as {far[0]:g}, lie far outside the {low:g} to "
            f"{high:g} that the model was trained on. Give the column in the same unit as then."
        )
    return reading


def _by_slide(readings: Mapping[str, Reading], slides: Collection[str]) -> dict[str, Covariates]:
    values = {name: reading.of_slide for name, reading in readings.items()}
    return {slide: {name: values[name].get(slide) for name in values} for slide in slides}
