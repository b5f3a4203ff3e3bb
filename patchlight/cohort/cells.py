"""What a cell of a label table means, as people and their spreadsheets write it."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError

# "None" is not here: it is a common class, as in "no metastasis".
_MISSING = re.compile(
    r"|na|n/a|n\.a\.|nan|null|<na>|\?|'?--|#n/a|#value!|#ref!|\[[a-z ]+\]|unknown|unk|missing|"
    r"not[ _](reported|available|applicable|evaluated|evaluable|known|done|performed|tested|"
    r"assessed|determined|specified|recorded|allowed to collect)",
    re.IGNORECASE,
)
MOST_GROUP_NUMBERS = 8
_YES = frozenset({"1", "1.0", "true", "yes", "y", "x", "exclude", "excluded"})
_NO = frozenset({"0", "0.0", "false", "no", "n"})


def present(cell: str) -> str | None:
    """The cell with single spaces, or None if it is empty or says that the value is not known."""
    return None if _MISSING.fullmatch(text := " ".join(cell.split())) else text


def is_rounded(cell: str) -> bool:
    """Whether an id looks like a long number that Excel has cut to a few digits."""
    return bool(re.fullmatch(r"\d([.,]\d+)?E\+\d\d", cell))


def whole_number(cell: str | None) -> str | None:
    """The cell without the .0 that pandas adds once a cell of its column is empty."""
    return cell[:-2] if cell and re.fullmatch(r"\d+[.,]0", cell) else cell


def number(cell: str) -> float | None:
    """A finite number, with a decimal point or comma, or None if the cell is none."""
    with suppress(ValueError):
        if "_" not in cell and math.isfinite(
            value := float(cell.replace(",", ".").replace("\u2212", "-"))
        ):
            return value
    return None


def measurements(cells: Sequence[str]) -> NDArray[np.float64] | None:
    """A column's numbers if it is a measurement such as age, and None if it has a few groups."""
    numbers = np.array([number(cell) for cell in cells], float)
    return None if len(set(cells)) <= MOST_GROUP_NUMBERS or np.isnan(numbers).any() else numbers


def scale(cell: str | None, where: str) -> float | None:
    if cell is None:
        return None
    if (mpp := number(cell) or 0) <= 0:
        raise InputError(f"{where}: mpp is '{cell}'. Give microns per pixel, such as 0.25.")
    return mpp


def is_excluded(cell: str | None, where: str) -> bool:
    if cell and cell.casefold() not in _YES | _NO:
        raise InputError(f"{where}: exclude is '{cell}'. Write yes or no, or leave it empty.")
    return bool(cell and cell.casefold() in _YES)
