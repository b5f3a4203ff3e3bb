"""--where, --recode and --classes: which rows of a table count, and what their cells become."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from patchlight.cohort.table_layout import Columns, is_visit_column
from patchlight.cohort.tables import Table, allowed_values
from patchlight.cohort.vocabulary import number, numbers
from patchlight.errors import InputError
from patchlight.settings import Settings
from patchlight.store.config import is_given
from patchlight.text import listing, same_id

# --classes leaves a survival time alone, unless it is as large as this code for a missing one.
_LEAST_CODE = 999

Recoded = dict[str, dict[str, str]]
"""The new values that the user gave, by column and then by the cell as it is written."""


class Recodings(NamedTuple):
    """The new values of cells, and notes for the user about them."""

    new_values: Recoded
    notes: list[str]


class Renamings(NamedTuple):
    """Each label's new name, which is empty if it is dropped, and the pairs that match no label."""

    new_names: dict[str, str]
    unmatched: list[str]


def unselected_rows(table: Table, conditions: Sequence[str]) -> set[int]:
    """The indices of the rows that --where leaves out. A column may match any of its values."""
    # A REDCap visit with no slide has no row any more, having been merged into the slides' rows.
    allowed = allowed_values(table, conditions, may_lack=partial(is_visit_column, table))
    left_out = set()
    for index, row in enumerate(table.rows):
        if any(same_id(row.cells[place]) not in values for place, values in allowed.items()):
            left_out.add(index)
    if allowed and len(left_out) == len(table.rows):
        raise InputError(f"No row of {table.source} meets all of --where {listing(conditions)}.")
    return left_out


def dropped_rows(table: Table, columns: Columns, settings: Settings) -> set[int]:
    """The indices of the rows that --classes leaves with no target. In survival it drops none."""
    if columns.status:
        return set()
    targets = [table.cells(name) for name in columns.targets]
    new_names = renamings(settings.classes, set().union(*targets)).new_names
    dropped = set()
    for index, cells in enumerate(zip(*targets, strict=True)):
        renamed = [new_names.get(cell, cell) for cell in cells]
        if any(cells) and not any(renamed):
            dropped.add(index)
    return dropped


def find_recodings(table: Table, columns: Columns, settings: Settings) -> Recodings:
    """The new values from --classes and then --recode. Every used column has an entry."""
    new_values, notes = _from_classes(table, columns, settings)
    pairs_of_column, column_notes = _recode_pairs(table, columns, settings)
    notes += column_notes
    for name, pairs in pairs_of_column.items():
        cells = set(table.cells(name))
        recoded, unmatched = renamings(pairs, cells, "--recode")
        new_values[name] = new_values.get(name, {}) | recoded
        # A few new patients need not have every value that a covariate can take.
        may_lack_values = name in columns.covariates and not columns.are_needed
        if unmatched and not may_lack_values:
            problem = (
                f"--recode {listing(f'{name}:{pair}' for pair in unmatched)} matches no cell in "
                f"{table.source}. The column holds {listing(sorted(cells - {''}), 20)}."
            )
            notes.append(_refuse_or_note("recode", problem, settings))
    return Recodings(new_values, notes)


def _from_classes(table: Table, columns: Columns, settings: Settings) -> Recodings:
    """The new values that --classes gives in the label's columns."""
    new_values: Recoded = {name: {} for name in columns.used}
    unmatched = set(settings.classes)
    labels: set[str] = set()
    for name in columns.of_label:
        cells = set(table.cells(name)) - {""}
        labels |= cells
        is_time = columns.status is not None and name != columns.status
        if is_time:
            cells -= {cell for cell, time in numbers(cells).items() if 0 <= time < _LEAST_CODE}
        renamed = renamings(settings.classes, cells)
        new_values[name] = renamed.new_names
        unmatched &= set(renamed.unmatched)

    notes = []
    is_status_unread = bool(settings.event or settings.censored) and columns.status is None
    # With annotations, --classes may be about their classes, which are read later.
    if unmatched and labels and not is_status_unread and not settings.annotations:
        problem = (
            f"--classes {listing(sorted(unmatched))} matches no label in {table.source}. The "
            f"labels are {listing(sorted(labels), 20)}."
        )
        notes.append(_refuse_or_note("classes", problem, settings))
    changed = [name for name in columns.used if new_values[name]]
    if len(changed) > 1:
        notes.append(
            f"--classes changes {listing(map(repr, changed))}. --recode would change one column."
        )
    return Recodings(new_values, notes)


def _recode_pairs(
    table: Table, columns: Columns, settings: Settings
) -> tuple[dict[str, list[str]], list[str]]:
    """The OLD=NEW pairs of --recode by column, and notes on those whose column does not exist."""
    pairs = defaultdict(list)
    notes = []
    for recode in settings.recode:
        found = _split_recode(table, recode)
        if found:
            column, pair = found
            pairs[column].append(pair)
        elif columns.are_needed:
            name, _, _ = recode.partition(":")
            problem = (
                f"--recode {recode} matches nothing: {table.source} has no column called "
                f"'{name}'. It has {table.column_listing}."
            )
            notes.append(_refuse_or_note("recode", problem, settings))
    return pairs, notes


def _split_recode(table: Table, recode: str) -> tuple[str, str] | None:
    """Split COLUMN:OLD=NEW at the first colon that follows the name of a column."""
    for name, pair in _splits_at(recode, ":"):
        column = table.named(name)
        if column:
            return column, pair
    return None


def _refuse_or_note(setting: str, problem: str, settings: Settings) -> str:
    """Refuse a change that matches nothing. If the folder remembered it, return a note instead."""
    if is_given(settings, setting):
        raise InputError(f"{problem} Correct it, or leave it out.")
    return f"From the folder's earlier settings, {problem}"


def renamings(
    pairs: Sequence[str], labels: Collection[str], option: str = "--classes"
) -> Renamings:
    """Match OLD=NEW pairs to these labels."""
    known = {same_value(label) for label in labels}
    new_of_value: dict[object, str] = {}
    unmatched = []
    for pair in pairs:
        # A label may hold an equals sign itself, as ">=3" and "3+4=7" do. The longest label wins.
        matches = [(old, new) for old, new in _splits_at(pair, "=") if same_value(old) in known]
        if not matches:
            unmatched.append(pair)
            continue
        old, new = matches[-1]
        if new_of_value.get(same_value(old), new) != new:
            raise InputError(f"{option} gives '{old}' two new values. Keep one.")
        new_of_value[same_value(old)] = new
    renamed = [label for label in labels if same_value(label) in new_of_value]
    return Renamings({label: new_of_value[same_value(label)] for label in renamed}, unmatched)


def same_value(cell: str) -> object:
    """A key that is equal for -999 and -999.0, and for words that differ in case or spaces."""
    value = number(cell)
    return same_id(cell) if value is None else value


def _splits_at(text: str, sign: str) -> Iterator[tuple[str, str]]:
    """Each way to split the text in two at this sign, from left to right."""
    for match in re.finditer(sign, text):
        yield text[: match.start()].strip(), text[match.end() :].strip()
