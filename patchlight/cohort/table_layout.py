"""Finding a label table's columns, and bringing it to one row for each slide."""

from collections.abc import Collection
from dataclasses import dataclass

from patchlight.cohort.discovery import slide_named
from patchlight.cohort.joining import (
    barcode_column,
    barcode_patient,
    join_by_barcode,
    join_by_patient,
)
from patchlight.cohort.tables import Table, TableSource, read_table
from patchlight.errors import InputError
from patchlight.store.settings import Settings

SLIDE_COLUMNS = ("slide", "slide_id", "filename", "slide_name")
PATIENT_COLUMNS = ("patient", "patient_id", "case_id", "case")
LABEL_COLUMNS = ("label",)


@dataclass(frozen=True)
class Columns:
    """The place of each column that is read."""

    slide: int
    patient: int | None
    targets: list[int]
    event: int | None
    mpp: int | None
    exclude: int | None
    site: int | None
    fold: int | None
    subgroups: dict[str, int]

    @property
    def renamed(self) -> list[int]:
        """The columns that --classes applies to."""
        return self.targets if self.event is None else [*self.targets, self.event]


def read_by_slide(
    path: TableSource, slides: Collection[str], settings: Settings, notes: list[str]
) -> Table:
    slide_names = _names(settings.slide_column, SLIDE_COLUMNS)
    patient_names = _names(settings.patient_column, PATIENT_COLUMNS)
    wanted = settings.target or LABEL_COLUMNS
    if settings.slide_table is not None:
        # The two tables may call the patient differently.
        patient_names = tuple(dict.fromkeys((*patient_names, *PATIENT_COLUMNS)))
        patients = read_table(path, patient_names, wanted=wanted, sheet=settings.sheet)
        by_slide = read_table(settings.slide_table, slide_names)
        return join_by_patient(by_slide, patients, patient_names, notes)
    table = read_table(path, slide_names, wanted=wanted, sheet=settings.sheet)
    place = table.find(slide_names)
    if place is None:
        _refuse_headless(table, slides)
    barcodes = barcode_column(table) if any(map(barcode_patient, slides)) else None
    if barcodes is not None and place in (None, barcodes):
        return join_by_barcode(table, barcodes, slides, notes)
    if place is None and table.find(patient_names) is not None:
        table.require(slide_names, "--slide-column, or give the slides with --slide-table")
    return table


def _refuse_headless(table: Table, slides: Collection[str]) -> None:
    for cell in table.columns:
        if slide_named(cell, slides) in slides or barcode_patient(cell):
            raise InputError(
                f"{table.source} has no header: its first row holds '{cell}'. Add a row above it "
                "that names the columns, such as slide,patient,label."
            )


def find_columns(table: Table, settings: Settings, need_labels: bool) -> Columns:
    def named(name: str | None, option: str, usual: tuple[str, ...] = ()) -> int | None:
        return table.require([name], option) if name else table.find(usual)

    names = settings.target or LABEL_COLUMNS
    targets = [table.require([n], "--target") if need_labels else table.find([n]) for n in names]
    return Columns(
        slide=table.require(_names(settings.slide_column, SLIDE_COLUMNS), "--slide-column"),
        patient=named(settings.patient_column, "--patient-column", PATIENT_COLUMNS),
        targets=[place for place in dict.fromkeys(targets) if place is not None],
        event=named(settings.event, "--event") if need_labels else None,
        mpp=table.find(["mpp"]),
        exclude=table.find(["exclude"]),
        site=named(settings.site, "--site") if need_labels else None,
        fold=named(settings.fold_column, "--fold-column") if need_labels else None,
        subgroups={name: table.require([name], "--by") for name in settings.by if need_labels},
    )


def _names(chosen: str | None, usual: tuple[str, ...]) -> tuple[str, ...]:
    return (chosen,) if chosen else usual
