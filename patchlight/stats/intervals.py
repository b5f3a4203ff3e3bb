"""95% intervals that allow for a patient's slides being alike, and estimates as text.

A share has Wilson's interval at its effective size. Any other measure has a jackknife over
patients, on a scale that keeps the interval within what the measure can be.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Difference, Interval, Performance

Z = 1.959964
# In a larger stratum, patients are left out several at a time.
MOST_LEFT_OUT = 250
UNIT, SIGNED = (0.0, 1.0), (-1.0, 1.0)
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
    """A measure that is a weighted share of rows. A row that it does not count has no weight."""

    hits: NDArray[np.bool_]
    weights: NDArray

    def of(self, rows: NDArray[np.bool_] | slice = slice(None)) -> float:
        total = self.weights[rows].sum()
        return float(self.weights[rows][self.hits[rows]].sum() / total) if total else math.nan

    def size(self, patients: NDArray) -> float:
        """How many independent cases its rows are worth.

        This is Kish's design effect, with Korn and Graubard's allowance for few patients.
        """
        counted = self.weights > 0
        hits, weights = self.hits[counted], self.weights[counted].astype(float)
        patient_of = np.unique(patients[counted], return_inverse=True)[1]
        most, least = _kish(weights), _kish(np.bincount(patient_of, weights))
        if patient_of.max() + 1 in (1, len(hits)) or hits.all() or not hits.any():
            return least
        effect = 1 + (most / least - 1) * _intraclass_correlation(hits, patient_of)
        return max(most / effect * (student(len(hits) - 1) / student(patient_of.max())) ** 2, least)

    def interval(self, patients: NDArray) -> Interval:
        low, high = wilson_interval(self.of(), self.size(patients))
        return float(low), float(high)


@dataclass(frozen=True)
class Jackknife:
    """Some measures, and what they are when each patient is left out in turn.

    Attributes:
        strata: The stratum of each patient who was left out.
        fewest: What the smallest stratum is worth if each patient's rows are all alike.
    """

    values: Mapping[str, float]
    left_out: Mapping[str, NDArray]
    strata: NDArray
    fewest: float

    @classmethod
    def of(cls, statistic: Statistic, patients: NDArray, strata: NDArray) -> "Jackknife":
        names, patient_of = np.unique(patients, return_inverse=True)
        stratum, group = np.zeros((2, len(names)), int)
        np.maximum.at(stratum, patient_of, strata)
        for k in np.unique(stratum):
            group[stratum == k] = k * MOST_LEFT_OUT + np.arange(sum(stratum == k)) % MOST_LEFT_OUT
        groups = np.unique(group)
        values = statistic(np.ones(len(patients), bool))
        samples = [statistic(group[patient_of] != g) for g in groups if len(groups) > 1]
        left_out = {key: np.array([sample[key] for sample in samples]) for key in values}
        fewest = min(_kish(np.bincount(patient_of[strata == k])) for k in np.unique(strata))
        return cls(values, left_out, groups[: len(samples)] // MOST_LEFT_OUT, fewest)

    def deviations(self, key: str) -> NDArray:
        """Each patient's part in the measure's standard error, which is their norm."""
        values, deviations = self.left_out[key], self.left_out[key] - self.values[key]
        for k in np.unique(self.strata):
            if (size := np.sum(rows := self.strata == k)) > 1:
                deviations[rows] = (values[rows] - values[rows].mean()) * math.sqrt(1 - 1 / size)
        return deviations

    def interval(self, key: str, ends: Interval = UNIT) -> Interval | None:
        """The interval of a measure that lies between `ends`, of which one may be infinite."""
        (low, high), value = ends, self.values[key]
        error, freedom = self.error(key)
        reach = error * student(freedom) if low + 1e-9 < value < high - 1e-9 else 0.0
        if math.isinf(high - low):
            end = low if math.isinf(high) else high
            factor = math.exp(min(reach / abs(value - end), 20)) if reach else 0
            far, near = end + (value - end) * factor, end + (value - end) / (factor or 1)
            return (min(far, near), max(far, near)) if reach else None
        share = min(max((value - low) / (high - low), 0), 1)
        # A perfect result shows no variance, so it gets the most that its patients allow.
        shares = wilson_interval(share, self.fewest)
        if reach:
            factor = math.exp(min(reach / (high - low) / (share * (1 - share)), 20))
            shares = (1 / (1 + (1 / share - 1) * factor), 1 / (1 + (1 / share - 1) / factor))
        return float(low + (high - low) * shares[0]), float(low + (high - low) * shares[1])

    def error(self, key: str) -> tuple[float, float]:
        """The standard error, which is 0 if none shows, and Satterthwaite's degrees of freedom."""
        variances = np.bincount(self.strata, np.square(self.deviations(key)))
        if not (total := variances.sum()) > 1e-20:
            return 0.0, 1.0
        freedom = total**2 / np.sum(variances**2 / (np.bincount(self.strata) - 1).clip(min=1))
        return math.sqrt(total), freedom

    def minus(self, other: "Jackknife") -> "Jackknife":
        """That of the differences from another result on the same patients."""
        values = {key: value - other.values[key] for key, value in self.values.items()}
        left_out = {key: self.left_out[key] - other.left_out[key] for key in values}
        return replace(self, values=values, left_out=left_out)


def wilson_interval(share: Any, size: float, z: float = Z) -> tuple[Any, Any]:
    """The score interval of a proportion, or of an array of them."""
    centre = (share * size + z**2 / 2) / (size + z**2)
    half = z * np.sqrt(size * share * (1 - share) + z**2 / 4) / (size + z**2)
    return np.clip(centre - half, 0, share), np.clip(centre + half + 1e-15, share, 1)


def exact_interval(share: float, size: float) -> Interval:
    """Clopper and Pearson's interval of a proportion."""
    from scipy.special import betaincinv

    hits, misses = share * size, (1 - share) * size
    low = betaincinv(hits, misses + 1, 0.025) if hits > 0 else 0
    return float(low), float(betaincinv(hits + 1, misses, 0.975) if misses > 0 else 1)


def json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def json_numbers(measures: Mapping[str, float]) -> dict[str, float | None]:
    return {key: json_number(value) for key, value in measures.items()}


def _kish(weights: NDArray) -> float:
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
    """How many standard errors a 95% interval reaches."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


class Estimate(NamedTuple):
    """A value and its interval as text, which together read "0.912 (0.850 to 0.951)"."""

    value: str
    interval: str = ""

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


def estimate(measured: Performance | Adjusted, key: str, lead: str = "") -> Estimate:
    if (value := measured.measures.get(key)) is None:
        return Estimate("not defined" if key in measured.measures else "")
    if key.endswith("_p"):
        return Estimate(p_text(value))
    text = "{:.2g}".format if 0 < abs(value) < 0.002 else _number_text
    bounds = " to ".join(map(text, measured.intervals.get(key, ())))
    return Estimate(text(value), bounds and lead + bounds)


def paired_estimate(paired: Difference) -> Estimate:
    value = "+" * (paired.difference >= 0) + _number_text(paired.difference)
    return Estimate(value, " to ".join(map(_number_text, paired.interval)))


def p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def _number_text(value: float) -> str:
    """Three decimals, or as many fewer as a value in its own units needs."""
    return f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 100 else 3}f}"
