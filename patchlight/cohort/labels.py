"""Reading the label table: which patient each slide belongs to, and what it shows.

`read_labels` lists the stages. Each stage takes values and returns values, and whatever the user
should be told travels with them as `notes`.
"""

import difflib
import logging
import re
from collections import defaultdict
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
from patchlight.cohort.selection import (
    Recoded,
    dropped_rows,
    find_recodings,
    same_value,
    unselected_rows,
)
from patchlight.cohort.slide_files import slide_named
from patchlight.cohort.slide_names import SlideNames
from patchlight.cohort.table_layout import Columns, chooses_samples, find_columns, read_by_slide
from patchlight.cohort.tables import Table, TableSource, key
from patchlight.cohort.vocabulary import is_no_column, named_column, names_a_site, names_codes
from patchlight.errors import InputError
from patchlight.settings import Settings
from patchlight.store.config import flag
from patchlight.text import count, listing, same_id, same_text, words

log = logging.getLogger(__name__)

# How many faulty rows a refusal lists, and for how many unmatched rows a slide is suggested.
MOST_PROBLEMS = 30
MOST_SUGGESTIONS = 8
# How many columns `read_every_column` reads besides those that were asked for.
MOST_OTHER_COLUMNS = 200

_CORES_APART = (
    "A slide has one patient and one label, so the cores of a tissue microarray must be separate "
    "images, each with a row of its own. In QuPath, find them with TMA > TMA dearrayer, and export "
    "each at full resolution with File > Export images > OME TIFF, or all with the script in "
    "docs/slides.md. If it is no microarray, correct the rows."
)


@dataclass(frozen=True)
class Labels:
    """A label table, joined to the slides that were found.

    Attributes:
        source: The name of the table in messages.
        rows: The row of each slide that was found.
        unmatched: The rows whose slide was not found.
        nameless: The numbers of the rows that name no slide.
        has_patients: Whether the slides' patients are known. If not, each slide counts by itself.
        notes: What the user should know of how the table was read.
        recoded: The new values that the user gave, by column and cell.
        site: Where the rows' sites come from: the name of a column, or "TCGA site".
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
        return ", ".join(self.columns.targets) if self.columns.targets else None

    def labelled(self, slides: Collection[str]) -> dict[str, LabelRow]:
        """The rows of those of the slides that have a label and are not excluded."""
        return {row.slide: row for row in self._rows_of(slides) if row.is_usable}

    def passed_over(self, slides: Iterable[str], only_listed: bool) -> set[str]:
        """The slides that --where, --classes or --only-listed keep out of the work altogether."""
        skipped = set()
        for slide in slides:
            row = self.rows.get(slide)
            is_skipped = bool(row.unselected_by) if row else only_listed
            if is_skipped:
                skipped.add(slide)
        return skipped

    def column(self, name: str, slides: Collection[str]) -> Column:
        """One column in these slides' rows, including the rows that --classes has dropped."""
        rows = self._rows_of(slides)
        counted = [row for row in rows if not row.exclude or row.unselected_by == "--classes"]
        return Column(name, counted, self.recoded[name])

    def subgroups(self, slides: Collection[str]) -> dict[str, Reading]:
        """The columns of --by, each read as numbers or as groups."""
        labelled = self.labelled(slides)
        readings = {}
        for asked, name in self.columns.by.items():
            readings[asked] = self._numbers_or_groups(
                self.column(name, labelled), "a number, for subgroups by quartile", "a subgroup"
            )
        return readings

    def covariates(self, slides: Collection[str]) -> list[Reading]:
        """The columns of --covariate, each read as numbers or as groups."""
        labelled = self.labelled(slides)
        columns = [self.column(name, labelled) for name in self.columns.covariates]
        return [self._numbers_or_groups(c, "a covariate", "a covariate's group") for c in columns]

    def read(self, slides: Collection[str], *of_task: Reading) -> list[Reading]:
        """The readings of the task's columns and of all other used columns.

        Every value that cannot be read is refused, in one message for all columns.
        """
        labelled = self.labelled(slides)
        if not labelled:
            raise InputError(
                f"No usable slide has a value in {listing(self.columns.of_label)}. Check --target."
            )
        readings = [*of_task, *self.covariates(slides)]
        for reading in self.subgroups(slides).values():
            if reading.column.name not in self.columns.covariates:
                readings.append(reading)
        site, fold = self.columns.site, self.columns.fold
        if site and site != fold:
            readings.append(self.column(site, labelled).groups("a site"))
        if fold:
            readings.append(self.column(fold, labelled).groups("a fold or part"))
        require_read(self.source, readings)
        refuse_lost_numbers(readings)
        return readings

    def report(self) -> None:
        for note in self.notes:
            log.warning("%s", note)

    def _rows_of(self, slides: Collection[str]) -> list[LabelRow]:
        return [self.rows[slide] for slide in sorted(self.rows) if slide in slides]

    def _numbers_or_groups(self, column: Column, as_number: str, as_group: str) -> Reading:
        if column.name == self.columns.site or names_codes(column.name) or column.has_padded_codes:
            return column.groups(as_group)
        if column.is_measurement:
            return column.numbers(as_number)
        return column.groups(as_group).with_codes_questioned()


@dataclass(frozen=True)
class _Draft:
    """A table's parsed rows, before they are joined to the slides. The fields are as in Labels."""

    source: str
    columns: Columns
    rows: list[LabelRow]
    nameless: list[int]
    notes: list[str]
    recoded: Recoded


def read_labels(
    path: TableSource,
    slides: Collection[str],
    settings: Settings,
    *,
    need_labels: bool,
    with_known_patient: Collection[str] = (),
) -> Labels:
    """Read the label table for these slides.

    Args:
        path: The table.
        slides: The names of the slides that were found, if possible with their paths or outcomes.
        settings: The options that name, select and recode columns.
        need_labels: Whether the labels will be used, so that their columns must exist.
        with_known_patient: The slides whose patients an earlier table has named.
    """
    names = SlideNames(slides, settings)
    table = read_by_slide(path, names, settings)
    columns = find_columns(table, settings, need_labels)
    labels = _build_labels(table, columns, names, settings)
    if need_labels:
        labelled = labels.labelled(set(slides) - set(with_known_patient))
        _require_patients(table, columns, labelled.values(), settings)
    return labels


def _build_labels(table: Table, columns: Columns, names: SlideNames, settings: Settings) -> Labels:
    """Turn these columns of a table that has a row for each slide into labels."""
    draft = _parse_rows(table, columns, names, settings)
    draft = _prefer_selected_rows(draft)
    draft = _drop_nameless_rows(draft)
    draft = _assign_patients(draft, names)
    draft = _merge_repeated_rows(draft, table)
    labels = _join_to_slides(draft, names, settings)
    if columns.are_needed:
        labels = _note_unlabelled_slides(labels)
        labels = _exclude_normal_tissue(labels, settings)
        labels = _detect_sites(labels, table, settings)
    return labels


def _parse_rows(table: Table, columns: Columns, names: SlideNames, settings: Settings) -> _Draft:
    """Apply --recode, --classes, --missing and --where, and read each row's fields."""
    recoded, notes = find_recodings(table, columns, settings)
    unselected_by = _unselecting_options(table, columns, settings)
    written = {name: table.cells(name) for name in columns.used}
    values = {
        name: _column_values(name, cells, unselected_by, columns, recoded[name], settings)
        for name, cells in written.items()
    }
    slides = [names.find(cell) for cell in table.cells(columns.slide)]
    rows = []
    problems = []
    for index, (number, _) in enumerate(table.rows):
        cells = {name: values[name][index] for name in values}
        patient = cells[columns.patient] if columns.patient else None
        row = LabelRow(
            slide=slides[index],
            barcode=names.barcode(slides[index]),
            patient=patient or "",
            number=number,
            place=index,
            exclude=bool(unselected_by[index]),
            unselected_by=unselected_by[index],
            cells=cells,
            written={name: written[name][index] for name in written},
        )
        try:
            rows.append(row if row.exclude else _with_fields(row, columns))
        except ValueError as error:
            problems.append(f"{table.source}, row {number}: {error}")
    _refuse_problems(problems)
    return _Draft(table.source, columns, rows, [], [*table.notes, *notes], recoded)


def _unselecting_options(table: Table, columns: Columns, settings: Settings) -> list[str]:
    """For each row, the option that leaves it out, or an empty string."""
    by_where = unselected_rows(table, settings.where)
    by_classes = dropped_rows(table, columns, settings)
    options = [""] * len(table.rows)
    for index in by_classes:
        options[index] = "--classes"
    for index in by_where:
        options[index] = "--where"
    return options


def _column_values(
    name: str,
    cells: list[str],
    unselected_by: list[str],
    columns: Columns,
    recoded: dict[str, str],
    settings: Settings,
) -> list[str | None]:
    """A column's cells after recoding, each in its commonest spelling. None is unknown."""
    missing = {same_value(code) for code in settings.missing if name in columns.of_values}
    holds_ids = name in (columns.patient, columns.site)

    def parse(cell: str) -> str | None:
        if cell in recoded:
            text = recoded[cell]
        elif same_value(cell) in missing:
            return None
        else:
            text = cell
        # pandas adds .0 to integers once a cell of their column is empty.
        if not holds_ids and re.fullmatch(r"\d+[.,]0", text):
            text = text[:-2]
        return vocabulary.present(text)

    value_of_cell = {cell: parse(cell) for cell in set(cells)}
    values = [value_of_cell[cell] for cell in cells]
    if name in (columns.patient, columns.fold):
        return values
    pairs = zip(values, unselected_by, strict=True)
    selected = [value for value, option in pairs if value and not option]
    usual = usual_spellings(selected, same_text if name in columns.of_label else same_id)
    return [usual.get(value, value) if value else None for value in values]


def _with_fields(row: LabelRow, columns: Columns) -> LabelRow:
    """Fill a row's fields from its cells. A cell that cannot be read raises a ValueError."""

    def cell(name: str | None) -> str | None:
        return row.cells[name] if name else None

    mpp_text = cell(columns.mpp)
    mpp = vocabulary.number(mpp_text) if mpp_text else None
    if mpp_text and (mpp is None or mpp <= 0):
        raise ValueError(f"mpp is '{mpp_text}'. Give microns per pixel, such as 0.25.")

    exclude_text = cell(columns.exclude) or "no"
    is_excluded = vocabulary.exclusions([exclude_text]).get(exclude_text)
    if is_excluded is None:
        raise ValueError(f"exclude is '{exclude_text}'. Write yes or no, or leave it empty.")

    has_target = any(cell(name) for name in (*columns.targets, columns.follow_up))
    has_start_and_status = all(cell(name) for name in (columns.start, columns.status) if name)
    label = None
    if has_target and has_start_and_status:
        label = " / ".join(cell(name) or "" for name in columns.of_label)

    return replace(
        row,
        label=label,
        mpp=mpp,
        exclude=is_excluded,
        site=cell(columns.site),
        fold=cell(columns.fold),
        cells={name: row.cells[name] for name in (*columns.of_values, columns.fold) if name},
    )


def _prefer_selected_rows(draft: _Draft) -> _Draft:
    """Keep a row that --where or --classes leaves out only if its slide has no selected row."""
    selected = [row for row in draft.rows if not row.unselected_by]
    selected_slides = {row.slide for row in selected}
    left_out = {r.slide: r for r in draft.rows if r.slide and r.slide not in selected_slides}
    if not left_out:
        return replace(draft, rows=selected)
    options = " and ".join(sorted({row.unselected_by for row in left_out.values()}))
    note = f"Left out by {options}: {count(len(left_out), 'row')} of {draft.source}."
    return replace(draft, rows=[*selected, *left_out.values()], notes=[*draft.notes, note])


def _drop_nameless_rows(draft: _Draft) -> _Draft:
    nameless = [row.number for row in draft.rows if not row.slide]
    if not nameless:
        return draft
    named = [row for row in draft.rows if row.slide]
    note = f"{draft.source}: rows {listing(nameless)} name no slide and are left out."
    return replace(draft, rows=named, nameless=nameless, notes=[*draft.notes, note])


def _assign_patients(draft: _Draft, names: SlideNames) -> _Draft:
    rows, notes = with_patients(draft.rows, draft.columns.patient, draft.source, names.patient)
    return replace(draft, rows=rows, notes=[*draft.notes, *notes])


def _merge_repeated_rows(draft: _Draft, table: Table) -> _Draft:
    """Keep the first row of each slide, and refuse the slide if a later row disagrees with it."""
    rows_of = defaultdict(list)
    for row in draft.rows:
        rows_of[row.slide].append(row)
    has_cores = any({"core", "spot"}.intersection(words(name)) for name in table.columns)
    problems = []
    for slide, (first, *later) in rows_of.items():
        others = [row for row in later if row != first]
        if others:
            may_be_microarray = has_cores or any(row.patient != first.patient for row in others)
            problems.append(
                f"{draft.source}: rows {first.number} and {others[0].number} disagree about the "
                f"slide '{slide}'. {_CORES_APART if may_be_microarray else 'Keep one.'}"
            )
    _refuse_problems(problems)
    return replace(draft, rows=[rows[0] for rows in rows_of.values()])


def _refuse_problems(problems: list[str]) -> None:
    if not problems:
        return
    lines = problems[:MOST_PROBLEMS]
    if len(problems) > MOST_PROBLEMS:
        lines.append(f"There are {len(problems) - MOST_PROBLEMS:,} more like these.")
    raise InputError("\n".join(lines))


def _join_to_slides(draft: _Draft, names: SlideNames, settings: Settings) -> Labels:
    """Match the rows to the slides that were found, with notes on what is left over."""
    slides = names.slides
    matched = {row.slide: row for row in draft.rows if row.slide in slides}
    unmatched = [row for row in draft.rows if row.slide not in slides]
    unlisted = [slide for slide in slides if slide not in matched]
    notes = [*draft.notes, *_mismatch_notes(draft.source, unmatched, unlisted, names)]
    if not matched:
        if any(re.search(r"\d(\.\d+){2}", slide) for slide in slides) and not names.has_headers:
            notes.append(
                "DICOM slides are joined by their headers if --slide-folder has the files."
            )
        raise InputError("\n".join([f"No row of {draft.source} names one of the slides.", *notes]))
    if settings.patient_pattern:
        refuse_unmatched_pattern(list(matched.values()), settings.patient_pattern)
    are_patients_given = bool(draft.columns.patient or settings.patient_pattern)
    all_have_patients = all(row.has_patient for row in matched.values() if not row.exclude)
    return Labels(
        source=draft.source,
        columns=draft.columns,
        rows=matched,
        unmatched=unmatched,
        nameless=draft.nameless,
        has_patients=are_patients_given or all_have_patients,
        notes=notes,
        recoded=draft.recoded,
        site=draft.columns.site,
    )


def _mismatch_notes(
    source: str, unmatched: list[LabelRow], unlisted: list[str], names: SlideNames
) -> list[str]:
    """Notes on the rows that have no slide, and on the slides that have no row."""
    notes = []
    missing = [row for row in unmatched if not row.exclude]
    if missing:
        described = []
        for index, row in enumerate(missing):
            # The search is slow, so it is done only for the rows that the note shows.
            suggestion = _suggestion(row.slide, unlisted, names) if index < MOST_SUGGESTIONS else ""
            described.append(f"'{row.slide}' (row {row.number}{suggestion})")
        shown = listing(described, MOST_SUGGESTIONS)
        notes.append(f"{source} has {count(len(missing), 'row')} with no slide: {shown}.")
    if unlisted:
        how_many = count(len(unlisted), "slide")
        notes.append(f"{source} has no row for {how_many}: {listing(unlisted)}.")
    return notes


def _suggestion(name: str, unlisted: list[str], names: SlideNames) -> str:
    several = names.matches(name)
    if several:
        return f"; it fits {listing(map(repr, several), 3)}, so give each a row by its full name"
    near = _near_match(name, unlisted)
    return f"; is it {near!r}?" if near else ""


def _near_match(name: str, candidates: list[str]) -> str | None:
    """A slide to suggest, never to apply: spreadsheets drop zeros, and people mistype."""
    without_zeros = same_id(name).lstrip("0")
    for slide in candidates:
        if same_id(slide).lstrip("0") == without_zeros:
            return slide
    close = difflib.get_close_matches(name, candidates[:5000], n=1)
    return close[0] if close else None


def _note_unlabelled_slides(labels: Labels) -> Labels:
    names = [row.slide for row in labels.rows.values() if row.label is None and not row.exclude]
    if not names:
        return labels
    note = f"The label is empty or unknown for {count(len(names), 'slide')}: {listing(names)}."
    return replace(labels, notes=[*labels.notes, note])


def _exclude_normal_tissue(labels: Labels, settings: Settings) -> Labels:
    """Exclude TCGA's slides of normal tissue, which do not show the cancer that their label names.

    Nothing is excluded if --where chooses the sample types itself.
    """
    if chooses_samples(settings):
        return labels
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


def _detect_sites(labels: Labels, table: Table, settings: Settings) -> Labels:
    """Without --site, look for the slides' sites in the other columns and in TCGA barcodes.

    Nobody asked for these sites, so they are added last, where they can cause no refusal.
    """
    if settings.site:
        return labels
    columns = labels.columns
    rows = list(labels.rows.values())

    def values_of(name: str) -> dict[str, str | None]:
        cells = table.cells(name)
        values = _column_values(
            name,
            cells=[cells[row.place] for row in rows],
            unselected_by=[row.unselected_by for row in rows],
            columns=replace(columns, site=name),
            recoded=labels.recoded.get(name, {}),
            settings=settings,
        )
        return dict(zip(labels.rows, values, strict=True))

    taken = {columns.slide, columns.patient, *columns.of_label}
    candidates = [name for name in table.columns if name not in taken]
    source, sites = find_sites(rows, candidates, values_of)
    with_sites = {row.slide: replace(row, site=sites.get(row.slide)) for row in rows}
    return replace(labels, rows=with_sites, site=source)


def _require_patients(
    table: Table, columns: Columns, rows: Iterable[LabelRow], settings: Settings
) -> None:
    """Refuse to count these slides as one patient each if they seem to share patients."""
    if settings.patient_pattern or is_no_column(settings.patient_column):
        return
    rows = sorted(rows, key=lambda row: row.place)
    # CLAM's tables must have a case_id, which is often just the slide's name again.
    may_be_filler = columns.patient in (columns.slide, table.named("case_id"))
    is_filler = may_be_filler and all(slide_named(r.patient, [r.slide]) == r.slide for r in rows)
    if not is_filler:
        rows = [row for row in rows if not row.has_patient]
    refuse_repeated_patients(table, rows, used={columns.slide, *columns.used})


def asked_columns(settings: Settings) -> dict[str, str]:
    """The columns that the user named, each with the option that names it."""
    options = dict.fromkeys(settings.by, flag("by"))
    site = named_column(settings.site)
    if site:
        options[site] = flag("site")
    options.update(dict.fromkeys(settings.target, flag("target")))
    return {name: option for name, option in options.items() if name}


def read_every_column(
    path: TableSource,
    slides: Collection[str],
    settings: Settings,
    with_known_patient: Collection[str] = (),
) -> Labels:
    """Labels whose `subgroups` are the columns that were asked for, and then the table's others."""
    names = SlideNames(slides, settings)
    table = read_by_slide(path, names, settings)
    found = find_columns(table, settings, need_labels=False)
    asked = {
        name: table.columns[table.require([name], option)]
        for name, option in asked_columns(settings).items()
    }
    taken = {found.slide, found.patient, found.exclude, *asked.values()}
    keys = [key(name) for name in table.columns]
    others = [n for n in table.columns if n and n not in taken and keys.count(key(n)) == 1]
    if settings.site:
        site = asked.get(settings.site)
    else:
        site = next((name for name in [*asked.values(), *others] if names_a_site(name)), None)

    def columns_with(added: list[str]) -> Columns:
        by = asked | {name: name for name in added}
        return replace(found, by=by, site=site if site in by.values() else None)

    essential = [name for name in others if name in (*found.targets, site)]
    try:
        columns = columns_with([*essential, *others[:MOST_OTHER_COLUMNS]])
        labels = _build_labels(table, columns, names, settings)
    except InputError:
        # A slide's rows may differ in a column that nobody asked for. Any other fault recurs.
        note = "Some slides have several rows that differ, so other columns are shown only by --by."
        table = replace(table, notes=(*table.notes, note))
        labels = _build_labels(table, columns_with(essential), names, settings)
    rows = [r for r in labels.rows.values() if not r.exclude and r.slide not in with_known_patient]
    _require_patients(table, replace(found, by=asked), rows, settings)
    # A column counts only the rows that have a label, and here no row needs one.
    all_labelled = {slide: replace(row, label=slide) for slide, row in labels.rows.items()}
    return replace(labels, rows=all_labelled)
