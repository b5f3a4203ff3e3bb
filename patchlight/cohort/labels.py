"""The label table: who each slide belongs to and what it shows."""

import difflib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from patchlight.cohort import vocabulary
from patchlight.cohort.columns import Column, Reading, require_read
from patchlight.cohort.discovery import slide_named
from patchlight.cohort.joining import barcode_patient
from patchlight.cohort.rows import LabelRow
from patchlight.cohort.selection import dropped_rows, recodings, same_value, unselected_rows
from patchlight.cohort.sites import find_sites
from patchlight.cohort.table_layout import Columns, find_columns, read_by_slide
from patchlight.cohort.tables import Table, TableSource
from patchlight.errors import InputError
from patchlight.store.settings import Settings
from patchlight.text import count, listing, same_id, same_text

log = logging.getLogger(__name__)

MOST_PROBLEMS = 30
# What Excel leaves of a long number.
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d")
Recoded = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Labels:
    """A label table, joined to the slides that were found.

    Attributes:
        recoded: The new values that the user gave, by column and cell.
        site: What to call the source of the rows' sites: a column, or "TCGA site".
    """

    source: str
    columns: Columns
    rows: dict[str, LabelRow]
    unmatched: list[LabelRow]
    nameless: list[int]
    has_patients: bool
    notes: list[str]
    recoded: Recoded
    site: str | None = None

    @property
    def target(self) -> str | None:
        return ", ".join(self.columns.targets) or None

    def column(self, name: str, slides: Collection[str]) -> Column:
        rows = (row for slide, row in sorted(self.rows.items()) if slide in slides)
        counted = [row for row in rows if not row.exclude or row.unselected_by == "--classes"]
        return Column(name, counted, self.recoded[name])

    def subgroups(self, slides: Collection[str]) -> dict[str, Reading]:
        """The columns of --by, each as numbers or as groups."""
        labelled = self.labelled(slides)
        columns = {asked: self.column(name, labelled) for asked, name in self.columns.by.items()}
        return {
            asked: column.numbers("a number, for subgroups by quartile")
            if column.is_measurement and column.name != self.columns.site
            else column.groups("a subgroup").with_codes_questioned()
            for asked, column in columns.items()
        }

    def covariates(self, slides: Collection[str]) -> list[Reading]:
        """The columns of --covariate, each as numbers or as groups."""
        columns = (self.column(name, self.labelled(slides)) for name in self.columns.covariates)
        return [
            column.numbers("a covariate")
            if column.is_measurement and column.name != self.columns.site
            else column.groups("a covariate's group").with_codes_questioned()
            for column in columns
        ]

    def read(self, slides: Collection[str], *of_task: Reading) -> list[Reading]:
        """The task's columns and the others. What has no meaning is refused at once."""
        if not self.labelled(slides):
            raise InputError(
                f"No usable slide has a value in {listing(self.columns.of_label)}. Check --target."
            )
        groups = {self.columns.site: "a site", self.columns.fold: "a fold or part"}
        readings = [*of_task, *self.covariates(slides)]
        readings += [
            r
            for r in self.subgroups(slides).values()
            if r.column.name not in self.columns.covariates
        ]
        readings += [
            self.column(name, self.labelled(slides)).groups(use)
            for name, use in groups.items()
            if name
        ]
        require_read(self.source, readings)
        return readings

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
    return labels_of(table, columns, slides, settings, notes)


def labels_of(
    table: Table, columns: Columns, slides: Collection[str], settings: Settings, notes: list[str]
) -> Labels:
    """These columns of a table that has a row for each slide. It adds to the `notes`."""
    need_labels = columns.are_needed
    recoded = recodings(table, columns, settings, notes)
    rows = _parse_rows(table, columns, recoded, slides, settings, notes)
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
    rows = _without_repeats(rows, table.source)
    matched = {row.slide: row for row in rows if row.slide in slides}
    unmatched = [row for row in rows if row.slide not in slides]
    notes += _mismatch_notes(table.source, unmatched, [s for s in slides if s not in matched])
    if not matched:
        raise InputError("\n".join([f"No row of {table.source} names one of the slides.", *notes]))
    if need_labels:
        notes += _unlabelled_note(matched.values())
    labels = Labels(
        table.source, columns, matched, unmatched, nameless, has_patients, notes, recoded
    )
    if need_labels and not settings.site:
        return _with_found_sites(labels, table, settings)
    return replace(labels, site=columns.site)


def _with_found_sites(labels: Labels, table: Table, settings: Settings) -> Labels:
    """Nobody asked for these sites, so they are added last, where they can cause no refusal."""
    columns, rows = labels.columns, list(labels.rows.values())

    def values_of(name: str) -> dict[str, str | None]:
        cells = table.cells(name)
        values = _values(
            name,
            [cells[row.place] for row in rows],
            [row.unselected_by for row in rows],
            replace(columns, site=name),
            labels.recoded.get(name, {}),
            settings,
        )
        return dict(zip(labels.rows, values, strict=True))

    taken = {columns.slide, columns.patient, *columns.of_label}
    name, sites = find_sites(rows, [c for c in table.columns if c not in taken], values_of)
    with_sites = {row.slide: replace(row, site=sites.get(row.slide)) for row in rows}
    return replace(labels, rows=with_sites, site=name)


def _parse_rows(
    table: Table,
    columns: Columns,
    recoded: Recoded,
    slides: Collection[str],
    settings: Settings,
    notes: list[str],
) -> list[LabelRow]:
    unselected, dropped = (
        unselected_rows(table, settings.where),
        dropped_rows(table, columns, settings),
    )
    written = {name: table.cells(name) for name in (columns.slide, *columns.used)}
    options = [
        "--where" if index in unselected else "--classes" if index in dropped else ""
        for index in range(len(table.rows))
    ]
    values = {
        name: _values(name, written[name], options, columns, recoded[name], settings)
        for name in columns.used
    }
    rows, problems = [], []
    for index, (number, _) in enumerate(table.rows):
        row = LabelRow(
            slide=slide_named(written[columns.slide][index], slides),
            patient=values[columns.patient][index] or "" if columns.patient else "",
            number=number,
            place=index,
            exclude=bool(options[index]),
            unselected_by=options[index],
            cells={name: cells[index] for name, cells in values.items()},
            written={name: written[name][index] for name in values},
        )
        try:
            rows.append(row if row.exclude else _with_fields(row, columns))
        except ValueError as error:
            problems.append(f"{table.source}, row {number}: {error}")
    _refuse(problems)
    # A slide may have several rows, of which the options choose one.
    kept = [row for row in rows if not row.unselected_by]
    chosen = {row.slide for row in kept}
    others = {row.slide: row for row in rows if row.slide and row.slide not in chosen}
    if others:
        options = sorted({row.unselected_by for row in others.values()})
        notes.append(
            f"Left out by {' and '.join(options)}: {count(len(others), 'row')} of {table.source}."
        )
    return kept + list(others.values())


def _values(
    name: str,
    cells: list[str],
    options: list[str],
    columns: Columns,
    recoded: dict[str, str],
    settings: Settings,
) -> list[str | None]:
    """A column's cells after recoding, with None for unknown. Each has its commonest spelling."""
    missing = set(map(same_value, settings.missing)) if name in columns.of_values else set()

    def value(cell: str) -> str | None:
        text = recoded.get(cell, "" if same_value(cell) in missing else cell)
        # pandas adds .0 to whole numbers once a cell of their column is empty.
        is_padded = re.fullmatch(r"\d+[.,]0", text) and name not in (columns.patient, columns.site)
        return vocabulary.present(text[:-2] if is_padded else text)

    values = [*map({cell: value(cell) for cell in set(cells)}.__getitem__, cells)]
    if name in (columns.patient, columns.fold):
        return values
    chosen = (text for text, option in zip(values, options, strict=True) if text and not option)
    usual = _usual_spellings(chosen, same_text if name in columns.of_label else same_id)
    return [usual.get(text, text) if text else None for text in values]


def _usual_spellings(values: Iterable[str], same: Callable[[str], str]) -> dict[str, str]:
    sizes = Counter(values)
    usual = {same(value): value for value in sorted(sizes, key=lambda value: (sizes[value], value))}
    return {value: usual[same(value)] for value in sizes}


def _refuse(problems: list[str]) -> None:
    if problems:
        more = len(problems) - MOST_PROBLEMS
        rest = [f"There are {more:,} more like these."] if more > 0 else []
        raise InputError("\n".join(problems[:MOST_PROBLEMS] + rest))


def _with_fields(row: LabelRow, columns: Columns) -> LabelRow:
    def cell(name: str | None) -> str | None:
        return row.cells[name] if name else None

    mpp, exclude = cell(columns.mpp), cell(columns.exclude) or "no"
    if mpp and (vocabulary.number(mpp) or 0) <= 0:
        raise ValueError(f"mpp is '{mpp}'. Give microns per pixel, such as 0.25.")
    if (is_excluded := vocabulary.exclusions([exclude]).get(exclude)) is None:
        raise ValueError(f"exclude is '{exclude}'. Write yes or no, or leave it empty.")
    is_known = any(map(cell, (*columns.targets, columns.follow_up)))
    is_known = is_known and all(map(cell, filter(None, (columns.start, columns.status))))
    return replace(
        row,
        label=" / ".join(cell(name) or "" for name in columns.of_label) if is_known else None,
        mpp=vocabulary.number(mpp) if mpp else None,
        exclude=is_excluded,
        site=cell(columns.site),
        fold=cell(columns.fold),
        cells={name: row.cells[name] for name in filter(None, (*columns.of_values, columns.fold))},
    )


def _with_patients(
    rows: list[LabelRow], columns: Columns, source: str, notes: list[str]
) -> list[LabelRow]:
    empty = [r.number for r in rows if not r.patient and r.label and not r.exclude]
    if empty and columns.patient:
        raise InputError(
            f"{source}: rows {listing(empty)} have a label but no patient, so one patient "
            "could be both trained and tested on. Fill them in; merged cells count as empty."
        )
    usual, spellings = (
        _usual_spellings((r.patient for r in rows if r.patient), same_id),
        defaultdict(list),
    )
    for spelling, patient in usual.items():
        spellings[patient].append(spelling)
    notes += [
        f"{listing(map(repr, group))} are read as one patient, '{patient}'."
        for patient, group in spellings.items()
        if len(group) > 1
    ]
    if rounded := sorted(filter(_ROUNDED.fullmatch, spellings)):
        notes.append(
            f"The patients {listing(rounded)} look like long numbers that a spreadsheet has "
            "rounded, so several patients may count as one. Save the column as text."
        )
    return [
        replace(row, patient=usual.get(row.patient) or barcode_patient(row.slide) or row.slide)
        for row in rows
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
    return [f"The label is empty or unknown for {count(len(names), 'slide')}: {listing(names)}."]
