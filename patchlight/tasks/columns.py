"""Reading a task's columns, with errors that name the rows."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from patchlight.cohort.cells import number
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import LabelRow, Labels
from patchlight.errors import InputError
from patchlight.text import listing


def cells_by_slide(labels: Labels, slides: Collection[str], place: int = 0) -> dict[str, str]:
    """One of the target columns, for the labelled slides that have a value in it."""
    rows = labels.labelled(slides)
    if not rows:
        raise InputError(
            f"No usable slide has a value in {listing(labels.columns)}. Check --target."
        )
    return {slide: cell for slide, row in rows.items() if (cell := row.cells[place]) is not None}


def refuse_cells(labels: Labels, place: int, slides: Iterable[str], problem: str) -> None:
    """If there are any such slides, refuse their cells in a column."""
    rows = sorted({(labels.rows[s].number, labels.rows[s].cells[place]) for s in slides})
    if rows:
        shown = listing(f"row {number} has '{cell}'" for number, cell in rows)
        raise InputError(f"{labels.source}, column '{labels.columns[place]}': {shown}. {problem}")


def numbers_by_slide(labels: Labels, slides: Collection[str]) -> dict[str, float]:
    """The target column as numbers, with decimal points or commas."""
    cells = cells_by_slide(labels, slides)
    numbers = {slide: value for slide, cell in cells.items() if (value := number(cell)) is not None}
    refuse_cells(
        labels, 0, cells.keys() - numbers.keys(),
        "Those are no numbers. Write a number, leave the cell empty, or map them with --classes.",
    )  # fmt: skip
    marked = [slide for slide, cell in cells.items() if re.search(r"[.,]", cell)]
    whole = [abs(numbers[slide]) for slide in cells.keys() - set(marked)]
    if 100 <= max(whole, default=0) < 1000 and all(
        re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", cells[s]) for s in marked
    ):
        problem = "The mark may part thousands or decimals. Save the column with neither."
        refuse_cells(labels, 0, marked, problem)
    return numbers


def with_labels(
    labels: Labels, truth: Mapping[str, str], slides: Collection[str]
) -> dict[str, LabelRow]:
    """The slides' rows, with their labels as the task spells them."""
    return {s: replace(row, label=truth[s]) for s, row in labels.labelled(slides).items()}


def pooled_strata(
    rows: dict[str, LabelRow], stratum_of: dict[str, str], order: Sequence[str], folds: int
) -> Cohort:
    """A cohort in which a stratum too small for the folds joins its neighbour in `order`."""
    cohort = Cohort(
        rows, tuple(name for name in order if name in stratum_of.values()), stratum_of, "group"
    )
    sizes = cohort.patient_counts()
    smallest = min(cohort.strata, key=sizes.__getitem__)
    if len(cohort.strata) == 1 or sizes[smallest] >= max(folds, 4):
        return cohort
    place = cohort.strata.index(smallest)
    pair = cohort.strata[max(place - 1, 0) :][:2]
    names = dict.fromkeys(pair, " or ".join(pair))
    order = list(dict.fromkeys(names.get(name, name) for name in cohort.strata))
    return pooled_strata(
        rows, {s: names.get(name, name) for s, name in stratum_of.items()}, order, folds
    )
