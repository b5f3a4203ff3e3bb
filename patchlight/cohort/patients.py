"""Who each slide is of: by a column of the table, by --patient-pattern, or by a TCGA barcode."""

import re
from collections import defaultdict
from dataclasses import replace

from patchlight.cohort import vocabulary
from patchlight.cohort.column_names import is_no_column, names_a_patient
from patchlight.cohort.rows import LabelRow
from patchlight.cohort.spelling import usual_spellings
from patchlight.cohort.tables import Table, key
from patchlight.cohort.tcga import barcode_patient
from patchlight.errors import InputError
from patchlight.store.settings import Settings
from patchlight.text import listing, same_id

# Of several columns that divide the slides alike, the first of these is taken.
PATIENT_COLUMNS = ("patient", "patient_id", "case_id", "case")
# What Excel leaves of a long number, as 1.23E+11.
_SCIENTIFIC = re.compile(r"\d(?:[.,](?P<decimals>\d+))?E\+(?P<exponent>\d\d)", re.IGNORECASE)


def patient_columns(table: Table) -> list[str]:
    """The columns that have a usual name for a patient, and hold ids."""
    usual = list(filter(None, map(table.named, PATIENT_COLUMNS)))
    named = dict.fromkeys([*usual, *filter(names_a_patient, table.columns)])
    return [name for name in named if key(name) == "patient" or _holds_ids(table.cells(name))]


def find_patient_column(table: Table, taken: set[str]) -> str | None:
    """The patient's column. Beside case_id, an MRN that joins some cases is the patient."""
    names = [name for name in patient_columns(table) if name not in taken]
    ids = {name: list(filter(vocabulary.present, table.cells(name))) for name in names}
    return min(names, key=lambda name: (-len(ids[name]), len(set(ids[name]))), default=None)


def patient_in_name(slide: str, settings: Settings) -> str | None:
    """The patient that a slide's name gives, by --patient-pattern or as a TCGA barcode."""
    if settings.patient_pattern:
        match = re.search(settings.patient_pattern, slide)
        return match[1] or None if match else None
    return None if is_no_column(settings.patient_column) else barcode_patient(slide)


def with_patients(
    rows: list[LabelRow], column: str | None, source: str, settings: Settings, notes: list[str]
) -> list[LabelRow]:
    """The rows, each with its patient in one spelling. A slide with none stands for itself."""
    if column:
        _refuse_unusable_ids(rows, column, source)
    named = [row.patient or patient_in_name(row.slide, settings) for row in rows]
    usual = usual_spellings(filter(None, named), same_id)
    spellings = defaultdict(list)
    for spelling, patient in usual.items():
        spellings[patient].append(spelling)
    notes += [
        f"{listing(map(repr, group))} are read as one patient, '{patient}'."
        for patient, group in spellings.items()
        if len(group) > 1
    ]
    return [
        replace(row, patient=usual[patient] if patient else row.slide, has_patient=bool(patient))
        for row, patient in zip(rows, named, strict=True)
    ]


def refuse_unmatched_pattern(rows: list[LabelRow], pattern: str) -> None:
    """Each labelled slide must have a patient, as it must with a column."""
    lacking = [row for row in rows if not row.has_patient]
    if len(lacking) < len(rows):
        lacking = [row for row in lacking if row.label and not row.exclude]
    if lacking:
        raise InputError(
            f"--patient-pattern '{pattern}' finds no patient in the names "
            f"{listing(row.slide for row in lacking)}. Correct the pattern, name a column with "
            "--patient-column, or give --patient-column none."
        )


def _holds_ids(cells: list[str]) -> bool:
    """A column called 'case' or 'donor' may hold case and control, or living and deceased."""
    values = set(filter(vocabulary.present, cells))
    coded = values - vocabulary.flags(values).keys()
    is_each_another = 0 < len(values) == len(cells)
    return len(values) > 3 or is_each_another or any(map(str.isdigit, "".join(coded)))


def _refuse_unusable_ids(rows: list[LabelRow], column: str, source: str) -> None:
    rows = [row for row in rows if not row.exclude]
    if empty := [row.number for row in rows if row.label and not row.patient]:
        raise InputError(
            f"{source}: rows {listing(empty)} have a label but no patient in '{column}', so one "
            "patient could be both trained and tested on. Fill them in; merged cells count as "
            "empty. If every slide is of another patient, give --patient-column none."
        )
    if rounded := sorted({row.patient for row in rows if _is_rounded(row.patient)}):
        raise InputError(
            f"{source}: '{column}' has {listing(rounded)}, which are long numbers that a "
            "spreadsheet has rounded, so different patients would count as one. Export the table "
            "again with that column as text, or find the patients another way, with "
            "--patient-column or --patient-pattern."
        )


def _is_rounded(patient: str) -> bool:
    match = _SCIENTIFIC.fullmatch(patient)
    return match is not None and len(match["decimals"] or "") < int(match["exponent"])
