"""Our own CSV tables, in which no cell is one that a spreadsheet would run as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from patchlight.atomic import write_text

# A number, or a bare sign, is harmless.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escaped, columns))
    writer.writerows([_escaped(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def write_rows(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write a table whose columns are its rows' keys."""
    write_table(path, list(dict.fromkeys(column for row in rows for column in row)), rows)


def read_own_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = csv.DictReader(file, restval="")
        return [{column: unescaped(str(cell)) for column, cell in row.items()} for row in rows]


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escaped(value: object) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)
