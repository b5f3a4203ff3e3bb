"""The measures of a classification."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Performance
from patchlight.tasks import class_metrics
from patchlight.tasks.calibration import softmax
from patchlight.tasks.class_metrics import average_precision, binary_auroc
from patchlight.tasks.estimates import estimate
from patchlight.tasks.intervals import Share, Statistic
from patchlight.tasks.regressions import Fit, linear
from patchlight.tasks.scoring import LabelledPredictions, Scoring, mean_of_known


class ClassScoring(Scoring):
    notable, effect = class_metrics.NOTABLE_AUROC, "Odds ratio"
    measures: ClassVar[dict[str, str]] = {
        "auroc": "AUROC",
        "average_precision": "Average precision",
        "balanced_accuracy": "Balanced accuracy",
        "accuracy": "Accuracy",
        "sensitivity": "Sensitivity",
        "specificity": "Specificity",
        "ppv": "Positive predictive value",
        "npv": "Negative predictive value",
        "tests_saved": "Tests saved",
        "calibration_error": "Calibration error",
        "set_coverage": "Sets that hold the label",
        "single_class_sets": "Sets of one class",
    }
    explanations: ClassVar[dict[str, str]] = {
        "auroc": "AUROC is the area under the ROC curve: 0.5 is chance, and 1 is perfect.",
        "ppv": "Predictive values hold only at this cohort's prevalence.",
        "tests_saved": "Tests saved is the share called negative, whom a pre-screening would not "
        "send on to a confirming test.",
        "calibration_error": "Calibration error is the mean gap between a class's stated "
        "probability and how often it was that class.",
        "set_coverage": "A set is the classes that cannot be ruled out for a case.",
    }

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        likely, drawn = softmax(labelled.outputs), self._drawn.values()

        def measure(rows: NDArray) -> dict[str, float]:
            ranked = [(labelled.targets[rows] == k, likely[rows, k]) for k in drawn]
            return {
                "auroc": mean_of_known([binary_auroc(*pair) for pair in ranked]),
                "average_precision": mean_of_known([average_precision(*pair) for pair in ranked]),
            }

        return measure

    def shares(self, labelled: LabelledPredictions) -> dict[str, Share]:
        labels, calls = labelled.targets, self._called(labelled)
        is_right, sizes, everyone = labels == calls, np.bincount(labels), np.ones(len(labels))
        shares = {
            "balanced_accuracy": Share(is_right, (np.count_nonzero(sizes) > 1) / sizes[labels]),
            "accuracy": Share(is_right, everyone),
        }
        if len(self.task.outputs) == 2:
            is_true, is_called = (
                np.isin(side, [*self._drawn.values()]) for side in (labels, calls)
            )
            counted = {"sensitivity": is_true, "specificity": ~is_true}
            counted |= {"ppv": is_called, "npv": ~is_called}
            shares |= {key: Share(is_right, rows) for key, rows in counted.items()}
            shares["tests_saved"] = Share(~is_called, everyone)
        return shares

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets

    def pairs(self, targets: NDArray) -> float:
        return float(len(targets) ** 2 - np.square(np.bincount(targets)).sum())

    def performance(self, labelled: LabelledPredictions) -> Performance:
        classes, labels, likely = self.task.outputs, labelled.targets, softmax(labelled.outputs)
        performance = self.estimates(labelled)
        performance.measures["calibration_error"] = class_metrics.calibration_error(labels, likely)
        if all(sets := [prediction.prediction_set for prediction in labelled.predictions]):
            performance.measures.update(
                set_coverage=float(
                    np.mean([classes[k] in held for k, held in zip(labels, sets, strict=True)])
                ),
                single_class_sets=float(np.mean([len(held) == 1 for held in sets])),
            )
        shares = np.bincount(labels, minlength=len(classes)) / len(labels)
        return performance.having(
            prevalence=dict(zip(classes, shares.tolist(), strict=True)),
            mean_probability=dict(zip(classes, likely.mean(axis=0).tolist(), strict=True)),
            confusion=class_metrics.confusion(classes, labels, self._called(labelled)),
            curves=class_metrics.class_curves(self._drawn, labels, likely, labelled.patients),
        )

    @staticmethod
    def headline(performance: Performance) -> str:
        measures = performance.measures
        if measures["auroc"] is None:
            return f"accuracy {measures['accuracy']:.3f}; one class gives no AUROC"
        accuracy = f"balanced accuracy {measures['balanced_accuracy']:.3f}"
        return f"AUROC {estimate(performance, 'auroc', '95% interval ')}, {accuracy}"

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        counts = 1 + np.bincount(targets, minlength=len(self.task.outputs))
        return np.log(counts / counts.sum())

    def contrasts(self, labelled: LabelledPredictions) -> dict[str, tuple[NDArray, NDArray]]:
        likely = softmax(labelled.outputs).clip(1e-12, 1 - 1e-12)
        odds = np.log(likely / (1 - likely))
        return {
            name: (1.0 * (labelled.targets == k), odds[:, k]) for name, k in self._drawn.items()
        }

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        return linear(rows.targets, columns, rows.patients, is_logistic=True)

    @property
    def _drawn(self) -> dict[str, int]:
        """The classes that are each cases against the rest, with their numbers."""
        classes = self.task.outputs
        drawn = [self.task.positive or classes[1]] if len(classes) == 2 else classes
        return {name: classes.index(name) for name in drawn}

    def _called(self, labelled: LabelledPredictions) -> NDArray:
        return self.task.targets([prediction.prediction for prediction in labelled.predictions])
