"""Versioned JSON records, their digests, and CSV tables that are safe to open in a spreadsheet."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from patchlight.atomic import write_text
from patchlight.concurrency import map_files
from patchlight.errors import InputError
from patchlight.file_index import read_once

# A cell that a spreadsheet would run as a formula. A number, or a bare sign, is harmless.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")


class Record(BaseModel):
    """A value that is stored as JSON."""

    # A command uses few of the records, so each is compiled at its first use.
    model_config = ConfigDict(frozen=True, populate_by_name=True, defer_build=True)

    def save(self, path: Path) -> None:
        write_text(path, self.as_text())

    def as_text(self) -> str:
        return self.model_dump_json(indent=1, by_alias=True) + "\n"


AnyRecord = TypeVar("AnyRecord", bound=Record)


def check_version(path: Path | str, version: object, newest: int) -> None:
    """Refuse a file from a later patchlight. Unlike a damaged one, it must not be made again."""
    if not str(version).isdigit() or int(str(version)) > newest:
        raise InputError(
            f"{path} has format version {version}, and this patchlight reads up to {newest}. "
            "Upgrade patchlight."
        )


def parse_record(kind: type[AnyRecord], text: str | bytes, path: Path | str) -> AnyRecord:
    """The record in a JSON text. `path` is named if its format is too new."""
    values = dict(json.loads(text))
    check_version(path, values["format_version"], _newest_version(kind))
    return kind.model_validate(values)


@cache
def _newest_version(kind: type[Record]) -> int:
    return kind.model_fields["format_version"].default


def load_record(kind: type[AnyRecord], path: Path | str) -> AnyRecord | None:
    """The record in a file, or None if it is missing or damaged and so has to be made."""

    def read() -> AnyRecord:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return parse_record(kind, file.read(), path)

    try:
        return read_once(path, kind, read)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def load_records(kind: type[AnyRecord], folder: Path) -> list[AnyRecord]:
    """The intact records among a folder's JSON files."""
    # Paths stay text here: for thousands of files, a Path costs more than a look at the file.
    paths = [f"{folder}{os.sep}{name}" for name in visible_names(folder, ".json")]
    records = map_files(partial(load_record, kind), paths)
    return [record for record in records if record is not None]


def visible_names(folder: Path, suffix: str = "") -> list[str]:
    """The sorted names in a folder that may be missing, without those of files being written."""
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if name.endswith(suffix) and not name.startswith("."))


def digest(*values: Any) -> str:
    """A short id for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write a CSV file, with an apostrophe before any text that looks like a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escaped, columns))
    for row in rows:
        writer.writerow([_escaped(row.get(column)) for column in columns])
    write_text(path, text.getvalue())


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write a table whose columns are its rows' keys."""
    columns = dict.fromkeys(column for row in rows for column in row)
    write_table(path, list(columns), rows)


def read_own_table(path: Path) -> list[dict[str, str]]:
    """The rows of a file from `write_table`, as text."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file, restval="")
        return [{column: unescaped(str(cell)) for column, cell in row.items()} for row in rows]


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escaped(value: object) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.8g}"
    return str(value)
