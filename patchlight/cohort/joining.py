"""Joining slides to a table of patients: by a second table, as in STAMP, or by TCGA barcodes."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from patchlight.cohort.tables import Table, key
from patchlight.text import count, listing, same_id

# The sample's number tells tumour, 01 to 09, from normal tissue, 10 to 19.
_BARCODE = re.compile(r"(TCGA-\w{2}-\w{4})(?:-(\d\d).*)?", re.IGNORECASE)


def barcode_patient(slide: str) -> str | None:
    """The patient whom a TCGA slide's name begins with."""
    return match[1].upper() if (match := _BARCODE.fullmatch(slide)) else None


def barcode_column(table: Table) -> int | None:
    """The first column that mostly holds TCGA patient barcodes."""
    for place in range(len(table.columns)):
        cells = table.column(place)[:100]
        if 2 * sum(barcode_patient(cell) == cell.upper() for cell in cells) > len(cells):
            return place
    return None


def join_by_barcode(table: Table, place: int, slides: Collection[str], notes: list[str]) -> Table:
    """A row for each slide of each patient. A patient with no slide keeps one, by their barcode."""
    slides_of = defaultdict(list)
    for slide in slides:
        slides_of[barcode_patient(slide)].append(slide)
    others = [i for i, name in enumerate(table.columns) if key(name) not in ("slide", "patient")]
    rows = [
        (number, [slide, cells[place], *(cells[i] for i in others)])
        for number, cells in table.rows
        if barcode_patient(cells[place])
        for slide in slides_of.get(cells[place].upper(), [cells[place]])
    ]
    notes.append(
        f"Slides are joined to {table.source} by the barcodes in '{table.columns[place]}'."
    )
    samples = ((cells[0], _BARCODE.fullmatch(cells[0])) for _, cells in rows)
    if normal := [slide for slide, match in samples if match and (match[2] or "").startswith("1")]:
        notes.append(
            f"By their barcodes, {count(len(normal), 'slide')} show normal tissue, yet get their "
            f"patient's label: {listing(normal)}. Move them away if the label is the tumour's."
        )
    return Table(table.source, ["slide", "patient", *(table.columns[i] for i in others)], rows)


def join_by_patient(
    slides: Table, patients: Table, patient_names: Sequence[str], notes: list[str]
) -> Table:
    """The slides' rows with their patients' cells. A patient listed twice gives the slide twice."""
    in_slides = slides.require(patient_names, "--patient-column")
    in_patients = patients.require(patient_names, "--patient-column")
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
    columns[in_slides] = patient_names[0]
    return Table(f"{slides.source} (with {patients.source})", columns, rows)
