"""Metrics of predicted classes and their probabilities."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Curves, Interval, Performance
from patchlight.tasks.intervals import (
    RESAMPLES,
    Z,
    concordance_interval,
    effective_size,
    exact_interval,
    json_numbers,
    mean_interval,
    percentile_intervals,
    resampled,
    widest,
    wilson_interval,
)

NOTABLE_AUROC = 0.7
RELIABILITY_BINS = 10
CURVE_POINTS = 200
CLASS_MEASURES = {
    "auroc": "AUROC",
    "average_precision": "Average precision",
    "balanced_accuracy": "Balanced accuracy",
    "accuracy": "Accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "calibration_error": "Calibration error",
    "set_coverage": "Sets that hold the label",
    "single_class_sets": "Sets of one class",
}
INTERVALS_IN_WORDS = (
    "Intervals of proportions are Clopper and Pearson's. Those of AUROC and average precision span "
    f"both a score interval (Newcombe's and Wilson's) and the percentiles of {RESAMPLES:,} "
    "resamples of patients within each class."
)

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
    patients: NDArray[np.str_]

    def select(self, rows: NDArray) -> "Classified":
        arrays = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    def statistic(self, rows: NDArray) -> dict[str, float]:
        return measure(self.select(rows))

    def drawn_classes(self) -> Sequence[int]:
        """The classes that are each cases against the rest."""
        return [self.positive] if len(self.classes) == 2 else range(len(self.classes))


def class_performance(cases: Classified) -> Performance:
    error = calibration_error(cases.labels, cases.probabilities)
    shares = np.bincount(cases.labels, minlength=len(cases.classes)) / len(cases.labels)
    return Performance(
        n=len(cases.labels),
        measures=json_numbers(measure(cases) | {"calibration_error": error}),
        intervals=_intervals(cases),
        prevalence=dict(zip(cases.classes, shares, strict=True)),
        mean_probability=dict(zip(cases.classes, cases.probabilities.mean(0), strict=True)),
        confusion=confusion(cases.classes, cases.labels, cases.predictions),
        curves=_curves(cases),
    )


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


def measure(cases: Classified) -> dict[str, float]:
    labels, is_right = cases.labels, cases.labels == cases.predictions
    recalls = [np.mean(is_right[labels == k]) for k in np.unique(labels)]
    precisions = [
        average_precision(labels == k, cases.probabilities[:, k]) for k in cases.drawn_classes()
    ]
    return {
        "auroc": auroc(labels, cases.probabilities),
        "average_precision": mean_of_known(precisions),
        "balanced_accuracy": mean_of_known(recalls) if len(recalls) > 1 else math.nan,
        **{name: mean_of_known(is_right[rows]) for name, rows in _proportions(cases).items()},
    }


def _proportions(cases: Classified) -> dict[str, NDArray[np.bool_]]:
    """The measures that are a share of right predictions, each with the rows that it counts."""
    rows = {"accuracy": np.ones(len(cases.labels), bool)}
    if len(cases.classes) == 2:
        is_true, is_called = cases.labels == cases.positive, cases.predictions == cases.positive
        rows |= {"sensitivity": is_true, "specificity": ~is_true}
        rows |= {"ppv": is_called, "npv": ~is_called}
    return rows


def _intervals(cases: Classified) -> dict[str, Interval]:
    """Exact for proportions. For the rankings, the wider of resampling and a formula."""
    labels, is_right = cases.labels, cases.labels == cases.predictions

    def size(rows: NDArray[np.bool_]) -> float:
        return effective_size(cases.patients[rows])

    def exact(rows: NDArray[np.bool_]) -> Interval:
        return exact_interval(is_right[rows].mean(), size(rows))

    intervals = {name: exact(rows) for name, rows in _proportions(cases).items() if rows.any()}
    if len(present := [labels == k for k in np.unique(labels)]) < 2:
        return intervals
    recalls = [is_right[rows].mean() for rows in present]
    intervals["balanced_accuracy"] = mean_interval(recalls, list(map(exact, present)))

    areas, precisions = [], []
    for k in np.intersect1d(cases.drawn_classes(), labels):
        rows, scores = labels == k, cases.probabilities[:, k]
        area, precision = binary_auroc(rows, scores), average_precision(rows, scores)
        areas.append((area, concordance_interval(area, size(rows), size(~rows))))
        precisions.append((precision, wilson_interval(precision, size(rows))))
    drawn = percentile_intervals(resampled(cases.patients, labels, cases.statistic))
    for name, by_class in (("auroc", areas), ("average_precision", precisions)):
        intervals[name] = widest(drawn[name], mean_interval(*zip(*by_class, strict=True)))
    return intervals


def _curves(cases: Classified) -> Curves:
    from sklearn.metrics import precision_recall_curve, roc_curve

    def thinned(*axes: NDArray) -> list[list[float]]:
        kept = np.unique(np.linspace(0, len(axes[0]) - 1, CURVE_POINTS).round().astype(int))
        return [axis[kept].round(4).tolist() for axis in axes]

    curves: dict[str, Any] = {"roc": {}, "roc_band": {}, "auroc": {}, "precision_recall": {}}
    drawn = list(cases.drawn_classes())
    for k in drawn:
        truth, scores, name = cases.labels == k, cases.probabilities[:, k], cases.classes[k]
        if 0 < truth.sum() < len(truth):
            precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
            false_rates, true_rates, _ = roc_curve(truth, scores)
            sizes = (effective_size(cases.patients[rows]) for rows in (~truth, truth))
            curves["roc"][name] = thinned(false_rates, true_rates)
            curves["roc_band"][name] = thinned(*_band(false_rates, true_rates, *sizes))
            curves["auroc"][name] = binary_auroc(truth, scores)
            curves["precision_recall"][name] = thinned(recall, precision)
    is_true = cases.labels[:, None] == drawn
    pooled = reliability(is_true.ravel(), cases.probabilities[:, drawn].ravel())
    return Curves.model_validate(curves | {"reliability": thinned(*pooled)})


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


def mean_of_known(values: Sequence[float] | NDArray) -> float:
    known = np.asarray(values, float)
    known = known[~np.isnan(known)]
    return float(known.mean()) if len(known) else math.nan
