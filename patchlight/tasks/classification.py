"""Classification: each slide is of one of several classes."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.class_names import choose_background, find_class, named_background
from patchlight.cohort import vocabulary
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import Column, LabelRow, Reading, spelt_alike
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.records import Summary
from patchlight.settings import Settings
from patchlight.stats import classes as class_metrics
from patchlight.stats.intervals import Share, Statistic, estimate
from patchlight.stats.regressions import Fit, linear
from patchlight.store.metrics import Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import calibrate_classes, softmax, threshold_for
from patchlight.tasks.measures import CLASS_MEASURES
from patchlight.tasks.percentages import decimals_to_distinguish, precise_percent, threshold_percent
from patchlight.tasks.scoring import LabelledPredictions, Scoring
from patchlight.text import count, in_a_sentence, listing, same_text

if TYPE_CHECKING:
    from patchlight.models.objective import Objective
MOST_CLASSES = 100
# Without prediction sets, a prediction is undecided from this uncertainty on.
NOTABLE_UNCERTAINTY = 0.5


class ClassScoring(Scoring["Classification"]):
    declared = CLASS_MEASURES
    notable = class_metrics.NOTABLE_AUROC
    effect = "Odds ratio"

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        probabilities = softmax(labelled.outputs)
        classes = self._ranked_classes.values()

        def measure(rows: NDArray) -> dict[str, float]:
            rankings = [(labelled.targets[rows] == k, probabilities[rows, k]) for k in classes]
            return class_metrics.mean_ranking_measures(rankings)

        return measure

    def shares(self, labelled: LabelledPredictions) -> dict[str, Share]:
        labels = labelled.targets
        predicted = self._predicted(labelled)
        is_right = labels == predicted
        everyone = np.ones(len(labels))
        sizes = np.bincount(labels)
        # With a single class, no row has a weight, so that balanced accuracy is not defined.
        has_several_classes = np.count_nonzero(sizes) > 1
        balanced = 1 / sizes[labels] if has_several_classes else np.zeros(len(labels))
        shares = {
            "balanced_accuracy": Share(is_right, balanced),
            "accuracy": Share(is_right, everyone),
        }
        if self.task.has_threshold:
            is_positive = labels == self.task.positive_index
            is_predicted_positive = predicted == self.task.positive_index
            shares["sensitivity"] = Share(is_right, is_positive)
            shares["specificity"] = Share(is_right, ~is_positive)
            shares["ppv"] = Share(is_right, is_predicted_positive)
            shares["npv"] = Share(is_right, ~is_predicted_positive)
            shares["tests_saved"] = Share(~is_predicted_positive, everyone)
        return shares

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return targets

    def pairs(self, targets: NDArray) -> float:
        """The number of ordered pairs of rows whose classes differ."""
        return float(len(targets) ** 2 - np.square(np.bincount(targets)).sum())

    def performance(self, labelled: LabelledPredictions) -> Performance:
        classes = self.task.outputs
        labels = labelled.targets
        probabilities = softmax(labelled.outputs)
        performance = self.estimates(labelled)
        measures = performance.measures
        measures["calibration_error"] = class_metrics.calibration_error(labels, probabilities)
        sets = [prediction.prediction_set for prediction in labelled.predictions]
        if all(sets):
            is_covered = [classes[k] in members for k, members in zip(labels, sets, strict=True)]
            measures["set_coverage"] = float(np.mean(is_covered))
            measures["single_class_sets"] = float(np.mean([len(members) == 1 for members in sets]))
        shares = np.bincount(labels, minlength=len(classes)) / len(labels)
        return performance.having(
            prevalence=dict(zip(classes, shares.tolist(), strict=True)),
            mean_probability=dict(zip(classes, probabilities.mean(axis=0).tolist(), strict=True)),
            confusion=class_metrics.confusion(classes, labels, self._predicted(labelled)),
            curves=class_metrics.class_curves(
                self._ranked_classes, labels, probabilities, labelled.patients
            ),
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
        probabilities = softmax(labelled.outputs).clip(1e-12, 1 - 1e-12)
        log_odds = np.log(probabilities / (1 - probabilities))
        return {
            name: ((labelled.targets == k).astype(float), log_odds[:, k])
            for name, k in self._ranked_classes.items()
        }

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        return linear(rows.targets, columns, rows.patients, is_logistic=True)

    @property
    def _ranked_classes(self) -> dict[str, int]:
        """The classes that are each ranked against the rest, with their numbers."""
        classes = self.task.outputs
        if len(classes) == 2:
            return {classes[self.task.positive_index]: self.task.positive_index}
        return {name: k for k, name in enumerate(classes)}

    def _predicted(self, labelled: LabelledPredictions) -> NDArray:
        return self.task.targets([prediction.prediction for prediction in labelled.predictions])


class ClassDisplay(Display):
    uncalibrated = "Read its probabilities as a ranking; it gives no prediction sets."
    output_unit = "centred logits: between two classes, +0.35 doubles the odds"

    def title(self) -> str:
        classes = ", ".join(self.task.outputs)
        if same_text(self.task.target or "label") == "label":
            return classes
        return f"{self.task.target} ({classes})"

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
        cells: dict[str, object] = {"prediction": prediction.prediction}
        for name, probability in self._probabilities(prediction).items():
            cells[f"p_{name}"] = probability
        for name, logit in zip(self.task.outputs, prediction.logits, strict=True):
            cells[f"logit_{name}"] = logit
        if self.task.has_threshold:
            cells["threshold"] = prediction.threshold
        cells["prediction_set"] = prediction.set_text
        return cells

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        probability = self._probabilities(prediction)[self.task.positive or prediction.prediction]
        return f"Probability of {self.task.positive or 'the prediction'}", probability

    def listed_threshold(self, prediction: BagPrediction) -> float | None:
        if prediction.threshold is None:
            return None
        # A stored threshold always applies to the probability of the last class.
        is_last = (self.task.positive or prediction.prediction) == self.task.outputs[-1]
        return prediction.threshold if is_last else 1 - prediction.threshold

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        if label == prediction.prediction:
            return None
        return 1 - self._probabilities(prediction)[label]

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        probabilities = self._probabilities(prediction)
        likeliest_first = sorted(probabilities, key=lambda name: -probabilities[name])
        others = [name for name in likeliest_first if name != prediction.prediction]
        shown = [prediction.prediction, *others[:2]]
        # With more than two classes the rule is the likeliest, so the runner-up is the limit.
        deciding, limit = prediction.prediction, probabilities[others[0]]
        if len(self.task.outputs) == 2:
            deciding, limit = self.task.outputs[1], prediction.threshold or 0.5
        decimals = decimals_to_distinguish(probabilities[deciding], limit)
        chances = [f"{name} {precise_percent(probabilities[name], decimals)}" for name in shown]
        facts = {"Probability": ", ".join(chances)}
        if prediction.threshold not in (None, 0.5):
            least = threshold_percent(limit, decimals)
            facts["Rule"] = f"A prediction of {deciding} needs a probability of at least {least}."
        drawn = self.task.positive
        if not drawn:
            drawn = next(name for name in likeliest_first if name != self.task.background)
        return Legend(drawn, Summary(prediction.prediction, facts))

    def rivals(self, prediction: BagPrediction) -> list[str]:
        probabilities = self._probabilities(prediction)
        likeliest_first = sorted(probabilities, key=lambda name: -probabilities[name])
        others = [name for name in likeliest_first if name != prediction.prediction]
        if prediction.prediction_set:
            return [name for name in others if name in prediction.prediction_set]
        return others[:1] if self.uncertainty(prediction) > NOTABLE_UNCERTAINTY else []

    def uncertainty(self, prediction: BagPrediction) -> float:
        """The odds of the runner-up against the prediction, at the model's own threshold."""
        logits = np.array(prediction.logits)
        threshold = prediction.threshold or 0.5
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
        fitted = info.final_calibration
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
            calibration=in_a_sentence(parts),
        )

    def _probabilities(self, prediction: BagPrediction) -> dict[str, float]:
        return dict(zip(self.task.outputs, softmax(prediction.logits).tolist(), strict=True))


class Classification(Task[str]):
    """A label is the name of a class, and the outputs are the classes' logits.

    Of two classes, the one that was positive in training comes last.
    """

    name = "classification"
    display_type = ClassDisplay
    scoring_type = ClassScoring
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
        labels.read(slides, _with_suspect_classes(column))
        classes = sorted(sizes)
        positive = find_class(settings.positive, classes) if settings.positive else None
        background = choose_background(settings.background, classes, labels.target)
        if len(classes) == 2:
            positive = positive or _positive(column, background or named_background(classes))
            classes.sort(key=lambda name: name == positive)
        return cls(labels.target, tuple(classes), positive, background)

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        column = labels.column(str(labels.target), slides)
        known = {same_text(name): name for name in self.outputs}
        meanings = {}
        misspelt = {}
        for value in column.values:
            if same_text(value) in known:
                meanings[value] = known[same_text(value)]
            elif similar := spelt_alike(value, self.outputs):
                misspelt[value] = similar
        expected = f"the model's classes ({listing(self.outputs, 20)})"
        reading = Reading(column, meanings, expected, self._role).questioning(
            f"has what looks like another spelling of one of {expected}:", misspelt
        )
        readings = labels.read(slides, reading)
        return self._truth_of(labels, reading.of_slide, readings)

    def format_label(self, label: str) -> str:
        return label

    def parse_label(self, text: str) -> str:
        return text

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        return Cohort(rows, self.outputs, self.labels_of(rows))

    def encode(self, labels: Sequence[str]) -> NDArray:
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

    @property
    def positive_index(self) -> int:
        """The number of the positive class, of two."""
        return self.outputs.index(self.positive) if self.positive else 1

    def aimed(self, calibration: Calibration, held_out: HeldOut) -> Calibration:
        if self.aim is None:
            return calibration
        positive = self.positive_index
        probabilities = softmax(calibration.apply(held_out.outputs))[:, positive]
        threshold, set_on = threshold_for(self.aim, probabilities, held_out.targets == positive)
        fitted: dict[str, object] = {"threshold_set_on": set_on}
        if threshold is not None:
            # A stored threshold always applies to the probability of the last class.
            fitted["threshold"] = threshold if positive == 1 else 1 - threshold
        return calibration.model_copy(update=fitted)

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        """Cross-entropy in which every class has the same total weight."""
        from scipy.special import log_softmax

        sizes = np.bincount(targets)
        even_size = len(targets) / max(len(set(targets)), 1)
        weights = (even_size / sizes[targets])[:, None]
        wanted = weights * np.eye(len(self.outputs))[targets]

        def of_logits(logits: NDArray) -> tuple[float, NDArray]:
            value = -np.sum(wanted * log_softmax(logits, axis=1))
            gradient = weights * softmax(logits) - wanted
            return value, gradient

        return of_logits

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        logits = calibration.apply(outputs)
        probabilities = softmax(logits)
        if self.has_threshold:
            chosen = 1 if probabilities[1] >= calibration.threshold else 0
        else:
            chosen = int(probabilities.argmax())
        prediction_set = None
        if calibration.least_probability is not None:
            is_member = probabilities >= calibration.least_probability
            is_member[chosen] = True
            prediction_set = tuple(self.outputs[k] for k in np.flatnonzero(is_member))
        return BagPrediction(
            logits=tuple(logits.tolist()),
            prediction=self.outputs[chosen],
            threshold=calibration.threshold if self.has_threshold else None,
            prediction_set=prediction_set,
        )

    def _role(self, name: str) -> str:
        """What a class is taken for, in the summary of the label table."""
        roles = [f"class '{name}'"]
        if name == self.positive:
            roles.append("the positive one")
        if name == self.background:
            roles.append("the background, with no lesion")
        return ", ".join(roles)


def _positive(column: Column, background: str | None) -> str:
    """Which of two classes is the positive one, if the user has not said."""
    sizes = column.values
    markers = vocabulary.markers(column.values, column.name)
    ranks = vocabulary.ranks(sizes)
    if len(ranks) < 2:
        ranks = dict.fromkeys(sizes, (0, ""))

    def preference(name: str) -> tuple:
        # Each criterion decides only if the earlier ones are tied.
        is_not_background = name != background
        reads_as_positive = markers.get(name, 0.5)
        rarity = -sizes[name]
        return is_not_background, ranks[name], reads_as_positive, rarity, name

    return max(sizes, key=preference)


def _with_suspect_classes(column: Column) -> Reading[str]:
    """The column's classes, with each value questioned that may not be a class of its own."""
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
