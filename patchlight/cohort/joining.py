"""Joining slides to a table of patients: by a second table, as in STAMP, or by their names."""

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import product

from patchlight.cohort.patients import PATIENT_COLUMNS, patient_columns
from patchlight.cohort.tables import Table, key
from patchlight.cohort.tcga import barcode_patient
from patchlight.text import count, listing, same_id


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
