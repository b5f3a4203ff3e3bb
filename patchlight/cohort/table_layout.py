"""Finding a label table's columns, and joining its rows so that there is one for each slide."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from patchlight.cohort.patients import (
    PATIENT_COLUMNS,
    SAMPLE_COLUMN,
    barcode_patient,
    barcode_sample,
    find_patient_column,
    patient_columns,
    patient_in_name,
)
from patchlight.cohort.slide_files import slide_named
from patchlight.cohort.tables import (
    NumberedRows,
    Table,
    TableSource,
    allowed_values,
    key,
    read_table,
)
from patchlight.cohort.vocabulary import is_no_column, named_column, names_a_site
from patchlight.errors import InputError
from patchlight.settings import TIME_SETTINGS, Settings
from patchlight.store.config import flag, is_given
from patchlight.text import count, listing, same_id, words


def barcode_column(table: Table) -> int | None:
    """The first column that mostly holds TCGA patient barcodes."""
    for place in range(len(table.columns)):
        cells = table.column(place)[:100]
        if 2 * sum(barcode_patient(cell) == cell.upper() for cell in cells) > len(cells):
            return place
    return None


def join_by_name(
    table: Table,
    place: int,
    slides: Collection[str],
    patient_of: Callable[[str], str | None],
    notes: list[str],
) -> Table:
    """A row for each slide of each patient. A patient with no slide keeps one, under their id."""
    slides_of = defaultdict(list)
    for slide in slides:
        if patient := patient_of(slide):
            slides_of[same_id(patient)].append(slide)
    others = [i for i, name in enumerate(table.columns) if key(name) not in ("slide", "patient")]
    rows = [
        (number, [slide, cells[place], *(cells[i] for i in others)])
        for number, cells in table.rows
        if same_id(cells[place]) in slides_of or patient_of(cells[place])
        for slide in slides_of.get(same_id(cells[place]), [cells[place]])
    ]
    notes.append(
        f"Slides are joined by their names to the patients in '{table.columns[place]}' of "
        f"{table.source}."
    )
    return Table(table.source, ["slide", "patient", *(table.columns[i] for i in others)], rows)


def join_by_patient(slides: Table, patients: Table, asked: str | None, notes: list[str]) -> Table:
    """The slides' rows with their patients' cells. A patient listed twice gives the slide twice."""
    in_slides, in_patients = _shared_ids(slides, patients, asked)
    # Where both tables have a column, such as 'mpp', the slide's own value is the one that counts.
    taken = set(map(key, slides.columns))
    added = [
        i for i, name in enumerate(patients.columns) if i != in_patients and key(name) not in taken
    ]
    cells_of = defaultdict(list)
    for _, cells in patients.rows:
        if cells[in_patients]:
            cells_of[same_id(cells[in_patients])].append([cells[i] for i in added])
    rows = [
        (number, cells + more)
        for number, cells in slides.rows
        for more in cells_of.get(same_id(cells[in_slides]), [[""] * len(added)])
    ]
    with_slides = {same_id(cells[in_slides]): cells[in_slides] for _, cells in slides.rows}
    listed = (cells[in_patients] for _, cells in patients.rows)
    if idle := [name for name in listed if name and same_id(name) not in with_slides]:
        notes.append(
            f"{slides.source} has no slide of {count(len(idle), 'patient')}: {listing(idle)}."
        )
    if unknown := [name for plain, name in with_slides.items() if plain not in cells_of]:
        notes.append(
            f"{patients.source} lacks {count(len(unknown), 'patient')}: {listing(unknown)}."
        )
    columns = slides.columns + [patients.columns[i] for i in added]
    columns[in_slides] = asked or columns[in_slides]
    return Table(f"{slides.source} (with {patients.source})", columns, rows)


def _shared_ids(slides: Table, patients: Table, asked: str | None) -> tuple[int, int]:
    """The place of the patient in each table. The two may call the patient differently."""

    def places(table: Table) -> list[int]:
        if asked and (place := table.find([asked])) is not None:
            return [place]
        if names := patient_columns(table):
            return [table.columns.index(name) for name in names]
        return [table.require([asked] if asked else PATIENT_COLUMNS, "--patient-column")]

    def shared(pair: tuple[int, int]) -> int:
        in_slides = set(map(same_id, slides.column(pair[0])))
        return len(in_slides.intersection(map(same_id, patients.column(pair[1]))))

    return max(product(places(slides), places(patients)), key=shared)


Row = tuple[int, list[str]]
_REPEATS = ("redcap_repeat_instance", "redcap_repeat_instrument", "Repeat Instance")
_EVENTS = ("redcap_event_name", "Event Name")


def record_column(table: Table) -> str | None:
    """In an export with several rows for a record, the first column is the record's id."""
    return table.columns[0] if table.named(*_REPEATS, _EVENTS[0]) else None


def is_of_visits(table: Table, column: str) -> bool:
    return table.find(_EVENTS[:1]) is not None and table.find([column.strip()]) == table.find(
        _EVENTS
    )


def flattened(
    table: Table, slide: int | None, used: Iterable[str], where: Sequence[str], notes: list[str]
) -> Table:
    """The slides' rows, with what their record's other rows say in the `used` columns.

    With no column of slides, each record's first row stands for it. A visit that `where` leaves
    out says nothing.
    """
    if record_column(table) is None:
        return table
    event = table.find(_EVENTS)
    places = [p for name in used if (p := table.find([name])) not in (None, slide, event)]
    visits_wanted = [c for c in where if is_of_visits(table, c.partition("=")[0])]
    chosen = allowed_values(table, visits_wanted).get(event) if event is not None else None
    records: dict[str, NumberedRows] = defaultdict(list)
    for row in table.rows:
        records[row[1][0]].append(row)
    sites = [place for place, name in enumerate(table.columns) if names_a_site(name)]
    rows = []
    for record in records.values():
        named = [row for row in record if slide is not None and row[1][slide]] or record[:1]
        # What was entered at another visit that has slides is about those slides.
        visits = set() if event is None else {cells[event] for _, cells in named}
        for own in named:
            others = [row for row in record if row not in named]
            if event is not None:
                others = [row for row in others if row[1][event] not in visits - {own[1][event]}]
                others = [row for row in others if not chosen or same_id(row[1][event]) in chosen]
            rows.append(_with_site(_filled(table, own, others, places, notes), record, sites))
    if len(rows) < len(table.rows):
        notes.append(
            f"{table.source} is a REDCap export, so an empty cell is filled from its record's "
            "other rows."
        )
    return Table(table.source, table.columns, sorted(rows))


def _with_site(row: Row, record: NumberedRows, places: list[int]) -> Row:
    """A site that nobody asked for is taken from the record if that has one, and never refused."""
    number, cells = row[0], list(row[1])
    for place in places:
        values = {other[place] for _, other in record} - {""}
        if len(values) == 1:
            cells[place] = values.pop()
    return number, cells


def _filled(
    table: Table, own: Row, others: NumberedRows, places: list[Any], notes: list[str]
) -> Row:
    """A row with its empty cells filled. It takes no time from a visit whose status is another."""
    (number, cells), filled = own, list(own[1])
    lending = [row for row in others if any(row[1][p] and not cells[p] for p in places)]
    for place in places:
        values = {row[1][place]: row[0] for row in (own, *lending) if row[1][place]}
        if len(values) > 1:
            raise InputError(
                f"{table.source}: rows {listing(values.values())} are of one record, and give "
                f"'{table.columns[place]}' as {listing(map(repr, values))}. Export it with one "
                "value for each record, or write the value in each slide's row."
            )
        filled[place] = next(iter(values), "")
        note = (
            f"In {table.source}, other rows of a record give '{table.columns[place]}' another "
            "value than its slide's own row, which is the one that counts."
        )
        if note not in notes and any(row[1][place] not in ("", filled[place]) for row in others):
            notes.append(note)
    return number, filled


SLIDE_COLUMNS = ("slide", "slide_id", "filename", "slide_name")
LABEL_COLUMNS = ("label",)


# Registries call the two times alike but for these words, as days_to_death and
# days_to_last_contact.
_OF_DEATH, _OF_FOLLOW_UP = {"death"}, {"last", "follow", "up", "followup", "contact", "fu"}


@dataclass(frozen=True)
class Columns:
    """The columns that are read, as the table spells them.

    Attributes:
        status: That of --event or of --censored.
        other_time: One that the table seems to keep beside the target, as --follow-up would be.
        site: That of --site. A site that is found without it is in `Labels.site`.
        by: Those of --by, by the names that the user gave.
        are_needed: Whether the labels are to be used. If not, only those before it are read.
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
        return list(filter(None, (*self.targets, self.follow_up, self.start, self.status)))

    @property
    def of_values(self) -> list[str]:
        """Those that hold values, and no ids."""
        return list(
            filter(
                None,
                (
                    *self.of_label,
                    self.other_time,
                    self.site,
                    *self.by.values(),
                    *self.covariates,
                    self.mpp,
                ),
            )
        )

    @property
    def used(self) -> list[str]:
        return list(
            dict.fromkeys(filter(None, (*self.of_values, self.patient, self.exclude, self.fold)))
        )


def read_by_slide(
    path: TableSource, slides: Collection[str], settings: Settings, notes: list[str]
) -> Table:
    """The table with a row for each slide, and with the sample's kind if --where asks for it."""
    if settings.slide_table is None:
        table = _from_one_table(path, slides, settings, notes)
    else:
        asked = named_column(settings.patient_column)
        names = (*filter(None, [asked]), *PATIENT_COLUMNS)
        wanted = settings.target or LABEL_COLUMNS
        patients = read_table(path, names, wanted=wanted, sheet=settings.sheet)
        patients = flattened(patients, None, _asked_for(patients, settings), settings.where, notes)
        by_slide = read_table(settings.slide_table, _slide_names(settings))
        table = join_by_patient(by_slide, patients, asked, notes)
    if not chooses_samples(settings) or table.named(SAMPLE_COLUMN):
        return table
    place = table.require(_slide_names(settings), "--slide-column")
    rows = [
        (number, [*cells, barcode_sample(slide_named(cells[place], slides))])
        for number, cells in table.rows
    ]
    return Table(table.source, [*table.columns, SAMPLE_COLUMN], rows)


def chooses_samples(settings: Settings) -> bool:
    """Whether --where says which of TCGA's tumour and normal slides count."""
    return any(key(c.partition("=")[0]) == key(SAMPLE_COLUMN) for c in settings.where)


def _from_one_table(
    path: TableSource, slides: Collection[str], settings: Settings, notes: list[str]
) -> Table:
    slide_names, wanted = _slide_names(settings), settings.target or LABEL_COLUMNS
    table = read_table(path, slide_names, wanted=wanted, sheet=settings.sheet)
    place = table.find(slide_names)
    if place is None:
        _refuse_headless(table, slides)
    barcodes = barcode_column(table) if any(map(barcode_patient, slides)) else None
    if barcodes is not None and place in (None, barcodes):
        return join_by_name(table, barcodes, slides, barcode_patient, notes)
    if place is not None:
        if settings.patient_pattern and settings.patient_column:
            raise InputError("Give --patient-column or --patient-pattern, and not both.")
        return flattened(table, place, _asked_for(table, settings), settings.where, notes)
    patient = table.named(settings.patient_column) if settings.patient_column else None
    patient = patient or find_patient_column(table, set())
    if patient and settings.patient_pattern:
        patient_of = partial(patient_in_name, settings=settings)
        return join_by_name(table, table.columns.index(patient), slides, patient_of, notes)
    if patient:
        table.require(
            slide_names,
            "--slide-column. If it has a row for each patient, find their slides with "
            "--slide-table or --patient-pattern",
        )
    return table


def _asked_for(table: Table, settings: Settings) -> list[str]:
    """The columns whose values count for something."""
    single = (*TIME_SETTINGS, "site", "fold_column", "patient_column")
    chosen = [condition.partition("=")[0] for condition in settings.where]
    named = (
        *(settings.target or LABEL_COLUMNS),
        *settings.by,
        *settings.covariate,
        *chosen,
        *(getattr(settings, name) for name in single),
    )
    return [*filter(None, named), *patient_columns(table), "mpp", "exclude"]


def _refuse_headless(table: Table, slides: Collection[str]) -> None:
    for cell in table.columns:
        if slide_named(cell, slides) in slides or barcode_patient(cell):
            raise InputError(
                f"{table.source} has no header: its first row holds '{cell}'. Add a row above it "
                "that names the columns, such as slide,patient,label."
            )


def find_columns(table: Table, settings: Settings, need_labels: bool) -> Columns:
    def required(name: str, setting: str) -> str:
        return table.columns[table.require([name], flag(setting))]

    def given(setting: str) -> str | None:
        return (name := getattr(settings, setting)) and required(name, setting)

    names = settings.target or LABEL_COLUMNS
    targets = (required(name, "target") if need_labels else table.named(name) for name in names)
    slide = table.require(_slide_names(settings), "--slide-column")
    columns = Columns(
        slide=table.columns[slide],
        patient=_patient_column(table, table.columns[slide], settings),
        targets=tuple(filter(None, dict.fromkeys(targets))),
        mpp=table.named("mpp"),
        exclude=table.named("exclude"),
        covariates=tuple(filter(None, dict.fromkeys(map(table.named, settings.covariate)))),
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
        status=given("event") or given("censored"),
        is_status_censoring=bool(settings.censored),
        follow_up=given("follow_up"),
        start=given("start"),
        other_time=_other_time(table, columns.targets[0]),
        site=given("site") if named_column(settings.site) else None,
        fold=given("fold_column"),
        by={name: required(name, "by") for name in settings.by},
    )


def _patient_column(table: Table, slide: str, settings: Settings) -> str | None:
    asked = settings.patient_column
    if settings.patient_pattern or is_no_column(asked):
        return None
    # A name that the output folder remembers may be that of another table's column.
    if asked and (is_given(settings, "patient_column") or table.named(asked)):
        return table.columns[table.require([asked], "--patient-column")]
    taken = {slide, *filter(None, map(table.named, settings.target))}
    return find_patient_column(table, taken) or record_column(table)


def is_time_of_death(name: str) -> bool:
    return set(words(name)) >= _OF_DEATH


def _other_time(table: Table, target: str) -> str | None:
    def rest(name: str) -> set[str]:
        return set(words(name)) - _OF_DEATH - _OF_FOLLOW_UP

    alike = (name for name in table.columns if rest(name) == rest(target) != set(words(name)))
    return next((n for n in alike if is_time_of_death(n) != is_time_of_death(target)), None)


def _slide_names(settings: Settings) -> tuple[str, ...]:
    return (settings.slide_column,) if settings.slide_column else SLIDE_COLUMNS
