"""CLAM's split files: three ragged columns of slide ids, called train, val and test."""

import re
from collections.abc import Collection
from pathlib import Path

from patchlight.cohort.discovery import slide_named
from patchlight.cohort.tables import read_table
from patchlight.errors import InputError

PARTS = ("train", "val", "test")


def read_split_files(path: Path, slides: Collection[str] = ()) -> dict[str, list[list[str]]]:
    """For each split, by its number, the slides of its three parts."""
    if not path.is_dir():
        return {"0": _read_parts(path, slides)}
    named = ((re.fullmatch(r"splits_(\d+)\.csv", file.name), file) for file in path.iterdir())
    files = sorted((int(match[1]), file) for match, file in named if match)
    if not files:
        raise InputError(f"{path} has no splits_0.csv. Give the folder of CLAM's split files.")
    return {str(number): _read_parts(file, slides) for number, file in files}


def _read_parts(path: Path, slides: Collection[str]) -> list[list[str]]:
    table = read_table(path, PARTS)
    columns = [table.find([name]) for name in PARTS]
    if columns[0] is None or columns[2] is None:
        raise InputError(f"{path} needs the columns train and test, as in CLAM's splits_0.csv.")
    parts = [
        [] if i is None else [cells[i] for _, cells in table.rows if cells[i]] for i in columns
    ]
    if set(parts[0]) <= {"True", "False"}:
        raise InputError(f"{path} lists no slides under 'train'. Give splits_0.csv and the like.")
    return [[slide_named(cell, slides) for cell in part] for part in parts]
