"""The label table: who each slide belongs to and what it shows."""

import difflib
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from patchlight.cohort.cells import is_excluded, is_rounded, present, scale, whole_number
from patchlight.cohort.discovery import slide_named
from patchlight.cohort.joining import barcode_patient
from patchlight.cohort.selection import renamings, unselected_rows
from patchlight.cohort.table_layout import Columns, find_columns, read_by_slide
from patchlight.cohort.tables import Table, TableSource
from patchlight.errors import InputError
from patchlight.store.settings import Settings
from patchlight.text import count, listing, same_id, same_text

log = logging.getLogger(__name__)

MOST_PROBLEMS = 30


@dataclass(frozen=True)
class LabelRow:
    """One slide's row. A slide with no patient is taken to be a patient of its own.

    Attributes:
        unselected_by: The option, --where or --classes, that excludes the row, if one does.
        label: Its cells in the target columns as one text, if they hold enough to learn from.
        cells: Those cells apart: one for each target, and then the event's.
        subgroups: Its cells in the columns of --by.
    """

    slide: str
    patient: str
    label: str | None = None
    mpp: float | None = None
    exclude: bool = False
    site: str | None = None
    fold: str | None = None
    number: int = field(default=0, compare=False)
    unselected_by: str = ""
    subgroups: dict[str, str | None] = field(default_factory=dict)
    cells: tuple[str | None, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Labels:
    """A label table, joined to the slides that were found. `columns` names each row's `cells`."""

    source: str
    target: str | None
    rows: dict[str, LabelRow]
    unmatched: list[LabelRow]
    nameless: list[int]
    has_patients: bool
    notes: list[str]
    columns: tuple[str, ...] = ()

    def labelled(self, slides: Collection[str]) -> dict[str, LabelRow]:
        """The rows of those of the slides that have a label and are not excluded."""
        rows = sorted(self.rows.items())
        return {s: row for s, row in rows if s in slides and row.label and not row.exclude}

    def passed_over(self, slides: Iterable[str], only_listed: bool) -> set[str]:
        """The slides that --where, --classes or --only-listed keep out of the work altogether."""
        return {
            s for s in slides if (self.rows[s].unselected_by if s in self.rows else only_listed)
        }

    def report(self) -> None:
        for note in self.notes:
            log.warning("%s", note)


def read_labels(
    path: TableSource, slides: Collection[str], settings: Settings, *, need_labels: bool
) -> Labels:
    notes: list[str] = []
    table = read_by_slide(path, slides, settings, notes)
    columns = find_columns(table, settings, need_labels)
    rows = _parse_rows(table, columns, slides, settings, notes)
    has_patients = columns.patient is not None or all(barcode_patient(row.slide) for row in rows)
    if columns.patient is None and need_labels:
        notes.append(
            f"{table.source} has no patient column, so patients are read from the TCGA barcodes."
            if has_patients
            else f"{table.source} has no patient column, so each slide counts as its own patient. "
            "If some patients have several slides, name the column with --patient-column."
        )
    if nameless := [row.number for row in rows if not row.slide]:
        notes.append(f"{table.source}: rows {listing(nameless)} name no slide and are left out.")
    rows = _with_patients([row for row in rows if row.slide], columns, table.source, notes)
    rows = _merge_spellings(rows, "site", notes)
    if len(columns.renamed) == 1:
        rows = _merge_spellings(rows, "label", notes)
    rows = _without_repeats(rows, table.source)
    matched = {row.slide: row for row in rows if row.slide in slides}
    unmatched = [row for row in rows if row.slide not in slides]
    notes += _mismatch_notes(table.source, unmatched, [s for s in slides if s not in matched])
    if not matched:
        raise InputError("\n".join([f"No row of {table.source} names one of the slides.", *notes]))
    if need_labels:
        notes += _unlabelled_note(matched.values())
    names = [table.columns[place] for place in columns.targets]
    event = [] if columns.event is None else [table.columns[columns.event]]
    target = ", ".join(names) or None
    return Labels(
        table.source, target, matched, unmatched, nameless, has_patients, notes, (*names, *event)
    )


def _parse_rows(
    table: Table, columns: Columns, slides: Collection[str], settings: Settings, notes: list[str]
) -> list[LabelRow]:
    unselected = unselected_rows(table, settings.where)
    new_names = _new_names(table, columns, settings, notes)
    rows, passed_over, problems = [], [], []
    for index, (number, cells) in enumerate(table.rows):
        slide = slide_named(cells[columns.slide], slides)
        option = "--where" if index in unselected else ""
        renamed = {p: new_names[cells[p]] for p in columns.renamed if cells[p] in new_names}
        cells = [renamed.get(place, cell) for place, cell in enumerate(cells)] if renamed else cells
        if renamed and not any(cells[place] for place in columns.targets):
            option = option or "--classes"
        if option:
            patient = "" if columns.patient is None else cells[columns.patient]
            passed_over.append(
                LabelRow(slide, patient, exclude=True, number=number, unselected_by=option)
            )
            continue
        try:
            rows.append(_parse_row(f"{table.source}, row {number}", slide, number, cells, columns))
        except InputError as error:
            problems.append(str(error))
    _refuse(problems)
    # A slide may have several rows, of which the options choose one.
    kept = {row.slide for row in rows}
    others = {row.slide: row for row in passed_over if row.slide and row.slide not in kept}
    if others:
        options = " and ".join(sorted({row.unselected_by for row in others.values()}))
        notes.append(f"Left out by {options}: {count(len(others), 'row')} of {table.source}.")
    return rows + list(others.values())


def _new_names(
    table: Table, columns: Columns, settings: Settings, notes: list[str]
) -> dict[str, str]:
    if not columns.targets:
        return {}
    labels = sorted({cell for place in columns.renamed for cell in table.column(place)} - {""})
    new_names, unused = renamings(settings.classes, labels)
    if unused and not settings.annotations:  # They may rename the classes of regions.
        notes.append(
            f"--classes {listing(unused)} changes nothing. The labels are {listing(labels, 20)}."
        )
    if words := [label for label in labels if label not in new_names and present(label) is None]:
        notes.append(
            f"{listing(map(repr, words))} in "
            f"{listing(repr(table.columns[p]) for p in columns.renamed)} count as no label."
        )
    return new_names


def _refuse(problems: list[str]) -> None:
    if problems:
        more = len(problems) - MOST_PROBLEMS
        rest = [f"There are {more:,} more like these."] if more > 0 else []
        raise InputError("\n".join(problems[:MOST_PROBLEMS] + rest))


def _parse_row(where: str, slide: str, number: int, cells: list[str], columns: Columns) -> LabelRow:
    def cell(place: int | None) -> str | None:
        return None if place is None else present(cells[place])

    targets = [whole_number(cell(place)) for place in columns.targets]
    event = [] if columns.event is None else [whole_number(cell(columns.event))]
    label = (
        " / ".join(part or "" for part in targets + event) if any(targets) and all(event) else None
    )
    return LabelRow(
        slide=slide,
        cells=(*targets, *event),
        patient=cell(columns.patient) or "",
        label=label,
        mpp=scale(cell(columns.mpp), where),
        exclude=is_excluded(cell(columns.exclude), where),
        site=cell(columns.site),
        fold=whole_number(cell(columns.fold)),
        number=number,
        subgroups={name: whole_number(cell(place)) for name, place in columns.subgroups.items()},
    )


def _with_patients(
    rows: list[LabelRow], columns: Columns, source: str, notes: list[str]
) -> list[LabelRow]:
    if columns.patient is not None:
        if empty := [r.number for r in rows if not r.patient and r.label and not r.exclude]:
            raise InputError(
                f"{source}: rows {listing(empty)} have a label but no patient, so one patient "
                "could be both trained and tested on. Fill them in; merged cells count as empty."
            )
        rows = _merge_spellings(rows, "patient", notes)
    if rounded := sorted({row.patient for row in rows if is_rounded(row.patient)}):
        notes.append(
            f"The patients {listing(rounded)} look like long numbers that a spreadsheet has "
            "rounded, so several patients may count as one. Save the column as text."
        )
    return [
        replace(row, patient=row.patient or barcode_patient(row.slide) or row.slide) for row in rows
    ]


def _merge_spellings(rows: list[LabelRow], name: str, notes: list[str]) -> list[LabelRow]:
    """Give each group of spellings its most common one."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        if (value := getattr(row, name)) is not None:
            spellings[same_text(value) if name == "label" else same_id(value)][value] += 1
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
    plain = same_id(name).lstrip("0")
    alike = [slide for slide in candidates if same_id(slide).lstrip("0") == plain]
    alike = alike or [slide for slide in candidates if slide.startswith(name)]
    return next(iter(alike or difflib.get_close_matches(name, candidates[:5000], n=1)), None)


def _unlabelled_note(rows: Iterable[LabelRow]) -> list[str]:
    names = [row.slide for row in rows if row.label is None and not row.exclude]
    if not names:
        return []
    return [f"The label is empty or NA for {count(len(names), 'slide')}: {listing(names)}."]
