"""Absolute risk: the chance of the event by some time, and how well that is predicted."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Curves, Performance
from patchlight.tasks import survival_metrics
from patchlight.tasks.intervals import Jackknife, json_numbers, wilson_interval
from patchlight.tasks.scoring import LabelledPredictions

IN_A_YEAR = {"days": 365.25, "months": 12.0, "years": 1.0}
MEASURES = {
    "expected": "Expected",
    "observed": "Observed",
    "brier": "Brier score",
    "brier_of_the_mean": "Brier score of one risk for all",
    "auroc": "AUROC",
}
FEWEST_FOLLOWED = 5
HAZARD_POINTS, MOST_BINS, FEWEST_IN_A_BIN = 50, 5, 20


def in_years(horizon: str) -> float:
    """A horizon such as 3y or 18m."""
    return float(horizon[:-1]) / next(n for unit, n in IN_A_YEAR.items() if unit[0] == horizon[-1])


def baseline_hazard(
    targets: NDArray, risks: NDArray, per_year: float
) -> dict[str, tuple[float, ...]]:
    """The cumulative hazard at a risk of 0, with which these patients' mean survival is theirs.

    Unlike Breslow's estimate, it does not depend on how well the risks rank patients whom the
    model has seen.
    """
    from scipy.optimize import brentq

    times, relative = targets[:, 0], np.exp(risks.clip(-15, 15))
    grid = np.unique([*times[targets[:, 1] > 0], times.max()])
    grid = grid[np.unique(np.linspace(0, len(grid) - 1, HAZARD_POINTS).round().astype(int))]
    hazards = (
        brentq(lambda h, share: np.exp(-h * relative).mean() - share, 0, 1e9, (share,), maxiter=500)
        for share in survival_metrics.survival(targets).evaluate(grid).clip(min=1e-3)
    )
    return {"years": (0.0, *(grid / per_year).tolist()), "hazards": (0.0, *map(float, hazards))}


def absolute_risks(
    risk: float, fitted: dict[str, tuple[float, ...]], horizons: Sequence[str]
) -> dict[str, float]:
    hazards = {h: np.interp(in_years(h), fitted["years"], fitted["hazards"]) for h in horizons}
    return {h: -math.expm1(-hazard * math.exp(min(risk, 15))) for h, hazard in hazards.items()}


def at_horizon(labelled: LabelledPredictions, horizon: str, per_year: float) -> Performance:
    """How well the risks at a horizon agree with what happened, if enough were followed so long."""
    targets, time = labelled.targets, in_years(horizon) * per_year
    risks = np.array([prediction.risks[horizon] for prediction in labelled.predictions])
    measures: dict[str, float | None] = {"expected": float(risks.mean())}
    if np.sum(targets[:, 0] > time) < FEWEST_FOLLOWED:
        return Performance(n=len(risks), measures=dict.fromkeys(MEASURES) | measures)
    is_case, weights = survival_metrics.outcomes_at(targets, time)

    def statistic(rows: NDArray) -> dict[str, float]:
        return {
            "brier": float(np.mean((weights * np.square(is_case - risks))[rows])),
            "auroc": survival_metrics.weighted_auroc(is_case, risks, weights * rows),
        }

    jackknife = Jackknife.of(statistic, labelled.patients, np.zeros(len(risks), int))
    observed, *ends = _observed(targets, time)
    measures |= {"observed": observed, "brier_of_the_mean": observed * (1 - observed)}
    measures |= json_numbers(jackknife.values)
    intervals = {key: jackknife.interval(key) for key in jackknife.values if measures[key]}
    bins = np.array_split(np.argsort(risks), np.clip(len(risks) // FEWEST_IN_A_BIN, 1, MOST_BINS))
    points = [(risks[rows].mean(), *_observed(targets[rows], time), len(rows)) for rows in bins]
    return Performance.model_validate(
        {"n": len(risks), "events": int(is_case.sum()), "measures": measures}
        | {"intervals": intervals | {"observed": ends}}
        | {"curves": Curves(risk_calibration=np.transpose(points).round(4).tolist())}
    )


def _observed(targets: NDArray, time: float) -> tuple[float, float, float]:
    """The share with an event by then, and its interval."""
    share, lower, upper = survival_metrics.survival_at(targets, time)
    if share == 1:  # With no event, Greenwood's variance is 0.
        lower, upper = wilson_interval(1.0, float(np.sum(targets[:, 0] >= time)))
    return float(1 - share), float(1 - upper), float(1 - lower)
