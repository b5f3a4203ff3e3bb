"""Measuring a folder's slides by week and by scanner, and a training cohort's for comparison."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.store.drift import UNKNOWN_SCANNER, Change, Drift, Group, Measure, TrainingCohort
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction, week_of
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of

# Finding the runs of weeks in which a measure stays away from what it was before.
# A week is compared with the folder's own earlier weeks, and not with the training cohort: a lab's
# case mix and stain differ from that cohort's from the first day, which is no change.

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


_UP = (1,)
_STAIN = Test(least_ratio=0.1)


class _Watched(NamedTuple):
    measure: Measure
    test: Test


FAILED = _Watched(
    Measure(heading="Failed", subject="the share of slides that fail", is_share=True),
    Test(is_rate=True, signs=_UP),
)
NOVELTY = _Watched(
    Measure(heading="Novelty", subject="the slides' novelty"), Test(least_ratio=0.2, signs=_UP)
)
# By their names in an outcome. They do not depend on the model.
QUALITY = {
    "stain_density": _Watched(
        Measure(heading="Stain density", subject="the stain", directions=("paler", "darker")),
        _STAIN,
    ),
    "stain_hue": _Watched(
        Measure(heading="Stain hue", subject="the stain", directions=("redder", "bluer")), _STAIN
    ),
    "blurred_share": _Watched(
        Measure(heading="Blurred", subject="the share of tissue out of focus", is_share=True),
        Test(is_share=True, least_difference=0.05, signs=_UP),
    ),
}


@dataclass(frozen=True)
class _Slide:
    week: date | None
    scanner: str
    patient: str
    values: dict[str, float]


def scanner_name(outcome: Outcome) -> str:
    return outcome.scanner or UNKNOWN_SCANNER


def with_training_cohort(
    info: ModelInfo, predictions: Collection[SlidePrediction], outcomes: Mapping[str, Outcome]
) -> ModelInfo:
    """The model's description, with what its out-of-fold predictions and their slides were like."""
    watched = _watched(task := task_of(info), predictions)
    del watched["failed"]  # A slide that failed was not trained on.
    slides = [_slide(task, outcomes[p.slide], p, None) for p in predictions if p.slide in outcomes]
    quartiles = {
        name: np.quantile(values, (0.25, 0.75)).round(4).tolist()
        for name, each in watched.items()
        if not each.measure.is_share and len(values := _values(slides, name))
    }
    levels = _group(slides, watched).values
    cohort = TrainingCohort(
        model_id=info.model_id, slides=len(slides), values=levels, quartiles=quartiles
    )
    return info.model_copy(update={"training_cohort": cohort})


def measure_drift(
    info: ModelInfo,
    predictions: Mapping[str, SlidePrediction],
    outcomes: Iterable[Outcome],
    earlier: Drift | None,
) -> Drift:
    """The folder's drift. A slide that fails on every run stays in the week of the first."""
    task, slides, unpredicted = task_of(info), [], {}
    for outcome in outcomes:
        if prediction := predictions.get(outcome.slide):
            week = prediction.predicted_at and week_of(prediction.predicted_at)
            slides.append(_slide(task, outcome, prediction, week))
        elif outcome.status in ("failed", "no_tissue"):
            week = (earlier and earlier.unpredicted.get(outcome.slide)) or week_of()
            unpredicted[outcome.slide] = week
            slides.append(_slide(task, outcome, None, week))
    watched = _watched(task, predictions.values())
    watched = {name: each for name, each in watched.items() if len(_values(slides, name))}
    dated = [slide for slide in slides if slide.week]

    def groups(slides: Iterable[_Slide], *by: str) -> tuple[Group, ...]:
        parts = _parted(slides, lambda slide: tuple(getattr(slide, name) for name in by))
        return tuple(
            _group(part, watched).model_copy(update=dict(zip(by, key, strict=True)))
            for key, part in parts.items()
        )

    return Drift(
        measures={name: each.measure for name, each in watched.items()},
        training=_comparable(info),
        weeks=groups(dated, "week"),
        scanners=groups(slides, "scanner"),
        scanner_weeks=groups(dated, "scanner", "week"),
        changes=tuple(c for name in watched for c in _changes(dated, name, watched[name].test)),
        undated=len(slides) - len(dated),
        unpredicted=unpredicted,
    )


def _watched(task: Task, predictions: Iterable[SlidePrediction]) -> dict[str, _Watched]:
    """The measures by name. A task that makes no call has its number watched."""
    of_calls = {}
    if prediction := next(iter(predictions), None):
        heading = task.display.listed(prediction.of_slide)[0]
        number = Measure(heading=heading, subject=f"the predicted {heading.lower()}")
        of_calls = {
            f"called_{call}": _Watched(
                Measure(
                    heading=f"Called {call}", subject=f"the share called {call}", is_share=True
                ),
                Test(is_rate=True),
            )
            for call in task.display.positives(prediction.of_slide)
        } or {"predicted": _Watched(number, Test())}
    return {"failed": FAILED, **of_calls, "novelty": NOVELTY, **QUALITY}


def _slide(
    task: Task, outcome: Outcome, prediction: SlidePrediction | None, week: date | None
) -> _Slide:
    values = {name: getattr(outcome, name) for name in QUALITY}
    values["failed"] = outcome.status == "failed"
    if prediction:
        calls = task.display.positives(prediction.of_slide)
        values |= {f"called_{call}": is_made for call, is_made in calls.items()}
        values["predicted"] = task.display.listed(prediction.of_slide)[1]
        values["novelty"] = prediction.novelty
    known = {name: float(value) for name, value in values.items() if value is not None}
    patient = prediction.patient if prediction else outcome.slide
    return _Slide(week, scanner_name(outcome), patient, known)


def _comparable(info: ModelInfo) -> TrainingCohort | None:
    """The training cohort, without the calls and novelty that `calibrate` has since moved."""
    if (cohort := info.training_cohort) is None or cohort.model_id == info.model_id:
        return cohort
    parts = {"values": cohort.values.items(), "quartiles": cohort.quartiles.items()}
    kept = {part: {k: v for k, v in items if k in QUALITY} for part, items in parts.items()}
    return cohort.model_copy(update=kept)


def _group(slides: Sequence[_Slide], watched: Mapping[str, _Watched]) -> Group:
    levels = {
        name: round(each.test.level(values), 4)
        for name, each in watched.items()
        if len(values := _values(slides, name))
    }
    return Group(slides=len(slides), failed=int(_values(slides, "failed").sum()), values=levels)


def _changes(slides: Sequence[_Slide], name: str, test: Test) -> list[Change]:
    """Each scanner's own changes, and then those that show only in the other scanners together."""
    by_scanner = _parted(slides, lambda slide: slide.scanner)
    changes = [change for part in by_scanner.values() for change in _changes_of(part, name, test)]
    steady = by_scanner.keys() - {change.scanners[0] for change in changes}
    if len(steady) > 1:
        changes += _changes_of([slide for slide in slides if slide.scanner in steady], name, test)
    return changes


def _changes_of(slides: Sequence[_Slide], name: str, test: Test) -> Iterator[Change]:
    # A patient's slides are alike, and would each pass for new evidence.
    one_each = {(s.week, s.patient): s for s in slides if name in s.values}.values()
    by_week = _parted(one_each, lambda slide: slide.week)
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
    return np.array([slide.values[name] for slide in slides if name in slide.values])


def _parted(slides: Iterable[_Slide], key: Callable[[_Slide], Any]) -> dict[Any, list[_Slide]]:
    parts = defaultdict(list)
    for slide in slides:
        parts[key(slide)].append(slide)
    return {value: parts[value] for value in sorted(parts)}
