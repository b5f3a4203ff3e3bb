"""--where and --classes: which rows of a table count, and what their labels are called."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from patchlight.cohort.tables import Table
from patchlight.errors import InputError
from patchlight.text import listing, same_id


def unselected_rows(table: Table, conditions: Sequence[str]) -> set[int]:
    """The places of the rows that --where leaves out. A column may match any of its values."""
    allowed = defaultdict(set)
    for column, _, value in (condition.partition("=") for condition in conditions):
        place = table.require([column.strip()], "--where COLUMN=VALUE")
        allowed[place].add(same_id(value))
        if same_id(value) not in map(same_id, table.column(place)):
            raise InputError(
                f"No row of {table.source} has {column}={value}. Check --where; the column holds "
                f"{listing(sorted(set(table.column(place)) - {''}), 20)}."
            )
    left_out = {
        index
        for index, (_, cells) in enumerate(table.rows)
        if any(same_id(cells[place]) not in values for place, values in allowed.items())
    }
    if allowed and len(left_out) == len(table.rows):
        raise InputError(f"No row of {table.source} meets all of --where {listing(conditions)}.")
    return left_out


def renamings(pairs: Sequence[str], labels: Collection[str]) -> tuple[dict[str, str], list[str]]:
    """Each label's new name, which is empty if it is dropped; and the pairs that name no label."""
    known, unused = set(map(same_id, labels)), []
    new_names: dict[str, str] = {}
    for pair in pairs:
        # A label may hold an equals sign itself, as ">=3" does.
        cuts = [(pair[: sign.start()], pair[sign.end() :]) for sign in re.finditer("=", pair)]
        old, new = next((cut for cut in cuts if same_id(cut[0]) in known), ("", ""))
        if not old:
            unused.append(pair)
        elif new_names.setdefault(same_id(old), new.strip()) != new.strip():
            raise InputError(f"--classes gives '{old}' two new names. Keep one.")
    return {
        label: new_names[same_id(label)] for label in labels if same_id(label) in new_names
    }, unused
