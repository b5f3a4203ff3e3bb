"""What regression and grades share: one output, trained by least squares on a standard scale."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from patchlight.heatmaps.summary import Scale
from patchlight.store.metrics import Interval
from patchlight.store.model_info import Calibration
from patchlight.tasks.base import HeldOut, Loss, Task
from patchlight.tasks.calibration import FEWEST_PATIENTS, is_at_limit
from patchlight.tasks.intervals import SIGNED
from patchlight.tasks.regressions import linear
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
