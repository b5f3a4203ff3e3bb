"""Classification: each slide is of one of several classes."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.class_names import choose_background, find_class, named_background
from patchlight.cohort import vocabulary
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import Column, LabelRow, Reading, spelt_alike
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Summary
from patchlight.settings import Settings
from patchlight.stats import classes as class_metrics
from patchlight.stats.classes import average_precision, binary_auroc
from patchlight.stats.intervals import Share, Statistic, estimate
from patchlight.stats.regressions import Fit, linear
from patchlight.store.metrics import Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import calibrate_classes, softmax, threshold_for
from patchlight.tasks.scoring import LabelledPredictions, Scoring, mean_of_known
from patchlight.text import count, listing, percent, same_text

if TYPE_CHECKING:
    from patchlight.models.objective import Objective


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


MOST_CLASSES = 100
UNDECIDED_DOUBT = 0.5


class ClassDisplay(Display):
    uncalibrated = "Read its probabilities as a ranking; it gives no prediction sets."

    def title(self) -> str:
        classes, target = ", ".join(self.task.outputs), self.task.target
        return classes if same_text(target or "label") == "label" else f"{target} ({classes})"

    def choices(self) -> str:
        if self.task.background:
            return (
                "--positive and --background choose other classes, and --background none takes "
                "none."
            )
        return (
            "No class is taken for background, so heatmaps show scores, and no probabilities or "
            "lesions. If one class's slides hold no lesion, name it with --background."
        )

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        logits = zip(self.task.outputs, prediction.logits, strict=True)
        return {
            "prediction": prediction.prediction,
            **{f"p_{name}": p for name, p in self._probabilities(prediction).items()},
            **{f"logit_{name}": logit for name, logit in logits},
            **({"threshold": prediction.threshold} if len(self.task.outputs) == 2 else {}),
            "prediction_set": prediction.set_text,
        }

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        probability = self._probabilities(prediction)[self.task.positive or prediction.prediction]
        return f"Probability of {self.task.positive or 'the prediction'}", probability

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        return (
            None if label == prediction.prediction else 1 - self._probabilities(prediction)[label]
        )

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        likely = self._probabilities(prediction)
        ranked = sorted(likely, key=lambda name: (name != prediction.prediction, -likely[name]))
        facts = {"Probability": ", ".join(f"{name} {percent(likely[name])}" for name in ranked[:3])}
        if prediction.threshold not in (None, 0.5):
            least = percent(prediction.threshold or 0)
            facts["Rule"] = f"It calls {self.task.outputs[1]} from {least}."
        rivals = [name for name in ranked[1:] if name in (prediction.prediction_set or ())]
        if not rivals and self.doubt(prediction) > UNDECIDED_DOUBT:
            rivals = ranked[1:2]
        likely.pop(self.task.background or "", None)
        drawn = self.task.positive or max(likely, key=likely.__getitem__)
        return Legend(drawn, Summary(prediction.prediction, facts), rivals=tuple(rivals))

    def doubt(self, prediction: BagPrediction) -> float:
        """The odds of the runner-up against the call, at the model's own threshold."""
        logits, threshold = np.array(prediction.logits), prediction.threshold or 0.5
        logits[-1] -= math.log(threshold / (1 - threshold))
        second, first = np.sort(logits)[-2:]
        return math.exp(second - first)

    def group(self, label: str) -> str | None:
        return label

    def diagnoses(self) -> tuple[str, ...]:
        return self.task.outputs

    def thresholds(self, calibration: Calibration) -> dict[str, float]:
        return {self.task.outputs[1]: calibration.threshold} if len(self.task.outputs) == 2 else {}

    def tissue_classes(self) -> tuple[str, ...]:
        return self.task.outputs

    def methods(self, info: ModelInfo) -> Methods:
        fitted = info.deciding
        parts = ["offsets for the classes' prevalence"] if fitted.offset else []
        if len(self.task.outputs) == 2:
            parts.append(f"a threshold of {fitted.threshold:.3g}")
        if not fitted.why_not:
            parts.append(f"a temperature of {fitted.temperature:.2f}")
            parts.append(f"conformal sets of approximately {info.coverage:.0%} coverage")
        return Methods(
            objective=f"({listing(self.task.outputs, 20)}), with classes weighted equally",
            strata="class",
            mean_pooling="logistic regression",
            calibration=", ".join(parts),
        )

    def _probabilities(self, prediction: BagPrediction) -> dict[str, float]:
        return dict(zip(self.task.outputs, softmax(prediction.logits).tolist(), strict=True))


class Classification(Task):
    """The outputs are the classes' logits. Of two classes, the positive one was trained last."""

    name = "classification"
    display_type, scoring_type = ClassDisplay, ClassScoring
    fold_temperature_sd = math.inf

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        column = labels.column(str(labels.target), slides)
        _refuse_numbers(column)
        sizes = column.values
        if not 2 <= len(sizes) <= MOST_CLASSES:
            raise InputError(
                f"The usable slides have {count(len(sizes), 'class')} in the column "
                f"'{labels.target}' ({listing(sizes) or 'none has a label'}). Training needs 2 to "
                f"{MOST_CLASSES}: check the table, or name another column with --target."
            )
        labels.read(slides, _with_doubtful_classes(column))
        classes = sorted(sizes)
        positive = find_class(settings.positive, classes) if settings.positive else None
        background = choose_background(settings.background, classes, labels.target)
        if len(classes) == 2:
            positive = positive or _positive(column, background or named_background(classes))
            classes.sort(key=lambda name: name == positive)
        return cls(labels.target, tuple(classes), positive, background)

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        column, known = (
            labels.column(str(labels.target), slides),
            {same_text(c): c for c in self.outputs},
        )
        meanings = {v: known[same_text(v)] for v in column.values if same_text(v) in known}
        expected = f"the model's classes ({listing(self.outputs, 20)})"
        alike = {v: spelt_alike(v, self.outputs) for v in column.values if v not in meanings}
        reading = Reading(column, meanings, expected, self._role).questioning(
            f"has what looks like another spelling of one of {expected}:",
            {value: name for value, name in alike.items() if name},
        )
        readings = labels.read(slides, reading)
        return Truth.of(labels, reading.of_slide, readings)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        return Cohort(rows, self.outputs, {slide: str(row.label) for slide, row in rows.items()})

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array([self.outputs.index(label) for label in labels], np.int64)

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import CrossEntropy

        return CrossEntropy()

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        counts = np.bincount(trained, minlength=len(self.outputs)).clip(min=0.5)
        return self.aimed(calibrate_classes(held_out, counts / counts.sum(), coverage), held_out)

    @property
    def has_threshold(self) -> bool:
        return len(self.outputs) == 2

    def aimed(self, calibration: Calibration, held_out: HeldOut) -> Calibration:
        if self.aim is None:
            return calibration
        k = self.outputs.index(self.positive or self.outputs[1])
        likely = softmax(calibration.apply(held_out.outputs))[:, k]
        threshold, set_on = threshold_for(self.aim, likely, held_out.targets == k)
        fitted = {} if threshold is None else {"threshold": threshold if k else 1 - threshold}
        return calibration.model_copy(update=fitted | {"threshold_set_on": set_on})

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        from scipy.special import log_softmax

        sizes = np.bincount(targets)
        weights = (len(targets) / max(len(set(targets)), 1) / sizes[targets])[:, None]
        wanted = weights * np.eye(len(self.outputs))[targets]
        return lambda logits: (
            -np.sum(wanted * log_softmax(logits, axis=1)),
            weights * softmax(logits) - wanted,
        )

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        logits = calibration.apply(outputs)
        likely, is_binary = softmax(logits), len(self.outputs) == 2
        chosen = int(likely[1] >= calibration.threshold if is_binary else likely.argmax())
        in_set = None
        if (least := calibration.least_probability) is not None:
            in_set = tuple(
                c for i, c in enumerate(self.outputs) if likely[i] >= least or i == chosen
            )
        return BagPrediction(
            logits=tuple(logits.tolist()),
            prediction=self.outputs[chosen],
            threshold=calibration.threshold if is_binary else None,
            prediction_set=in_set,
        )

    def _role(self, name: str) -> str:
        roles = [f"class '{name}'", *["the positive one"] * (name == self.positive)]
        return ", ".join(roles + ["the background, with no lesion"] * (name == self.background))


def _positive(column: Column, background: str | None) -> str:
    """Of two classes: the one that is no background, the higher, the positive, or the rarer."""
    sizes, sides = column.values, vocabulary.markers(column.values, column.name)
    if len(ranks := vocabulary.ranks(sizes)) < 2:
        ranks = dict.fromkeys(sizes, (0, ""))
    return max(sizes, key=lambda c: (c != background, ranks[c], sides.get(c, 0.5), -sizes[c], c))


def _with_doubtful_classes(column: Column) -> Reading[str]:
    """The column's classes, of which those are in question that may be no class of their own."""
    undecided = [value for value in column.values if vocabulary.is_undecided(value)]
    if any("+" in value for value in column.values):
        undecided = [value for value in undecided if value != "-"]
    reading = column.groups("a class").with_codes_questioned()
    problem = "has what may be a class, or may say that the label is not known:"
    return reading.questioning(problem, dict.fromkeys(undecided, "")).with_spellings_questioned()


def _refuse_numbers(column: Column) -> None:
    """Refuse a column of measurements, most of whose values are too rare to be classes."""
    sizes = column.values
    if column.is_measurement and (min(sizes.values()) < 3 or len(sizes) > MOST_CLASSES):
        raise InputError(
            f"The column '{column.name}' holds {len(sizes):,} different values, mostly numbers, "
            "which are no classes. Give --task regression to predict the number, or --task "
            "survival with --event COLUMN if it is a time to an event."
        )
