"""Regression, where each slide has a number, and what ordinal targets share with it."""

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.records import Scale, Summary
from patchlight.settings import Settings
from patchlight.stats.intervals import Share, Statistic, estimate
from patchlight.stats.regressions import Fit, linear
from patchlight.store.metrics import Curves, Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Label, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import FEWEST_PATIENTS, conformal_limit, fewest_for, is_at_limit
from patchlight.tasks.measures import REGRESSION_MEASURES
from patchlight.tasks.scoring import LabelledPredictions, Scoring, TaskType

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

# The limits of the slope by which held-out bags may correct the outputs.

SLOPES = (0.25, 2.0)
MOST_STRATA = 5
MOST_POINTS = 2000


class NumericTask(Task[Label]):
    """A raw output counts standard deviations of the training targets from their mean."""

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import LeastSquares

        if trained is None:
            return LeastSquares(0, 1)
        return LeastSquares(*_mean_and_spread(trained))

    def in_own_units(self, held_out: HeldOut, trained: NDArray) -> Calibration:
        """The line from raw outputs to the targets' units. Held-out bags may correct its slope."""
        mean, spread = _mean_and_spread(trained)
        slope = 1.0
        shift = 0.0
        if held_out.patients >= FEWEST_PATIENTS:
            raw = held_out.outputs[:, 0]
            wanted = (held_out.targets - mean) / spread
            centred = raw - raw.mean()
            # A prior pulls the slope towards 1, the more so the noisier the outputs are.
            pull = np.var(wanted - raw) / held_out.temperature_sd**2 + 1e-9
            slope = float(np.clip((centred @ wanted + pull) / (centred @ centred + pull), *SLOPES))
            shift = float(np.mean(wanted - slope * raw))
        return Calibration(
            temperature=1 / (slope * spread),
            offset=(mean + shift * spread,),
            parameters={"neutral": (mean,), "unit": (spread,)},
            is_at_limit=is_at_limit(slope, SLOPES),
        )

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        mean, spread = _mean_and_spread(trained)
        wanted = (targets[:, None] - mean) / spread

        def of_errors(outputs: NDArray) -> tuple[float, NDArray]:
            # The errors are normal, with their own variance. One bag's worth keeps that above 0.
            errors = outputs - wanted
            bags = len(wanted) + 1
            variance = (1 + np.square(errors).sum()) / bags
            return bags / 2 * math.log(variance), errors / variance

        return of_errors


class NumericScoring(Scoring[TaskType]):
    chance = 0.0
    notable = 0.3
    effect = "Difference"
    is_effect_a_ratio = False

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        return linear(rows.targets, columns, rows.patients, is_logistic=False)

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        return np.array([np.mean([*targets, everywhere.mean()])])


def scale_around_mean(value: str, ends: tuple[str, str], calibration: Calibration) -> Scale:
    """A heatmap's scale on which the training cohort's mean has no colour."""
    (unit,) = calibration.parameters["unit"]
    return Scale([value], ends, calibration.parameters["neutral"], unit)


def _mean_and_spread(targets: NDArray) -> tuple[float, float]:
    return float(targets.mean()), float(targets.std()) or 1.0


def pearson(first: NDArray, second: NDArray) -> float:
    varies = min(np.ptp(first), np.ptp(second)) > 0
    return float(np.corrcoef(first, second)[0, 1]) if varies else math.nan


def spearman(first: NDArray, second: NDArray) -> float:
    from scipy.stats import rankdata

    return pearson(rankdata(first), rankdata(second))


class RegressionDisplay(Display):
    uncalibrated = "It gives no intervals."
    output_unit = "the target's own unit"

    task: "Regression"

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        lower, upper = prediction.values or (None, None)
        return {"prediction": prediction.logits[0], "lower": lower, "upper": upper}

    def label_cells(self, label: str | None) -> dict[str, object]:
        return {"label": None if label is None else self.task.parse_label(label)}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Value", prediction.logits[0]

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        """The absolute error, if the label lies outside the prediction's interval."""
        true = self.task.parse_label(label)
        lower, upper = prediction.values or (-math.inf, math.inf)
        return None if lower <= true <= upper else abs(prediction.logits[0] - true)

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        facts = {}
        if prediction.values:
            ends = " to ".join(_text(end) for end in prediction.values)
            facts["Likely range"] = f"{ends}, which holds for {info.coverage:.0%} of patients"
        summary = Summary(f"{self.task.target} {prediction.prediction}", facts)
        scale = scale_around_mean(prediction.prediction, ("lower", "higher"), calibration)
        return Legend(self.task.outputs[0], summary, scale)

    def methods(self, info: ModelInfo) -> Methods:
        calibration = "a line to the target's units"
        if "reach" in info.calibration.parameters:
            (margin,) = info.calibration.parameters["reach"]
            calibration += (
                f", and conformal intervals of ± {_text(margin)} for approximately "
                f"{info.coverage:.0%} coverage"
            )
        return Methods(
            objective="as a number, by Huber's loss on standardised values",
            strata="quantile",
            mean_pooling="ridge regression",
            calibration=calibration,
        )


class RegressionScoring(NumericScoring["Regression"]):
    declared = REGRESSION_MEASURES

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        values = labelled.outputs[:, 0]

        def measure(rows: NDArray) -> dict[str, float]:
            true = labelled.targets[rows]
            predicted = values[rows]
            errors = true - predicted
            variance = true.var() if np.ptp(true) else math.nan
            return {
                "pearson": pearson(true, predicted),
                "spearman": spearman(true, predicted),
                "mae": float(np.abs(errors).mean()),
                "r2": float(1 - np.mean(errors**2) / variance),
            }

        return measure

    def performance(self, labelled: LabelledPredictions) -> Performance:
        performance = self.estimates(labelled)
        true = labelled.targets
        ends = [prediction.values for prediction in labelled.predictions]
        if all(ends):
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


class Regression(NumericTask[float]):
    """A label is a number, and the calibrated output is in the label's units.

    A prediction's `values` are the ends of its conformal interval, if it has one.
    """

    name = "regression"
    display_type = RegressionDisplay
    scoring_type = RegressionScoring

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        task = cls(labels.target, (str(labels.target),), labels.target)
        values = {row.label for row in task.truth(labels, slides).rows.values()}
        if len(values) == 1:
            raise InputError(
                f"Every slide has {values.pop()} in '{labels.target}'. Check --target."
            )
        return task.with_positive(settings.positive)

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        reading = labels.column(str(labels.target), slides).numbers("the number to predict")
        readings = labels.read(slides, reading)
        return self._truth_of(labels, reading.of_slide, readings)

    def format_label(self, label: float) -> str:
        return f"{label:.12g}"

    def parse_label(self, text: str) -> float:
        return float(text)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        """The strata are quantiles of the labels."""
        values = self.encode(list(self.labels_of(rows).values()))
        cuts = np.quantile(values, np.arange(1, MOST_STRATA) / MOST_STRATA)
        quantile = np.searchsorted(cuts, values)
        names = {k: f"up to {values[quantile == k].max():.6g}" for k in np.unique(quantile)}
        stratum_of = {slide: names[k] for slide, k in zip(rows, quantile, strict=True)}
        return pooled_strata(rows, stratum_of, list(names.values()), folds)

    def encode(self, labels: Sequence[float]) -> NDArray:
        return np.array(labels, np.float64)

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        line = self.in_own_units(held_out, trained)
        needed = fewest_for(coverage)
        if held_out.patients < needed:
            why_not = f"{held_out.patients} held-out patients are too few; {needed} are needed"
            return line.model_copy(update={"why_not": why_not})
        errors = np.abs(line.apply(held_out.outputs)[:, 0] - held_out.targets)
        reach = {"reach": (conformal_limit(errors, coverage),)}
        return line.model_copy(update={"parameters": line.parameters | reach})

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        value = calibration.apply(outputs).item()
        ends: tuple[float, ...] = ()
        if "reach" in calibration.parameters:
            (margin,) = calibration.parameters["reach"]
            ends = (value - margin, value + margin)
        return BagPrediction(logits=(value,), prediction=_text(value), values=ends)


def _text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
