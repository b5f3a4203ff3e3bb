"""Joining a table of slides to a table of patients, as STAMP keeps them."""

from collections import defaultdict
from collections.abc import Sequence

from patchlight.cohort.tables import Table, key
from patchlight.text import count, listing, same_text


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
            cells_of[same_text(cells[in_patients])].append([cells[i] for i in added])
    rows = [
        (number, cells + more)
        for number, cells in slides.rows
        for more in cells_of.get(same_text(cells[in_slides]), [[""] * len(added)])
    ]
    with_slides = {same_text(cells[in_slides]): cells[in_slides] for _, cells in slides.rows}
    listed = (cells[in_patients] for _, cells in patients.rows)
    if idle := [name for name in listed if name and same_text(name) not in with_slides]:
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
