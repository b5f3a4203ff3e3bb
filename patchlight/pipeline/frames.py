"""A result's tables as DataFrames, in which no id or class has been taken for a number."""

from pathlib import Path

import pandas as pd

from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import CLINICAL, IMAGE
from patchlight.store.records import read_own_table, unescaped
from patchlight.store.result import open_result
from patchlight.tasks.catalog import task_of

_BOOLEANS = {"True": True, "False": False}


class NoTableError(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr` and inspectors skip a missing table."""


def read_frame(root: Path, name: str) -> pd.DataFrame:
    """Read one of an output folder's tables, such as "predictions"."""
    folder = OutputFolder(root)
    if not folder.table(name).is_file():
        raise NoTableError(f"{root} has no {name}.csv. That comes from train, run or predict.")
    frame = pd.DataFrame(read_own_table(folder.table(name)), dtype=object).rename(columns=unescaped)
    texts = _text_columns(folder)
    columns = {column: _typed(cells, is_text=column in texts) for column, cells in frame.items()}
    return pd.DataFrame(columns)


def _text_columns(folder: OutputFolder) -> set[str]:
    """The ids, and whatever the task gives as text, such as a class that is called 01."""
    texts = {"slide", "patient", "fold"}
    result = open_result(folder)
    if result.model:
        display = task_of(result.model).display
        for one in result.predictions().values():
            cells = display.cells(one.of_slide) | display.label_cells(one.label)
            texts |= {column for column, cell in cells.items() if isinstance(cell, str)}
    return texts | {f"{model}_{column}" for model in (IMAGE, CLINICAL) for column in texts}


def _typed(cells: pd.Series, is_text: bool) -> pd.Series:
    """A column as booleans or numbers if all its cells are such. Empty cells become missing."""
    known = cells.where(cells != "")
    if is_text:
        return known.infer_objects()
    if known.notna().any() and known.dropna().isin(_BOOLEANS).all():
        return known.map(_BOOLEANS).astype("boolean" if known.hasnans else bool)
    numbers = pd.to_numeric(known, errors="coerce")
    if numbers.count() == known.count():
        return numbers
    return known.infer_objects()
