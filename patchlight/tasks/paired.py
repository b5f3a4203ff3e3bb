"""Differences between two results on the same patients."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Difference, Interval, Performance
from patchlight.tasks.intervals import Jackknife, Share, Z, student
from patchlight.tasks.scoring import LabelledPredictions, Scoring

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
