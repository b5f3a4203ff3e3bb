"""Ordinal targets: each slide has one of several grades or stages, which have an order."""

import math
from collections.abc import Collection, Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort import vocabulary
from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import LabelRow, Reading
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Summary
from patchlight.settings import Settings
from patchlight.stats.classes import confusion
from patchlight.stats.intervals import Share, Statistic, estimate
from patchlight.store.metrics import Curves, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Methods, Truth
from patchlight.tasks.calibration import softmax, too_few
from patchlight.tasks.regression import NumericScoring, NumericTask, scale_around_mean, spearman
from patchlight.tasks.scoring import LabelledPredictions
from patchlight.text import count, listing, percent

MOST_GRADES = 30
_EXPECTED = "grades of one scale, such as 2, G2, Stage IIB, 3+4 or moderate"


class GradeDisplay(Display):
    uncalibrated = "Its grades are its rounded scores, and their probabilities are rough."
    task: "Ordinal"

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        probabilities = {f"p_{grade}": p for grade, p in self._probabilities(prediction).items()}
        return {"prediction": prediction.prediction, **probabilities, "score": prediction.logits[0]}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Score", prediction.logits[0]

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        distance = abs(prediction.logits[0] - self.task.grades.index(label))
        return None if label == prediction.prediction else distance

    def doubt(self, prediction: BagPrediction) -> float:
        return 1 - self._probabilities(prediction)[prediction.prediction]

    def group(self, label: str) -> str | None:
        return label

    def diagnoses(self) -> tuple[str, ...]:
        return self.task.grades

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        likely = ", ".join(f"{g}: {percent(p)}" for g, p in self._probabilities(prediction).items())
        ends, grade = ("lower grade", "higher grade"), prediction.prediction
        summary = Summary(grade, {"Probability": likely})
        return Legend("grade", summary, scale_around_mean(grade, ends, calibration))

    def methods(self, info: ModelInfo) -> Methods:
        return Methods(
            objective=f"({' < '.join(self.task.grades)}), by Huber's loss on the grade's rank",
            strata="grade",
            mean_pooling="ridge regression",
            calibration=""
            if info.calibration.why_not
            else "cuts that give each grade its share in training, and probabilities from a normal "
            "model of the score within each grade",
        )

    def _probabilities(self, prediction: BagPrediction) -> dict[str, float]:
        return dict(zip(self.task.grades, prediction.values, strict=True))


class GradeScoring(NumericScoring):
    measures: ClassVar[dict[str, str]] = {
        "kappa": "Quadratic kappa",
        "spearman": "Spearman's correlation",
        "accuracy": "Exactly right",
        "within_one": "Within one grade",
    }
    explanations: ClassVar[dict[str, str]] = {
        "kappa": "Quadratic kappa is 0 for chance and 1 for full agreement; far misses count most.",
        "spearman": "The correlation is of the model's score, before that is cut into grades.",
    }
    task: "Ordinal"

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        scores, calls = labelled.outputs[:, 0], self._called(labelled)

        def measure(rows: NDArray) -> dict[str, float]:
            true, called = labelled.targets[rows], calls[rows]
            # Quadratic kappa is one minus the squared error over that of unrelated pairs.
            chance = true.var() + called.var() + (true.mean() - called.mean()) ** 2
            return {
                "kappa": 1 - np.mean((true - called) ** 2) / chance if np.ptp(true) else math.nan,
                "spearman": spearman(true, scores[rows]),
            }

        return measure

    def shares(self, labelled: LabelledPredictions) -> dict[str, Share]:
        misses, everyone = (
            np.abs(labelled.targets - self._called(labelled)),
            np.ones(len(labelled.names)),
        )
        return {
            "accuracy": Share(misses == 0, everyone),
            "within_one": Share(misses <= 1, everyone),
        }

    def performance(self, labelled: LabelledPredictions) -> Performance:
        true = labelled.targets
        scores = {self.task.grades[k]: labelled.outputs[true == k, 0] for k in np.unique(true)}
        quartiles = {g: np.quantile(scores[g], [0.25, 0.5, 0.75]).tolist() for g in scores}
        return self.estimates(labelled).having(
            confusion=confusion(self.task.grades, true, self._called(labelled)),
            curves=Curves(score_by_grade=quartiles),
        )

    @staticmethod
    def headline(performance: Performance) -> str:
        kappa = estimate(performance, "kappa", "95% interval ")
        return f"quadratic kappa {kappa}, Spearman {estimate(performance, 'spearman')}"

    def _called(self, labelled: LabelledPredictions) -> NDArray:
        return self.task.targets([prediction.prediction for prediction in labelled.predictions])


class Ordinal(NumericTask):
    """The output is a score that counts grades from 0 for the lowest. `details` has the grades."""

    name = "ordinal"
    display_type, scoring_type = GradeDisplay, GradeScoring

    @property
    def grades(self) -> tuple[str, ...]:
        return self.details["grades"]

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        column = labels.column(str(labels.target), slides)
        ranks = vocabulary.ranks(column.values)
        labels.read(slides, Reading(column, ranks, _EXPECTED, "a grade").with_codes_questioned())
        usual = {ranks[cell]: cell for cell, _ in reversed(column.values.most_common())}
        grades = tuple(usual[rank] for rank in sorted(usual))
        if not 2 <= len(grades) <= MOST_GRADES:
            raise InputError(
                f"The column '{labels.target}' has {count(len(grades), 'grade')} "
                f"({listing(grades)}), and --task ordinal takes 2 to {MOST_GRADES}. For a "
                "measurement, give --task regression."
            )
        task = cls(labels.target, ("grade",), "grade", details={"grades": grades})
        return task.showing(settings.positive)

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        column = labels.column(str(labels.target), slides)
        ranks = vocabulary.ranks({*self.grades, *column.values})
        known = {ranks[grade]: grade for grade in self.grades if grade in ranks}
        meanings = {v: known[ranks[v]] for v in column.values if ranks.get(v) in known}
        expected = f"the model's grades ({listing(self.grades, MOST_GRADES)})"
        reading = Reading(column, meanings, expected, self._place)
        readings = labels.read(slides, reading)
        return Truth.of(labels, reading.of_slide, readings)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        return pooled_strata(
            rows, {s: str(row.label) for s, row in rows.items()}, self.grades, folds
        )

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array([self.grades.index(label) for label in labels], np.int64)

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """Cuts that give each grade its share, and how the score is spread within a grade.

        A score shrinks towards the mean, so rounding it would hardly ever give an outer grade.
        """
        line = self.in_own_units(held_out, trained)
        counts = np.bincount(trained, minlength=len(self.grades))
        scores, shares = line.apply(held_out.outputs)[:, 0], np.cumsum(counts)[:-1] / counts.sum()
        fitted = {"shares": tuple(((counts + 0.5) / (counts + 0.5).sum()).tolist())}
        if not (why_not := too_few(held_out, 0.9)) and np.ptp(held_out.targets) > 0:
            slope = max(np.polyfit(held_out.targets, scores, 1)[0], 0)
            start = np.mean(scores - slope * held_out.targets)
            scatter = max(np.std(scores - slope * held_out.targets, ddof=2), 0.05)
            fitted |= {
                "cuts": tuple(np.quantile(scores, shares).tolist()),
                "by_grade": (start, slope, scatter),
            }
        return line.model_copy(update={"parameters": line.parameters | fitted, "why_not": why_not})

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        score, fitted = calibration.apply(outputs).item(), calibration.parameters
        ranks = np.arange(len(self.grades))
        start, slope, scatter = fitted.get("by_grade", (0, 1, 0.6))
        distances = np.square((score - start - slope * ranks) / scatter) / 2
        likely = softmax(np.log(fitted.get("shares", 1)) - distances)
        grade = self.grades[np.searchsorted(fitted.get("cuts", ranks[1:] - 0.5), score)]
        return BagPrediction(logits=(score,), prediction=grade, values=tuple(likely.tolist()))

    def _place(self, grade: str) -> str:
        return (
            f"grade {self.grades.index(grade) + 1:>{len(str(len(self.grades)))}} of "
            f"{len(self.grades)}"
        )
