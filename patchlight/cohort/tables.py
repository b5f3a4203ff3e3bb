"""Users' tables. Every cell is text: `007`, `7` and `1E5` are three different ids."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, Protocol

from python_calamine import CalamineError, CalamineWorkbook

from patchlight.errors import InputError
from patchlight.store.records import unescaped
from patchlight.text import decode, listing, read_bytes, same_id

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
LARGEST_TABLE_BYTES = 100_000_000
LARGEST_UNPACKED_BYTES = 500_000_000
MOST_CELLS = 20_000_000
HEADER_WITHIN_ROWS = 50
# So many columns with no name may follow the header and still hold notes.
SPARE_COLUMNS = 30
_DELIMITERS = ",;\t|"
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FILLED_CELL = re.compile(rb'[<:]c r="([A-Z]{1,3})(\d{1,9})"[^>]*(?<!/)>')
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\x1a\0"))


class DataFrame(Protocol):
    """A pandas DataFrame, without the wait for importing pandas."""

    index: Any
    to_csv: Any


TableSource = Path | DataFrame
NumberedRows = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Table:
    """A header and its rows, each with its number in the file and a cell for every column."""

    source: str
    columns: list[str]
    rows: NumberedRows

    def find(self, names: Sequence[str]) -> int | None:
        """The column under the first of these names that is there, in any letter case."""
        for name in names:
            places = [i for i, column in enumerate(self.columns) if column == name]
            places = places or [
                i for i, column in enumerate(self.columns) if key(column) == key(name)
            ]
            if len(places) > 1:
                raise InputError(f"{self.source} has two columns called '{name}'. Rename one.")
            if places:
                return places[0]
        return None

    def named(self, *names: str) -> str | None:
        """The same column's name, as the table spells it."""
        return None if (place := self.find(names)) is None else self.columns[place]

    def column(self, place: int) -> list[str]:
        return [cells[place] for _, cells in self.rows]

    def cells(self, name: str) -> list[str]:
        return self.column(self.columns.index(name))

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
    path: TableSource,
    id_names: Collection[str],
    *,
    wanted: Collection[str] = (),
    sheet: str | None = None,
) -> Table:
    """Read CSV, TSV or a workbook. The header is the row that names one of `id_names`.

    Of several sheets with such a header, the one that also has a `wanted` column is read.
    """
    ids = {key(name) for name in id_names}
    if not isinstance(path, Path):
        header, *rows = _filled(csv.reader(io.StringIO(frame_text(path)))) or [(1, [])]
        return _rectangular(Table("The DataFrame", header[1], rows), ids)
    data = read_bytes(path, LARGEST_TABLE_BYTES)
    if data.startswith(_WORKBOOK_STARTS):
        sheets = _workbook_sheets(path, data, sheet)
    else:
        sheets = {str(path): _text_sheet(path, decode(data, path), ids)}
    tables = [_under_header(source, rows, ids) for source, rows in sheets.items() if rows]
    if not tables:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    for names in (ids, {key(name) for name in wanted}):
        tables = [table for table in tables if names & set(map(key, table.columns))] or tables
    if len(tables) > 1:
        raise InputError(
            f"Several sheets could be meant: {listing(table.source for table in tables)}. "
            "Choose one with --sheet."
        )
    return _rectangular(tables[0], ids)


def allowed_values(
    table: Table, conditions: Iterable[str], may_lack: Callable[[str], bool] = lambda _: False
) -> dict[int, set[str]]:
    """The values that --where allows, by their column's place. One that no row has is refused."""
    allowed: dict[int, set[str]] = {}
    for column, _, value in (condition.partition("=") for condition in conditions):
        place = table.require([column.strip()], "--where COLUMN=VALUE")
        allowed.setdefault(place, set()).add(same_id(value))
        if same_id(value) not in map(same_id, table.column(place)) and not may_lack(column):
            raise InputError(
                f"No row of {table.source} has {column}={value}. Check --where; the column holds "
                f"{listing(sorted(set(table.column(place)) - {''}), 20)}."
            )
    return allowed


def frame_text(frame: DataFrame) -> str:
    """A DataFrame as CSV, with its index if that has a name."""
    return frame.to_csv(index=any(frame.index.names), lineterminator="\n")


def _filled(rows: Iterable[Sequence[object]]) -> NumberedRows:
    """The rows that are not empty, without the empty cells that Excel leaves after a wide range."""
    filled = []
    for number, row in enumerate(rows, 1):
        cells = [_clean(cell) for cell in _trimmed(row)]
        if any(cells):
            filled.append((number, cells + [""] * min(len(row) - len(cells), SPARE_COLUMNS)))
    return filled


def _trimmed(row: Sequence[object]) -> Sequence[object]:
    end = len(row)
    while end and row[end - 1] == "":
        end -= 1
    return row[:end]


def _clean(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = unicodedata.normalize("NFC", str(cell)).translate(_INVISIBLE).strip()
    kept_as_text = re.fullmatch(r'="([^"]*)"', text)
    return kept_as_text[1] if kept_as_text else unescaped(text)


def _text_sheet(path: Path, text: str, ids: set[str]) -> NumberedRows:
    top = [_clean(line).replace('"', "") for line in text.splitlines()[:HEADER_WITHIN_ROWS]]
    delimiter = max(
        _DELIMITERS, key=lambda mark: max(_likeness(line.split(mark), ids) for line in [*top, ""])
    )
    try:
        # An open quotation swallows all that follows, so see whether one more line survives.
        lines = io.StringIO(text + "\nend", newline="")
        rows = _filled(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is no table ({error}). Save it as CSV or Excel.") from error
    if rows.pop()[1] != ["end"]:
        raise InputError(
            f"{path} has a quotation mark that is never closed, so its last rows run together. "
            "Remove or close it."
        )
    return rows


def _workbook_sheets(path: Path, data: bytes, sheet: str | None) -> dict[str, NumberedRows]:
    try:
        if data.startswith(b"PK"):
            _check_workbook_size(path, zipfile.ZipFile(io.BytesIO(data)))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            f"{path}, sheet '{name}'": _filled(workbook.get_sheet_by_name(name).to_python(False))
            for name in workbook.sheet_names
            if sheet is None or key(name) == key(sheet)
        }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again, with no password."
        ) from error
    if not sheets:
        raise InputError(f"{path} has no sheet '{sheet}'. It has {listing(workbook.sheet_names)}.")
    return sheets


def _check_workbook_size(path: Path, archive: zipfile.ZipFile) -> None:
    if (size := sum(member.file_size for member in archive.infolist())) > LARGEST_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 1e6:.0f} MB; the limit is "
            f"{LARGEST_UNPACKED_BYTES / 1e6:.0f}. Save only the columns that are needed."
        )
    # A sheet is read as a full rectangle, so one stray cell far away would take gigabytes.
    for name in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
        column, row = b"A", 1
        for cell in _FILLED_CELL.finditer(archive.read(name)):
            column, row = max(column, cell[1], key=_column_number), max(row, int(cell[2]))
        if row * _column_number(column) > MOST_CELLS:
            raise InputError(
                f"{path} has a sheet that reaches to {column.decode()}{row}; the limit is "
                f"{MOST_CELLS:,} cells. Delete stray cells, or save the sheet as CSV."
            )


@cache
def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**place for place, letter in enumerate(letters[::-1]))


def _likeness(cells: list[str], ids: set[str]) -> tuple[bool, int]:
    """How like the header a row is. A title may name a column too, but has fewer cells filled."""
    names = [key(cell) for cell in cells if cell]
    return bool(ids & set(names)), len(names)


def _under_header(source: str, rows: NumberedRows, ids: set[str]) -> Table:
    header = max(rows[:HEADER_WITHIN_ROWS], key=lambda row: _likeness(row[1], ids))
    return Table(source, header[1], rows[rows.index(header) + 1 :])


def _rectangular(table: Table, ids: set[str]) -> Table:
    width = len(table.columns)
    if width * len(table.rows) > MOST_CELLS:
        raise InputError(
            f"{table.source} has {width:,} columns and {len(table.rows):,} rows; the limit is "
            f"{MOST_CELLS:,} cells. Save only the columns that are needed."
        )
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


_IN_DIGITS = product("/.-", ("%d %m", "%m %d"), ("%Y", "%y"))
_WITH_NAMES = product(("-", " ", "", "/"), ("%d %b", "%d %B"), ("%Y", "%y"))
_FORMS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%y-%m-%d"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *(f"{order} {year}".replace(" ", mark) for mark, order, year in (*_IN_DIGITS, *_WITH_NAMES)),
)
_TIME_OF_DAY = re.compile(r"[T :]\d\d?:\d\d.*")
# Databases write these years where they have no date.
_EARLIEST, _LATEST = date(1901, 1, 1), date(2100, 1, 1)


def date_readings(columns: Sequence[Collection[str]]) -> list[list[dict[str, date]]]:
    """For each column, the different ways to read the most of its values. One is a clear reading.

    A column that shows which number is the day settles that for the others in the same form.
    """
    best = []
    for values in columns:
        read = {form: _dates(values, form) for form in _FORMS}
        most = max(map(len, read.values()))
        best.append({form: dates for form, dates in read.items() if len(dates) == most})
    shared = set.intersection(*map(set, best))
    readings = ([read[form] for form in read if form in shared or not shared] for read in best)
    return [[one for i, one in enumerate(each) if one not in each[:i]] for each in readings]


def _dates(values: Collection[str], form: str) -> dict[str, date]:
    dates = {}
    for value in values:
        text = _TIME_OF_DAY.sub("", value)
        with suppress(ValueError):
            day = datetime.strptime(text, form).date()
            if _EARLIEST <= day < _LATEST and (not text.isdigit() or len(text) == 8):
                dates[value] = day
    return dates
