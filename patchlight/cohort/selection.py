"""--where, --recode and --classes: which rows of a table count, and what their cells become."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial

from patchlight.cohort.table_layout import Columns, is_of_visits
from patchlight.cohort.tables import Table, allowed_values
from patchlight.cohort.vocabulary import number, numbers
from patchlight.errors import InputError
from patchlight.settings import Settings
from patchlight.store.config import is_given
from patchlight.text import listing, same_id

# --classes leaves a survival time alone, unless it is as large as this code for a missing one.
_LEAST_CODE = 999


def unselected_rows(table: Table, conditions: Sequence[str]) -> set[int]:
    """The places of the rows that --where leaves out. A column may match any of its values."""
    # A visit with no slide has no row any more, having been merged into the slides' rows.
    allowed = allowed_values(table, conditions, may_lack=partial(is_of_visits, table))
    left_out = {
        index
        for index, (_, cells) in enumerate(table.rows)
        if any(same_id(cells[place]) not in values for place, values in allowed.items())
    }
    if allowed and len(left_out) == len(table.rows):
        raise InputError(f"No row of {table.source} meets all of --where {listing(conditions)}.")
    return left_out


def dropped_rows(table: Table, columns: Columns, settings: Settings) -> set[int]:
    """The places of the rows that --classes leaves with no target. In survival it drops none."""
    targets = [] if columns.status else list(map(table.cells, columns.targets))
    new = renamings(settings.classes, set().union(*targets))[0]
    rows = enumerate(zip(*targets, strict=True))
    return {i for i, cells in rows if any(cells) and not any(new.get(c, c) for c in cells)}


def recodings(
    table: Table, columns: Columns, settings: Settings, notes: list[str]
) -> dict[str, dict[str, str]]:
    """For each column that is used, the cells that the user recodes, with their new values."""
    held = {name: set(table.cells(name)) - {""} for name in columns.used}
    new_values: dict[str, dict[str, str]] = {name: {} for name in held}
    unused = set(settings.classes)
    for name in columns.of_label:
        is_time = columns.status is not None and name != columns.status
        times = {
            cell for cell, n in numbers(held[name]).items() if is_time and 0 <= n < _LEAST_CODE
        }
        new_values[name], idle = renamings(settings.classes, held[name] - times)
        unused &= set(idle)
    labels = set().union(*map(held.__getitem__, columns.of_label))
    is_status_unread = bool(settings.event or settings.censored) and columns.status is None
    # With annotations, --classes may be about their classes, which are read later.
    if unused and labels and not is_status_unread and not settings.annotations:
        problem = (
            f"--classes {listing(sorted(unused))} matches no label in {table.source}. The labels "
            f"are {listing(sorted(labels), 20)}."
        )
        _refuse_if_given("classes", problem, settings, notes)
    if len(changed := [name for name in held if new_values[name]]) > 1:
        notes.append(
            f"--classes changes {listing(map(repr, changed))}. --recode would change one column."
        )
    for name, pairs in _by_column(table, columns, settings, notes).items():
        cells = set(table.cells(name))
        recoded, idle = renamings(pairs, cells, "--recode")
        new_values[name] = new_values.get(name, {}) | recoded
        # A few new patients need not have every value that a covariate can take.
        if idle and (columns.are_needed or name not in columns.covariates):
            problem = (
                f"--recode {listing(f'{name}:{pair}' for pair in idle)} matches no cell in "
                f"{table.source}. The column holds {listing(sorted(cells - {''}), 20)}."
            )
            _refuse_if_given("recode", problem, settings, notes)
    return new_values


def _refuse_if_given(setting: str, problem: str, settings: Settings, notes: list[str]) -> None:
    """A change that matches nothing is a slip, unless the folder kept it from another table."""
    if is_given(settings, setting):
        raise InputError(f"{problem} Correct it, or leave it out.")
    notes.append(f"From the folder's earlier settings, {problem}")


def renamings(
    pairs: Sequence[str], labels: Collection[str], option: str = "--classes"
) -> tuple[dict[str, str], list[str]]:
    """Each label's new name, which is empty if it is dropped; and the pairs that name no label."""
    known, unused = set(map(same_value, labels)), []
    new_names: dict[object, str] = {}
    for pair in pairs:
        # A label may hold an equals sign itself, as ">=3" and "3+4=7" do.
        cuts = [(old, new) for old, new in _cuts(pair, "=") if same_value(old) in known]
        if not cuts:
            unused.append(pair)
        elif new_names.setdefault(same_value(cuts[-1][0]), cuts[-1][1]) != cuts[-1][1]:
            raise InputError(f"{option} gives '{cuts[-1][0]}' two new values. Keep one.")
    renamed = (label for label in labels if same_value(label) in new_names)
    return {label: new_names[same_value(label)] for label in renamed}, unused


def same_value(cell: str) -> object:
    """What is equal for -999 and -999.0, or for words that differ in case or spaces."""
    return same_id(cell) if (value := number(cell)) is None else value


def _by_column(
    table: Table, columns: Columns, settings: Settings, notes: list[str]
) -> dict[str, list[str]]:
    pairs = defaultdict(list)
    for recode in settings.recode:
        cuts = ((table.named(name), pair) for name, pair in _cuts(recode, ":"))
        if name_and_pair := next((cut for cut in cuts if cut[0]), None):
            pairs[str(name_and_pair[0])].append(name_and_pair[1])
        elif columns.are_needed:
            problem = (
                f"--recode {recode} matches nothing: {table.source} has no column called "
                f"'{recode.partition(':')[0]}'. It has {listing(filter(None, table.columns), 20)}."
            )
            _refuse_if_given("recode", problem, settings, notes)
    return pairs


def _cuts(text: str, sign: str) -> Iterator[tuple[str, str]]:
    return (
        (text[: at.start()].strip(), text[at.end() :].strip()) for at in re.finditer(sign, text)
    )
