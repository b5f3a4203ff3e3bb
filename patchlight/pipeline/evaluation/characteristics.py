"""The table of who was studied, which a paper shows first."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.vocabulary import number
from patchlight.store.predictions import Covariates

MOST_GROUPS = 5


def characteristics(
    unit: str, cells: Sequence[Covariates], groups: Sequence[str | None]
) -> list[dict[str, str]]:
    """A row for each number or group: for all, and for each outcome if those are few."""
    chosen = {"All": np.ones(len(cells), bool)}
    if 1 < len(outcomes := sorted(set(filter(None, groups)))) <= MOST_GROUPS:
        chosen |= {f"Outcome: {name}": np.array(groups) == name for name in outcomes}
    table = {f"{unit.capitalize()}s": {name: f"{rows.sum():,}" for name, rows in chosen.items()}}
    for column in cells[0]:
        values = np.array([row[column] for row in cells], object)
        for name, rows in chosen.items():
            for heading, text in _described(column, values, values[rows]).items():
                table.setdefault(heading, {})[name] = text
    return [{"Characteristic": heading, **row} for heading, row in table.items()]


def _described(column: str, everyone: NDArray, values: NDArray) -> dict[str, str]:
    kinds, sizes = set(everyone), Counter(values)

    def share(value: object) -> str:
        return f"{sizes[value]:,} ({sizes[value] / len(values):.0%})"

    if any(isinstance(kind, float) for kind in kinds):
        known = [value for value in values if value is not None]
        text = (
            "{1:.4g} ({0:.4g} to {2:.4g})".format(*np.quantile(known, [0.25, 0.5, 0.75]))
            if known
            else ""
        )
        lines = {f"{column}, median (quartiles)": text}
    else:
        ordered = sorted(kinds - {None}, key=lambda kind: (number(kind) or 0, kind))
        lines = {f"{column}: {kind}": share(kind) for kind in ordered}
    return lines | ({f"{column}, not given": share(None)} if None in kinds else {})
