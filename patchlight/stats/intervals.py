"""95% intervals that allow for a patient's slides being alike, and estimates as text.

A share has Wilson's interval at its effective size. Any other measure has a jackknife over
patients, on a scale that keeps the interval within what the measure can be.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Difference, Interval, Performance

Z = 1.959964
# In a larger stratum, patients are left out several at a time.
MOST_LEFT_OUT = 250
# The ranges of a proportion and of a correlation.
UNIT = (0.0, 1.0)
SIGNED = (-1.0, 1.0)
IN_WORDS = {
    "patient": "Intervals of proportions are Wilson's, at an effective size from the estimated "
    "correlation of a patient's slides. Those of other measures are from a jackknife over "
    "patients, on the logit or log scale with Student's t.",
    "slide": "Intervals of proportions are Wilson's. Those of other measures are from a jackknife "
    "over slides, on the logit or log scale with Student's t.",
}
Statistic = Callable[[NDArray[np.bool_]], Mapping[str, float]]
"""Gives the measures of the chosen rows of a table. One that those rows cannot give is NaN."""


class Share(NamedTuple):
    """A measure that is a weighted proportion of rows. A row with weight 0 does not count."""

    hits: NDArray[np.bool_]
    weights: NDArray

    def of(self, rows: NDArray[np.bool_] | slice = slice(None)) -> float:
        """The proportion among the chosen rows, or NaN if none of them counts."""
        total = self.weights[rows].sum()
        return float(self.weights[rows][self.hits[rows]].sum() / total) if total else math.nan

    def size(self, patients: NDArray) -> float:
        """The effective sample size: how many independent cases the rows are worth.

        This is Kish's design effect, with Korn and Graubard's allowance for few patients.
        """
        counted = self.weights > 0
        hits = self.hits[counted]
        weights = self.weights[counted].astype(float)
        names, patient_of = np.unique(patients[counted], return_inverse=True)
        if_independent = _kish(weights)
        if_alike = _kish(np.bincount(patient_of, weights))
        if len(names) in (1, len(hits)) or hits.all() or not hits.any():
            return if_alike  # The correlation within patients cannot be estimated.
        effect = 1 + (if_independent / if_alike - 1) * _intraclass_correlation(hits, patient_of)
        allowance = (student(len(hits) - 1) / student(len(names) - 1)) ** 2
        return max(if_independent / effect * allowance, if_alike)

    def interval(self, patients: NDArray) -> Interval:
        low, high = wilson_interval(self.of(), self.size(patients))
        return float(low), float(high)


class StandardError(NamedTuple):
    """A standard error, with its degrees of freedom."""

    size: float
    freedom: float


@dataclass(frozen=True)
class Jackknife:
    """Some measures, and what they are when each patient is left out in turn.

    Attributes:
        strata: The stratum of each patient who was left out.
        fewest: The effective size of the smallest stratum, if each patient's rows are all alike.
    """

    values: Mapping[str, float]
    left_out: Mapping[str, NDArray]
    strata: NDArray
    fewest: float

    @classmethod
    def of(cls, statistic: Statistic, patients: NDArray, strata: NDArray) -> "Jackknife":
        """The jackknife of a statistic, given each row's patient and stratum."""
        names, patient_of = np.unique(patients, return_inverse=True)
        stratum_of_patient = np.zeros(len(names), int)
        np.maximum.at(stratum_of_patient, patient_of, strata)
        # The patients of a group are left out together. No group spans two strata.
        group_of_patient = np.zeros(len(names), int)
        for stratum in np.unique(stratum_of_patient):
            is_member = stratum_of_patient == stratum
            places = np.arange(is_member.sum()) % MOST_LEFT_OUT
            group_of_patient[is_member] = stratum * MOST_LEFT_OUT + places
        groups = np.unique(group_of_patient)
        if len(groups) == 1:
            groups = groups[:0]  # Without the only patient, nothing would be left to measure.
        values = statistic(np.ones(len(patients), bool))
        samples = [statistic(group_of_patient[patient_of] != group) for group in groups]
        left_out = {key: np.array([sample[key] for sample in samples]) for key in values}
        fewest = min(_kish(np.bincount(patient_of[strata == k])) for k in np.unique(strata))
        return cls(values, left_out, groups // MOST_LEFT_OUT, fewest)

    def deviations(self, key: str) -> NDArray:
        """Each patient's contribution to the measure's standard error, which is their norm."""
        values = self.left_out[key]
        deviations = values - self.values[key]
        for stratum in np.unique(self.strata):
            rows = self.strata == stratum
            size = rows.sum()
            if size > 1:
                deviations[rows] = (values[rows] - values[rows].mean()) * math.sqrt(1 - 1 / size)
        return deviations

    def interval(self, key: str, ends: Interval = UNIT) -> Interval | None:
        """The interval of a measure that lies between `ends`, of which one may be infinite."""
        low, high = ends
        value = self.values[key]
        error, freedom = self.error(key)
        is_inside = low + 1e-9 < value < high - 1e-9
        margin = error * student(freedom) if is_inside else 0.0
        if math.isinf(high - low):
            finite_end = low if math.isinf(high) else high
            return _on_log_scale(value, margin, finite_end) if margin else None
        width = high - low
        share = min(max((value - low) / width, 0), 1)
        if margin:
            lower, upper = _on_logit_scale(share, margin / width)
        else:
            # A perfect result shows no variance, so it gets the widest that its patients allow.
            lower, upper = wilson_interval(share, self.fewest)
        return float(low + width * lower), float(low + width * upper)

    def error(self, key: str) -> StandardError:
        """The standard error, which is 0 if none shows, and Satterthwaite's degrees of freedom."""
        variances = np.bincount(self.strata, np.square(self.deviations(key)))
        total = variances.sum()
        if math.isnan(total) or total <= 1e-20:
            return StandardError(0.0, 1.0)
        freedom_by_stratum = (np.bincount(self.strata) - 1).clip(min=1)
        freedom = total**2 / np.sum(variances**2 / freedom_by_stratum)
        return StandardError(math.sqrt(total), freedom)

    def minus(self, other: "Jackknife") -> "Jackknife":
        """The jackknife of the differences from another result on the same patients."""
        values = {key: value - other.values[key] for key, value in self.values.items()}
        left_out = {key: self.left_out[key] - other.left_out[key] for key in values}
        return replace(self, values=values, left_out=left_out)


def _on_log_scale(value: float, margin: float, end: float) -> Interval:
    """An interval that is symmetric in the logarithm of the distance from a range's finite end."""
    distance = value - end
    factor = math.exp(min(margin / abs(distance), 20))
    far = end + distance * factor
    near = end + distance / factor
    return min(far, near), max(far, near)


def _on_logit_scale(share: float, margin: float) -> Interval:
    """An interval of a number between 0 and 1 that is symmetric in its log-odds."""
    factor = math.exp(min(margin / (share * (1 - share)), 20))
    odds_against = 1 / share - 1
    return 1 / (1 + odds_against * factor), 1 / (1 + odds_against / factor)


def wilson_interval(share: Any, size: float, z: float = Z) -> tuple[Any, Any]:
    """Wilson's score interval of a proportion, or of an array of them, at `z` standard errors."""
    from statsmodels.stats.proportion import proportion_confint

    alpha = math.erfc(z / math.sqrt(2))
    low, high = proportion_confint(share * size, size, alpha, method="wilson")
    # Rounding error must not leave a share of 0 or 1 outside its own interval.
    return np.clip(low, 0, share), np.clip(high, share, 1)


def exact_interval(share: float, size: float) -> Interval:
    """Clopper and Pearson's 95% interval of a proportion."""
    from statsmodels.stats.proportion import proportion_confint

    low, high = proportion_confint(share * size, size, alpha=0.05, method="beta")
    return float(low), float(high)


def mean_of_known(values: Sequence[float], weights: NDArray | float = 1.0) -> float:
    """The weighted mean of the values that are not NaN, or NaN if there are none."""
    weights = np.where(np.isnan(values), 0, weights)
    if not weights.sum():
        return math.nan
    return float(weights @ np.nan_to_num(values) / weights.sum())


def json_number(value: float) -> float | None:
    """The value, or None if JSON cannot hold it."""
    return value if math.isfinite(value) else None


def json_numbers(measures: Mapping[str, float]) -> dict[str, float | None]:
    return {key: json_number(value) for key, value in measures.items()}


def _kish(weights: NDArray) -> float:
    """Kish's effective sample size of weighted cases."""
    return float(weights.sum() ** 2 / np.square(weights).sum())


def _intraclass_correlation(values: NDArray, groups: NDArray) -> float:
    """By one-way analysis of variance."""
    sizes = np.bincount(groups)
    means = np.bincount(groups, values) / sizes
    between = sizes @ np.square(means - values.mean()) / (len(sizes) - 1)
    within = np.square(values - means[groups]).sum() / (len(values) - len(sizes))
    usual_size = (len(values) - sizes @ sizes / len(values)) / (len(sizes) - 1)
    return float(np.clip((between - within) / (between + (usual_size - 1) * within), 0, 1))


def student(freedom: float) -> float:
    """The half-width of a 95% interval in standard errors, by Student's t."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


class Estimate(NamedTuple):
    """A value and its interval as text, which together read "0.912 (0.850 to 0.951)"."""

    value: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


def estimate(measured: Performance | Adjusted, key: str, lead: str = "") -> Estimate:
    """One measure as text. `lead` goes before its interval."""
    if key not in measured.measures:
        return Estimate("")
    value = measured.measures[key]
    if value is None:
        return Estimate("not defined")
    if key.endswith("_p"):
        return Estimate(p_text(value))
    text = _tiny_number_text if 0 < abs(value) < 0.002 else number_text
    if not measured.intervals.get(key):
        return Estimate(text(value))
    low, high = measured.intervals[key]
    return Estimate(text(value), f"{lead}{text(low)} to {text(high)}")


def paired_estimate(paired: Difference) -> Estimate:
    """A difference as text, with its sign."""
    sign = "+" if paired.difference >= 0 else ""
    low, high = paired.interval
    interval = f"{number_text(low)} to {number_text(high)}"
    return Estimate(sign + number_text(paired.difference), interval)


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def number_text(value: float) -> str:
    """Three decimals, or fewer for a large value."""
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if abs(value) >= 100:
        return f"{value:,.1f}"
    return f"{value:,.3f}"


def _tiny_number_text(value: float) -> str:
    return f"{value:.2g}"
