"""The threshold of a test with two outcomes, and what the test is worth at some prevalence."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Performance
from patchlight.store.model_info import OperatingPoint
from patchlight.tasks.calibration import conformal_limit

# A threshold keeps this far from the probability at which it was set, and from 0 and 1.
_MARGIN = 1e-9


def threshold_for(
    aim: OperatingPoint, probabilities: NDArray, is_positive: NDArray[np.bool_]
) -> tuple[float | None, int]:
    """The threshold at which new cases like these meet the aim on average, and how many set it."""
    if aim.measure == "threshold":
        return aim.value, 0
    side = -1 if aim.measure == "sensitivity" else 1
    if not len(counted := probabilities[is_positive == (side < 0)]):
        return None, 0
    limit = side * (conformal_limit(side * counted, aim.value) + _MARGIN)
    return float(np.clip(limit, _MARGIN, 1 - _MARGIN)), len(counted)


def at_prevalence(performance: Performance, prevalence: float) -> Performance | None:
    """What the sensitivity and specificity give by Bayes' rule, with intervals from theirs."""
    keys, rest = ("sensitivity", "specificity"), 1 - prevalence
    if not all(key in performance.intervals for key in keys):
        return None

    def share(right: float, wrong: float) -> float:
        return right / (right + wrong) if right + wrong else math.nan

    rules: dict[str, Callable[[float, float], float]] = {
        "ppv": lambda found, cleared: share(prevalence * found, rest * (1 - cleared)),
        "npv": lambda found, cleared: share(rest * cleared, prevalence * (1 - found)),
        "tests_saved": lambda found, cleared: rest * cleared + prevalence * (1 - found),
    }
    found, cleared = (performance.measures[key] or 0 for key in keys)
    measures: dict[str, float | None] = dict.fromkeys(rules)
    intervals = {}
    for key, rule in rules.items():
        if math.isnan(value := rule(found, cleared)):
            continue
        moved = [rule(end, cleared) for end in performance.intervals["sensitivity"]]
        moved += [rule(found, end) for end in performance.intervals["specificity"]]
        below, above = (
            math.hypot(*(m - value for m in moved if s * m > s * value)) for s in (-1, 1)
        )
        measures[key], intervals[key] = value, (max(value - below, 0), min(value + above, 1))
    return Performance(
        n=performance.n, measures=measures, intervals=intervals, prevalence={"positive": prevalence}
    )
