"""Classification: each slide is of one of several classes."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cells import MOST_GROUP_NUMBERS, number
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.models.catalog import MAX_POOLING_MODELS
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks import class_metrics
from patchlight.tasks.base import (
    HeldOut,
    LabelledPredictions,
    Legend,
    LinearModel,
    Metrics,
    Plot,
    Task,
)
from patchlight.tasks.calibration import calibrate_classes, softmax
from patchlight.tasks.class_names import (
    NO_BACKGROUND,
    choose_background,
    find_class,
    is_undecided,
    likely_background,
    likely_positive,
)
from patchlight.tasks.intervals import Statistic, with_interval
from patchlight.text import count, listing, percent, same_text

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

MOST_CLASSES = 100
# Standardised features number in the hundreds, and cohorts are seldom much larger. A weak signal
# wants the stronger penalty, and averaging the two is steadier than choosing on few bags.
INVERSE_PENALTIES = (0.05, 0.005)
_TIME = re.compile(
    r"time|days?|months?|years?|weeks?|surviv|follow|^(os|dss|pfi|pfs|dfs|rfs)\b", re.I
)
RUNS_HOT = "This model can make normal tissue look hot. Check coloured tissue under the overlay."
UNDECIDED_DOUBT = 0.5


class Classification(Task):
    """The outputs are the classes' logits. Of two classes, the positive one was trained last."""

    name = "classification"
    notable = 0.7
    fold_doubt = math.inf
    uncalibrated = "Read its probabilities as a ranking; it gives no prediction sets."
    measures: ClassVar[dict[str, str]] = {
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
    explanations: ClassVar[dict[str, str]] = {
        "auroc": "AUROC is the area under the ROC curve: 0.5 is chance, and 1 is perfect.",
        "ppv": "Predictive values hold only at this cohort's prevalence.",
        "calibration_error": "Calibration error is the mean gap between a class's stated "
        "probability and how often it was that class.",
        "set_coverage": "A set is the classes that cannot be ruled out for a case.",
    }

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        sizes = Counter(str(row.label) for row in labels.labelled(slides).values())
        _refuse_numbers(sizes, str(labels.target))
        if not 2 <= len(sizes) <= MOST_CLASSES:
            raise InputError(
                f"The usable slides have {count(len(sizes), 'class')} in the column "
                f"'{labels.target}' ({listing(sizes) or 'none has a label'}). Training needs 2 to "
                f"{MOST_CLASSES}: check the table, or name another column with --target."
            )
        classes = sorted(sizes)
        positive = find_class(settings.positive, classes) if settings.positive else None
        background = choose_background(settings.background, classes, labels.target)
        if len(classes) == 2:
            positive = positive or likely_positive(sizes, background)
            classes.sort(key=lambda name: name == positive)
        return cls(labels.target, tuple(classes), positive, background)

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        task = super().of(info)
        if info.format_version == 1:  # It recorded no background.
            return replace(task, background=likely_background(info.classes, info.target))
        return task

    def cohort(self, labels: Labels, slides: Collection[str], folds: int) -> Cohort:
        rows = labels.labelled(slides)
        return Cohort(rows, self.outputs, {slide: str(row.label) for slide, row in rows.items()})

    def title(self) -> str:
        return ", ".join(self.outputs)

    def describe(self) -> list[str]:
        drawn = f"The positive class is '{self.positive}'"
        if self.positive is None:
            other = f" other than '{self.background}'" if self.background else ""
            drawn = f"Each heatmap shows its slide's likeliest class{other}"
        background = (
            f"The background is '{self.background}': its slides are taken to hold no positive "
            f"patch. If they do, give --background {NO_BACKGROUND}."
            if self.background
            else "No class is taken for background, so heatmaps show scores, and no probabilities "
            "or lesions. If one class's slides hold no lesion, name it with --background."
        )
        doubts = [
            f"'{name}' is trained as a class. If it means that the label is not known, give "
            f"--classes '{name}='."
            for name in self.outputs
            if is_undecided(name)
        ]
        return [f"{drawn}; --positive chooses another.", background, *doubts]

    def truth(self, labels: Labels) -> dict[str, str]:
        known = {same_text(name): name for name in self.outputs}
        given = {slide: str(row.label) for slide, row in labels.labelled(labels.rows).items()}
        if unknown := sorted({label for label in given.values() if same_text(label) not in known}):
            raise InputError(
                f"{labels.source} has labels that the model does not know: {listing(unknown)}. Its "
                f"classes are {listing(self.outputs)}. Rename or drop them with --classes, or "
                "check --target."
            )
        return {slide: known[same_text(label)] for slide, label in given.items()}

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array([self.outputs.index(label) for label in labels], np.int64)

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import CrossEntropy

        return CrossEntropy()

    def baseline(
        self, means: NDArray, targets: NDArray, inverse_penalty: float = INVERSE_PENALTIES[0]
    ) -> LinearModel:
        """Logistic regression in which every class counts alike. An absent one is never likely."""
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        scaler = StandardScaler().fit(means)
        fitted = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
        weight = fitted.fit(scaler.transform(means), targets).coef_ / scaler.scale_
        rows = np.column_stack([weight, fitted.intercept_ - weight @ scaler.mean_])
        rows = np.vstack([-rows, rows]) / 2 if len(rows) == 1 else rows - rows.mean(axis=0)
        whole = np.tile([*np.zeros(means.shape[1]), -np.inf], (len(self.outputs), 1))
        whole[fitted.classes_] = rows
        return LinearModel(whole[:, :-1], whole[:, -1])

    def mean_pooling(self, means: NDArray, targets: NDArray) -> LinearModel:
        fits = [self.baseline(means, targets, penalty) for penalty in INVERSE_PENALTIES]
        return LinearModel(*(np.mean(part, axis=0) for part in zip(*fits, strict=True)))

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        counts = 1 + np.bincount(targets, minlength=len(self.outputs))
        return np.log(counts / counts.sum())

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        counts = np.bincount(trained, minlength=len(self.outputs)).clip(min=0.5)
        return calibrate_classes(held_out, counts / counts.sum(), coverage)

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

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        logits = zip(self.outputs, prediction.logits, strict=True)
        return {
            "prediction": prediction.prediction,
            **{f"p_{name}": p for name, p in self._probabilities(prediction).items()},
            **{f"logit_{name}": logit for name, logit in logits},
            **({"threshold": prediction.threshold} if len(self.outputs) == 2 else {}),
            "prediction_set": prediction.set_text,
        }

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        probability = self._probabilities(prediction)[self.positive or prediction.prediction]
        return f"Probability of {self.positive or 'the prediction'}", probability

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        return (
            None if label == prediction.prediction else 1 - self._probabilities(prediction)[label]
        )

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        likely = self._probabilities(prediction)
        ranked = sorted(likely, key=lambda name: (name != prediction.prediction, -likely[name]))
        lines = {
            "Prediction": prediction.prediction,
            "Probability": ", ".join(f"{name} {percent(likely[name])}" for name in ranked[:3]),
        }
        if prediction.threshold not in (None, 0.5):
            lines["Rule"] = f"It calls {self.outputs[1]} from {percent(prediction.threshold or 0)}."
        rivals = [name for name in ranked[1:] if name in (prediction.prediction_set or ())]
        rivals = rivals or ranked[1:2] * (self.doubt(prediction) > UNDECIDED_DOUBT)
        caution = (
            f"The model is undecided. It cannot rule out {listing(rivals)}, so read this slide as "
            "if there were no call."
        )
        likely.pop(self.background or "", None)
        drawn = self.positive or max(likely, key=likely.__getitem__)
        return Legend(drawn, lines, caution=caution if rivals else "")

    def doubt(self, prediction: BagPrediction) -> float:
        """The odds of the runner-up against the call, at the model's own threshold."""
        logits, threshold = np.array(prediction.logits), prediction.threshold or 0.5
        logits[-1] -= math.log(threshold / (1 - threshold))
        second, first = np.sort(logits)[-2:]
        return math.exp(second - first)

    def diagnoses(self) -> tuple[str, ...]:
        return self.outputs

    def tissue_classes(self) -> tuple[str, ...]:
        return self.outputs

    def cautions(self, info: ModelInfo) -> list[str]:
        # Of two classes, max pooling takes the first for the background.
        suits_max = self.outputs[:1] if len(self.outputs) == 2 else self.outputs
        is_held_down = "background" in info.options or (
            info.model in MAX_POOLING_MODELS and self.background in suits_max
        )
        return [RUNS_HOT] if info.gives_patch_probability and not is_held_down else []

    def concordance(self, targets: NDArray, outputs: NDArray) -> float:
        return class_metrics.auroc(targets, softmax(outputs))

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        return self._classified(labelled).statistic

    def metrics(self, labelled: LabelledPredictions) -> dict[str, Any]:
        metrics = class_metrics.level_metrics(self._classified(labelled))
        if all(sets := [prediction.prediction_set for prediction in labelled.predictions]):
            pairs = zip(labelled.targets, sets, strict=True)
            metrics["set_coverage"] = float(np.mean([self.outputs[k] in own for k, own in pairs]))
            metrics["single_class_sets"] = float(np.mean([len(own) == 1 for own in sets]))
        return metrics

    @staticmethod
    def headline(level: Metrics) -> str:
        if level["auroc"] is None:
            return f"accuracy {level['accuracy']:.3f}; one class gives no AUROC"
        accuracy = f"balanced accuracy {level['balanced_accuracy']:.3f}"
        return f"AUROC {with_interval(level, 'auroc', '95% interval ')}, {accuracy}"

    def curves(self, levels: Mapping[str, Metrics]) -> dict[str, Plot]:
        from patchlight.tasks import class_figures

        return class_figures.curves(levels)

    def figures(self, level: Metrics) -> dict[str, Plot]:
        from patchlight.tasks import class_figures

        return {
            "confusion": class_figures.confusion(level),
            "reliability": class_figures.reliability(level),
        }

    def methods(self, info: ModelInfo) -> dict[str, str]:
        fitted = info.calibration
        parts = ["offsets for the classes' prevalence in training"] if fitted.offset else []
        if len(self.outputs) == 2:
            parts.append(f"a threshold of {fitted.threshold:.2f}")
        if not fitted.why_not:
            parts.append(f"a temperature of {fitted.temperature:.2f}")
            parts.append(f"conformal sets of approximately {info.coverage:.0%} coverage")
        return {
            "objective": f"({listing(self.outputs, 20)}), with classes weighted equally",
            "strata": "class",
            "baseline": "logistic regression",
            "calibration": ", ".join(parts),
            "intervals": class_metrics.INTERVALS_IN_WORDS,
        }

    def _probabilities(self, prediction: BagPrediction) -> dict[str, float]:
        return dict(zip(self.outputs, softmax(prediction.logits).tolist(), strict=True))

    def _classified(self, labelled: LabelledPredictions) -> class_metrics.Classified:
        positive = self.outputs.index(self.positive or self.outputs[-1])
        chosen = self.targets([prediction.prediction for prediction in labelled.predictions])
        probabilities = softmax(labelled.outputs)
        return class_metrics.Classified(
            self.outputs, positive, labelled.targets, chosen, probabilities, labelled.patients
        )


def _refuse_numbers(sizes: Counter[str], column: str) -> None:
    """Refuse a column of measurements, most of whose values are too rare to be classes."""
    numbers = [size for label, size in sizes.items() if number(label) is not None]
    if len(numbers) > max(MOST_GROUP_NUMBERS, 0.8 * len(sizes)) and (
        min(numbers) < 3 or len(sizes) > MOST_CLASSES
    ):
        tasks = [
            "--task regression to predict the number",
            "--task survival with --event COLUMN if it is a time to an event",
        ]
        first, second = tasks[::-1] if _TIME.search(column.replace("_", " ")) else tasks
        raise InputError(
            f"The column '{column}' holds {len(numbers):,} different numbers, which are no "
            f"classes. Give {first}, or {second}."
        )
