"""REDCap's exports, in which a record has a row of its own and one for each repeated form."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from patchlight.cohort.column_names import names_a_site
from patchlight.cohort.tables import NumberedRows, Table, allowed_values
from patchlight.errors import InputError
from patchlight.text import listing, same_id

Row = tuple[int, list[str]]
_REPEATS = ("redcap_repeat_instance", "redcap_repeat_instrument", "Repeat Instance")
_EVENTS = ("redcap_event_name", "Event Name")


def record_column(table: Table) -> str | None:
    """In an export with several rows for a record, the first column is the record's id."""
    return table.columns[0] if table.named(*_REPEATS, _EVENTS[0]) else None


def is_of_visits(table: Table, column: str) -> bool:
    return table.find(_EVENTS[:1]) is not None and table.find([column.strip()]) == table.find(
        _EVENTS
    )


def flattened(
    table: Table, slide: int | None, used: Iterable[str], where: Sequence[str], notes: list[str]
) -> Table:
    """The slides' rows, with what their record's other rows say in the `used` columns.

    With no column of slides, each record's first row stands for it. A visit that `where` leaves
    out says nothing.
    """
    if record_column(table) is None:
        return table
    event = table.find(_EVENTS)
    places = [p for name in used if (p := table.find([name])) not in (None, slide, event)]
    visits_wanted = [c for c in where if is_of_visits(table, c.partition("=")[0])]
    chosen = allowed_values(table, visits_wanted).get(event) if event is not None else None
    records: dict[str, NumberedRows] = defaultdict(list)
    for row in table.rows:
        records[row[1][0]].append(row)
    sites = [place for place, name in enumerate(table.columns) if names_a_site(name)]
    rows = []
    for record in records.values():
        named = [row for row in record if slide is not None and row[1][slide]] or record[:1]
        # What was entered at another visit that has slides is about those slides.
        visits = set() if event is None else {cells[event] for _, cells in named}
        for own in named:
            others = [row for row in record if row not in named]
            if event is not None:
                others = [row for row in others if row[1][event] not in visits - {own[1][event]}]
                others = [row for row in others if not chosen or same_id(row[1][event]) in chosen]
            rows.append(_with_site(_filled(table, own, others, places, notes), record, sites))
    if len(rows) < len(table.rows):
        notes.append(
            f"{table.source} is a REDCap export, so an empty cell is filled from its record's "
            "other rows."
        )
    return Table(table.source, table.columns, sorted(rows))


def _with_site(row: Row, record: NumberedRows, places: list[int]) -> Row:
    """A site that nobody asked for is taken from the record if that has one, and never refused."""
    number, cells = row[0], list(row[1])
    for place in places:
        values = {other[place] for _, other in record} - {""}
        if len(values) == 1:
            cells[place] = values.pop()
    return number, cells


def _filled(
    table: Table, own: Row, others: NumberedRows, places: list[Any], notes: list[str]
) -> Row:
    """A row with its empty cells filled. It takes no time from a visit whose status is another."""
    (number, cells), filled = own, list(own[1])
    lending = [row for row in others if any(row[1][p] and not cells[p] for p in places)]
    for place in places:
        values = {row[1][place]: row[0] for row in (own, *lending) if row[1][place]}
        if len(values) > 1:
            raise InputError(
                f"{table.source}: rows {listing(values.values())} are of one record, and give "
                f"'{table.columns[place]}' as {listing(map(repr, values))}. Export it with one "
                "value for each record, or write the value in each slide's row."
            )
        filled[place] = next(iter(values), "")
        note = (
            f"In {table.source}, other rows of a record give '{table.columns[place]}' another "
            "value than its slide's own row, which is the one that counts."
        )
        if note not in notes and any(row[1][place] not in ("", filled[place]) for row in others):
            notes.append(note)
    return number, filled
