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

MOST_GROUPS = 50
# cohort.csv: its columns, the reason that goes with a status, and each status in a report's words.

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
# The folders of an absolute path, on POSIX or on Windows.

_PATH = re.compile(r"(?:(?<![\w.])/|[A-Z]:\\)(?:[^/\\]*[/\\])+")

Account = dict[str, Any]
"""A row of cohort.csv, which says what became of one slide or one row of the label table."""


@dataclass(frozen=True)
class Cohort:
    """Each slide's row, and its stratum: the group, such as a class, that folds spread evenly."""

    rows: dict[str, LabelRow]
    strata: tuple[str, ...]
    stratum_of: dict[str, str]
    stratum_noun: str = "class"

    def labels(self, bags: Iterable[Sequence[str]]) -> list[str]:
        """Each bag's label as stored text. All slides of a bag share it."""
        return [str(self.rows[bag[0]].label) for bag in bags]

    def stratum_numbers(self, bags: Iterable[list[str]]) -> list[int]:
        return [self.strata.index(self.stratum_of[bag[0]]) for bag in bags]

    def patients(self, slides: Iterable[str]) -> list[list[str]]:
        """The slides grouped by patient."""
        by_patient = defaultdict(list)
        for slide in sorted(slides):
            by_patient[self.rows[slide].patient].append(slide)
        return list(by_patient.values())

    def bags(self, slides: Iterable[str]) -> list[list[str]]:
        """A patient's slides are one bag, unless their labels differ."""
        bags = []
        for of_patient in self.patients(slides):
            if len({self.rows[slide].label for slide in of_patient}) == 1:
                bags.append(of_patient)
            else:
                bags += [[slide] for slide in of_patient]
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
        """The word for what is never split between folds."""
        return "patient" if self.has_patients else "slide"

    def describe(self) -> str:
        slides = count(len(self.rows), "labelled slide")
        if not self.has_patients:
            return f"{slides}."
        return f"{slides} of {count(len(self.patients(self.rows)), 'patient')}."


def pooled_strata(
    rows: dict[str, LabelRow], stratum_of: dict[str, str], order: Sequence[str], folds: int
) -> Cohort:
    """A cohort in which a stratum too small for the folds joins its neighbour in `order`."""
    strata = tuple(name for name in order if name in stratum_of.values())
    cohort = Cohort(rows, strata, stratum_of, "group")
    sizes = cohort.patient_counts()
    smallest = min(strata, key=lambda name: sizes[name])
    if len(strata) == 1 or sizes[smallest] >= max(folds, 4):
        return cohort
    # It joins the stratum before it or, if it is the first, the one after it.
    start = max(strata.index(smallest) - 1, 0)
    pair = strata[start : start + 2]
    joined = " or ".join(pair)
    new_order = [*strata[:start], joined, *strata[start + 2 :]]
    new_stratum_of = {slide: joined if name in pair else name for slide, name in stratum_of.items()}
    return pooled_strata(rows, new_stratum_of, new_order, folds)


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
                "slide, so it cannot help to predict. Leave it out."
            )
        if _has_groups(reading) and len(values) > MOST_GROUPS:
            raise InputError(
                f"--covariate {name} has {len(values):,} groups; the limit is {MOST_GROUPS}. Merge "
                "them with --recode, or leave it out."
            )
    groups = [reading for reading in readings.values() if _has_groups(reading)]
    require_read(labels.source, (reading.with_spellings_questioned() for reading in groups))
    return _by_slide(readings, labels.labelled(slides))


def _has_groups(reading: Reading) -> bool:
    """Whether a covariate is categorical. A numeric one has a single description for all values."""
    return not isinstance(reading.taken_for, str)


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
        replace(row, label="new")
        for slide, row in labels.rows.items()
        if slide in slides and not row.exclude
    ]
    readings = {}
    for name in info.covariates:
        heading = found[key(name)]
        column = Column(heading, rows, labels.recoded[heading])
        terms = [term for term in info.clinical.terms if term.column == name]
        readings[name] = _as_trained(column, terms)
    require_read(labels.source, readings.values())
    return _by_slide(readings, slides), [reading.summary() for reading in readings.values()]


def _as_trained(column: Column, terms: Sequence[Term]) -> Reading:
    """A covariate's column, read as the model's groups or as numbers in the model's range."""
    if not terms[0].span:
        known = {same_value(str(term.group)): term.group for term in terms}
        meanings = {v: known[same_value(v)] for v in column.values if same_value(v) in known}
        expected = f"the model's groups ({listing(known.values(), MOST_GROUPS)})"
        return Reading(column, meanings, expected, "the covariate's group '{}'".format)
    low, high = terms[0].span
    reading = column.numbers("a covariate")
    # Among a few new patients, an ordinary value such as 77 may stand apart by chance.
    in_range = [value for value, number in reading.meanings.items() if low <= number <= high]
    reading = reading.accepting(in_range)
    numbers = [reading.meanings[v] for v in column.cells.values() if v not in reading.unread]
    far = [number for number in numbers if terms[0].is_far(number)]
    if len(far) > max(len(numbers) / 2, 2):
        raise InputError(
            f"Most values of '{column.name}', such as {far[0]:g}, lie far outside the {low:g} to "
            f"{high:g} that the model was trained on. Give the column in the same unit as then."
        )
    return reading


def _by_slide(readings: Mapping[str, Reading], slides: Collection[str]) -> dict[str, Covariates]:
    covariates: dict[str, Covariates] = {slide: {} for slide in slides}
    for name, reading in readings.items():
        value_of = reading.of_slide
        for slide, row in covariates.items():
            row[name] = value_of.get(slide)
    return covariates


def account(
    outcomes: Mapping[str, Outcome],
    labels: Labels,
    labelled: Collection[str],
    tested: Collection[str],
    untested: str = "not_tested",
    seen: Collection[str] = (),
) -> list[Account]:
    """A row of cohort.csv for each slide, and each row of the table that has no slide.

    `untested` is the status of a labelled slide that is not `tested`. `seen` are the slides that
    the model knows from its training.
    """
    rows = labels.rows | {row.slide: row for row in labels.unmatched}
    accounts: list[Account] = []
    for slide in sorted({*outcomes, *rows}):
        outcome = outcomes.get(slide)
        row = rows.get(slide)
        reason = outcome.reason if outcome else ""
        if row and row.exclude:
            status = "excluded"
            reason = f"{row.unselected_by or 'The label table'} excludes it."
        elif outcome is None:
            status = "no_slide"
        elif outcome.status != "done":
            status = outcome.status
        elif row is None:
            status = "no_row"
        elif slide not in labelled:
            status = "no_label"
        elif slide in seen:
            status = "in_training"
        elif slide in tested:
            status = "tested"
        else:
            status = untested
        cells = {"row": row.number, "patient": row.patient, "label": row.label} if row else {}
        reason = REASONS.get(status, reason)
        accounts.append({"slide": slide, **cells, "status": status, "reason": reason})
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
    reasons = []
    for entry in accounts:
        reason = without_paths(entry["reason"])
        if reason:
            row = entry.get("row") or None
            reasons.append(
                LeftOut(slide=entry["slide"], row=row, status=entry["status"], reason=reason)
            )
    return Flow(counts=Counter(entry["status"] for entry in accounts), reasons=reasons)


def without_paths(reason: str) -> str:
    """A reason as a page may show it."""
    return _PATH.sub("", reason)
