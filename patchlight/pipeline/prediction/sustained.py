"""Finding the runs of weeks in which a measure stays away from what it was before.

A week is compared with the folder's own earlier weeks, and not with the training cohort: a lab's
case mix and stain differ from that cohort's from the first day, which is no change.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEWEST_WEEKS_BEFORE, FEWEST_SLIDES_BEFORE = 2, 10
# A folder is tested in many weeks, measures and scanners, so one test must seldom be wrong.
RUN_P_VALUE, REST_P_VALUE = 0.0002, 0.01
# With many slides, each week's batch of stain differs significantly, so a change must also be
# large. For a rate that is in Cohen's h, and for a number with no true zero in standard deviations.
LEAST_H, LEAST_DEVIATIONS = 0.3, 0.5


@dataclass(frozen=True)
class Test:
    """How one measure's slides are compared.

    Attributes:
        is_rate: Whether each slide's value is 0 or 1.
        is_share: Whether slides are summed up by their mean, and not by their median.
        least_ratio: The smallest change that matters, as a part of the earlier level.
        least_difference: The same in the measure's own units.
        signs: The directions that matter.
    """

    is_rate: bool = False
    is_share: bool = False
    least_ratio: float = 0.0
    least_difference: float = 0.0
    signs: tuple[int, ...] = (-1, 1)

    def level(self, values: NDArray) -> float:
        return float(np.mean(values) if self.is_rate or self.is_share else np.median(values))

    def shift(self, before: NDArray, after: NDArray) -> float:
        """The signed change, of which 1 is the least that matters."""
        old, new = self.level(before), self.level(after)
        if self.is_rate:
            return 2 * (math.asin(math.sqrt(new)) - math.asin(math.sqrt(old))) / LEAST_H
        least = max(self.least_ratio * abs(old), self.least_difference)
        least = least or LEAST_DEVIATIONS * float(before.std()) or 1e-9
        return (new - old) / least

    def p_value(self, before: NDArray, after: NDArray, sign: int) -> float:
        from scipy.stats import fisher_exact, mannwhitneyu

        side = "greater" if sign > 0 else "less"
        if self.is_rate:
            table = [[values.sum(), len(values) - values.sum()] for values in (after, before)]
            return float(fisher_exact(table, side).pvalue)
        return float(mannwhitneyu(after, before, alternative=side).pvalue)


class Run(NamedTuple):
    """The weeks from `first` to `last`, by their index, and the measure's level before and then."""

    first: int
    last: int
    sign: int
    before: float
    during: float


def sustained_runs(weeks: Sequence[NDArray], test: Test) -> Iterator[Run]:
    """The runs in these weeks' values. A run's weeks do not count as earlier weeks afterwards."""
    before, index = np.empty(0), 0
    while index < len(weeks):
        is_enough = index >= FEWEST_WEEKS_BEFORE and len(before) >= FEWEST_SLIDES_BEFORE
        run = _run_from(index, weeks, before, test) if is_enough else None
        before = np.concatenate([before, *weeks[index : run.first if run else index + 1]])
        index = (run.last if run else index) + 1
        if run:
            yield run


def _run_from(start: int, weeks: Sequence[NDArray], before: NDArray, test: Test) -> Run | None:
    sign = 1 if test.shift(before, weeks[start]) > 0 else -1

    def shift(index: int) -> float:
        return sign * test.shift(before, weeks[index]) if index < len(weeks) else 0

    if sign not in test.signs or shift(start) < 1:
        return None
    last = start
    # One week that falls short, as a week of few slides may by chance, does not end a run.
    while step := next((step for step in (1, 2) if shift(last + step) >= 0.5), 0):
        last += step
    if last == start:
        return None

    def parts(first: int) -> tuple[NDArray, NDArray]:
        earlier = np.concatenate([before, *weeks[start:first]])
        return earlier, np.concatenate(weeks[first : last + 1])

    # A week just before a change may lie on its side by chance.
    first = max(range(start, last), key=lambda first: sign * _separation(*parts(first)))
    earlier, during = parts(first)
    if sign * test.shift(earlier, during) < 1 or test.p_value(earlier, during, sign) > RUN_P_VALUE:
        return None
    # One odd week is no sustained change, so the others must show it without that one.
    inside = range(first, last + 1)
    oddest = max(inside, key=lambda index: sign * _separation(earlier, weeks[index]))
    rest = np.concatenate([weeks[index] for index in inside if index != oddest])
    if sign * test.shift(earlier, rest) < 1 or test.p_value(earlier, rest, sign) > REST_P_VALUE:
        return None
    return Run(first, last, sign, test.level(earlier), test.level(during))


def _separation(before: NDArray, after: NDArray) -> float:
    """The difference of the means, weighted as in a search for a change point."""
    weight = math.sqrt(len(before) * len(after) / (len(before) + len(after)))
    return weight * float(after.mean() - before.mean())
