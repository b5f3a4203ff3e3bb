"""Metrics of predicted classes and their probabilities."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.tasks.intervals import json_number, resampled_intervals

RELIABILITY_BINS = 10
CURVE_POINTS = 200

Numbers = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Classified:
    """Slides' or patients' true and predicted class numbers, and their probabilities."""

    classes: tuple[str, ...]
    positive: int
    labels: Numbers
    predictions: Numbers
    probabilities: Floats

    def select(self, rows: NDArray) -> "Classified":
        arrays = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def drawn_classes(self) -> Sequence[int]:
        """The classes that are each cases against the rest."""
        return [self.positive] if len(self.classes) == 2 else range(len(self.classes))


def level_metrics(cases: Classified, patients: NDArray) -> dict[str, Any]:
    """JSON values. A figure that the data cannot give, such as one class's AUROC, is None."""
    size = len(cases.classes)
    confusion = np.zeros((size, size), int)
    np.add.at(confusion, (cases.labels, cases.predictions), 1)
    return {
        "n": len(cases.labels),
        **{name: json_number(value) for name, value in measure(cases).items()},
        "intervals": resampled_intervals(patients, lambda rows: measure(cases.select(rows))),
        "calibration_error": calibration_error(cases.labels, cases.probabilities),
        "confusion": {
            label: dict(zip(cases.classes, row, strict=True))
            for label, row in zip(cases.classes, confusion.tolist(), strict=True)
        },
        "curves": _curves(cases),
    }


def auroc(labels: Numbers, probabilities: Floats) -> float:
    """The area under the ROC curve; of more than two classes, the mean of each against the rest."""
    classes = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    return _mean([binary_auroc(labels == k, probabilities[:, k]) for k in classes])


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


def reliability(labels: Numbers, probabilities: Floats) -> tuple[Floats, Floats, Numbers]:
    """For each occupied bin of confidence in the top class: mean confidence, accuracy and count."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
    counts = np.bincount(bins)
    is_right = probabilities.argmax(axis=1) == labels
    used = counts > 0
    stated, observed = (np.bincount(bins, k)[used] / counts[used] for k in (confidence, is_right))
    return stated, observed, counts[used]


def calibration_error(labels: Numbers, probabilities: Floats) -> float:
    stated, observed, counts = reliability(labels, probabilities)
    return float(np.average(np.abs(stated - observed), weights=counts))


def measure(cases: Classified) -> dict[str, float]:
    labels, is_right = cases.labels, cases.labels == cases.predictions
    recalls = [_mean(is_right[labels == k]) for k in range(len(cases.classes))]
    precisions = [
        average_precision(labels == k, cases.probabilities[:, k]) for k in cases.drawn_classes()
    ]
    figures = {
        "auroc": auroc(labels, cases.probabilities),
        "average_precision": _mean(precisions),
        "balanced_accuracy": _mean(recalls),
        "accuracy": _mean(is_right),
    }
    if len(cases.classes) == 2:
        figures["sensitivity"] = recalls[cases.positive]
        figures["specificity"] = recalls[1 - cases.positive]
    return figures


def _curves(cases: Classified) -> dict[str, Any]:
    """What the report draws, as lists of x and of y."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    def thinned(*axes: NDArray) -> list[list[float]]:
        kept = np.unique(np.linspace(0, len(axes[0]) - 1, CURVE_POINTS).round().astype(int))
        return [axis[kept].round(4).tolist() for axis in axes]

    curves: dict[str, Any] = {"roc": {}, "precision_recall": {}}
    for k in cases.drawn_classes():
        truth, scores = cases.labels == k, cases.probabilities[:, k]
        name = cases.classes[k]
        if 0 < truth.sum() < len(truth):
            precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
            curves["roc"][name] = thinned(*roc_curve(truth, scores)[:2])
            curves["precision_recall"][name] = thinned(recall, precision)
    return curves | {"reliability": thinned(*reliability(cases.labels, cases.probabilities))}


def _mean(values: Sequence[float] | NDArray) -> float:
    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    return float(known.mean()) if len(known) else math.nan
