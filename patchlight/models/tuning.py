"""The settings that `--tune` can choose, and how its values are written. It imports no torch."""

from collections.abc import Iterable, Mapping
from itertools import product

# Those of the network's class, and those of its schedule.
NETWORK_SETTINGS = ("width", "dropout")
SCHEDULE_SETTINGS = ("epochs", "learning_rate", "weight_decay")
TUNABLE = NETWORK_SETTINGS + SCHEDULE_SETTINGS
MOST_CANDIDATES = 100

# A value for each tuned setting.
Candidate = dict[str, int | float]


def parse_grid(given: Iterable[str]) -> dict[str, list[str]]:
    """The values of each setting, from texts such as "dropout=0,0.25". Raises ValueError."""
    grid: dict[str, list[str]] = {}
    values = None
    # YAML splits `[dropout=0,0.25]` at its comma, so all texts are read as one list.
    for item in (item for text in given for item in text.split(",")):
        name, equals, value = item.rpartition("=")
        if equals:
            name = name.strip().lstrip("-").lower().replace("-", "_")
            if name not in TUNABLE:
                names = ", ".join(TUNABLE).replace("_", "-")
                raise ValueError(f"'{name}' cannot be tuned; choose from {names}")
            values = grid.setdefault(name, [])
        if values is None:
            raise ValueError("write NAME=V1,V2, as in dropout=0,0.25")
        if value.strip():
            values.append(value.strip())
    return grid


def candidates(grid: Mapping[str, list[int | float]]) -> list[Candidate]:
    """Every combination of the values. With nothing to tune, that is one empty candidate."""
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def describe(candidate: Mapping[str, object]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in candidate.items())
