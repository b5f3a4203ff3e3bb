"""How every task measures its predictions, and paired differences between two results."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from patchlight.stats.intervals import (
    Jackknife,
    Share,
    Statistic,
    Z,
    json_numbers,
    mean_of_known,
    student,
)
from patchlight.stats.regressions import Fit
from patchlight.store.metrics import Adjusted, Difference, Interval, Performance
from patchlight.tasks.measures import ALL_MEASURES, Measure

# Where tasks share a key, the first name wins: "AUROC", and not "Mean AUROC".
MEASURE_NAMES = {measure.key: measure.name for measure in reversed(ALL_MEASURES)}
SIGN_FLIPS = 9999
_PROPORTIONS = (
    "Differences are paired. Those of proportions have Bonett and Price's interval and McNemar's "
    "exact test"
)
IN_WORDS = {
    "patient": f"{_PROPORTIONS}, in which a patient's slides change sides together. The others "
    "have a jackknife over patients, and a two-sided t-test.",
    "slide": f"{_PROPORTIONS}. The others have a jackknife over slides, and a two-sided t-test.",
}

TaskType = TypeVar("TaskType")


@dataclass(frozen=True)
class LabelledPredictions:
    """Slides' or patients' predictions beside their targets. Each array has a row for each name.

    If `within` is set, it holds each row's fold or site, and a row is ranked only within that.
    """

    names: NDArray[np.str_]
    patients: NDArray[np.str_]
    targets: NDArray
    predictions: NDArray[np.object_]
    within: NDArray[np.str_] | None = None

    @cached_property
    def jackknives(self) -> "list[tuple[Scoring, Jackknife]]":
        """The jackknives of these rows so far. Intervals and paired differences share them."""
        return []

    @property
    def outputs(self) -> NDArray[np.float64]:
        return np.array([prediction.logits for prediction in self.predictions])

    def select(self, rows: NDArray) -> "LabelledPredictions":
        """Some of the rows, chosen by a mask or by their numbers."""
        return LabelledPredictions(
            names=self.names[rows],
            patients=self.patients[rows],
            targets=self.targets[rows],
            predictions=self.predictions[rows],
            within=None if self.within is None else self.within[rows],
        )

    def first_rows(self) -> NDArray[np.int64]:
        """The number of each patient's first row."""
        _, rows = np.unique(self.patients, return_index=True)
        return rows

    def once(self) -> "LabelledPredictions":
        """One row for each patient, for the tests that take rows to be independent."""
        return self.select(self.first_rows())

    def of_model(self, name: str) -> "LabelledPredictions | None":
        """The same rows as another model, such as the baseline, predicts them, if it does."""
        if not all(name in prediction.others for prediction in self.predictions):
            return None
        others = np.fromiter((prediction.others[name] for prediction in self.predictions), object)
        return replace(self, predictions=others)


@dataclass(frozen=True)
class Scoring(ABC, Generic[TaskType]):
    """Computes a task's measures.

    Attributes:
        declared: The task's table in `tasks.measures`. Its first measure is the main one.
        measures: The name of each declared measure, by its key.
        chance: The main measure of a model that knows nothing.
        notable: The main measure from which a confounder is worth a caution.
        effect: What a coefficient of `regress` is called in reports.
        is_effect_a_ratio: Whether reports show the coefficient's exponential.
        has_adjusted_tests: Whether `adjusted` gives figures, which it does even with no columns.
    """

    declared: ClassVar[tuple[Measure, ...]] = ()
    measures: ClassVar[dict[str, str]]
    chance: ClassVar[float] = 0.5
    notable: ClassVar[float]
    effect: ClassVar[str]
    is_effect_a_ratio: ClassVar[bool] = True
    has_adjusted_tests: ClassVar[bool] = False
    task: TaskType

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.measures = {measure.key: measure.name for measure in cls.declared}

    @classmethod
    def main_measure(cls) -> str:
        """The key of the measure by which results are judged."""
        return cls.declared[0].key

    @abstractmethod
    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        """A fast function from chosen rows to the measures that get a jackknife interval."""

    def shares(self, labelled: LabelledPredictions) -> dict[str, Share]:
        """The measures that are proportions, which get Wilson's interval."""
        return {}

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """Each target's stratum. Intervals take the number of patients in a stratum as fixed."""
        return np.zeros(len(targets), np.int64)

    def pairs(self, targets: NDArray) -> float:
        """The weight of these rows, when measures within folds or sites are averaged."""
        return len(targets)

    def by_target(self, labelled: LabelledPredictions) -> "dict[str, TargetRows]":
        """Each target's own scoring and rows, if the task has several targets."""
        return {}

    def main(self, labelled: LabelledPredictions) -> float | None:
        """The value of the main measure."""
        return self.measure(labelled)[self.main_measure()]

    def measure(self, labelled: LabelledPredictions) -> dict[str, float | None]:
        """The values of the `statistic` and the `shares`, without intervals."""
        all_rows = np.ones(len(labelled.names), bool)
        return json_numbers(self._all_measures(labelled)(all_rows))

    def jackknife(self, labelled: LabelledPredictions) -> Jackknife:
        for scoring, known in labelled.jackknives:
            if scoring == self:
                return known
        strata = self.strata(labelled.targets)
        jackknife = Jackknife.of(self._all_measures(labelled), labelled.patients, strata)
        labelled.jackknives.append((self, jackknife))
        return jackknife

    def estimates(self, labelled: LabelledPredictions) -> Performance:
        """The measures, and the intervals of those that are defined."""
        jackknife = self.jackknife(labelled)
        shares = self.shares(labelled)
        ranges = {measure.key: measure.range for measure in self.declared}
        intervals = {}
        for key, value in jackknife.values.items():
            if not math.isfinite(value):
                continue
            if key in shares:
                intervals[key] = shares[key].interval(labelled.patients)
            elif interval := jackknife.interval(key, ranges[key]):
                intervals[key] = interval
        measures = json_numbers(jackknife.values)
        return Performance(n=len(labelled.names), measures=measures, intervals=intervals)

    @abstractmethod
    def performance(self, labelled: LabelledPredictions) -> Performance:
        """The `estimates`, with the task's further figures and its curves."""

    @staticmethod
    @abstractmethod
    def headline(performance: Performance) -> str:
        """A performance in a phrase."""

    @abstractmethod
    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        """The outputs for a bag of which only its group is known.

        `targets` are those of the group, and `everywhere` those of the whole cohort.
        """

    def contrasts(self, labelled: LabelledPredictions) -> dict[str, tuple[NDArray, NDArray]]:
        """The outcomes to give to `regress`, by name, each with the model's scores for it."""
        return {"": (labelled.targets, labelled.outputs[:, 0])}

    @abstractmethod
    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        """The task's usual regression of the rows' targets."""

    def adjusted(
        self, rows: LabelledPredictions, columns: NDArray, sites: NDArray | None
    ) -> Adjusted | None:
        """Tests of whether the last column adds to the other columns, if the task has any."""
        return None

    def _all_measures(self, labelled: LabelledPredictions) -> Statistic:
        """The `statistic` and the `shares` as one function."""
        ranking = self.statistic(labelled) if labelled.within is None else self._within(labelled)
        shares = self.shares(labelled)

        def measure(rows: NDArray[np.bool_]) -> dict[str, float]:
            proportions = {key: share.of(rows) for key, share in shares.items()}
            return {**ranking(rows), **proportions}

        return measure

    def _within(self, labelled: LabelledPredictions) -> Statistic:
        """The weighted mean of the statistic over the groups of `within`."""
        assert labelled.within is not None
        groups = [labelled.within == name for name in np.unique(labelled.within)]
        statistics = [self.statistic(labelled.select(group)) for group in groups]
        # A jackknife changes few groups at a time, so the others' values are computed only once.
        complete_values = [
            statistic(np.ones(group.sum(), bool))
            for statistic, group in zip(statistics, groups, strict=True)
        ]
        complete_weights = [self.pairs(labelled.targets[group]) for group in groups]

        def measure(rows: NDArray[np.bool_]) -> dict[str, float]:
            values = list(complete_values)
            weights = np.array(complete_weights, float)
            for k, group in enumerate(groups):
                kept = rows[group]
                if not kept.any():
                    weights[k] = 0
                elif not kept.all():
                    weights[k] = self.pairs(labelled.targets[group][kept])
                    values[k] = statistics[k](kept)
            return {
                key: mean_of_known([of_group[key] for of_group in values], weights)
                for key in values[0]
            }

        return measure


class TargetRows(NamedTuple):
    """One target of several: its own scoring, and the rows in which it is known."""

    scoring: Scoring
    rows: LabelledPredictions


Scored = tuple[LabelledPredictions, Performance]


def differences(scoring: Scoring, first: Scored, second: Scored) -> dict[str, Difference]:
    """The first result minus the second, in every measure that has an interval in both."""
    rows, performance = first
    other_rows, other_performance = second
    shares = scoring.shares(rows)
    other_shares = scoring.shares(other_rows)
    jackknife = scoring.jackknife(rows)
    other_jackknife = scoring.jackknife(other_rows)
    found = {}
    for key in scoring.measures:
        has_intervals = key in performance.intervals and key in other_performance.intervals
        if key not in jackknife.values or not has_intervals:
            continue
        if key in shares and np.array_equal(shares[key].weights, other_shares[key].weights):
            found[key] = _of_shares(shares[key], other_shares[key], rows.patients)
        elif jackknife.error(key).size and other_jackknife.error(key).size:
            found[key] = _of_jackknife(jackknife.minus(other_jackknife), key)
        else:
            found[key] = _of_intervals(
                jackknife.values[key],
                performance.intervals[key],
                other_jackknife.values[key],
                other_performance.intervals[key],
            )
    return found


def _of_shares(first: Share, second: Share, patients: NDArray) -> Difference:
    """The difference of two proportions of the same rows."""
    counted = first.weights > 0
    weights = first.weights[counted] / first.weights[counted].mean()
    _, patient_of = np.unique(patients[counted], return_inverse=True)
    row_gains = first.hits.astype(int) - second.hits
    gains = np.bincount(patient_of, weights * row_gains[counted])
    # Bonett and Price add a case on each side, so that full agreement is not certain.
    padded_sizes = np.append(np.bincount(patient_of, weights), [1, 1])
    padded_gains = np.append(gains, [1, -1])
    centre = padded_gains.sum() / padded_sizes.sum()
    margin = Z * np.linalg.norm(padded_gains - centre * padded_sizes) / padded_sizes.sum()
    gap = first.of() - second.of()
    low = min(centre - margin, gap)
    high = max(centre + margin, gap)
    return Difference(
        difference=gap,
        interval=(max(low, -1), min(high, 1)),
        p_value=_sign_test(gains[np.abs(gains) > 1e-9]),
    )


def _sign_test(gains: NDArray) -> float:
    """The p-value of the patients' summed gains, if each gain could as well have been a loss."""
    from scipy.stats import binomtest, permutation_test

    if not len(gains):
        return 1.0
    if np.ptp(np.abs(gains)) < 1e-9:
        return float(binomtest(int(np.sum(gains > 0)), len(gains)).pvalue)
    flips = {"permutation_type": "samples", "n_resamples": SIGN_FLIPS, "batch": 1000}
    return float(permutation_test((gains,), np.sum, **flips, random_state=0).pvalue)


def _of_jackknife(jackknife: Jackknife, key: str) -> Difference:
    """A t-test and its interval, from the jackknife of the differences."""
    from scipy.special import stdtr

    gap = jackknife.values[key]
    error, freedom = jackknife.error(key)
    p_value = float(2 * stdtr(freedom, -abs(gap) / max(error, 1e-9)))
    margin = error * student(freedom)
    return Difference(difference=gap, interval=(gap - margin, gap + margin), p_value=p_value)


def _of_intervals(
    value: float, interval: Interval, other_value: float, other_interval: Interval
) -> Difference:
    """Newcombe's way to join two intervals, for a perfect result, which shows no variance."""
    low, high = interval
    other_low, other_high = other_interval
    below = math.hypot(value - low, other_high - other_value)
    above = math.hypot(high - value, other_value - other_low)
    gap = value - other_value
    error = max(below if gap > 0 else above, 1e-12) / Z
    p_value = math.erfc(abs(gap) / error / math.sqrt(2))
    return Difference(difference=gap, interval=(gap - below, gap + above), p_value=p_value)
