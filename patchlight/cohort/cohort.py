"""The slides of a study: their labels, their covariates, and why the others were left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from patchlight.cohort.columns import Column, LabelRow, Reading, require_read
from patchlight.cohort.labels import Labels
from patchlight.cohort.selection import same_value
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import ColumnRead, Flow, LeftOut
from patchlight.store.model_info import ModelInfo, Term
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import Covariates
from patchlight.store.records import read_own_table, write_table
from patchlight.text import count, listing


@dataclass(frozen=True)
class Cohort:
    """Each slide's row, and its stratum: the group, such as a class, that folds spread evenly."""

    rows: dict[str, LabelRow]
    strata: tuple[str, ...]
    stratum_of: dict[str, str]
    stratum_noun: str = "class"

    def labels(self, bags: Iterable[Sequence[str]]) -> list[str]:
        """Each bag's label, which all of its slides share."""
        return [str(self.rows[bag[0]].label) for bag in bags]

    def stratum_numbers(self, bags: Iterable[list[str]]) -> list[int]:
        return [self.strata.index(self.stratum_of[bag[0]]) for bag in bags]

    def patients(self, slides: Iterable[str]) -> list[list[str]]:
        by_patient = defaultdict(list)
        for slide in sorted(slides):
            by_patient[self.rows[slide].patient].append(slide)
        return list(by_patient.values())

    def bags(self, slides: Iterable[str]) -> list[list[str]]:
        """A patient's slides are one bag, unless their labels differ."""
        bags = []
        for of_patient in self.patients(slides):
            is_one_bag = len({self.rows[slide].label for slide in of_patient}) == 1
            bags += [of_patient] if is_one_bag else [[slide] for slide in of_patient]
        return bags

    def patient_counts(self) -> Counter[str]:
        """How many patients each stratum has."""
        pairs = {(row.patient, self.stratum_of[slide]) for slide, row in self.rows.items()}
        return Counter(stratum for _, stratum in sorted(pairs))

    @property
    def has_patients(self) -> bool:
        return all(row.has_patient for row in self.rows.values())

    @property
    def unit(self) -> str:
        """The word for what folds keep whole."""
        return "patient" if self.has_patients else "slide"

    def describe(self) -> str:
        slides = count(len(self.rows), "labelled slide")
        if not self.has_patients:
            return f"{slides}."
        return f"{slides} of {count(len(self.patients(self.rows)), 'patient')}."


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


COLUMNS = ("slide", "row", "patient", "label", "status", "reason")
REASONS = {
    "not_tested": "No fold tests it.",
    "not_predicted": "It has no prediction.",
    "in_training": "The model was trained on it, or on a case with its id.",
    "no_label": "Its label is empty or unknown.",
    "no_row": "The label table has no row for it.",
    "no_slide": "No slide has this name.",
    "no_name": "The row names no slide.",
}
STATUS_WORDS = {
    "tested": "in the results",
    "done": "predicted",
    "no_name": "naming no slide",
    "no_slide": "with no slide file",
    "excluded": "excluded by the table",
    "failed": "unreadable",
    "no_tissue": "with no tissue",
    "pending": "not yet processed",
    "no_row": "not in the table",
    "no_label": "with no label",
    "not_tested": "used only for training",
    "not_predicted": "with no prediction",
    "in_training": "known from training",
}
Account = dict[str, Any]
_PATH = re.compile(r"(?:(?<![\w.])/|[A-Z]:\\)(?:[^/\\]*[/\\])+")


def account(
    outcomes: Mapping[str, Outcome],
    labels: Labels,
    labelled: Collection[str],
    tested: Collection[str],
    untested: str = "not_tested",
    seen: Collection[str] = (),
) -> list[Account]:
    """A row of cohort.csv for each slide, and each row of the table that has no slide."""
    rows, accounts = labels.rows | {row.slide: row for row in labels.unmatched}, []
    for slide in sorted({*outcomes, *rows}):
        outcome, row = outcomes.get(slide), rows.get(slide)
        reason = outcome.reason if outcome else ""
        if row and row.exclude:
            status, reason = "excluded", f"{row.unselected_by or 'The label table'} excludes it."
        elif outcome is None or outcome.status != "done":
            status = outcome.status if outcome else "no_slide"
        elif row is None or slide not in labelled:
            status = "no_row" if row is None else "no_label"
        elif slide in seen:
            status = "in_training"
        else:
            status = "tested" if slide in tested else untested
        cells = {"row": row.number, "patient": row.patient, "label": row.label} if row else {}
        accounts.append(
            {"slide": slide, **cells, "status": status, "reason": REASONS.get(status, reason)}
        )
    nameless = {"slide": "", "status": "no_name", "reason": REASONS["no_name"]}
    return accounts + [{"row": number, **nameless} for number in labels.nameless]


def write_accounts(folder: OutputFolder, accounts: Iterable[Account]) -> None:
    write_table(folder.table("cohort"), COLUMNS, accounts)


def read_accounts(folder: OutputFolder, outcomes: Mapping[str, Outcome]) -> list[Account]:
    """cohort.csv or, in a folder that has had no label table, the slides' outcomes."""
    with suppress(OSError, KeyError):
        rows = read_own_table(folder.table("cohort"))
        return [{column: row[column] for column in COLUMNS} for row in rows]
    return [dict(outcome) for outcome in outcomes.values()]


def flow(accounts: Sequence[Account]) -> Flow:
    """A count for each status, and each row that has a reason."""
    reasons = [
        LeftOut(slide=a["slide"], row=a.get("row") or None, status=a["status"], reason=reason)
        for a in accounts
        if (reason := without_paths(a["reason"]))
    ]
    return Flow(counts=Counter(row["status"] for row in accounts), reasons=reasons)


def without_paths(reason: str) -> str:
    """A reason as a page may show it."""
    return _PATH.sub("", reason)


def pooled_strata(
    rows: dict[str, LabelRow], stratum_of: dict[str, str], order: Sequence[str], folds: int
) -> Cohort:
    """A cohort in which a stratum too small for the folds joins its neighbour in `order`."""
    cohort = Cohort(
        rows, tuple(name for name in order if name in stratum_of.values()), stratum_of, "group"
    )
    sizes = cohort.patient_counts()
    smallest = min(cohort.strata, key=sizes.__getitem__)
    if len(cohort.strata) == 1 or sizes[smallest] >= max(folds, 4):
        return cohort
    place = cohort.strata.index(smallest)
    pair = cohort.strata[max(place - 1, 0) :][:2]
    names = dict.fromkeys(pair, " or ".join(pair))
    order = list(dict.fromkeys(names.get(name, name) for name in cohort.strata))
    return pooled_strata(
        rows, {s: names.get(name, name) for s, name in stratum_of.items()}, order, folds
    )
