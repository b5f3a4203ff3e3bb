"""Ordinal targets: each slide has one of several grades or stages, which have an order."""

import math
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort import vocabulary
from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import LabelRow, Reading
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.records import Summary
from patchlight.settings import Settings
from patchlight.stats.classes import confusion
from patchlight.stats.intervals import Share, Statistic, estimate
from patchlight.store.metrics import Curves, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Methods, Truth
from patchlight.tasks.calibration import softmax, too_few
from patchlight.tasks.measures import ORDINAL_MEASURES
from patchlight.tasks.regression import NumericScoring, NumericTask, scale_around_mean, spearman
from patchlight.tasks.scoring import LabelledPredictions
from patchlight.text import count, listing, percent

MOST_GRADES = 30
_EXPECTED = "grades of one scale, such as 2, G2, Stage IIB, 3+4 or moderate"


class GradeDisplay(Display):
    uncalibrated = "Its grades are its rounded scores, and their probabilities are rough."
    output_unit = "steps of grade"
    task: "Ordinal"

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        probabilities = {f"p_{grade}": p for grade, p in self._probabilities(prediction).items()}
        return {"prediction": prediction.prediction, **probabilities, "score": prediction.logits[0]}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Score", prediction.logits[0]

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        distance = abs(prediction.logits[0] - self.task.grades.index(label))
        return None if label == prediction.prediction else distance

    def uncertainty(self, prediction: BagPrediction) -> float:
        return 1 - self._probabilities(prediction)[prediction.prediction]

    def group(self, label: str) -> str | None:
        return label

    def diagnoses(self) -> tuple[str, ...]:
        return self.task.grades

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        probabilities = self._probabilities(prediction)
        chances = ", ".join(f"{grade}: {percent(p)}" for grade, p in probabilities.items())
        ends = ("lower grade", "higher grade")
        grade = prediction.prediction
        summary = Summary(grade, {"Probability": chances})
        return Legend("grade", summary, scale_around_mean(grade, ends, calibration))

    def methods(self, info: ModelInfo) -> Methods:
        calibration = (
            "cuts that give each grade its share in training, and probabilities from a normal "
            "model of the score within each grade"
        )
        return Methods(
            objective=f"({' < '.join(self.task.grades)}), by Huber's loss on the grade's rank",
            strata="grade",
            mean_pooling="ridge regression",
            calibration="" if info.calibration.why_not else calibration,
        )

    def _probabilities(self, prediction: BagPrediction) -> dict[str, float]:
        return dict(zip(self.task.grades, prediction.values, strict=True))


class GradeScoring(NumericScoring["Ordinal"]):
    declared = ORDINAL_MEASURES

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        scores = labelled.outputs[:, 0]
        predicted = self._predicted(labelled)

        def measure(rows: NDArray) -> dict[str, float]:
            true = labelled.targets[rows]
            return {
                "kappa": _quadratic_kappa(true, predicted[rows]),
                "spearman": spearman(true, scores[rows]),
            }

        return measure

    def shares(self, labelled: LabelledPredictions) -> dict[str, Share]:
        misses = np.abs(labelled.targets - self._predicted(labelled))
        everyone = np.ones(len(labelled.names))
        return {
            "accuracy": Share(misses == 0, everyone),
            "within_one": Share(misses <= 1, everyone),
        }

    def performance(self, labelled: LabelledPredictions) -> Performance:
        true = labelled.targets
        scores = {self.task.grades[k]: labelled.outputs[true == k, 0] for k in np.unique(true)}
        quartiles = {g: np.quantile(scores[g], [0.25, 0.5, 0.75]).tolist() for g in scores}
        return self.estimates(labelled).having(
            confusion=confusion(self.task.grades, true, self._predicted(labelled)),
            curves=Curves(score_by_grade=quartiles),
        )

    @staticmethod
    def headline(performance: Performance) -> str:
        kappa = estimate(performance, "kappa", "95% interval ")
        return f"quadratic kappa {kappa}, Spearman {estimate(performance, 'spearman')}"

    def _predicted(self, labelled: LabelledPredictions) -> NDArray:
        return self.task.targets([prediction.prediction for prediction in labelled.predictions])


def _quadratic_kappa(true: NDArray, predicted: NDArray) -> float:
    """One minus the squared error over that of unrelated pairs."""
    if not np.ptp(true):
        return math.nan
    by_chance = true.var() + predicted.var() + (true.mean() - predicted.mean()) ** 2
    return 1 - np.mean((true - predicted) ** 2) / by_chance


class Ordinal(NumericTask[str]):
    """A label is the name of a grade, and the output is a score that counts grades from 0.

    A prediction's `values` are the grades' probabilities.
    """

    name = "ordinal"
    display_type = GradeDisplay
    scoring_type = GradeScoring

    @property
    def grades(self) -> tuple[str, ...]:
        """The grades' names, lowest first."""
        return self.details["grades"]

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        column = labels.column(str(labels.target), slides)
        ranks = vocabulary.ranks(column.values)
        labels.read(slides, Reading(column, ranks, _EXPECTED, "a grade").with_codes_questioned())
        # A grade that is spelt in several ways gets its commonest spelling.
        spelling: dict[tuple, str] = {}
        for value, _ in column.values.most_common():
            spelling.setdefault(ranks[value], value)
        grades = tuple(spelling[rank] for rank in sorted(spelling))
        if not 2 <= len(grades) <= MOST_GRADES:
            raise InputError(
                f"The column '{labels.target}' has {count(len(grades), 'grade')} "
                f"({listing(grades)}), and --task ordinal takes 2 to {MOST_GRADES}. For a "
                "measurement, give --task regression."
            )
        task = cls(labels.target, ("grade",), "grade", details={"grades": grades})
        return task.with_positive(settings.positive)

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        column = labels.column(str(labels.target), slides)
        ranks = vocabulary.ranks({*self.grades, *column.values})
        known = {ranks[grade]: grade for grade in self.grades if grade in ranks}
        meanings = {v: known[ranks[v]] for v in column.values if ranks.get(v) in known}
        expected = f"the model's grades ({listing(self.grades, MOST_GRADES)})"
        reading = Reading(column, meanings, expected, self._place)
        readings = labels.read(slides, reading)
        return self._truth_of(labels, reading.of_slide, readings)

    def format_label(self, label: str) -> str:
        return label

    def parse_label(self, text: str) -> str:
        return text

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        return pooled_strata(rows, self.labels_of(rows), self.grades, folds)

    def encode(self, labels: Sequence[str]) -> NDArray:
        return np.array([self.grades.index(label) for label in labels], np.int64)

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """Cuts that give each grade its share, and how the score is spread within a grade.

        A score shrinks towards the mean, so rounding it would hardly ever give an outer grade.
        """
        line = self.in_own_units(held_out, trained)
        counts = np.bincount(trained, minlength=len(self.grades))
        smoothed = counts + 0.5
        fitted = {"shares": tuple((smoothed / smoothed.sum()).tolist())}
        why_not = too_few(held_out, coverage=0.9)
        if not why_not and np.ptp(held_out.targets) > 0:
            scores = line.apply(held_out.outputs)[:, 0]
            cumulative_shares = np.cumsum(counts)[:-1] / counts.sum()
            slope = max(np.polyfit(held_out.targets, scores, 1)[0], 0)
            residuals = scores - slope * held_out.targets
            intercept = np.mean(residuals)
            scatter = max(np.std(residuals, ddof=2), 0.05)
            fitted["cuts"] = tuple(np.quantile(scores, cumulative_shares).tolist())
            fitted["by_grade"] = (intercept, slope, scatter)
        return line.model_copy(update={"parameters": line.parameters | fitted, "why_not": why_not})

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        score = calibration.apply(outputs).item()
        fitted = calibration.parameters
        ranks = np.arange(len(self.grades))
        # Within each grade, the score is normal around a line on the grade's rank.
        intercept, slope, scatter = fitted.get("by_grade", (0, 1, 0.6))
        distances = np.square((score - intercept - slope * ranks) / scatter) / 2
        probabilities = softmax(np.log(fitted.get("shares", 1)) - distances)
        cuts = fitted.get("cuts", ranks[1:] - 0.5)
        grade = self.grades[np.searchsorted(cuts, score)]
        return BagPrediction(
            logits=(score,), prediction=grade, values=tuple(probabilities.tolist())
        )

    def _place(self, grade: str) -> str:
        """What a grade is taken for. Its number is padded, so that these texts sort in order."""
        total = str(len(self.grades))
        number = str(self.grades.index(grade) + 1).rjust(len(total))
        return f"place {number} of {total} in the grades' order"
