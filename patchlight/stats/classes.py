"""Metrics of predicted classes and their probabilities."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.stats.intervals import Share, Z, mean_of_known, wilson_interval
from patchlight.store.metrics import Curves

# From this AUROC on, a confounder that predicts the label is worth a caution.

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
    pairs = Counter(zip(labels, predictions, strict=True))
    matrix = {}
    for i, true in enumerate(classes):
        matrix[true] = {predicted: pairs[i, k] for k, predicted in enumerate(classes)}
    return matrix


def auroc(labels: Numbers, probabilities: Floats) -> float:
    """The area under the ROC curve; of more than two classes, the mean of each against the rest."""
    classes = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    return mean_of_known([binary_auroc(labels == k, probabilities[:, k]) for k in classes])


def binary_auroc(is_positive: NDArray[np.bool_], scores: NDArray) -> float:
    """The AUROC. scikit-learn checks its input for longer than a whole resample takes here."""
    positives = scores[is_positive]
    negatives = np.sort(scores[~is_positive])
    if not len(positives) or not len(negatives):
        return math.nan
    below = np.searchsorted(negatives, positives, "left")
    below_or_tied = np.searchsorted(negatives, positives, "right")
    return float((below + below_or_tied).mean() / (2 * len(negatives)))


def average_precision(is_positive: NDArray[np.bool_], scores: NDArray) -> float:
    """The mean, over the positive cases, of the precision at a threshold of each one's score."""
    positives = np.sort(scores[is_positive])
    if not 0 < len(positives) < len(scores):
        return math.nan
    hits = len(positives) - np.searchsorted(positives, positives)
    predicted_positive = len(scores) - np.searchsorted(np.sort(scores), positives)
    return float(np.mean(hits / predicted_positive))


def mean_ranking_measures(
    rankings: Sequence[tuple[NDArray[np.bool_], NDArray]],
) -> dict[str, float]:
    """The mean AUROC and average precision of some pairs of true statuses and scores."""
    areas = [binary_auroc(is_positive, scores) for is_positive, scores in rankings]
    precisions = [average_precision(is_positive, scores) for is_positive, scores in rankings]
    return {"auroc": mean_of_known(areas), "average_precision": mean_of_known(precisions)}


def reliability(is_true: NDArray, probabilities: Floats) -> tuple[Floats, Floats, Numbers]:
    """For each occupied bin of a class's probability: its mean, the class's share and a count."""
    bins = np.minimum(probabilities * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
    occupied, counts = np.unique(bins, return_counts=True)
    stated = np.bincount(bins, probabilities)[occupied] / counts
    observed = np.bincount(bins, is_true)[occupied] / counts
    return stated, observed, counts


def calibration_error(labels: Numbers, probabilities: Floats) -> float:
    """The mean gap between a class's predicted probability and its observed frequency."""
    errors = []
    for k, of_class in enumerate(probabilities.T):
        stated, observed, counts = reliability(labels == k, of_class)
        errors.append(np.average(np.abs(stated - observed), weights=counts))
    return mean_of_known(errors)


def net_benefit(is_true: NDArray[np.bool_], is_treated: NDArray[np.bool_]) -> Floats:
    """Vickers and Elkin's net benefit. `is_treated` has a column for each threshold."""
    harm = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    true_positives = is_treated[is_true].sum(axis=0)
    false_positives = is_treated[~is_true].sum(axis=0)
    return (true_positives - harm * false_positives) / len(is_true)


def class_curves(
    classes: Mapping[str, int], labels: Numbers, probabilities: Floats, patients: NDArray
) -> Curves:
    """The curves of these classes, each against the rest."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    curves: dict[str, Any] = {
        kind: {} for kind in ("roc", "roc_thresholds", "roc_band", "auroc", "precision_recall")
    }
    for name, k in classes.items():
        truth = labels == k
        scores = probabilities[:, k]
        if not 0 < truth.sum() < len(truth):
            continue
        precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
        false_rates, true_rates, thresholds = roc_curve(truth, scores)
        negatives = _effective_size(~truth, scores, patients)
        positives = _effective_size(truth, scores, patients)
        curves["roc"][name] = _thinned(false_rates, true_rates)
        curves["roc_thresholds"][name] = _thinned(thresholds.clip(max=1), decimals=15)[0]
        curves["roc_band"][name] = _thinned(*_band(false_rates, true_rates, negatives, positives))
        curves["auroc"][name] = binary_auroc(truth, scores)
        curves["precision_recall"][name] = _thinned(recall, precision)
        if len(classes) == 1:
            treated = scores[:, None] >= DECISION_THRESHOLDS
            of_model = net_benefit(truth, treated)
            of_treating_all = net_benefit(truth, np.ones_like(treated))
            curves["net_benefit"] = _thinned(DECISION_THRESHOLDS, of_model, of_treating_all)
    numbers = list(classes.values())
    is_of_class = labels[:, None] == numbers
    pooled = reliability(is_of_class.ravel(), probabilities[:, numbers].ravel())
    return Curves.model_validate(curves | {"reliability": _thinned(*pooled)})


def _effective_size(rows: NDArray[np.bool_], scores: Floats, patients: NDArray) -> float:
    """How many independent cases some rows are worth, at a threshold of their median score."""
    return Share(scores > np.median(scores[rows]), rows).size(patients)


def _thinned(*axes: NDArray, decimals: int = 4) -> list[list[float]]:
    """A curve with at most `CURVE_POINTS` points, rounded for storing."""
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
