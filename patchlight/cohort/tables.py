"""Reading a user's CSV file, workbook or DataFrame into a header and rows of text.

Every cell stays text: `007`, `7` and `1E5` are three different ids.
"""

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
from typing import Any, NamedTuple, Protocol

from python_calamine import CalamineError, CalamineWorkbook

from patchlight.errors import InputError
from patchlight.store.records import unescaped
from patchlight.text import decode, listing, read_bytes, same_id

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
LARGEST_TABLE_BYTES = 100_000_000
LARGEST_UNPACKED_BYTES = 500_000_000
MOST_CELLS = 20_000_000
HEADER_WITHIN_ROWS = 50
# This many columns with no name may follow the header and still hold notes.
SPARE_COLUMNS = 30

_DELIMITERS = ",;\t|"
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_FILLED_CELL = re.compile(rb'[<:]c r="(?P<column>[A-Z]{1,3})(?P<row>\d{1,9})"[^>]*(?<!/)>')
_WITHOUT_INVISIBLE = str.maketrans("", "", "\u200b\u200e\u200f\u2060\ufeff\x1a\0")

_DATES_IN_DIGITS = product("/.-", ("%d %m", "%m %d"), ("%Y", "%y"))
_DATES_WITH_MONTH_NAMES = product(("-", " ", "", "/"), ("%d %b", "%d %B"), ("%Y", "%y"))
_DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y%m%d",
    "%y-%m-%d",
    "%b %d, %Y",
    "%B %d, %Y",
    "%b %d %Y",
    "%B %d %Y",
] + [
    f"{day_and_month} {year}".replace(" ", separator)
    for separator, day_and_month, year in (*_DATES_IN_DIGITS, *_DATES_WITH_MONTH_NAMES)
]
_TIME_OF_DAY = re.compile(r"[T :]\d\d?:\d\d.*")
# Databases write years outside this range where they have no date.
_EARLIEST_DATE = date(1901, 1, 1)
_LATEST_DATE = date(2100, 1, 1)


class DataFrame(Protocol):
    """A pandas DataFrame, without the wait for importing pandas."""

    index: Any
    to_csv: Any


TableSource = Path | DataFrame


class Row(NamedTuple):
    """A row's cells, and its number in the file, counted from 1."""

    number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A header and its rows, each with a cell for every column.

    Attributes:
        source: The name of the table in messages.
        notes: What the user should know of how the rows were joined or filled.
    """

    source: str
    columns: list[str]
    rows: list[Row]
    notes: tuple[str, ...] = ()

    def find(self, names: Sequence[str]) -> int | None:
        """The index of the first of these columns that exists. An exact spelling is preferred."""
        for name in names:
            places = [i for i, column in enumerate(self.columns) if column == name]
            if not places:
                places = [i for i, column in enumerate(self.columns) if key(column) == key(name)]
            if len(places) > 1:
                raise InputError(f"{self.source} has two columns called '{name}'. Rename one.")
            if places:
                return places[0]
        return None

    def require(self, names: Sequence[str], option: str) -> int:
        """As `find`, but a table without the column is refused with a hint at the `option`."""
        place = self.find(names)
        if place is None:
            raise InputError(
                f"{self.source} has no column called {' or '.join(map(repr, names))}. "
                f"It has {self.column_listing}. Name the one with {option}."
            )
        return place

    def named(self, *names: str) -> str | None:
        """The first of these columns that exists, as the table spells it."""
        place = self.find(names)
        return None if place is None else self.columns[place]

    def column(self, place: int) -> list[str]:
        return [row.cells[place] for row in self.rows]

    def cells(self, name: str) -> list[str]:
        return self.column(self.columns.index(name))

    @property
    def column_listing(self) -> str:
        return listing([name for name in self.columns if name], 20)


def column_in_words(name: str) -> str:
    """A column's name for a sentence. A table with no header has only numbers for names."""
    return f"column {name}" if name.isdecimal() else name


def key(name: str) -> str:
    """A column's name without its letter case and word breaks."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def read_table(
    path: TableSource,
    id_names: Collection[str],
    *,
    wanted: Collection[str] = (),
    sheet: str | None = None,
    has_header: bool = True,
) -> Table:
    """Read CSV, TSV, a workbook or a DataFrame. The header is the row with one of `id_names`.

    Of several sheets with such a header, the one that also has a `wanted` column is read. Without a
    header, the columns are called 1, 2 and so on.
    """
    id_keys = {key(name) for name in id_names}
    tables = [
        _under_header(source, rows, id_keys) if has_header else _numbered(source, rows)
        for source, rows in _sheets(path, id_keys, sheet).items()
        if rows
    ]
    if not tables:
        raise InputError(f"{path} is empty. Check that it is the right file.")
    tables = _preferring(tables, id_keys)
    tables = _preferring(tables, {key(name) for name in wanted})
    if len(tables) > 1:
        raise InputError(
            f"Several sheets could be meant: {listing(table.source for table in tables)}. "
            "Choose one with --sheet."
        )
    return _rectangular(tables[0], id_keys)


def frame_text(frame: DataFrame) -> str:
    """A DataFrame as CSV, with its index if that has a name."""
    return frame.to_csv(index=any(frame.index.names), lineterminator="\n")


def _sheets(path: TableSource, id_keys: set[str], sheet: str | None) -> dict[str, list[Row]]:
    """The rows of each sheet, by its name in messages. Only a workbook has several."""
    if not isinstance(path, Path):
        return {"The DataFrame": _filled_rows(csv.reader(io.StringIO(frame_text(path))))}
    data = read_bytes(path, LARGEST_TABLE_BYTES)
    if data.startswith(_WORKBOOK_STARTS):
        return _workbook_sheets(path, data, sheet)
    return {str(path): _text_rows(path, decode(data), id_keys)}


def _text_rows(path: Path, text: str, id_keys: set[str]) -> list[Row]:
    delimiter = _find_delimiter(text, id_keys)
    try:
        # An open quotation swallows all that follows, so see whether one more line survives.
        lines = io.StringIO(text + "\nend", newline="")
        rows = _filled_rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{path} is no table ({error}). Save it as CSV or Excel.") from error
    if rows[-1].cells != ["end"]:
        raise InputError(
            f"{path} has a quotation mark that is never closed, so its last rows run together. "
            "Remove or close it."
        )
    return rows[:-1]


def _find_delimiter(text: str, id_keys: set[str]) -> str:
    """The delimiter that splits one of the first lines into the best header."""
    top = [_clean(line).replace('"', "") for line in text.splitlines()[:HEADER_WITHIN_ROWS]]

    def best_score(delimiter: str) -> tuple[bool, int]:
        scores = [_header_score(line.split(delimiter), id_keys) for line in top]
        return max(scores, default=(False, 0))

    return max(_DELIMITERS, key=best_score)


def _workbook_sheets(path: Path, data: bytes, sheet: str | None) -> dict[str, list[Row]]:
    """The rows of every sheet, or of the one that is asked for, by its name in messages."""
    sheets = {}
    try:
        if data.startswith(b"PK"):
            _check_workbook_size(path, zipfile.ZipFile(io.BytesIO(data)))
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        for name in workbook.sheet_names:
            if sheet is None or key(name) == key(sheet):
                cells = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
                sheets[f"{path}, sheet '{name}'"] = _filled_rows(cells)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook ({error}). Save it again, with no password."
        ) from error
    if not sheets:
        raise InputError(f"{path} has no sheet '{sheet}'. It has {listing(workbook.sheet_names)}.")
    return sheets


def _check_workbook_size(path: Path, archive: zipfile.ZipFile) -> None:
    size = sum(member.file_size for member in archive.infolist())
    if size > LARGEST_UNPACKED_BYTES:
        raise InputError(
            f"{path} unpacks to {size / 1e6:.0f} MB; the limit is "
            f"{LARGEST_UNPACKED_BYTES / 1e6:.0f}. Save only the columns that are needed."
        )
    # A sheet is read as a full rectangle, so one stray cell far away would take gigabytes.
    for name in archive.namelist():
        if not name.startswith("xl/worksheets/"):
            continue
        last_column = b"A"
        last_row = 1
        for cell in _FILLED_CELL.finditer(archive.read(name)):
            last_column = max(last_column, cell["column"], key=_column_number)
            last_row = max(last_row, int(cell["row"]))
        if last_row * _column_number(last_column) > MOST_CELLS:
            raise InputError(
                f"{path} has a sheet that reaches to {last_column.decode()}{last_row}; the limit "
                f"is {MOST_CELLS:,} cells. Delete stray cells, or save the sheet as CSV."
            )


@cache
def _column_number(letters: bytes) -> int:
    """1 for column A, and 27 for AA."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _filled_rows(rows: Iterable[Sequence[object]]) -> list[Row]:
    """The rows that are not empty, without the empty cells that Excel leaves after a wide range."""
    filled = []
    for number, row in enumerate(rows, 1):
        end = len(row)
        while end and row[end - 1] == "":
            end -= 1
        cells = [_clean(cell) for cell in row[:end]]
        if any(cells):
            spare = min(len(row) - end, SPARE_COLUMNS)
            filled.append(Row(number, cells + [""] * spare))
    return filled


def _clean(cell: object) -> str:
    """A cell as text, without invisible characters or the escapes that spreadsheets need."""
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = unicodedata.normalize("NFC", str(cell)).translate(_WITHOUT_INVISIBLE).strip()
    kept_as_text = re.fullmatch(r'="([^"]*)"', text)
    return kept_as_text[1] if kept_as_text else unescaped(text)


def _header_score(cells: list[str], id_keys: set[str]) -> tuple[bool, int]:
    """A sort key for how much a row looks like the header.

    The header names an id column. A title may do so too, but has fewer cells filled.
    """
    keys = [key(cell) for cell in cells if cell]
    return not id_keys.isdisjoint(keys), len(keys)


def _under_header(source: str, rows: list[Row], id_keys: set[str]) -> Table:
    header = max(rows[:HEADER_WITHIN_ROWS], key=lambda row: _header_score(row.cells, id_keys))
    return Table(source, header.cells, rows[rows.index(header) + 1 :])


def _numbered(source: str, rows: list[Row]) -> Table:
    width = max(len(row.cells) for row in rows)
    return Table(source, [str(number) for number in range(1, width + 1)], rows)


def _has_any_column(table: Table, keys: set[str]) -> bool:
    return any(key(name) in keys for name in table.columns)


def _preferring(tables: list[Table], keys: set[str]) -> list[Table]:
    """The tables that have one of these columns, or all tables if none has."""
    preferred = [table for table in tables if _has_any_column(table, keys)]
    return preferred if preferred else tables


def _rectangular(table: Table, id_keys: set[str]) -> Table:
    """The table with every row as wide as the header."""
    width = len(table.columns)
    if width * len(table.rows) > MOST_CELLS:
        raise InputError(
            f"{table.source} has {width:,} columns and {len(table.rows):,} rows; the limit is "
            f"{MOST_CELLS:,} cells. Save only the columns that are needed."
        )
    has_header = _has_any_column(table, id_keys)
    rows = []
    for number, cells in table.rows:
        if has_header and any(cells[width:]):
            raise InputError(
                f"{table.source}, row {number} has more cells than the header, so they may be "
                "shifted. Put quotation marks around any cell that holds the separator."
            )
        if cells != table.columns:  # Concatenated files repeat their header.
            rows.append(Row(number, cells[:width] + [""] * (width - len(cells))))
    return Table(table.source, table.columns, rows)


def split_condition(condition: str) -> tuple[str, str]:
    """The column and the value of a --where."""
    column, _, value = condition.partition("=")
    return column, value


def allowed_values(
    table: Table, conditions: Iterable[str], may_lack: Callable[[str], bool] = lambda _: False
) -> dict[int, set[str]]:
    """The values that --where allows, as `same_id` keys, by the index of their column.

    A * stands for any text. A value that no row has is refused, unless `may_lack` is true of its
    column.
    """
    allowed: dict[int, set[str]] = {}
    for condition in conditions:
        column, value = split_condition(condition)
        place = table.require([column.strip()], "--where COLUMN=VALUE")
        cells = set(table.column(place))
        pattern = ".*".join(map(re.escape, same_id(value).split("*")))
        values = {same_id(cell) for cell in cells}
        matches = {text for text in values if re.fullmatch(pattern, text)}
        # A value that a cell has, such as QuPath's Ignore*, means only itself.
        is_literal = same_id(value) in values or not matches
        allowed.setdefault(place, set()).update([same_id(value)] if is_literal else matches)
        if not matches and not may_lack(column):
            raise InputError(
                f"No row of {table.source} has {column}={value}. Check --where; the column holds "
                f"{listing(sorted(cells - {''}), 20)}."
            )
    return allowed


def date_readings(columns: Sequence[Collection[str]]) -> list[list[dict[str, date]]]:
    """For each column, the distinct ways to read as many of its values as possible as dates.

    A column with exactly one reading is unambiguous. If one column shows which number is the day,
    that also settles the other columns in the same format.
    """
    best_of_column = [_best_formats(values) for values in columns]
    shared_formats = set.intersection(*(set(best) for best in best_of_column))
    readings = []
    for best in best_of_column:
        distinct = []
        for date_format, dates in best.items():
            is_possible = date_format in shared_formats or not shared_formats
            if is_possible and dates not in distinct:
                distinct.append(dates)
        readings.append(distinct)
    return readings


def _best_formats(values: Collection[str]) -> dict[str, dict[str, date]]:
    """The formats that read the most values, each with the dates that it gives."""
    read = {date_format: _parse_dates(values, date_format) for date_format in _DATE_FORMATS}
    most = max(len(dates) for dates in read.values())
    return {date_format: dates for date_format, dates in read.items() if len(dates) == most}


def _parse_dates(values: Collection[str], date_format: str) -> dict[str, date]:
    dates = {}
    for value in values:
        text = _TIME_OF_DAY.sub("", value)
        if text.isdigit() and len(text) != len("20201231"):
            continue
        with suppress(ValueError):
            day = datetime.strptime(text, date_format).date()
            if _EARLIEST_DATE <= day < _LATEST_DATE:
                dates[value] = day
    return dates
