"""Reshaping a label table to one row for each slide, and finding the columns that are used."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from patchlight.cohort.patients import (
    PATIENT_COLUMNS,
    SAMPLE_COLUMN,
    barcode_patient,
    barcode_sample,
    find_patient_column,
    patient_columns,
)
from patchlight.cohort.slide_names import SlideNames
from patchlight.cohort.tables import (
    Row,
    Table,
    TableSource,
    allowed_values,
    key,
    read_table,
    split_condition,
)
from patchlight.cohort.vocabulary import is_no_column, named_column, names_a_site
from patchlight.errors import InputError
from patchlight.settings import TIME_SETTINGS, Settings
from patchlight.store.config import flag, is_given
from patchlight.text import count, listing, same_id, words

SLIDE_COLUMNS = (
    "slide",
    "slide_id",
    "filename",
    "slide_name",
    "SeriesInstanceUID",
    "ContainerIdentifier",
)
LABEL_COLUMNS = ("label",)

# The columns by which a REDCap export with several rows for a record is recognised.
_REDCAP_REPEATS = ("redcap_repeat_instance", "redcap_repeat_instrument", "Repeat Instance")
_REDCAP_EVENT = "redcap_event_name"
_REDCAP_EVENTS = (_REDCAP_EVENT, "Event Name")

# Registries name their two survival times alike but for these words, as in days_to_death and
# days_to_last_contact.
_DEATH_WORD = "death"
_TIME_KIND_WORDS = {_DEATH_WORD, "last", "follow", "up", "followup", "contact", "fu"}


@dataclass(frozen=True)
class Columns:
    """The columns that are read, as the table spells them.

    Attributes:
        are_needed: Whether the labels will be used. If not, the fields below it stay empty.
        status: The column of --event or of --censored.
        other_time: A second survival time that the table seems to have, as --follow-up would name.
        site: The column of --site. A site that is found without that option is in `Labels.site`.
        by: The columns of --by, by the names that the user gave.
    """

    slide: str
    patient: str | None = None
    targets: tuple[str, ...] = ()
    mpp: str | None = None
    exclude: str | None = None
    covariates: tuple[str, ...] = ()
    are_needed: bool = False
    status: str | None = None
    is_status_censoring: bool = False
    follow_up: str | None = None
    start: str | None = None
    other_time: str | None = None
    site: str | None = None
    fold: str | None = None
    by: dict[str, str] = field(default_factory=dict)

    @property
    def of_label(self) -> list[str]:
        """The columns that make up a slide's label."""
        names = [*self.targets, self.follow_up, self.start, self.status]
        return [name for name in names if name]

    @property
    def of_values(self) -> list[str]:
        """The columns that hold values, as opposed to ids."""
        names = [*self.of_label, self.other_time, self.site]
        names += [*self.by.values(), *self.covariates, self.mpp]
        return [name for name in names if name]

    @property
    def used(self) -> list[str]:
        """Every column that is read, except the slide's."""
        return _distinct([*self.of_values, self.patient, self.exclude, self.fold])


def _distinct(names: Iterable[str | None]) -> list[str]:
    """The names that are given, each once."""
    return list(dict.fromkeys(name for name in names if name))


def _slide_names(settings: Settings) -> tuple[str, ...]:
    return (settings.slide_column,) if settings.slide_column else SLIDE_COLUMNS


def _target_names(settings: Settings) -> Sequence[str]:
    return settings.target if settings.target else LABEL_COLUMNS


def _where_columns(settings: Settings) -> list[str]:
    return [column for column, _ in map(split_condition, settings.where)]


# One row for each slide


def read_by_slide(path: TableSource, names: SlideNames, settings: Settings) -> Table:
    """Read the table with a row for each slide, and with the TCGA sample type if --where asks."""
    if settings.slide_table is None:
        table = _from_one_table(path, names, settings)
    else:
        table = _from_two_tables(path, settings.slide_table, settings)
    if chooses_samples(settings) and not table.named(SAMPLE_COLUMN):
        table = _with_sample_column(table, names, settings)
    return table


def chooses_samples(settings: Settings) -> bool:
    """Whether --where says which of TCGA's tumour and normal slides count."""
    return any(key(column) == key(SAMPLE_COLUMN) for column in _where_columns(settings))


def _with_sample_column(table: Table, names: SlideNames, settings: Settings) -> Table:
    place = table.require(_slide_names(settings), "--slide-column")
    rows = []
    for number, cells in table.rows:
        sample = barcode_sample(names.barcode(names.find(cells[place])))
        rows.append(Row(number, [*cells, sample]))
    return replace(table, columns=[*table.columns, SAMPLE_COLUMN], rows=rows)


def _from_one_table(path: TableSource, names: SlideNames, settings: Settings) -> Table:
    """Read a table of slides, or a table of patients whose slides are known by name or header."""
    table = _with_header(path, names, settings)
    slide_place = table.find(_slide_names(settings))
    patient_place = _column_of_known_patients(table, slide_place, names, settings)
    if patient_place is not None:
        return _join_to_known_patients(table, patient_place, names, settings)
    if settings.patient_pattern and settings.patient_column and slide_place is not None:
        raise InputError("Give --patient-column or --patient-pattern, and not both.")
    slide_place = table.require(
        _slide_names(settings),
        "--slide-column. If it has a row for each patient, find their slides with --slide-table "
        "or --patient-pattern",
    )
    return _flatten_redcap(table, slide_place, settings)


def _from_two_tables(path: TableSource, slide_table: TableSource, settings: Settings) -> Table:
    """Read a table of patients, and join it to --slide-table, which names their slides."""
    asked = named_column(settings.patient_column)
    id_names = _distinct([asked, *PATIENT_COLUMNS])
    patients = read_table(path, id_names, wanted=_target_names(settings), sheet=settings.sheet)
    patients = _flatten_redcap(patients, None, settings)
    slides = read_table(slide_table, _slide_names(settings))
    return _join_by_patient(slides, patients, asked)


def _with_header(path: TableSource, names: SlideNames, settings: Settings) -> Table:
    """Read the table. If its first row is a slide's or a patient's, its columns are numbered."""
    slide_names = _slide_names(settings)
    table = read_table(path, slide_names, wanted=_target_names(settings), sheet=settings.sheet)
    ids = [cell for cell in table.columns if names.matches(cell) or barcode_patient(cell)]
    if not ids or table.named(*slide_names):
        return table
    if not any(name.isdecimal() for name in settings.target):
        raise InputError(
            f"{table.source} has no header: its first row holds '{ids[0]}'. Add a row above it "
            "that names the columns, such as slide,patient,label, or give the number of the "
            "label's column, as in --target 2."
        )
    numbered = read_table(path, slide_names, sheet=settings.sheet, has_header=False)
    columns = list(numbered.columns)
    columns[table.columns.index(ids[0])] = slide_names[0]
    return replace(numbered, columns=columns)


def _column_of_known_patients(
    table: Table, slide_place: int | None, names: SlideNames, settings: Settings
) -> int | None:
    """The column that holds the most of the slides' patients, if the table is one of patients."""
    named_so = {*patient_columns(table), table.named(settings.patient_column or "patient")}

    def patients_in(place: int) -> int:
        ids = {same_id(cell) for cell in table.column(place)} & names.of_patient.keys()
        # Elsewhere, a number that is some patient's id is more likely an age or a count.
        holds_ids = place == slide_place or table.columns[place] in named_so
        return len([patient for patient in ids if holds_ids or not patient.isdecimal()])

    if slide_place is None:
        place = max(range(len(table.columns)), key=patients_in)
        return place if patients_in(place) else None
    slides = {cell for cell in table.column(slide_place) if names.matches(cell)}
    return slide_place if patients_in(slide_place) > len(slides) else None


def _join_to_known_patients(
    table: Table, patient_place: int, names: SlideNames, settings: Settings
) -> Table:
    """Repeat each patient's row for each of their slides.

    A patient with no slide keeps one row, with their id in place of a slide.
    """
    added = [_slide_names(settings)[0], "patient"]
    others = [i for i, name in enumerate(table.columns) if key(name) not in map(key, added)]
    rows = []
    for number, cells in table.rows:
        patient = cells[patient_place]
        other_cells = [cells[i] for i in others]
        for slide in names.of_patient.get(same_id(patient), [patient] if patient else []):
            rows.append(Row(number, [slide, patient, *other_cells]))
    columns = [*added, *(table.columns[i] for i in others)]
    note = (
        f"Slides are joined by their names or headers to the patients in "
        f"'{table.columns[patient_place]}' of {table.source}."
    )
    return Table(table.source, columns, rows, (*table.notes, note))


def _join_by_patient(slides: Table, patients: Table, asked: str | None) -> Table:
    """Add the patient's cells to each slide's row. A patient listed twice gives the slide twice."""
    in_slides, in_patients = _join_columns(slides, patients, asked)
    # Where both tables have a column, such as 'mpp', the slide's own value counts.
    taken = {key(name) for name in slides.columns}
    added = [
        i for i, name in enumerate(patients.columns) if i != in_patients and key(name) not in taken
    ]
    cells_of_patient = defaultdict(list)
    for _, cells in patients.rows:
        if cells[in_patients]:
            cells_of_patient[same_id(cells[in_patients])].append([cells[i] for i in added])

    empty_cells = [""] * len(added)
    rows = []
    for number, cells in slides.rows:
        for patient_cells in cells_of_patient.get(same_id(cells[in_slides]), [empty_cells]):
            rows.append(Row(number, cells + patient_cells))
    columns = slides.columns + [patients.columns[i] for i in added]
    if asked:
        columns[in_slides] = asked

    notes = list(patients.notes)
    with_slides = {same_id(name): name for name in slides.column(in_slides)}
    listed = [name for name in patients.column(in_patients) if name]
    slideless = [name for name in listed if same_id(name) not in with_slides]
    if slideless:
        how_many = count(len(slideless), "patient")
        notes.append(f"{slides.source} has no slide of {how_many}: {listing(slideless)}.")
    unlisted = [name for id_key, name in with_slides.items() if id_key not in cells_of_patient]
    if unlisted:
        how_many = count(len(unlisted), "patient")
        notes.append(f"{patients.source} lacks {how_many}: {listing(unlisted)}.")
    return Table(f"{slides.source} (with {patients.source})", columns, rows, tuple(notes))


def _join_columns(slides: Table, patients: Table, asked: str | None) -> tuple[int, int]:
    """The index of the patient's column in each table: the pair that shares the most ids."""

    def candidates(table: Table) -> list[int]:
        place = table.find([asked]) if asked else None
        if place is not None:
            return [place]
        names = patient_columns(table)
        if names:
            return [table.columns.index(name) for name in names]
        return [table.require([asked] if asked else PATIENT_COLUMNS, "--patient-column")]

    def shared_ids(places: tuple[int, int]) -> int:
        in_slides, in_patients = places
        slide_ids = {same_id(cell) for cell in slides.column(in_slides)}
        patient_ids = {same_id(cell) for cell in patients.column(in_patients)}
        return len(slide_ids & patient_ids)

    return max(product(candidates(slides), candidates(patients)), key=shared_ids)


# REDCap exports, which spread a record over a row for each visit and each repeated form


def _record_column(table: Table) -> str | None:
    """The column of the records' ids, which is the first, if the table is such an export."""
    return table.columns[0] if table.named(*_REDCAP_REPEATS, _REDCAP_EVENT) else None


def is_visit_column(table: Table, column: str) -> bool:
    """Whether this column names the visits of a REDCap export."""
    visit_place = table.find([_REDCAP_EVENT])
    return visit_place is not None and table.find([column.strip()]) == visit_place


def _flatten_redcap(table: Table, slide_place: int | None, settings: Settings) -> Table:
    """Keep the rows that name a slide, and fill their empty cells from their record's other rows.

    A record with no such row is represented by its first row. Only the columns that are used are
    filled, and only from visits that --where allows. Any other table is returned as it is.
    """
    used = _used_column_names(table, settings)
    if _record_column(table) is None:
        return table
    visit_place = table.find(_REDCAP_EVENTS)
    found = [table.find([name]) for name in used]
    places = [p for p in found if p is not None and p not in (slide_place, visit_place)]
    site_places = [place for place, name in enumerate(table.columns) if names_a_site(name)]
    allowed_visits = _allowed_visits(table, visit_place, settings.where)

    records = defaultdict(list)
    for row in table.rows:
        records[row.cells[0]].append(row)
    rows = []
    notes = []
    for record in records.values():
        slide_rows = [row for row in record if slide_place is not None and row.cells[slide_place]]
        if not slide_rows:
            slide_rows = record[:1]
        for own in slide_rows:
            others = _rows_to_fill_from(own, record, slide_rows, visit_place, allowed_visits)
            filled = _fill_row(table, own, others, places)
            notes += _overruled_notes(table, filled, others, places)
            rows.append(_with_site_of_record(filled, record, site_places))
    if len(rows) < len(table.rows):
        notes.append(
            f"{table.source} is a REDCap export, so an empty cell is filled from its record's "
            "other rows."
        )
    return replace(table, rows=sorted(rows), notes=(*table.notes, *_distinct(notes)))


def _used_column_names(table: Table, settings: Settings) -> list[str]:
    """The columns whose values may be used, as the settings spell them."""
    names = [*_target_names(settings), *settings.by, *settings.covariate, *_where_columns(settings)]
    for setting in (*TIME_SETTINGS, "site", "fold_column", "patient_column"):
        names.append(getattr(settings, setting))
    return _distinct([*names, *patient_columns(table), "mpp", "exclude"])


def _allowed_visits(table: Table, visit_place: int | None, where: Sequence[str]) -> set[str]:
    """The visits that --where chooses, as `same_id` keys. The set is empty if it chooses none."""
    if visit_place is None:
        return set()
    conditions = []
    for condition in where:
        column, _ = split_condition(condition)
        if is_visit_column(table, column):
            conditions.append(condition)
    return allowed_values(table, conditions).get(visit_place, set())


def _rows_to_fill_from(
    own: Row,
    record: list[Row],
    slide_rows: list[Row],
    visit_place: int | None,
    allowed_visits: set[str],
) -> list[Row]:
    """The rows of a record that name no slide and may describe the slide of the row `own`."""
    others = [row for row in record if row not in slide_rows]
    if visit_place is None:
        return others
    # What was entered at another visit that has slides is about those slides.
    visits_with_slides = {row.cells[visit_place] for row in slide_rows}
    of_other_slides = visits_with_slides - {own.cells[visit_place]}
    others = [row for row in others if row.cells[visit_place] not in of_other_slides]
    if allowed_visits:
        others = [row for row in others if same_id(row.cells[visit_place]) in allowed_visits]
    return others


def _fill_row(table: Table, own: Row, others: list[Row], places: list[int]) -> Row:
    """Fill a row's empty cells in these columns from the other rows.

    A row that fills any cell must agree in all of the columns. Otherwise a survival time could be
    taken from a visit with another status.
    """
    empty_places = [place for place in places if not own.cells[place]]
    sources = [row for row in others if any(row.cells[place] for place in empty_places)]
    cells = list(own.cells)
    for place in places:
        row_of_value = {row.cells[place]: row.number for row in (own, *sources) if row.cells[place]}
        if len(row_of_value) > 1:
            raise InputError(
                f"{table.source}: rows {listing(row_of_value.values())} are of one record, and "
                f"give '{table.columns[place]}' as {listing(map(repr, row_of_value))}. Export it "
                "with one value for each record, or write the value in each slide's row."
            )
        cells[place] = next(iter(row_of_value), "")
    return Row(own.number, cells)


def _overruled_notes(table: Table, filled: Row, others: list[Row], places: list[int]) -> list[str]:
    """A note for each column in which another row of the record differs from the slide's row."""
    notes = []
    for place in places:
        if any(row.cells[place] not in ("", filled.cells[place]) for row in others):
            notes.append(
                f"In {table.source}, other rows of a record give '{table.columns[place]}' another "
                "value than its slide's own row, which is the one that counts."
            )
    return notes


def _with_site_of_record(row: Row, record: list[Row], site_places: list[int]) -> Row:
    """Fill in the record's site if it has just one. Nobody asked for it, so nothing is refused."""
    cells = list(row.cells)
    for place in site_places:
        sites = {other.cells[place] for other in record} - {""}
        if len(sites) == 1:
            cells[place] = sites.pop()
    return Row(row.number, cells)


# The columns that are used


def find_columns(table: Table, settings: Settings, need_labels: bool) -> Columns:
    """Find the columns that the settings name. Without `need_labels`, the label's may be absent."""

    def required(name: str, setting: str) -> str:
        return table.columns[table.require([name], flag(setting))]

    def column_of(setting: str) -> str | None:
        name = getattr(settings, setting)
        return required(name, setting) if name else None

    slide = table.columns[table.require(_slide_names(settings), "--slide-column")]
    patient = _patient_column(table, slide, settings)
    if need_labels:
        targets = _distinct(required(name, "target") for name in _target_names(settings))
    else:
        targets = _distinct(table.named(name) for name in _target_names(settings))
    columns = Columns(
        slide=slide,
        patient=patient,
        targets=tuple(targets),
        mpp=table.named("mpp"),
        exclude=table.named("exclude"),
        covariates=tuple(_distinct(table.named(name) for name in settings.covariate)),
    )
    if not need_labels:
        return columns
    if settings.event and settings.censored:
        raise InputError("Give --event or --censored, and not both.")
    for name in settings.covariate:
        required(name, "covariate")
    return replace(
        columns,
        are_needed=True,
        status=column_of("event" if settings.event else "censored"),
        is_status_censoring=bool(settings.censored),
        follow_up=column_of("follow_up"),
        start=column_of("start"),
        other_time=_other_time(table, columns.targets[0]),
        site=column_of("site") if named_column(settings.site) else None,
        fold=column_of("fold_column"),
        by={name: required(name, "by") for name in settings.by},
    )


def _patient_column(table: Table, slide: str, settings: Settings) -> str | None:
    asked = settings.patient_column
    if settings.patient_pattern or is_no_column(asked):
        return None
    # A name that the output folder remembers may be that of another table's column.
    if asked and (is_given(settings, "patient_column") or table.named(asked)):
        return table.columns[table.require([asked], "--patient-column")]
    targets = _distinct(table.named(name) for name in settings.target)
    found = find_patient_column(table, taken={slide, *targets})
    return found if found else _record_column(table)


def is_time_of_death(name: str) -> bool:
    return _DEATH_WORD in words(name)


def _other_time(table: Table, target: str) -> str | None:
    """The time to last contact if the target is the time to death, or the other way round."""
    target_stem = set(words(target)) - _TIME_KIND_WORDS
    for name in table.columns:
        name_words = set(words(name))
        is_alike = name_words - _TIME_KIND_WORDS == target_stem
        names_a_kind = not name_words.isdisjoint(_TIME_KIND_WORDS)
        if is_alike and names_a_kind and is_time_of_death(name) != is_time_of_death(target):
            return name
    return None
