"""Tables in and out. Every cell is text: `007`, `7` and `1E5` are three different ids."""

import csv
import datetime
import io
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from patchlight.atomic import write_text
from patchlight.decoding import decode
from patchlight.errors import InputError
from patchlight.pipeline.text import listing, read_bytes

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
LARGEST_TABLE_BYTES = 100_000_000
LARGEST_UNPACKED_BYTES = 500_000_000
MOST_CELLS = 20_000_000
HEADER_WITHIN_ROWS = 50
_DELIMITERS = ",;\t|"
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# What a spreadsheet would run as a formula. A number, or a bare sign, is harmless.
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]*$))")
_FILLED_CELL = re.compile(rb'[<:]c r="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>')
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\x1a\0"))

NumberedRows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """`rows` pairs each row's number in the file with its cells, one for each column."""

    source: str
    columns: list[str]
    rows: NumberedRows

    def find(self, names: Sequence[str]) -> int | None:
        """The column under the first of these names that is there, in any letter case."""
        for name in names:
            found = [i for i, column in enumerate(self.columns) if column == name]
            found = found or [i for i, one in enumerate(self.columns) if key(one) == key(name)]
            if len(found) > 1:
                raise InputError(f"{self.source} has two columns called '{name}'. Rename one.")
            if found:
                return found[0]
        return None

    def records(self) -> list[dict[str, str]]:
        return [dict(zip(self.columns, cells, strict=True)) for _, cells in self.rows]

    def require(self, names: Sequence[str], option: str) -> int:
        column = self.find(names)
        if column is None:
            raise InputError(
                f"{self.source} has no column called {' or '.join(map(repr, names))}. "
                f"It has {listing(filter(None, self.columns), 20)}. Name the one with {option}."
            )
        return column


def key(name: str) -> str:
    """A column's name without its letter case and word breaks."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_table(
    path: Path, id_names: Collection[str], *, wanted: Collection[str] = (), sheet: str | None = None
) -> Table:
    """Read CSV, TSV or a workbook. The header is the row that names one of `id_names`.

    Of several sheets with such a header, the one that also has a `wanted` column is read.
    """
    data = read_bytes(path, LARGEST_TABLE_BYTES)
    ids = {key(name) for name in id_names}
    if data.startswith(_WORKBOOK_STARTS):
        sheets = _workbook_rows(path, data, sheet)
    else:
        sheets = {str(path): _text_rows(path, decode(data), ids)}
    tables = [_under_header(source, rows, ids) for source, rows in sheets.items() if rows]
    if not tables:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    for names in (ids, {key(name) for name in wanted}):
        tables = [one for one in tables if names & set(map(key, one.columns))] or tables
    if len(tables) > 1:
        raise InputError(
            f"Several sheets could be meant: {listing(one.source for one in tables)}. "
            "Choose one with --sheet."
        )
    return _rectangular(tables[0], ids)


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_written_cell, columns))
    writer.writerows([_written_cell(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())


def _written_cell(value: object) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return "" if value is None else f"{value:.8g}" if isinstance(value, float) else str(value)


def _clean(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    elif isinstance(cell, datetime.date):
        cell = cell.isoformat()
    text = unicodedata.normalize("NFC", str(cell)).translate(_INVISIBLE).strip()
    if kept_as_text := re.fullmatch(r'="([^"]*)"', text):
        return kept_as_text[1]
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def _text_rows(path: Path, text: str, ids: set[str]) -> NumberedRows:
    def header_quality(delimiter: str) -> tuple[bool, int]:
        lines = islice(io.StringIO(text, newline=None), HEADER_WITHIN_ROWS)
        rows = [[key(_clean(cell).strip('"')) for cell in line.split(delimiter)] for line in lines]
        return max(((bool(ids & set(row)), len(row)) for row in rows), default=(False, 0))

    delimiter = max(_DELIMITERS, key=header_quality)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [_clean(cell) for cell in row]) for row in reader]
    except csv.Error as error:
        raise InputError(
            f"{path} cannot be read as a table near line {reader.line_num} ({error}). "
            "Save it as CSV or Excel."
        ) from error
    if rows and _has_open_quote(text, delimiter):
        raise InputError(
            f"{path} has a quotation mark that is never closed, so its last rows run together. "
            "Remove or close it."
        )
    return [(number, row) for number, row in rows if any(row)]


def _has_open_quote(text: str, delimiter: str) -> bool:
    """An open quotation swallows all that follows, so see whether one more line survives."""
    lines = io.StringIO(text + "\nend", newline="")
    *_, last = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    return last != ["end"]


def _workbook_rows(path: Path, data: bytes, sheet: str | None) -> dict[str, NumberedRows]:
    try:
        _check_unpacked_size(path, data)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [name for name in workbook.sheet_names if sheet is None or key(name) == key(sheet)]
        cells = {n: workbook.get_sheet_by_name(n).to_python(skip_empty_area=False) for n in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again, with no password."
        ) from error
    if not names:
        raise InputError(f"{path} has no sheet '{sheet}'. It has {listing(workbook.sheet_names)}.")
    return {
        f"{path}, sheet '{name}'": [
            (number, cleaned)
            for number, row in enumerate(rows, 1)
            if any(cleaned := [_clean(cell) for cell in row])
        ]
        for name, rows in cells.items()
    }


def _check_unpacked_size(path: Path, data: bytes) -> None:
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        size = sum(member.file_size for member in archive.infolist())
        if size > LARGEST_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to {size / 1e6:.0f} MB; the limit is "
                f"{LARGEST_UNPACKED_BYTES / 1e6:.0f}. Save only the columns that are needed."
            )
        for name in archive.namelist():
            if name.startswith("xl/worksheets/"):
                _check_extent(path, archive.read(name))


def _check_extent(path: Path, sheet_xml: bytes) -> None:
    """A sheet is read as a full rectangle, so one stray cell far away would take gigabytes."""
    column, row = b"A", 1
    for cell in _FILLED_CELL.finditer(sheet_xml):
        column, row = (
            max(column, cell[1], key=lambda name: (len(name), name)),
            max(row, int(cell[2])),
        )
    if (
        row * sum((letter - 64) * 26**place for place, letter in enumerate(column[::-1]))
        > MOST_CELLS
    ):
        raise InputError(
            f"{path} has a sheet that reaches to {column.decode()}{row}; the limit is "
            f"{MOST_CELLS:,} cells. Delete stray cells, or save the sheet as CSV."
        )


def _under_header(source: str, rows: NumberedRows, ids: set[str]) -> Table:
    """A title may mention a column's name too, but the header has more cells filled."""

    def quality(index: int) -> tuple[bool, int]:
        cells = [key(cell) for cell in rows[index][1] if cell]
        return bool(ids & set(cells)), len(cells)

    header = max(range(min(len(rows), HEADER_WITHIN_ROWS)), key=quality)
    return Table(source, rows[header][1], rows[header + 1 :])


def _rectangular(table: Table, ids: set[str]) -> Table:
    width = len(table.columns)
    has_header = bool(ids & set(map(key, table.columns)))
    rows = []
    for number, cells in table.rows:
        if has_header and any(cells[width:]):
            raise InputError(
                f"{table.source}, row {number} has more cells than the header, so they may be "
                "shifted. Put quotation marks around any cell that holds the separator."
            )
        if cells != table.columns:  # Joined files repeat their header.
            rows.append((number, cells[:width] + [""] * (width - len(cells))))
    return Table(table.source, table.columns, rows)
