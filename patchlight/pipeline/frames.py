"""A result's tables as DataFrames, in which no id or class has been taken for a number."""

from pathlib import Path

import pandas as pd

from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import CLINICAL, IMAGE
from patchlight.store.records import read_own_table, unescaped
from patchlight.store.result import read_result, stored_predictions
from patchlight.tasks.catalog import task_of

_FLAGS = {"True": True, "False": False}


class NoTableError(InputError, AttributeError):
    """Also an AttributeError, so that `hasattr` and inspectors pass over a missing table."""


def read_frame(root: Path, name: str) -> pd.DataFrame:
    folder = OutputFolder(root)
    if not folder.table(name).is_file():
        raise NoTableError(f"{root} has no {name}.csv. That comes from train, run or predict.")
    frame, texts = (
        pd.DataFrame(read_own_table(folder.table(name)), dtype=object),
        _text_columns(folder),
    )
    frame = frame.rename(columns=unescaped)
    return pd.DataFrame({column: _typed(cells, column in texts) for column, cells in frame.items()})


def _text_columns(folder: OutputFolder) -> set[str]:
    """The ids, and whatever the task gives as text, such as a class that is called 01."""
    texts = {"slide", "patient", "fold"}
    if (result := read_result(folder)) and result.model:
        display = task_of(result.model).display
        for one in stored_predictions(folder).values():
            cells = display.cells(one.of_slide) | display.label_cells(one.label)
            texts |= {column for column, cell in cells.items() if isinstance(cell, str)}
    return texts | {f"{model}_{column}" for model in (IMAGE, CLINICAL) for column in texts}


def _typed(cells: pd.Series, is_text: bool) -> pd.Series:
    known = cells.where(cells != "")
    if not is_text:
        if known.notna().any() and known.dropna().isin(_FLAGS).all():
            return known.map(_FLAGS).astype("boolean" if known.hasnans else bool)
        if (numbers := pd.to_numeric(known, errors="coerce")).count() == known.count():
            return numbers
    return known.infer_objects()
