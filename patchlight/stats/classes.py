"""Metrics of predicted classes and their probabilities."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.stats.intervals import Share, Z, wilson_interval
from patchlight.store.metrics import Curves
from patchlight.tasks.scoring import mean_of_known

NOTABLE_AUROC = 0.7
RELIABILITY_BINS = 10
CURVE_POINTS = 200
DECISION_THRESHOLDS = np.arange(1, 100) / 100

Numbers = NDArray[np.int64]
Floats = NDArray[np.float64]


def confusion(
    classes: Sequence[str], labels: Numbers, predictions: Numbers
) -> dict[str, dict[str, int]]:
    """For each true class, how often each class was predicted."""
    pairs, numbered = Counter(zip(labels, predictions, strict=True)), list(enumerate(classes))
    return {true: {called: pairs[i, k] for k, called in numbered} for i, true in numbered}


def auroc(labels: Numbers, probabilities: Floats) -> float:
    """The area under the ROC curve; of more than two classes, the mean of each against the rest."""
    classes = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    return mean_of_known([binary_auroc(labels == k, probabilities[:, k]) for k in classes])


def binary_auroc(is_positive: NDArray[np.bool_], scores: NDArray) -> float:
    """The AUROC. scikit-learn checks its input for longer than a whole resample takes here."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (len(positives) and len(negatives)):
        return math.nan
    beaten = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def average_precision(is_positive: NDArray[np.bool_], scores: NDArray) -> float:
    positives = np.sort(scores[is_positive])
    if not 0 < len(positives) < len(scores):
        return math.nan
    hits = len(positives) - np.searchsorted(positives, positives)
    called = len(scores) - np.searchsorted(np.sort(scores), positives)
    return float(np.mean(hits / called))


def reliability(is_true: NDArray, probabilities: Floats) -> tuple[Floats, Floats, Numbers]:
    """For each occupied bin of a class's probability: its mean, the class's share and a count."""
    bins = np.minimum(probabilities * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
    counts = np.bincount(bins)
    stated, observed = (
        np.bincount(bins, values)[counts > 0] for values in (probabilities, is_true)
    )
    return stated / counts[counts > 0], observed / counts[counts > 0], counts[counts > 0]


def calibration_error(labels: Numbers, probabilities: Floats) -> float:
    """How far a class's probability lies from how often it is that class, on average."""
    curves = (reliability(labels == k, column) for k, column in enumerate(probabilities.T))
    return mean_of_known(
        [np.average(np.abs(stated - seen), weights=n) for stated, seen, n in curves]
    )


def net_benefit(is_true: NDArray[np.bool_], is_treated: NDArray[np.bool_]) -> Floats:
    """Vickers and Elkin's net benefit. `is_treated` has a column for each threshold."""
    harm = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    return (is_treated[is_true].sum(axis=0) - harm * is_treated[~is_true].sum(axis=0)) / len(
        is_true
    )


def class_curves(
    classes: Mapping[str, int], labels: Numbers, probabilities: Floats, patients: NDArray
) -> Curves:
    """The curves of these classes, each against the rest."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    curves: dict[str, Any] = {
        kind: {} for kind in ("roc", "roc_thresholds", "roc_band", "auroc", "precision_recall")
    }
    for name, k in classes.items():
        truth, scores = labels == k, probabilities[:, k]
        if not 0 < truth.sum() < len(truth):
            continue
        precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
        false_rates, true_rates, thresholds = roc_curve(truth, scores)
        sizes = (
            Share(scores > np.median(scores[rows]), rows).size(patients) for rows in (~truth, truth)
        )
        curves["roc"][name] = _thinned(false_rates, true_rates)
        curves["roc_thresholds"][name] = _thinned(thresholds.clip(max=1), decimals=15)[0]
        curves["roc_band"][name] = _thinned(*_band(false_rates, true_rates, *sizes))
        curves["auroc"][name] = binary_auroc(truth, scores)
        curves["precision_recall"][name] = _thinned(recall, precision)
        if len(classes) == 1:
            treated = scores[:, None] >= DECISION_THRESHOLDS
            benefits = (net_benefit(truth, rule) for rule in (treated, np.ones_like(treated)))
            curves["net_benefit"] = _thinned(DECISION_THRESHOLDS, *benefits)
    drawn = list(classes.values())
    pooled = reliability((labels[:, None] == drawn).ravel(), probabilities[:, drawn].ravel())
    return Curves.model_validate(curves | {"reliability": _thinned(*pooled)})


def _thinned(*axes: NDArray, decimals: int = 4) -> list[list[float]]:
    kept = np.unique(np.linspace(0, len(axes[0]) - 1, CURVE_POINTS).round().astype(int))
    return [axis[kept].round(decimals).tolist() for axis in axes]


def _band(
    false_rates: Floats, true_rates: Floats, negatives: float, positives: float
) -> tuple[Floats, Floats, Floats]:
    """A pointwise 95% band of a ROC curve: x, and the lowest and highest y there.

    Both rates are uncertain at a threshold, so each is moved by its share of the joint error.
    """
    left, right = wilson_interval(false_rates, negatives, Z / math.sqrt(2))
    low, high = wilson_interval(true_rates, positives, Z / math.sqrt(2))
    x = np.linspace(0, 1, 101)
    return x, np.interp(x, right, low), np.interp(x, left, high)
