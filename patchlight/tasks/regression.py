"""Regression: each slide has a number, such as a gene expression score."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Scale, Summary
from patchlight.settings import Settings
from patchlight.stats.intervals import SIGNED, Share, Statistic, estimate
from patchlight.stats.regressions import linear
from patchlight.store.metrics import Curves, Interval, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import FEWEST_PATIENTS, conformal_limit, fewest_for, is_at_limit
from patchlight.tasks.scoring import LabelledPredictions, Scoring

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

SLOPES = (0.25, 2.0)


class NumericTask(Task):
    """A raw output counts standard deviations of the training targets from their mean."""

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import LeastSquares

        return LeastSquares(*((0, 1) if trained is None else _scale(trained)))

    def in_own_units(self, held_out: HeldOut, trained: NDArray) -> Calibration:
        """The line from raw outputs to the targets' units. Held-out bags may correct its slope."""
        (mean, spread), slope, shift = _scale(trained), 1.0, 0.0
        if held_out.patients >= FEWEST_PATIENTS:
            raw, wanted = held_out.outputs[:, 0], (held_out.targets - mean) / spread
            # A prior around 1, which weighs against the scatter of the targets around the outputs.
            pull, centred = np.var(wanted - raw) / held_out.doubt**2 + 1e-9, raw - raw.mean()
            slope = float(np.clip((centred @ wanted + pull) / (centred @ centred + pull), *SLOPES))
            shift = float(np.mean(wanted - slope * raw))
        scale: dict[str, tuple[float, ...]] = {"neutral": (mean,), "unit": (spread,)}
        return Calibration(
            temperature=1 / (slope * spread),
            offset=(mean + shift * spread,),
            parameters=scale,
            is_at_limit=is_at_limit(slope, SLOPES),
        )

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        mean, spread = _scale(trained)
        wanted = (targets[:, None] - mean) / spread

        def of_errors(outputs: NDArray) -> tuple[float, NDArray]:
            # The errors are normal, with their own variance. One bag's worth keeps that above 0.
            errors, bags = outputs - wanted, len(wanted) + 1
            variance = (1 + np.square(errors).sum()) / bags
            return bags / 2 * math.log(variance), errors / variance

        return of_errors


class NumericScoring(Scoring):
    chance, notable, effect = 0.0, 0.3, "Difference"
    ranges: ClassVar[dict[str, Interval]] = {
        **dict.fromkeys(("pearson", "spearman", "kappa"), SIGNED),
        "mae": (0, math.inf),
        "r2": (-math.inf, 1),
    }

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Any:
        return linear(rows.targets, columns, rows.patients, is_logistic=False)

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        return np.array([np.mean([*targets, everywhere.mean()])])


def scale_around_mean(value: str, ends: tuple[str, str], calibration: Calibration) -> Scale:
    """A map on which the training cohort's mean is left unpainted."""
    return Scale([value], ends, calibration.parameters["neutral"], *calibration.parameters["unit"])


def _scale(targets: NDArray) -> tuple[float, float]:
    return float(targets.mean()), float(targets.std()) or 1.0


def pearson(first: NDArray, second: NDArray) -> float:
    varies = min(np.ptp(first), np.ptp(second)) > 0
    return float(np.corrcoef(first, second)[0, 1]) if varies else math.nan


def spearman(first: NDArray, second: NDArray) -> float:
    from scipy.stats import rankdata

    return pearson(rankdata(first), rankdata(second))


MOST_STRATA = 5
MOST_POINTS = 2000


class RegressionDisplay(Display):
    uncalibrated = "It gives no intervals."

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        lower, upper = prediction.values or (None, None)
        return {"prediction": prediction.logits[0], "lower": lower, "upper": upper}

    def label_cells(self, label: str | None) -> dict[str, object]:
        return {"label": None if label is None else float(label)}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Value", prediction.logits[0]

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        lower, upper = prediction.values or (-math.inf, math.inf)
        return None if lower <= float(label) <= upper else abs(prediction.logits[0] - float(label))

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        ends = " to ".join(map(_text, prediction.values))
        likely = {"Likely range": f"{ends}, which holds for {info.coverage:.0%} of patients"}
        summary = Summary(f"{self.task.target} {prediction.prediction}", likely if ends else {})
        scale = scale_around_mean(prediction.prediction, ("lower", "higher"), calibration)
        return Legend(self.task.outputs[0], summary, scale)

    def methods(self, info: ModelInfo) -> Methods:
        reach = "".join(
            f", and conformal intervals of ± {_text(reach)} for approximately {info.coverage:.0%} "
            "coverage"
            for reach in info.calibration.parameters.get("reach", ())
        )
        return Methods(
            objective="as a number, by Huber's loss on standardised values",
            strata="quantile",
            mean_pooling="ridge regression",
            calibration=f"a line to the target's units{reach}",
        )


class RegressionScoring(NumericScoring):
    measures: ClassVar[dict[str, str]] = {
        "pearson": "Pearson's correlation",
        "spearman": "Spearman's correlation",
        "mae": "Mean absolute error",
        "r2": "R²",
        "interval_coverage": "Intervals that hold the value",
        "interval_width": "Width of an interval",
    }
    explanations: ClassVar[dict[str, str]] = {
        "mae": "Errors and widths are in the target's own units.",
        "r2": "R² is 0 for always predicting the mean, and 1 for no error.",
    }

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        values = labelled.outputs[:, 0]

        def measure(rows: NDArray) -> dict[str, float]:
            true, predicted = labelled.targets[rows], values[rows]
            errors, variance = true - predicted, true.var() if np.ptp(true) else math.nan
            return {
                "pearson": pearson(true, predicted),
                "spearman": spearman(true, predicted),
                "mae": float(np.abs(errors).mean()),
                "r2": float(1 - np.mean(errors**2) / variance),
            }

        return measure

    def performance(self, labelled: LabelledPredictions) -> Performance:
        performance, true = self.estimates(labelled), labelled.targets
        if all(ends := [prediction.values for prediction in labelled.predictions]):
            lower, upper = np.transpose(ends)
            covered = Share((lower <= true) & (true <= upper), np.ones(len(true)))
            performance.measures.update(
                interval_coverage=covered.of(), interval_width=float(np.mean(upper - lower))
            )
            performance.intervals["interval_coverage"] = covered.interval(labelled.patients)
        shown = np.sort(np.random.default_rng(0).permutation(len(true))[:MOST_POINTS])
        curves = Curves(predicted_against_true=[[*true[shown]], [*labelled.outputs[shown, 0]]])
        return performance.having(curves=curves)

    @staticmethod
    def headline(performance: Performance) -> str:
        return (
            f"Pearson {estimate(performance, 'pearson', '95% interval ')}, mean absolute error "
            f"{_text(performance.measures['mae'] or 0)}"
        )


class Regression(NumericTask):
    """The output is the value in its own units. Its interval is conformal."""

    name = "regression"
    display_type, scoring_type = RegressionDisplay, RegressionScoring

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        task = cls(labels.target, (str(labels.target),), labels.target)
        if len(values := {row.label for row in task.truth(labels, slides).rows.values()}) == 1:
            raise InputError(
                f"Every slide has {values.pop()} in '{labels.target}'. Check --target."
            )
        return task.showing(settings.positive)

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        reading = labels.column(str(labels.target), slides).numbers("the number to predict")
        readings = labels.read(slides, reading)
        return Truth.of(labels, {s: f"{n:.12g}" for s, n in reading.of_slide.items()}, readings)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        values = self.targets([str(row.label) for row in rows.values()])
        quantile = np.searchsorted(
            np.quantile(values, np.arange(1, MOST_STRATA) / MOST_STRATA), values
        )
        names = {k: f"up to {values[quantile == k].max():.6g}" for k in np.unique(quantile)}
        stratum_of = {slide: names[k] for slide, k in zip(rows, quantile, strict=True)}
        return pooled_strata(rows, stratum_of, list(names.values()), folds)

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array(labels, np.float64)

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        line, needed = self.in_own_units(held_out, trained), fewest_for(coverage)
        if held_out.patients < needed:
            why_not = f"{held_out.patients} held-out patients are too few; {needed} are needed"
            return line.model_copy(update={"why_not": why_not})
        errors = np.abs(line.apply(held_out.outputs)[:, 0] - held_out.targets)
        reach = {"reach": (conformal_limit(errors, coverage),)}
        return line.model_copy(update={"parameters": line.parameters | reach})

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        value = calibration.apply(outputs).item()
        reaches = calibration.parameters.get("reach", ())
        ends = [value + side * reach for reach in reaches for side in (-1, 1)]
        return BagPrediction(logits=(value,), prediction=_text(value), values=tuple(ends))


def _text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
