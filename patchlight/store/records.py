"""Versioned JSON records, their digests, and CSV tables that are safe to open in a spreadsheet."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

from patchlight.atomic import write_text
from patchlight.errors import InputError

# A cell that a spreadsheet would run as a formula. A number, or a bare sign, is harmless.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")


class Record(BaseModel):
    """A value that is stored as JSON."""

    model_config = ConfigDict(frozen=True, populate_by_name=True)

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1, by_alias=True) + "\n")


AnyRecord = TypeVar("AnyRecord", bound=Record)


def check_version(path: Path, version: object, newest: int) -> None:
    """Refuse a file from a later patchlight. Unlike a damaged one, it must not be made again."""
    if not str(version).isdigit() or int(str(version)) > newest:
        raise InputError(
            f"{path} has format version {version}, and this patchlight reads up to {newest}. "
            "Upgrade patchlight."
        )


def parse_record(kind: type[AnyRecord], text: str | bytes, path: Path) -> AnyRecord:
    """The record in a JSON text. `path` is named if its format is too new."""
    values = dict(json.loads(text))
    check_version(path, values["format_version"], kind.model_fields["format_version"].default)
    return kind.model_validate(values)


def load_record(kind: type[AnyRecord], path: Path) -> AnyRecord | None:
    """The record in a file, or None if it is missing or damaged and so has to be made."""
    try:
        return parse_record(kind, path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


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
