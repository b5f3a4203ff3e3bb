"""What every task supplies to measure predictions, and paired differences between two results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from patchlight.stats.intervals import UNIT, Jackknife, Share, Statistic, Z, json_numbers, student
from patchlight.stats.regressions import Fit
from patchlight.store.metrics import Adjusted, Difference, Interval, Performance
from patchlight.tasks.measures import ALL_MEASURES

if TYPE_CHECKING:
    from patchlight.tasks.base import Task


# Where tasks share a key, the first name wins: "AUROC", and not "Mean AUROC".
MEASURE_NAMES = {measure.key: measure.name for measure in reversed(ALL_MEASURES)}


@dataclass(frozen=True)
class LabelledPredictions:
    """Slides' or patients' predictions beside the truth. Each array has a row for each name.

    With `within`, a row is ranked only against the others of its fold or site.
    """

    names: NDArray[np.str_]
    patients: NDArray[np.str_]
    targets: NDArray
    predictions: NDArray[np.object_]
    within: NDArray[np.str_] | None = None

    @property
    def outputs(self) -> NDArray[np.float64]:
        return np.array([prediction.logits for prediction in self.predictions])

    def select(self, rows: NDArray) -> "LabelledPredictions":
        return replace(self, **{k: v[rows] for k, v in vars(self).items() if v is not None})

    def once(self) -> "LabelledPredictions":
        """Each patient's first row, for the tests that take rows to be independent."""
        return self.select(np.unique(self.patients, return_index=True)[1])

    def of_model(self, name: str) -> "LabelledPredictions | None":
        """The same rows as one of the `others` predicts them, such as the baseline."""
        if not all(name in prediction.others for prediction in self.predictions):
            return None
        others = np.fromiter((prediction.others[name] for prediction in self.predictions), object)
        return replace(self, predictions=others)


@dataclass(frozen=True)
class Scoring(ABC):
    """A task's measures.

    Attributes:
        measures: Their keys in the metrics, with their names. The first is the main one.
        explanations: What those measures mean that a co-author may not know.
        ranges: The ends of those of the `statistic` that do not lie between 0 and 1.
        chance: The main measure of a model that knows nothing.
        notable: The main measure from which a confounder is worth a caution.
        effect: What a coefficient of `regress` is called. A ratio is its exponential.
    """

    measures: ClassVar[dict[str, str]]
    explanations: ClassVar[dict[str, str]]
    ranges: ClassVar[dict[str, Interval]] = {}
    chance: ClassVar[float] = 0.5
    notable: ClassVar[float]
    effect: ClassVar[str]
    task: "Task"

    @classmethod
    def main_measure(cls) -> str:
        return next(iter(cls.measures))

    @abstractmethod
    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        """A quick way to those `measures` of any rows that are no `shares`."""

    def shares(self, labelled: LabelledPredictions) -> dict[str, Share]:
        return {}

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """A number for each target. Intervals take the number of patients of each as given."""
        return np.zeros(len(targets), np.int64)

    def pairs(self, targets: NDArray) -> float:
        """What some rows count for, when measures within folds or sites are averaged."""
        return len(targets)

    def by_target(self, labelled: LabelledPredictions) -> "dict[str, Part]":
        """Each target's own scoring and rows, if the task has several."""
        return {}

    def main(self, labelled: LabelledPredictions) -> float | None:
        return self.measure(labelled)[self.main_measure()]

    def measure(self, labelled: LabelledPredictions) -> dict[str, float | None]:
        return json_numbers(self._all(labelled)(np.ones(len(labelled.names), bool)))

    def jackknife(self, labelled: LabelledPredictions) -> Jackknife:
        return Jackknife.of(self._all(labelled), labelled.patients, self.strata(labelled.targets))

    def estimates(self, labelled: LabelledPredictions) -> Performance:
        """The measures, and the intervals of those that are defined."""
        jackknife, shares = self.jackknife(labelled), self.shares(labelled)
        intervals = {
            key: shares[key].interval(labelled.patients)
            if key in shares
            else jackknife.interval(key, self.ranges.get(key, UNIT))
            for key, value in jackknife.values.items()
            if math.isfinite(value)
        }
        return Performance(
            n=len(labelled.names),
            measures=json_numbers(jackknife.values),
            intervals={key: interval for key, interval in intervals.items() if interval},
        )

    @abstractmethod
    def performance(self, labelled: LabelledPredictions) -> Performance:
        """The `estimates`, with the task's further figures and its curves."""

    @staticmethod
    @abstractmethod
    def headline(performance: Performance) -> str:
        """A performance in a phrase."""

    @abstractmethod
    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        """The outputs for a bag of which it is only known that it is like some of all targets."""

    def contrasts(self, labelled: LabelledPredictions) -> dict[str, tuple[NDArray, NDArray]]:
        """What `regress` is to explain, by name: the outcomes, and the model's scores of them."""
        return {"": (labelled.targets, labelled.outputs[:, 0])}

    @abstractmethod
    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        """The task's usual regression of the rows' targets."""

    def adjusted(
        self, rows: LabelledPredictions, columns: NDArray, sites: NDArray | None
    ) -> Adjusted | None:
        """Whether the last column adds to the others, if the task has measures for that."""
        return None

    def _all(self, labelled: LabelledPredictions) -> Statistic:
        ranking = self.statistic(labelled) if labelled.within is None else self._within(labelled)
        shares = self.shares(labelled)
        return lambda rows: {**ranking(rows), **{key: shares[key].of(rows) for key in shares}}

    def _within(self, labelled: LabelledPredictions) -> Statistic:
        """The mean of the statistic over the groups of `within`."""
        assert labelled.within is not None
        groups = [labelled.within == name for name in np.unique(labelled.within)]
        statistics = [self.statistic(labelled.select(group)) for group in groups]
        whole = [f(group[group]) for f, group in zip(statistics, groups, strict=True)]
        weights = np.array([self.pairs(labelled.targets[group]) for group in groups], float)

        def measure(rows: NDArray[np.bool_]) -> dict[str, float]:
            each, weight = list(whole), weights.copy()
            for k, group in enumerate(groups):
                if not (kept := rows[group]).all():
                    weight[k] = self.pairs(labelled.targets[group][kept]) if kept.any() else 0
                    each[k] = statistics[k](kept) if kept.any() else each[k]
            return {key: mean_of_known([part[key] for part in each], weight) for key in each[0]}

        return measure


Part = tuple[Scoring, LabelledPredictions]


def mean_of_known(values: Any, weights: Any = 1.0) -> float:
    weights = np.where(np.isnan(values), 0, weights)
    return float(weights @ np.nan_to_num(values) / weights.sum()) if weights.sum() else math.nan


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
Scored = tuple[LabelledPredictions, Performance]


def differences(scoring: Scoring, first: Scored, second: Scored) -> dict[str, Difference]:
    """The first result minus the second, in every measure that has an interval in both."""
    results, performances = (first[0], second[0]), (first[1], second[1])
    shares, jackknives = list(map(scoring.shares, results)), list(map(scoring.jackknife, results))
    found = {}
    for key in scoring.measures:
        if key not in jackknives[0].values or not all(key in p.intervals for p in performances):
            continue
        if key in shares[0] and np.array_equal(shares[0][key].weights, shares[1][key].weights):
            found[key] = _of_shares(shares[0][key], shares[1][key], results[0].patients)
        elif all(jackknife.error(key)[0] for jackknife in jackknives):
            found[key] = _of_jackknife(jackknives[0].minus(jackknives[1]), key)
        else:
            values = [jackknife.values[key] for jackknife in jackknives]
            found[key] = _of_intervals(values, [p.intervals[key] for p in performances])
    return found


def _of_shares(first: Share, second: Share, patients: NDArray) -> Difference:
    counted = first.weights > 0
    weights = first.weights[counted] / first.weights[counted].mean()
    patient_of = np.unique(patients[counted], return_inverse=True)[1]
    gains = np.bincount(patient_of, weights * (first.hits.astype(int) - second.hits)[counted])
    # Bonett and Price add a case on each side, so that full agreement is not certain.
    sizes, added = np.append(np.bincount(patient_of, weights), [1, 1]), np.append(gains, [1, -1])
    centre = added.sum() / sizes.sum()
    reach = Z * np.linalg.norm(added - centre * sizes) / sizes.sum()
    gap = first.of() - second.of()
    return Difference(
        difference=gap,
        interval=(max(min(centre - reach, gap), -1), min(max(centre + reach, gap), 1)),
        p_value=_sign_test(gains[np.abs(gains) > 1e-9]),
    )


def _sign_test(gains: NDArray) -> float:
    """How often the patients' gains sum to as much if each could as well have been a loss."""
    from scipy.stats import binomtest, permutation_test

    if not len(gains):
        return 1.0
    if np.ptp(np.abs(gains)) < 1e-9:
        return float(binomtest(int(np.sum(gains > 0)), len(gains)).pvalue)
    flips = {"permutation_type": "samples", "n_resamples": SIGN_FLIPS, "batch": 1000}
    return float(permutation_test((gains,), np.sum, **flips, random_state=0).pvalue)


def _of_jackknife(jackknife: Jackknife, key: str) -> Difference:
    from scipy.special import stdtr

    gap, (error, freedom) = jackknife.values[key], jackknife.error(key)
    p_value = float(2 * stdtr(freedom, -abs(gap) / max(error, 1e-9)))
    reach = error * student(freedom)
    return Difference(difference=gap, interval=(gap - reach, gap + reach), p_value=p_value)


def _of_intervals(values: Sequence[float], intervals: Sequence[Interval]) -> Difference:
    """Newcombe's way to join two intervals, for a perfect result, which shows no variance."""
    (down, up), (other_down, other_up) = np.abs(np.array(intervals) - np.c_[list(values)])
    below, above = math.hypot(down, other_up), math.hypot(up, other_down)
    gap = values[0] - values[1]
    error = max(below if gap > 0 else above, 1e-12) / Z
    p_value = math.erfc(abs(gap) / error / math.sqrt(2))
    return Difference(difference=gap, interval=(gap - below, gap + above), p_value=p_value)
