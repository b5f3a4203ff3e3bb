"""Measuring a folder's slides by week and by scanner, and finding sustained changes.

A week is compared with the folder's own earlier weeks, and not with the training cohort: a lab's
case mix and stain differ from that cohort's from the first day, which is no change.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.report.cohort_summary import (
    QUALITY,
    SlideValues,
    levels,
    measures_of,
    slide_values,
    values_of,
)
from patchlight.store.drift import (
    Change,
    Drift,
    Group,
    Measure,
    TrainingCohort,
    scanner_name,
)
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction, week_of
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of

FEWEST_WEEKS_BEFORE = 2
FEWEST_SLIDES_BEFORE = 10
# A folder is tested in many weeks, measures and scanners, so one test must seldom be wrong.
RUN_P_VALUE = 0.0002
# The limit for the run without its most extreme week.
REST_P_VALUE = 0.01
# With many slides, each week's batch of stain differs significantly, so a change must also be
# large. For a rate that is in Cohen's h, and for a number with no true zero in standard deviations.
LEAST_H = 0.3
LEAST_DEVIATIONS = 0.5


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
        """Return the signed change in level, in units of the smallest change that matters."""
        old = self.level(before)
        new = self.level(after)
        if self.is_rate:
            return 2 * (math.asin(math.sqrt(new)) - math.asin(math.sqrt(old))) / LEAST_H
        least = max(self.least_ratio * abs(old), self.least_difference)
        if least == 0:
            least = LEAST_DEVIATIONS * float(before.std())
        if least == 0:
            least = 1e-9
        return (new - old) / least

    def p_value(self, before: NDArray, after: NDArray, sign: int) -> float:
        from scipy.stats import fisher_exact, mannwhitneyu

        side = "greater" if sign > 0 else "less"
        if self.is_rate:
            table = [[values.sum(), len(values) - values.sum()] for values in (after, before)]
            return float(fisher_exact(table, side).pvalue)
        return float(mannwhitneyu(after, before, alternative=side).pvalue)


class Run(NamedTuple):
    """The weeks with indices `first` to `last`, and the measure's level before and during them."""

    first: int
    last: int
    sign: int
    before: float
    during: float


def sustained_runs(weeks: Sequence[NDArray], test: Test) -> Iterator[Run]:
    """Yield each run of weeks in which the values stay away from their earlier level.

    The weeks of a run do not join the baseline with which later weeks are compared.
    """
    baseline = np.empty(0)
    index = 0
    while index < len(weeks):
        run = None
        if index >= FEWEST_WEEKS_BEFORE and len(baseline) >= FEWEST_SLIDES_BEFORE:
            run = _run_from(index, weeks, baseline, test)
        if run:
            yield run
            baseline = np.concatenate([baseline, *weeks[index : run.first]])
            index = run.last + 1
        else:
            baseline = np.concatenate([baseline, weeks[index]])
            index += 1


def _run_from(start: int, weeks: Sequence[NDArray], before: NDArray, test: Test) -> Run | None:
    """Return the sustained run that begins at week `start` or soon after, if there is one."""
    sign = 1 if test.shift(before, weeks[start]) > 0 else -1

    def shift(index: int) -> float:
        return sign * test.shift(before, weeks[index]) if index < len(weeks) else 0

    if sign not in test.signs or shift(start) < 1:
        return None
    last = start
    # One week that falls short, as a week of few slides may by chance, does not end a run.
    while shift(last + 1) >= 0.5 or shift(last + 2) >= 0.5:
        last += 1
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
    most_extreme = max(inside, key=lambda index: sign * _separation(earlier, weeks[index]))
    rest = np.concatenate([weeks[index] for index in inside if index != most_extreme])
    if sign * test.shift(earlier, rest) < 1 or test.p_value(earlier, rest, sign) > REST_P_VALUE:
        return None
    return Run(first, last, sign, test.level(earlier), test.level(during))


def _separation(before: NDArray, after: NDArray) -> float:
    """The difference of the means, weighted as in a search for a change point."""
    weight = math.sqrt(len(before) * len(after) / (len(before) + len(after)))
    return weight * float(after.mean() - before.mean())


_UP = (1,)
TESTS = {
    "failed": Test(is_rate=True, signs=_UP),
    "predicted": Test(),
    "novelty": Test(least_ratio=0.2, signs=_UP),
    "stain_density": Test(least_ratio=0.1),
    "stain_hue": Test(least_ratio=0.1),
    "blurred_share": Test(is_share=True, least_difference=0.05, signs=_UP),
}
# Each other measure is the share of slides that are predicted as one class.
_TEST_OF_CLASS = Test(is_rate=True)


@dataclass(frozen=True)
class _Slide:
    week: date | None
    scanner: str
    patient: str
    values: SlideValues


def measure_drift(
    info: ModelInfo,
    predictions: Mapping[str, SlidePrediction],
    outcomes: Iterable[Outcome],
    earlier: Drift | None,
) -> Drift:
    """Measure a folder's drift. A slide that fails on every run stays in the week of the first."""
    task = task_of(info)
    first_failures = earlier.unpredicted if earlier else {}
    slides = []
    unpredicted = {}
    for outcome in outcomes:
        prediction = predictions.get(outcome.slide)
        if prediction:
            week = week_of(prediction.predicted_at) if prediction.predicted_at else None
            slides.append(_slide(task, outcome, prediction, week))
        elif outcome.status in ("failed", "no_tissue"):
            week = first_failures.get(outcome.slide, week_of())
            unpredicted[outcome.slide] = week
            slides.append(_slide(task, outcome, None, week))
    measures = measures_of(task, predictions.values())
    measures = {name: measure for name, measure in measures.items() if len(_values(slides, name))}
    dated = [slide for slide in slides if slide.week]
    changes = []
    for name in measures:
        changes += _changes(dated, name, TESTS.get(name, _TEST_OF_CLASS))

    by_week = _grouped(dated, lambda slide: slide.week)
    by_scanner = _grouped(slides, lambda slide: slide.scanner)
    by_both = _grouped(dated, lambda slide: (slide.scanner, slide.week))
    return Drift(
        measures=measures,
        training=_comparable(info),
        weeks=tuple(_group(part, measures, week=week) for week, part in by_week.items()),
        scanners=tuple(_group(part, measures, scanner=name) for name, part in by_scanner.items()),
        scanner_weeks=tuple(
            _group(part, measures, scanner=name, week=week)
            for (name, week), part in by_both.items()
        ),
        changes=tuple(changes),
        undated=len(slides) - len(dated),
        unpredicted=unpredicted,
    )


def _slide(
    task: Task, outcome: Outcome, prediction: SlidePrediction | None, week: date | None
) -> _Slide:
    patient = prediction.patient if prediction else outcome.slide
    return _Slide(week, scanner_name(outcome), patient, slide_values(task, outcome, prediction))


def _comparable(info: ModelInfo) -> TrainingCohort | None:
    """Return the training cohort's levels, less those that `calibrate` has since invalidated.

    Calibrating changes predictions and novelty, so only the quality measures then remain.
    """
    cohort = info.training_cohort
    if cohort is None or cohort.model_id == info.model_id:
        return cohort
    values = {name: level for name, level in cohort.values.items() if name in QUALITY}
    quartiles = {name: pair for name, pair in cohort.quartiles.items() if name in QUALITY}
    return cohort.model_copy(update={"values": values, "quartiles": quartiles})


def _group(
    slides: Sequence[_Slide],
    measures: Mapping[str, Measure],
    scanner: str | None = None,
    week: date | None = None,
) -> Group:
    """Summarise some slides by their level of each measure."""
    values = levels([slide.values for slide in slides], measures)
    failed = int(_values(slides, "failed").sum())
    return Group(week=week, scanner=scanner, slides=len(slides), failed=failed, values=values)


def _changes(slides: Sequence[_Slide], name: str, test: Test) -> list[Change]:
    """Return each scanner's changes, then those that show only when the others are pooled."""
    by_scanner = _grouped(slides, lambda slide: slide.scanner)
    changes = [change for part in by_scanner.values() for change in _changes_of(part, name, test)]
    steady = by_scanner.keys() - {change.scanners[0] for change in changes}
    if len(steady) > 1:
        changes += _changes_of([slide for slide in slides if slide.scanner in steady], name, test)
    return changes


def _changes_of(slides: Sequence[_Slide], name: str, test: Test) -> Iterator[Change]:
    # A patient's slides are alike, and must not count as independent evidence.
    one_each = {(s.week, s.patient): s for s in slides if name in s.values}.values()
    by_week = _grouped(one_each, lambda slide: slide.week)
    weeks = list(by_week)
    for run in sustained_runs([_values(part, name) for part in by_week.values()], test):
        yield Change(
            measure=name,
            direction="up" if run.sign > 0 else "down",
            scanners=tuple(sorted({slide.scanner for slide in slides})),
            first_week=weeks[run.first],
            last_week=weeks[run.last],
            before=round(run.before, 4),
            during=round(run.during, 4),
        )


def _values(slides: Iterable[_Slide], name: str) -> np.ndarray:
    return values_of((slide.values for slide in slides), name)


def _grouped(slides: Iterable[_Slide], key: Callable[[_Slide], Any]) -> dict[Any, list[_Slide]]:
    parts = defaultdict(list)
    for slide in slides:
        parts[key(slide)].append(slide)
    return {value: parts[value] for value in sorted(parts)}
