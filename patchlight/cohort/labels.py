"""The label table: who each slide belongs to and what it shows."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from patchlight.cohort import vocabulary
from patchlight.cohort.columns import (
    Column,
    LabelRow,
    Reading,
    refuse_lost_numbers,
    require_read,
    usual_spellings,
)
from patchlight.cohort.patients import (
    SAMPLE_COLUMN,
    find_sites,
    normal_with_cancer_label,
    refuse_unmatched_pattern,
    with_patients,
)
from patchlight.cohort.repeated_patients import refuse_repeated_patients
from patchlight.cohort.selection import dropped_rows, recodings, same_value, unselected_rows
from patchlight.cohort.slide_files import slide_named
from patchlight.cohort.table_layout import Columns, chooses_samples, find_columns, read_by_slide
from patchlight.cohort.tables import Table, TableSource, key
from patchlight.cohort.vocabulary import is_no_column, named_column, names_a_site, names_codes
from patchlight.errors import InputError
from patchlight.settings import Settings
from patchlight.store.config import flag
from patchlight.text import count, listing, same_id, same_text

log = logging.getLogger(__name__)

MOST_PROBLEMS = 30
Recoded = dict[str, dict[str, str]]


@dataclass(frozen=True)
class Labels:
    """A label table, joined to the slides that were found.

    Attributes:
        has_patients: Whether the slides' patients are known. If not, each slide counts by itself.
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
            asked: self._numbers_or_groups(
                column, "a number, for subgroups by quartile", "a subgroup"
            )
            for asked, column in columns.items()
        }

    def covariates(self, slides: Collection[str]) -> list[Reading]:
        """The columns of --covariate, each as numbers or as groups."""
        columns = (self.column(name, self.labelled(slides)) for name in self.columns.covariates)
        return [self._numbers_or_groups(c, "a covariate", "a covariate's group") for c in columns]

    def _numbers_or_groups(self, column: Column, as_number: str, as_group: str) -> Reading:
        if column.name == self.columns.site or names_codes(column.name) or column.has_padded_codes:
            return column.groups(as_group)
        if column.is_measurement:
            return column.numbers(as_number)
        return column.groups(as_group).with_codes_questioned()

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
        refuse_lost_numbers(readings)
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
    path: TableSource,
    slides: Collection[str],
    settings: Settings,
    *,
    need_labels: bool,
    with_known_patient: Collection[str] = (),
) -> Labels:
    """The table, for these slides. An earlier table has named the patients `with_known_patient`."""
    notes: list[str] = []
    table = read_by_slide(path, slides, settings, notes)
    columns = find_columns(table, settings, need_labels)
    labels = labels_of(table, columns, slides, settings, notes)
    if need_labels:
        labelled = labels.labelled(set(slides) - set(with_known_patient))
        require_patients(table, columns, labelled.values(), settings)
    return labels


def require_patients(
    table: Table, columns: Columns, rows: Iterable[LabelRow], settings: Settings
) -> None:
    """Refuse to count these slides as patients of their own if they seem to share patients."""
    if settings.patient_pattern or is_no_column(settings.patient_column):
        return
    rows = sorted(rows, key=lambda row: row.place)
    # CLAM's tables must have a case_id, which is often just the slide's name again.
    may_be_filler = columns.patient in (columns.slide, table.named("case_id"))
    is_filler = may_be_filler and all(slide_named(r.patient, [r.slide]) == r.slide for r in rows)
    if not is_filler:
        rows = [row for row in rows if not row.has_patient]
    refuse_repeated_patients(table, rows, used={columns.slide, *columns.used})


def labels_of(
    table: Table, columns: Columns, slides: Collection[str], settings: Settings, notes: list[str]
) -> Labels:
    """These columns of a table that has a row for each slide. It adds to the `notes`."""
    recoded = recodings(table, columns, settings, notes)
    rows = _parse_rows(table, columns, recoded, slides, settings, notes)
    if nameless := [row.number for row in rows if not row.slide]:
        notes.append(f"{table.source}: rows {listing(nameless)} name no slide and are left out.")
    rows = [row for row in rows if row.slide]
    rows = with_patients(rows, columns.patient, table.source, settings, notes)
    rows = _without_repeats(rows, table.source)
    matched = {row.slide: row for row in rows if row.slide in slides}
    unmatched = [row for row in rows if row.slide not in slides]
    notes += _mismatch_notes(table.source, unmatched, [s for s in slides if s not in matched])
    if not matched:
        raise InputError("\n".join([f"No row of {table.source} names one of the slides.", *notes]))
    if settings.patient_pattern:
        refuse_unmatched_pattern(list(matched.values()), settings.patient_pattern)
    has_patients = bool(columns.patient or settings.patient_pattern) or all(
        row.has_patient for row in matched.values() if not row.exclude
    )
    labels = Labels(
        table.source, columns, matched, unmatched, nameless, has_patients, notes, recoded
    )
    labels = replace(labels, site=columns.site)
    if not columns.are_needed:
        return labels
    notes += _unlabelled_note(matched.values())
    if not chooses_samples(settings):
        labels = _without_normal_tissue(labels)
    return labels if settings.site else _with_found_sites(labels, table, settings)


def _without_normal_tissue(labels: Labels) -> Labels:
    """TCGA's slides of normal tissue do not show the cancer that their patient's label is about."""
    labelled = list(labels.labelled(labels.rows).values())
    is_survival = labels.columns.status is not None
    normal = normal_with_cancer_label(labelled, labels.target, is_survival)
    if not normal:
        return labels
    note = (
        f"Left out: {count(len(normal), 'slide')} of normal tissue, by the TCGA barcode, with the "
        f"label of a tumour slide: {listing(normal, 3)}. If the label holds for normal tissue too, "
        f"give --where {SAMPLE_COLUMN}=tumor --where {SAMPLE_COLUMN}=normal."
    )
    left_out = {
        slide: replace(labels.rows[slide], exclude=True, unselected_by="Its normal-tissue barcode")
        for slide in normal
    }
    return replace(labels, rows=labels.rows | left_out, notes=[*labels.notes, note])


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
    usual = usual_spellings(chosen, same_text if name in columns.of_label else same_id)
    return [usual.get(text, text) if text else None for text in values]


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


MOST_OTHER_COLUMNS = 200


def asked_columns(settings: Settings) -> dict[str, str]:
    """The columns that the user named, each with its option."""
    named = {"by": settings.by, "site": [named_column(settings.site)], "target": settings.target}
    return {name: flag(option) for option, names in named.items() for name in names if name}


def read_every_column(
    path: TableSource,
    slides: Collection[str],
    settings: Settings,
    with_known_patient: Collection[str] = (),
) -> Labels:
    """Labels whose `subgroups` are the columns that were asked for, and then the table's others."""
    notes: list[str] = []
    table = read_by_slide(path, slides, settings, notes)
    found = find_columns(table, settings, need_labels=False)
    asked = {
        name: table.columns[table.require([name], option)]
        for name, option in asked_columns(settings).items()
    }
    taken = {found.slide, found.patient, found.exclude, *asked.values()}
    keys = list(map(key, table.columns))
    others = [n for n in table.columns if n and n not in taken and keys.count(key(n)) == 1]
    if settings.site:
        site = asked.get(settings.site)
    else:
        site = next(filter(names_a_site, [*asked.values(), *others]), None)

    def read(names: list[str], notes: list[str]) -> Labels:
        by = asked | {name: name for name in names}
        columns = replace(found, by=by, site=site if site in by.values() else None)
        return labels_of(table, columns, slides, settings, notes)

    usual = [name for name in others if name in (*found.targets, site)]
    try:
        labels = read([*usual, *others[:MOST_OTHER_COLUMNS]], notes.copy())
    except InputError:
        # A slide's rows may differ in a column that nobody asked for. Any other fault recurs.
        note = "Some slides have several rows that differ, so other columns are shown only by --by."
        labels = read(usual, [*notes, note])
    rows = [r for r in labels.rows.values() if not r.exclude and r.slide not in with_known_patient]
    require_patients(table, replace(found, by=asked), rows, settings)
    # A column counts only the rows that have a label, and here no row needs one.
    return replace(labels, rows={s: replace(row, label=s) for s, row in labels.rows.items()})
