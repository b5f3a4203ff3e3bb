"""Figures of merit for labelled predictions, with intervals from resampling patients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1000
INTERVAL = (2.5, 97.5)
RELIABILITY_BINS = 10
CURVE_POINTS = 200

Numbers = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Scored:
    """Slides or patients. `labels` and `predictions` index `classes`; `in_set` is (n, classes)."""

    classes: tuple[str, ...]
    positive: int
    names: NDArray[np.str_]
    patients: NDArray[np.str_]
    labels: Numbers
    predictions: Numbers
    probabilities: Floats
    in_set: NDArray[np.bool_] | None = None

    def select(self, rows: NDArray) -> "Scored":
        arrays = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def drawn_classes(self) -> Sequence[int]:
        """The classes that are each scored against the rest."""
        return [self.positive] if len(self.classes) == 2 else range(len(self.classes))


def level_metrics(scored: Scored) -> dict[str, Any]:
    """JSON values. A figure that the data cannot give, such as one class's AUROC, is None."""
    size = len(scored.classes)
    confusion = np.zeros((size, size), int)
    np.add.at(confusion, (scored.labels, scored.predictions), 1)
    metrics: dict[str, Any] = {
        "n": len(scored.labels),
        **{name: json_number(value) for name, value in point_figures(scored).items()},
        "intervals": _intervals(scored),
        "calibration_error": calibration_error(scored.labels, scored.probabilities),
        "confusion": {
            label: dict(zip(scored.classes, row, strict=True))
            for label, row in zip(scored.classes, confusion.tolist(), strict=True)
        },
    }
    metrics["curves"] = _curves(scored)
    if scored.in_set is not None:
        covered = scored.in_set[np.arange(len(scored.labels)), scored.labels]
        metrics["set_coverage"] = float(covered.mean())
        metrics["single_class_sets"] = float(np.mean(scored.in_set.sum(axis=1) == 1))
    return metrics


def auroc(labels: Numbers, probabilities: Floats) -> float:
    """For more than two classes, the mean of each against the rest."""
    classes = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    return _mean([binary_auroc(labels == one, probabilities[:, one]) for one in classes])


def binary_auroc(is_positive: NDArray[np.bool_], scores: NDArray) -> float:
    """scikit-learn's gives the same, but checks its input for longer than a resample takes."""
    positives, negatives = scores[is_positive], np.sort(scores[~is_positive])
    if not (len(positives) and len(negatives)):
        return math.nan
    beaten = np.searchsorted(negatives, positives) + np.searchsorted(negatives, positives, "right")
    return float(beaten.mean() / (2 * len(negatives)))


def average_precision(is_positive: NDArray[np.bool_], scores: NDArray) -> float:
    positives = np.sort(scores[is_positive])
    if not 0 < len(positives) < len(scores):
        return math.nan
    found = len(positives) - np.searchsorted(positives, positives)
    called = len(scores) - np.searchsorted(np.sort(scores), positives)
    return float(np.mean(found / called))


def reliability(labels: Numbers, probabilities: Floats) -> tuple[Floats, Floats, Numbers]:
    """For each occupied bin of confidence in the top class: mean confidence, accuracy and count."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum(confidence * RELIABILITY_BINS, RELIABILITY_BINS - 1).astype(int)
    counts = np.bincount(bins)
    is_right = probabilities.argmax(axis=1) == labels
    used = counts > 0
    stated, found = (np.bincount(bins, one)[used] / counts[used] for one in (confidence, is_right))
    return stated, found, counts[used]


def calibration_error(labels: Numbers, probabilities: Floats) -> float:
    stated, found, counts = reliability(labels, probabilities)
    return float(np.average(np.abs(stated - found), weights=counts))


def json_number(value: float) -> float | None:
    return None if math.isnan(value) else value


def point_figures(scored: Scored) -> dict[str, float]:
    labels, is_right = scored.labels, scored.labels == scored.predictions
    recalls = [_mean(is_right[labels == one]) for one in range(len(scored.classes))]
    precisions = [
        average_precision(labels == one, scored.probabilities[:, one])
        for one in scored.drawn_classes()
    ]
    figures = {
        "auroc": auroc(labels, scored.probabilities),
        "average_precision": _mean(precisions),
        "balanced_accuracy": _mean(recalls),
        "accuracy": _mean(is_right),
    }
    if len(scored.classes) == 2:
        figures["sensitivity"] = recalls[scored.positive]
        figures["specificity"] = recalls[1 - scored.positive]
    return figures


def _curves(scored: Scored) -> dict[str, Any]:
    """What the report draws, as lists of x and of y."""
    from sklearn.metrics import precision_recall_curve, roc_curve

    def thinned(*axes: NDArray) -> list[list[float]]:
        kept = np.unique(np.linspace(0, len(axes[0]) - 1, CURVE_POINTS).round().astype(int))
        return [axis[kept].round(4).tolist() for axis in axes]

    curves: dict[str, Any] = {"roc": {}, "precision_recall": {}}
    for one in scored.drawn_classes():
        truth, scores, name = (
            scored.labels == one,
            scored.probabilities[:, one],
            scored.classes[one],
        )
        if 0 < truth.sum() < len(truth):
            precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
            curves["roc"][name] = thinned(*roc_curve(truth, scores)[:2])
            curves["precision_recall"][name] = thinned(recall, precision)
    return curves | {"reliability": thinned(*reliability(scored.labels, scored.probabilities))}


def _intervals(scored: Scored) -> dict[str, list[float]]:
    """Whole patients are drawn, since one patient's slides are not independent."""
    patients, patient_of = np.unique(scored.patients, return_inverse=True)
    rng, rows = np.random.default_rng(0), np.arange(len(patient_of))
    samples = []
    for _ in range(RESAMPLES):
        times = np.bincount(
            rng.integers(len(patients), size=len(patients)), minlength=len(patients)
        )
        samples.append(point_figures(scored.select(rows.repeat(times[patient_of]))))
    known = {name: [s[name] for s in samples if not math.isnan(s[name])] for name in samples[0]}
    return {name: np.percentile(own, INTERVAL).tolist() for name, own in known.items() if own}


def _mean(values: Sequence[float] | NDArray) -> float:
    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    return float(known.mean()) if len(known) else math.nan
