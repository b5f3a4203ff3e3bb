"""The label table: who each slide belongs to and what it shows."""

import difflib
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from patchlight.cohort.discovery import slide_name
from patchlight.cohort.joining import join_by_patient
from patchlight.cohort.tables import Table, read_table
from patchlight.errors import InputError
from patchlight.store.settings import Settings
from patchlight.text import count, listing, same_text

log = logging.getLogger(__name__)

SLIDE_COLUMNS = ("slide", "slide_id", "filename", "slide_name")
PATIENT_COLUMNS = ("patient", "patient_id", "case_id", "case")
LABEL_COLUMNS = ("label",)
# "None" is not here: it is a common class, as in "no metastasis".
MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "null", "<na>", "?", "--", "'--", "#n/a", "#value!", "#ref!"}
    | {"[not available]", "[not applicable]", "[not evaluated]", "[unknown]"}
)
MOST_PROBLEMS = 30
_YES = frozenset({"1", "1.0", "true", "yes", "y", "x", "exclude", "excluded"})
_NO = frozenset({"0", "0.0", "false", "no", "n"}) | MISSING


@dataclass(frozen=True)
class LabelRow:
    """One slide's row. A slide with no patient is taken to be a patient of its own."""

    slide: str
    patient: str
    label: str | None = None
    mpp: float | None = None
    exclude: bool = False
    site: str | None = None
    fold: str | None = None
    number: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Labels:
    """A label table, joined to the slides that were found."""

    source: str
    target: str | None
    rows: dict[str, LabelRow]
    unmatched: list[LabelRow]
    nameless: list[int]
    has_patients: bool
    notes: list[str]

    def labelled(self, slides: Collection[str]) -> dict[str, LabelRow]:
        """The rows of those of the slides that have a label and are not excluded."""
        rows = sorted(self.rows.items())
        return {s: row for s, row in rows if s in slides and row.label and not row.exclude}

    def report(self) -> None:
        for note in self.notes:
            log.warning("%s", note)


@dataclass(frozen=True)
class _Columns:
    slide: int
    patient: int | None
    label: int | None
    mpp: int | None
    exclude: int | None
    site: int | None
    fold: int | None


def read_labels(
    path: Path, slides: Collection[str], settings: Settings, *, need_labels: bool
) -> Labels:
    notes: list[str] = []
    table = _read(path, settings, notes)
    columns = _find_columns(table, settings, need_labels)
    if columns.patient is None and need_labels:
        notes.append(
            f"{table.source} has no patient column, so each slide counts as its own patient. If "
            "some patients have several slides, name the column with --patient-column."
        )
    rows = _parse_rows(table, columns, slides)
    if nameless := [row.number for row in rows if not row.slide]:
        notes.append(f"{table.source}: rows {listing(nameless)} name no slide and are left out.")
    rows = _with_patients([row for row in rows if row.slide], columns, table.source, notes)
    rows = _merge_spellings(_merge_spellings(rows, "label", notes), "site", notes)
    rows = _without_repeats(rows, table.source)
    matched = {row.slide: row for row in rows if row.slide in slides}
    unmatched = [row for row in rows if row.slide not in slides]
    notes += _mismatch_notes(table.source, unmatched, [s for s in slides if s not in matched])
    if not matched:
        raise InputError("\n".join([f"No row of {table.source} names one of the slides.", *notes]))
    if need_labels:
        notes += _unlabelled_note(matched.values())
    target = None if columns.label is None else table.columns[columns.label]
    has_patients = columns.patient is not None
    return Labels(table.source, target, matched, unmatched, nameless, has_patients, notes)


def _names(chosen: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (chosen,) if chosen else usual


def _read(path: Path, settings: Settings, notes: list[str]) -> Table:
    slide_names = _names(settings.slide_column, SLIDE_COLUMNS)
    patient_names = _names(settings.patient_column, PATIENT_COLUMNS)
    wanted = _names(settings.target, LABEL_COLUMNS)
    if settings.slide_table is None:
        table = read_table(path, slide_names, wanted=wanted, sheet=settings.sheet)
        if table.find(slide_names) is None and table.find(patient_names) is not None:
            table.require(slide_names, "--slide-column, or give the slides with --slide-table")
        return table
    # The two tables may call the patient differently.
    patient_names = tuple(dict.fromkeys((*patient_names, *PATIENT_COLUMNS)))
    patients = read_table(path, patient_names, wanted=wanted, sheet=settings.sheet)
    return join_by_patient(
        read_table(settings.slide_table, slide_names), patients, patient_names, notes
    )


def _find_columns(table: Table, settings: Settings, need_labels: bool) -> _Columns:
    def named(name: str | None, option: str, usual: tuple[str, ...] = ()) -> int | None:
        return table.require([name], option) if name else table.find(usual)

    targets = _names(settings.target, LABEL_COLUMNS)
    return _Columns(
        slide=table.require(_names(settings.slide_column, SLIDE_COLUMNS), "--slide-column"),
        patient=named(settings.patient_column, "--patient-column", PATIENT_COLUMNS),
        label=table.require(targets, "--target") if need_labels else table.find(targets),
        mpp=table.find(["mpp"]),
        exclude=table.find(["exclude"]),
        site=named(settings.site, "--site") if need_labels else None,
        fold=named(settings.fold_column, "--fold-column") if need_labels else None,
    )


def _parse_rows(table: Table, columns: _Columns, slides: Collection[str]) -> list[LabelRow]:
    rows, problems = [], []
    for number, cells in table.rows:
        try:
            rows.append(_parse_row(table.source, number, cells, columns, slides))
        except InputError as error:
            problems.append(str(error))
    _refuse(problems)
    return rows


def _refuse(problems: list[str]) -> None:
    if problems:
        more = len(problems) - MOST_PROBLEMS
        rest = [f"There are {more:,} more like these."] if more > 0 else []
        raise InputError("\n".join(problems[:MOST_PROBLEMS] + rest))


def _parse_row(
    source: str, number: int, cells: list[str], columns: _Columns, slides: Collection[str]
) -> LabelRow:
    where, name = f"{source}, row {number}", cells[columns.slide]
    return LabelRow(
        slide=name if name in slides else slide_name(name),
        patient=_present(cells, columns.patient) or "",
        label=_whole_number(_present(cells, columns.label)),
        mpp=_scale(_present(cells, columns.mpp), where),
        exclude=columns.exclude is not None and _is_yes(cells[columns.exclude], where),
        site=_present(cells, columns.site),
        fold=_whole_number(_present(cells, columns.fold)),
        number=number,
    )


def _with_patients(
    rows: list[LabelRow], columns: _Columns, source: str, notes: list[str]
) -> list[LabelRow]:
    if columns.patient is not None:
        if empty := [r.number for r in rows if not r.patient and r.label and not r.exclude]:
            raise InputError(
                f"{source}: rows {listing(empty)} have a label but no patient, so one patient "
                "could be both trained and tested on. Fill them in; merged cells count as empty."
            )
        rows = _merge_spellings(rows, "patient", notes)
    return [row if row.patient else replace(row, patient=row.slide) for row in rows]


def _whole_number(cell: str | None) -> str | None:
    """The cell without the .0 that pandas adds once a cell of its column is empty."""
    return cell[:-2] if cell and re.fullmatch(r"\d+[.,]0", cell) else cell


def _present(cells: list[str], column: int | None) -> str | None:
    if column is None or cells[column].casefold() in MISSING:
        return None
    return " ".join(cells[column].split())


def _scale(cell: str | None, where: str) -> float | None:
    if cell is None:
        return None
    try:
        mpp = float(cell.replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise InputError(f"{where}: mpp is '{cell}'. Give microns per pixel, such as 0.25.")
    return mpp


def _is_yes(cell: str, where: str) -> bool:
    if cell.casefold() not in _YES | _NO:
        raise InputError(f"{where}: exclude is '{cell}'. Write yes or no, or leave it empty.")
    return cell.casefold() in _YES


def _merge_spellings(rows: list[LabelRow], name: str, notes: list[str]) -> list[LabelRow]:
    """Give each group of spellings its most common one."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if (value := getattr(row, name)) is not None:
            spellings[same_text(value)][value] += 1
    usual: dict[str, Any] = {}
    for group in spellings.values():
        chosen = max(sorted(group, reverse=True), key=group.__getitem__)
        usual |= dict.fromkeys(group, chosen)
        if len(group) > 1:
            notes.append(f"{listing(map(repr, group))} are read as one {name}, '{chosen}'.")
    return [
        replace(row, **{name: usual.get(getattr(row, name), getattr(row, name))}) for row in rows
    ]


def _without_repeats(rows: list[LabelRow], source: str) -> list[LabelRow]:
    first: dict[str, LabelRow] = {}
    _refuse(
        [
            f"{source}: rows {first[row.slide].number} and {row.number} disagree about the slide "
            f"'{row.slide}'. Keep one."
            for row in rows
            if first.setdefault(row.slide, row) != row
        ]
    )
    return list(first.values())


def _mismatch_notes(source: str, unmatched: list[LabelRow], unlisted: list[str]) -> list[str]:
    def described(row: LabelRow) -> str:
        near = _near_match(row.slide, unlisted)
        return f"'{row.slide}' (row {row.number}{f'; is it {near!r}?' if near else ''})"

    notes = []
    if missing := [row for row in unmatched if not row.exclude]:
        shown = [described(row) for row in missing[:8]] + [""] * len(missing[8:])
        notes.append(f"{source} has {count(len(missing), 'row')} with no slide: {listing(shown)}.")
    if unlisted:
        notes.append(
            f"{source} has no row for {count(len(unlisted), 'slide')}: {listing(unlisted)}."
        )
    return notes


def _near_match(name: str, candidates: list[str]) -> str | None:
    """A slide to suggest, never to apply: spreadsheets drop zeros, and people drop suffixes."""
    plain = same_text(name).lstrip("0")
    alike = [slide for slide in candidates if same_text(slide).lstrip("0") == plain]
    alike = alike or [slide for slide in candidates if slide.startswith(name)]
    return next(iter(alike or difflib.get_close_matches(name, candidates[:5000], n=1)), None)


def _unlabelled_note(rows: Iterable[LabelRow]) -> list[str]:
    names = [row.slide for row in rows if row.label is None and not row.exclude]
    if not names:
        return []
    return [f"The label is empty or NA for {count(len(names), 'slide')}: {listing(names)}."]
