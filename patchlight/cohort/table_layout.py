"""Finding a label table's columns, and bringing it to one row for each slide."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial

from patchlight.cohort.column_names import is_no_column, named_column
from patchlight.cohort.discovery import slide_named
from patchlight.cohort.joining import barcode_column, join_by_name, join_by_patient
from patchlight.cohort.patients import (
    PATIENT_COLUMNS,
    find_patient_column,
    patient_columns,
    patient_in_name,
)
from patchlight.cohort.redcap import flattened, record_column
from patchlight.cohort.tables import Table, TableSource, key, read_table
from patchlight.cohort.tcga import SAMPLE_COLUMN, barcode_patient, barcode_sample
from patchlight.errors import InputError
from patchlight.store.config import flag, is_given
from patchlight.store.settings import TIME_SETTINGS, Settings
from patchlight.text import words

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
