"""REDCap's exports, in which a record has a row of its own and one for each repeated form."""

from collections import defaultdict
from collections.abc import Iterable

from patchlight.cohort.tables import NumberedRows, Table
from patchlight.errors import InputError
from patchlight.text import listing

_REPEATS = ("redcap_repeat_instance", "redcap_repeat_instrument", "Repeat Instance")
_EVENTS = ("redcap_event_name", "Event Name")


def record_column(table: Table) -> str | None:
    """In an export with several rows for a record, the first column is the record's id."""
    return table.columns[0] if table.named(*_REPEATS, _EVENTS[0]) else None


def flattened(table: Table, slide: int | None, used: Iterable[str], notes: list[str]) -> Table:
    """The slides' rows, with what their record's other rows say in the `used` columns.

    With no column of slides, each record's first row stands for it.
    """
    if record_column(table) is None:
        return table
    places, event = {table.find([name]) for name in used} - {None, slide}, table.find(_EVENTS)
    records: dict[str, NumberedRows] = defaultdict(list)
    for row in table.rows:
        records[row[1][0]].append(row)
    rows = []
    for record in records.values():
        named = [row for row in record if slide is not None and row[1][slide]] or record[:1]
        # What was entered at another visit that has slides is about those slides.
        visits = set() if event is None else {cells[event] for _, cells in named}
        for number, cells in named:
            apart = set() if event is None else visits - {cells[event]}
            others = [row for row in record if row not in named and row[1][event or 0] not in apart]
            rows.append(
                (
                    number,
                    [
                        cell or (_agreed(table, others, i) if i in places else "")
                        for i, cell in enumerate(cells)
                    ],
                )
            )
    if len(rows) < len(table.rows):
        notes.append(
            f"{table.source} is a REDCap export, so an empty cell is filled from its record's "
            "other rows."
        )
    return Table(table.source, table.columns, sorted(rows))


def _agreed(table: Table, rows: NumberedRows, place: int) -> str:
    values = {cells[place]: number for number, cells in rows if cells[place]}
    if len(values) > 1:
        raise InputError(
            f"{table.source}: rows {listing(values.values())} are of one record, and give "
            f"'{table.columns[place]}' as {listing(map(repr, values))}. Export it with one value "
            "for each record, or write the value in each slide's row."
        )
    return next(iter(values), "")
