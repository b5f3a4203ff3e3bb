"""Regression: each slide has a number, such as a gene expression score."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks.base import HeldOut, LabelledPredictions, Legend, Metrics, Plot
from patchlight.tasks.calibration import conformal_limit, fewest_for
from patchlight.tasks.columns import numbers_by_slide, pooled_strata, with_labels
from patchlight.tasks.intervals import (
    RESAMPLES,
    Statistic,
    effective_size,
    exact_interval,
    resampled_metrics,
    widen,
    with_interval,
)
from patchlight.tasks.numeric import NumericTask, pearson, spearman, widen_correlations

MOST_STRATA = 5
MOST_POINTS = 2000


class Regression(NumericTask):
    """The output is the value in its own units. Its interval is conformal."""

    name = "regression"
    uncalibrated = "It gives no intervals."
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

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        values, target = (
            np.array(list(numbers_by_slide(labels, slides).values())),
            str(labels.target),
        )
        if np.ptp(values) == 0:
            raise InputError(f"Every slide has {values[0]:g} in '{target}'. Check --target.")
        note = (
            f"'{target}' is read as numbers from {values.min():g} to {values.max():g}, with a "
            f"median of {np.median(values):g}."
        )
        return cls(target, (target,), target, notes=(note,)).showing(settings.positive)

    def truth(self, labels: Labels) -> dict[str, str]:
        return {
            slide: f"{value:.12g}" for slide, value in numbers_by_slide(labels, labels.rows).items()
        }

    def cohort(self, labels: Labels, slides: Collection[str], folds: int) -> Cohort:
        rows = with_labels(labels, self.truth(labels), slides)
        values = self.targets([str(row.label) for row in rows.values()])
        quantile = np.searchsorted(
            np.quantile(values, np.arange(1, MOST_STRATA) / MOST_STRATA), values
        )
        names = {k: f"up to {values[quantile == k].max():.6g}" for k in np.unique(quantile)}
        return pooled_strata(
            rows,
            dict(zip(rows, map(names.__getitem__, quantile), strict=True)),
            list(names.values()),
            folds,
        )

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array(labels, np.float64)

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        line, needed = self.in_own_units(held_out, trained), fewest_for(coverage)
        if held_out.patients < needed:
            why_not = f"{held_out.patients} held-out patients are too few; {needed} are needed"
            return line.model_copy(update={"why_not": why_not})
        errors = np.abs(line.apply(held_out.outputs)[:, 0] - held_out.targets)
        return line.model_copy(
            update={"parameters": line.parameters | {"reach": (conformal_limit(errors, coverage),)}}
        )

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        value = calibration.apply(outputs).item()
        ends = [
            value + side * reach
            for reach in calibration.parameters.get("reach", ())
            for side in (-1, 1)
        ]
        return BagPrediction(logits=(value,), prediction=_text(value), values=tuple(ends))

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        lower, upper = prediction.values or (None, None)
        return {"prediction": prediction.logits[0], "lower": lower, "upper": upper}

    def label_cells(self, label: str | None) -> dict[str, object]:
        return {"label": None if label is None else float(label)}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        return "Value", prediction.logits[0]

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        is_outside = (
            prediction.values and not prediction.values[0] <= float(label) <= prediction.values[1]
        )
        return abs(prediction.logits[0] - float(label)) if is_outside else None

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        lines = {"Prediction": f"{self.target} {prediction.prediction}"}
        if prediction.values:
            ends = " to ".join(map(_text, prediction.values))
            lines["Likely range"] = f"{ends}, which holds for {info.coverage:.0%} of patients"
        return Legend(
            self.outputs[0],
            lines,
            self.scale(prediction.prediction, ("lower", "higher"), calibration),
        )

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        return np.zeros(len(targets), np.int64)

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        values = labelled.outputs[:, 0]

        def measure(rows: NDArray) -> dict[str, float]:
            true, predicted = labelled.targets[rows], values[rows]
            return {
                "pearson": pearson(true, predicted),
                "spearman": spearman(true, predicted),
                "mae": float(np.abs(true - predicted).mean()),
                "r2": float(1 - np.mean((true - predicted) ** 2) / true.var())
                if np.ptp(true)
                else math.nan,
            }

        return measure

    def metrics(self, labelled: LabelledPredictions) -> dict[str, Any]:
        patients, true = labelled.patients, labelled.targets
        metrics = widen_correlations(
            resampled_metrics(patients, self.strata(true), self.statistic(labelled)), patients
        )
        if all(ends := [prediction.values for prediction in labelled.predictions]):
            lower, upper = np.transpose(ends)
            covered = float(np.mean((lower <= true) & (true <= upper)))
            metrics |= {
                "interval_coverage": covered,
                "interval_width": float(np.mean(upper - lower)),
            }
            widen(metrics, "interval_coverage", exact_interval(covered, effective_size(patients)))
        shown = np.random.default_rng(0).permutation(len(true))[:MOST_POINTS]
        points = np.column_stack([true, labelled.outputs[:, 0]])[np.sort(shown)]
        return metrics | {"curves": {"predicted_against_true": points.T.tolist()}}

    @staticmethod
    def headline(level: Metrics) -> str:
        return (
            f"Pearson {with_interval(level, 'pearson', '95% interval ')}, mean absolute error "
            f"{_text(level['mae'])}"
        )

    def curves(self, levels: Mapping[str, Metrics]) -> dict[str, Plot]:
        from patchlight.tasks.plotting import GREY, new_axes, shortened

        name, rows = shortened(str(self.target)), []
        axes = new_axes("Predicted against true", f"True {name}", f"Predicted {name}")
        for number, (result, level) in enumerate(levels.items()):
            true, predicted = level["curves"]["predicted_against_true"]
            caption = f"{shortened(result)}: r = {with_interval(level, 'pearson')}"
            axes.scatter(
                true,
                predicted,
                9,
                alpha=0.3 if number else 0.6,
                linewidths=0,
                label=f" {caption}",
                zorder=9 - number,
            )
            rows += [
                {"result": result, "true": x, "predicted": y}
                for x, y in zip(true, predicted, strict=True)
            ]
        axes.axline((true[0], true[0]), slope=1, color=GREY, linewidth=0.8)
        axes.set(
            ylim=axes.get_xlim()
            if np.ptp(axes.get_xlim()) > np.ptp(axes.get_ylim())
            else axes.get_ylim()
        )
        axes.legend(loc="upper left")
        return {"predicted_against_true": Plot(axes, rows)}

    def figures(self, level: Metrics) -> dict[str, Plot]:
        from patchlight.tasks.plotting import GREY, new_axes

        true, predicted = np.array(level["curves"]["predicted_against_true"])
        axes = new_axes("Errors", "Predicted value", "True minus predicted")
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.scatter(predicted, true - predicted, 9, alpha=0.6, linewidths=0)
        points = zip(predicted.tolist(), (true - predicted).tolist(), strict=True)
        return {"residuals": Plot(axes, [{"predicted": x, "error": y} for x, y in points])}

    def methods(self, info: ModelInfo) -> dict[str, str]:
        reach = "".join(
            f", and conformal intervals of ± {_text(reach)} for approximately {info.coverage:.0%} "
            "coverage"
            for reach in info.calibration.parameters.get("reach", ())
        )
        return {
            "objective": "as a number, by Huber's loss on standardised values",
            "strata": "quantile",
            "baseline": "ridge regression",
            "calibration": f"a line to the target's units{reach}",
            "intervals": f"Intervals are the percentiles of {RESAMPLES:,} resamples of patients; "
            "those of correlations also span Fisher's.",
        }


def _text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
