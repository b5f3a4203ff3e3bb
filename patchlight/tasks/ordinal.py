"""Ordinal targets: each slide has one of several grades or stages, which have an order."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cells import number
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks.base import HeldOut, LabelledPredictions, Legend, Metrics, Plot
from patchlight.tasks.calibration import softmax, too_few
from patchlight.tasks.columns import cells_by_slide, pooled_strata, refuse_cells, with_labels
from patchlight.tasks.intervals import (
    RESAMPLES,
    Statistic,
    effective_size,
    exact_interval,
    fisher_interval,
    resampled_metrics,
    widen,
    with_interval,
)
from patchlight.tasks.numeric import NumericTask, spearman, widen_correlations
from patchlight.text import count, listing, percent

MOST_GRADES = 30
_ROMAN = {
    name: value
    for value, name in enumerate(["i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"], 1)
}
_NUMBERED = re.compile(
    r"(?:grade|stage|group|score|isup|who|figo|gleason|[cp]?[gtnmf]|[\s._-])*"
    r"(?P<rank>-?\d+(?:[.,]\d+)?|viii|vii|vi|v|iv|iii|ii|ix|i)\s*(?P<part>[a-d]\d?|\+)?"
)
_WORDED = (
    ("low", "intermediate|medium|moderate", "high"),
    ("none|absent|negative|normal", "minimal", "mild|weak", "moderate", "severe|strong|marked"),
    ("well", "moderate(ly)?", "poor(ly)?", "undifferentiated"),
)


class Ordinal(NumericTask):
    """The output is a score that counts grades from 0 for the lowest. `details` has the grades."""

    name = "ordinal"
    uncalibrated = "Its grades are its rounded scores, and their probabilities are rough."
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

    @property
    def grades(self) -> tuple[str, ...]:
        return self.details["grades"]

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        cells = cells_by_slide(labels, slides)
        ranks = _ranks(set(cells.values()))
        refuse_cells(
            labels, 0, (slide for slide, cell in cells.items() if cell not in ranks),
            "Their order is not clear. Number them, as in --classes mild=1, or drop one, as in "
            "--classes GX=.",
        )  # fmt: skip
        usual = {ranks[cell]: cell for cell, _ in reversed(Counter(cells.values()).most_common())}
        grades = tuple(usual[rank] for rank in sorted(usual))
        if not 2 <= len(grades) <= MOST_GRADES:
            raise InputError(
                f"The column '{labels.target}' has {count(len(grades), 'grade')} "
                f"({listing(grades)}), and --task ordinal takes 2 to {MOST_GRADES}. For a "
                "measurement, give --task regression."
            )
        merged = "".join(
            f" '{c}' is '{usual[r]}'." for c, r in sorted(ranks.items()) if usual[r] != c
        )
        note = f"The grades in '{labels.target}' are read as {' < '.join(grades)}.{merged}"
        return cls(
            labels.target, ("grade",), "grade", details={"grades": grades}, notes=(note,)
        ).showing(settings.positive)

    def truth(self, labels: Labels, slides: Collection[str] | None = None) -> dict[str, str]:
        cells = cells_by_slide(labels, labels.rows if slides is None else slides)
        ranks = _ranks({*self.grades, *cells.values()})
        known = {ranks.get(grade): grade for grade in self.grades if grade in ranks}
        refuse_cells(
            labels, 0, (slide for slide, cell in cells.items() if ranks.get(cell) not in known),
            f"The model's grades are {listing(self.grades, MOST_GRADES)}. Map or drop the others "
            "with --classes.",
        )  # fmt: skip
        return {slide: known[ranks[cell]] for slide, cell in cells.items()}

    def cohort(self, labels: Labels, slides: Collection[str], folds: int) -> Cohort:
        truth = self.truth(labels, slides)
        return pooled_strata(with_labels(labels, truth, slides), truth, self.grades, folds)

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array([self.grades.index(label) for label in labels], np.int64)

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """Cuts that give each grade its share, and how the score is spread within a grade.

        A score shrinks towards the mean, so rounding it would hardly ever give an outer grade.
        """
        line, counts = (
            self.in_own_units(held_out, trained),
            np.bincount(trained, minlength=len(self.grades)),
        )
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

    def baseline_calibration(self, outputs: NDArray, targets: NDArray) -> Calibration:
        """Its cuts come from its training bags, so that it is not held to plain rounding."""
        return self.calibrate(HeldOut(outputs, targets, len(targets), doubt=1e-6), targets, 0.9)

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        score, ranks, fitted = (
            calibration.apply(outputs).item(),
            np.arange(len(self.grades)),
            calibration.parameters,
        )
        start, slope, scatter = fitted.get("by_grade", (0, 1, 0.6))
        odds = (
            np.log(fitted.get("shares", 1))
            - np.square((score - start - slope * ranks) / scatter) / 2
        )
        grade = self.grades[np.searchsorted(fitted.get("cuts", ranks[1:] - 0.5), score)]
        return BagPrediction(
            logits=(score,), prediction=grade, values=tuple(softmax(odds).tolist())
        )

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        probabilities = {f"p_{g}": p for g, p in zip(self.grades, prediction.values, strict=True)}
        return {"prediction": prediction.prediction, **probabilities, "score": prediction.logits[0]}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Score", prediction.logits[0]

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        return (
            None
            if label == prediction.prediction
            else abs(prediction.logits[0] - self.grades.index(label))
        )

    def doubt(self, prediction: BagPrediction) -> float:
        return 1 - prediction.values[self.grades.index(prediction.prediction)]

    def diagnoses(self) -> tuple[str, ...]:
        return self.grades

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        likely = ", ".join(
            f"{g}: {percent(p)}" for g, p in zip(self.grades, prediction.values, strict=True)
        )
        scale = self.scale(prediction.prediction, ("lower grade", "higher grade"), calibration)
        return Legend("grade", {"Prediction": prediction.prediction, "Probability": likely}, scale)

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return np.zeros(len(targets), np.int64)

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        scores, called = labelled.outputs[:, 0], self._called(labelled)

        def measure(rows: NDArray) -> dict[str, float]:
            true, own = labelled.targets[rows], called[rows]
            # Quadratic kappa is one minus the squared error over that of unrelated pairs.
            chance = true.var() + own.var() + (true.mean() - own.mean()) ** 2
            return {
                "kappa": float(1 - np.mean((true - own) ** 2) / chance)
                if np.ptp(true)
                else math.nan,
                "spearman": spearman(true, scores[rows]),
                "accuracy": float(np.mean(true == own)),
                "within_one": float(np.mean(np.abs(true - own) <= 1)),
            }

        return measure

    def metrics(self, labelled: LabelledPredictions) -> dict[str, Any]:
        from sklearn.metrics import confusion_matrix

        patients, true, size = (
            labelled.patients,
            labelled.targets,
            effective_size(labelled.patients),
        )
        metrics = widen_correlations(
            resampled_metrics(patients, self.strata(true), self.statistic(labelled)), patients
        )
        for key in ("accuracy", "within_one"):
            metrics["intervals"][key] = list(exact_interval(metrics[key], size))
        if metrics["kappa"] is not None:
            widen(metrics, "kappa", fisher_interval(metrics["kappa"], size))
        table = confusion_matrix(
            true, self._called(labelled), labels=range(len(self.grades))
        ).tolist()
        rows = (dict(zip(self.grades, row, strict=True)) for row in table)
        means = [labelled.outputs[true == k, 0] for k in range(len(self.grades))]
        quartiles = {
            g: np.quantile(own, [0.25, 0.5, 0.75]).tolist()
            for g, own in zip(self.grades, means, strict=True)
            if len(own)
        }
        return metrics | {
            "confusion": dict(zip(self.grades, rows, strict=True)),
            "curves": {"score_by_grade": quartiles},
        }

    @staticmethod
    def headline(level: Metrics) -> str:
        return (
            f"quadratic kappa {with_interval(level, 'kappa', '95% interval ')}, Spearman "
            f"{with_interval(level, 'spearman')}"
        )

    def curves(self, levels: Mapping[str, Metrics]) -> dict[str, Plot]:
        from patchlight.tasks.plotting import new_axes, shortened

        axes, rows = new_axes("Score by grade", "True grade", "Median score and quartiles"), []
        for place, (result, level) in enumerate(levels.items()):
            by_grade = level["curves"]["score_by_grade"]
            low, median, high = np.transpose(list(by_grade.values()))
            places = self.targets(list(by_grade)) + 0.08 * place
            axes.errorbar(
                places,
                median,
                [median - low, high - median],
                fmt="o-",
                label=f" {shortened(result)}",
            )
            columns = ("lower_quartile", "median", "upper_quartile")
            rows += [
                {"result": result, "grade": g, **dict(zip(columns, own, strict=True))}
                for g, own in by_grade.items()
            ]
        axes.set_xticks(range(len(self.grades)), map(shortened, self.grades))
        axes.legend(loc="upper left")
        return {"score_by_grade": Plot(axes, rows)}

    def figures(self, level: Metrics) -> dict[str, Plot]:
        from patchlight.tasks.class_figures import confusion

        return {"confusion": confusion(level)}

    def methods(self, info: ModelInfo) -> dict[str, str]:
        return {
            "objective": f"({' < '.join(self.grades)}), by Huber's loss on the grade's rank",
            "strata": "grade",
            "baseline": "ridge regression",
            "calibration": ""
            if info.calibration.why_not
            else "cuts that give each grade its share in training, and probabilities from a normal "
            "model of the score within each grade",
            "intervals": "Intervals of kappa and correlation span both Fisher's and the "
            f"percentiles of {RESAMPLES:,} resamples of patients; those of proportions are Clopper "
            "and Pearson's.",
        }

    def _called(self, labelled: LabelledPredictions) -> NDArray:
        return self.targets([prediction.prediction for prediction in labelled.predictions])


def _ranks(names: Collection[str]) -> dict[str, tuple[float, str]]:
    """A sort key for each name that has one, by the numbers or scale of words that most fit."""
    numbered = {
        name: (
            _ROMAN.get(match["rank"]) or number(match["rank"]) or 0,
            (match["part"] or "").strip("+"),
        )
        for name in names
        if (match := _NUMBERED.fullmatch(name.casefold()))
    }
    worded = [
        {
            name: (float(rank), "")
            for name in names
            for rank, word in enumerate(scale)
            if re.fullmatch(
                rf"({word})([ -](grade|risk|differentiated|dysplasia))?", name.casefold()
            )
        }
        for scale in _WORDED
    ]
    return max([numbered, *worded], key=len)
