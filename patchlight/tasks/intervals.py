"""95% intervals: from resampling patients, and by formula where resampling is too narrow.

Resamples of a small or nearly perfect result are all alike, so their interval claims a certainty
that the data do not have. The formulas hold there.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Difference, Interval

RESAMPLES = 1000
TAILS = (0.025, 0.975)
Z = 1.959964
Statistic = Callable[[NDArray], Mapping[str, float]]
"""Gives the measures of some rows of a table. One that those rows cannot give is NaN."""


def resampled(patients: NDArray, strata: NDArray, statistic: Statistic) -> dict[str, NDArray]:
    """Each measure in every resample. Patients are drawn whole, and within their stratum."""
    names, patient_of = np.unique(patients, return_inverse=True)
    stratum = np.zeros(len(names), int)
    np.maximum.at(stratum, patient_of, strata)
    groups = [np.flatnonzero(stratum == k) for k in np.unique(stratum)]
    rng, rows, samples = np.random.default_rng(0), np.arange(len(patients)), []
    for _ in range(RESAMPLES):
        drawn = np.concatenate(
            [group[rng.integers(len(group), size=len(group))] for group in groups]
        )
        samples.append(statistic(rows.repeat(np.bincount(drawn, minlength=len(names))[patient_of])))
    return {name: np.array([sample[name] for sample in samples]) for name in samples[0]}


def percentile_intervals(samples: Mapping[str, NDArray]) -> dict[str, Interval]:
    known = {name: values[np.isfinite(values)] for name, values in samples.items()}
    return {key: tuple(np.quantile(v, TAILS).tolist()) for key, v in known.items() if len(v)}


def effective_size(patients: NDArray) -> float:
    """How many independent cases these rows are worth at least, if a patient's rows all agree."""
    sizes = np.unique(patients, return_counts=True)[1]
    return float(sizes.sum() ** 2 / np.square(sizes).sum()) if len(sizes) else 0.0


def exact_interval(share: float, size: float) -> Interval:
    """Clopper and Pearson's interval of a proportion."""
    from scipy.special import betaincinv

    hits, misses = share * size, (1 - share) * size
    low = betaincinv(hits, misses + 1, TAILS[0]) if hits > 0 else 0
    return float(low), float(betaincinv(hits + 1, misses, TAILS[1]) if misses > 0 else 1)


def wilson_interval(share: Any, size: float, z: float = Z) -> tuple[Any, Any]:
    """The score interval of a proportion, or of an array of them."""
    centre = (share * size + z**2 / 2) / (size + z**2)
    half = z * np.sqrt(size * share * (1 - share) + z**2 / 4) / (size + z**2)
    return np.clip(centre - half, 0, share), np.clip(centre + half, share, 1)


def concordance_interval(area: float, positives: float, negatives: float) -> Interval:
    """Newcombe's score interval of an AUROC, with Hanley and McNeil's variance."""
    true = np.linspace(0, 1, 20_001)
    each = (positives + negatives) / 2 - 1
    spread = true * (1 - true) * (1 + each * ((1 - true) / (2 - true) + true / (1 + true)))
    kept = np.append(true[np.square(true - area) <= Z**2 * spread / (positives * negatives)], area)
    return float(kept.min()), float(kept.max())


def mean_interval(values: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """The interval of the mean of independent estimates, from each one's own."""
    below, above = np.linalg.norm(np.transpose(intervals) - np.array(values), axis=1) / len(values)
    return float(np.mean(values) - below), float(np.mean(values) + above)


def widest(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def difference(
    values: Sequence[float], intervals: Sequence[Interval], samples: Sequence[NDArray]
) -> Difference:
    """The first value minus the second, on the same patients, with an interval and a p-value.

    Zou's method joins the two intervals, given the correlation of the two in the same resamples.
    """
    pairs = np.array(samples)[:, np.isfinite(samples).all(axis=0)]
    varies = pairs.shape[1] > 1 and np.ptp(pairs, axis=1).min() > 1e-12
    correlation = np.corrcoef(pairs)[0, 1] if varies else 0.0
    (down, up), (other_down, other_up) = np.abs(np.array(intervals) - np.c_[list(values)])
    below, above = (
        math.sqrt(max(a**2 + b**2 - 2 * correlation * a * b, 0))
        for a, b in ((down, other_up), (up, other_down))
    )
    gap = values[0] - values[1]
    error = max(below if gap > 0 else above, 1e-12) / Z
    p_value = math.erfc(abs(gap) / error / math.sqrt(2))
    return Difference(difference=gap, interval=(gap - below, gap + above), p_value=p_value)


def json_number(value: float) -> float | None:
    return value if math.isfinite(value) else None


def json_numbers(measures: Mapping[str, float]) -> dict[str, float | None]:
    return {key: json_number(value) for key, value in measures.items()}


def widen(intervals: dict[str, Interval], key: str, interval: Interval) -> None:
    """Let a measure's resampled interval span a formula's too."""
    intervals[key] = widest(intervals.get(key, interval), interval)


def fisher_interval(correlation: float, size: float, inflation: float = 1.0) -> Interval:
    """A correlation's interval by Fisher's transformation."""
    if size <= 3:
        return -1.0, 1.0
    centre = math.atanh(np.clip(correlation, -0.999, 0.999))
    half = Z * inflation / math.sqrt(size - 3)
    return min(math.tanh(centre - half), correlation), max(math.tanh(centre + half), correlation)
