"""Measures of times to an event: concordance, Kaplan-Meier curves and absolute risks."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.stats.intervals import Jackknife, json_number, json_numbers, wilson_interval
from patchlight.stats.regressions import FEWEST_EVENTS
from patchlight.store.metrics import Curves, Performance, SurvivalCurve
from patchlight.tasks.scoring import LabelledPredictions

GROUPS = ("low", "high")
DECILES = np.arange(1, 10) / 10
MOST_CENSORING_MARKS = 400


def concordance(targets: NDArray, risks: NDArray) -> Callable[[NDArray], float]:
    """Harrell's c-index, as a function of which patients are kept.

    The pairs are worked out once, since a library's index would take a minute in a jackknife.
    """
    times, events = targets[:, 0], targets[:, 1] > 0
    event_times, event_risks = times[events, None], risks[events, None]
    # Someone censored at the time of an event is known to have outlived it.
    comparable = ((event_times < times) | ((event_times == times) & ~events)).astype(np.float32)
    right = comparable * ((event_risks > risks) + np.float32(0.5) * (event_risks == risks))

    def index(kept: NDArray) -> float:
        weights = kept.astype(np.float32)
        pairs, ordered = (
            weights[events].astype(float) @ (table @ weights) for table in (comparable, right)
        )
        return float(ordered / pairs) if pairs else math.nan

    return index


def comparable_pairs(targets: NDArray) -> int:
    order = np.where(targets[:, 1] > 0, targets[:, 0], np.nextafter(targets[:, 0], math.inf))
    later = len(order) - np.searchsorted(np.sort(order), order[targets[:, 1] > 0], "right")
    return int(later.sum())


def survival(targets: NDArray) -> Any:
    """SciPy's Kaplan-Meier estimate."""
    from scipy.stats import CensoredData, ecdf

    return ecdf(CensoredData.right_censored(targets[:, 0], targets[:, 1] == 0)).sf


def survival_at(targets: NDArray, times: Any) -> tuple[NDArray, NDArray, NDArray]:
    """The share with no event by these times, and the ends of its 95% interval."""
    curve = survival(targets)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The band is undefined at 0 and 1.
        band = curve.confidence_interval(method="log-log")
    shares, lower, upper = (each.evaluate(times) for each in (curve, band.low, band.high))
    return shares, *(np.where(np.isnan(end), shares, end) for end in (lower, upper))


def following(targets: NDArray) -> Any:
    """The reverse Kaplan-Meier estimate: the share who are still followed."""
    return survival(np.column_stack([targets[:, 0], 1 - targets[:, 1]]))


def median_follow_up(targets: NDArray) -> float | None:
    curve = following(targets)
    return next(iter(curve.quantiles[curve.probabilities <= 0.5].tolist()), None)


def outcomes_at(targets: NDArray, horizon: float) -> tuple[NDArray[np.bool_], NDArray]:
    """Who has had the event by then, and each one's inverse chance of that being known."""
    times, is_case = targets[:, 0], (targets[:, 1] > 0) & (targets[:, 0] <= horizon)
    followed = following(targets).evaluate(np.where(is_case, np.nextafter(times, -1), horizon))
    return is_case, (is_case | (times > horizon)) / followed.clip(min=1e-12)


def weighted_auroc(is_case: NDArray[np.bool_], risks: NDArray, weights: NDArray) -> float:
    _, rank = np.unique(risks, return_inverse=True)
    cases, others = (np.bincount(rank, weights * side) for side in (is_case, ~is_case))
    pairs = cases.sum() * others.sum()
    return float(cases @ (np.cumsum(others) - others / 2) / pairs) if pairs else math.nan


def survival_curves(targets: NDArray, risks: NDArray, per_year: float | None) -> Curves:
    from matplotlib.ticker import MaxNLocator

    unit = per_year or 1
    longest = targets[:, 0].max() / unit
    ticks = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, longest or 1)
    ticks = [tick * unit for tick in ticks if tick <= longest]
    groups = {GROUPS[int(high)]: targets[(risks > 0) == high] for high in np.unique(risks > 0)}
    return Curves(
        kaplan_meier={name: kaplan_meier(group, ticks) for name, group in groups.items()},
        at_risk_times=ticks,
        time_dependent_auroc=time_dependent_auroc(targets, risks),
        times_in_a_year=per_year,
    )


def time_dependent_auroc(targets: NDArray, risks: NDArray) -> list[list[float]]:
    """How well risk tells who has had the event, at the deciles of the event times, after Uno."""
    times, events = targets[:, 0], targets[:, 1] > 0
    if events.sum() < FEWEST_EVENTS:
        return [[], []]
    horizons = np.unique(np.quantile(times[events], DECILES, method="lower"))
    horizons = horizons[horizons < times.max()]
    each = (outcomes_at(targets, horizon) for horizon in horizons)
    return [horizons.tolist(), [weighted_auroc(cases, risks, weights) for cases, weights in each]]


def kaplan_meier(targets: NDArray, ticks: list[float]) -> SurvivalCurve:
    """A survival curve with its 95% band, who is censored, and how many are at risk."""
    times, events = targets[:, 0], targets[:, 1] > 0
    steps, censored = np.unique([*times[events], times.max()]), np.unique(times[~events])
    shares, lower, upper = ([1.0, *values.round(4)] for values in survival_at(targets, steps))
    return SurvivalCurve(
        time=[0.0, *steps],
        survival=shares,
        lower=lower,
        upper=upper,
        at_risk=[int(np.sum(times >= tick)) for tick in ticks],
        censored=censored[:: 1 + len(censored) // MOST_CENSORING_MARKS].tolist(),
    )


def log_rank(targets: NDArray, is_high: NDArray[np.bool_], strata: NDArray | None) -> float | None:
    from statsmodels.duration.survfunc import survdiff

    if not (targets[:, 1].any() and 0 < is_high.sum() < len(is_high)):
        return None
    try:
        with np.errstate(all="ignore"):
            return json_number(float(survdiff(*targets.T, is_high, strata=strata)[1]))
    except np.linalg.LinAlgError:  # The groups are never at risk together.
        return None


def proportional_hazards(targets: NDArray, fitted: Any) -> float | None:
    """The p-value of Grambsch and Therneau's test of a lone column, against the rank of time."""
    from scipy.stats import chi2, rankdata

    events = targets[:, 1] > 0
    residuals, ranks = fitted.schoenfeld_residuals[events, 0], rankdata(targets[events, 0])
    if not (spread := np.square(ranks := ranks - ranks.mean()).sum()):
        return None
    statistic = (ranks @ residuals * fitted.bse[0]) ** 2 * len(ranks) / spread
    return json_number(float(chi2.sf(statistic, 1)))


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
        for share in survival(targets).evaluate(grid).clip(min=1e-3)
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
    is_case, weights = outcomes_at(targets, time)

    def statistic(rows: NDArray) -> dict[str, float]:
        return {
            "brier": float(np.mean((weights * np.square(is_case - risks))[rows])),
            "auroc": weighted_auroc(is_case, risks, weights * rows),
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
    share, lower, upper = survival_at(targets, time)
    if share == 1:  # With no event, Greenwood's variance is 0.
        lower, upper = wilson_interval(1.0, float(np.sum(targets[:, 0] >= time)))
    return float(1 - share), float(1 - upper), float(1 - lower)
