"""Measures of times to an event: concordance, Kaplan-Meier curves and absolute risks.

`targets` always has a row for each patient: the time, and 1 for an event or 0 for censoring.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.stats.intervals import Jackknife, json_number, json_numbers, wilson_interval
from patchlight.stats.regressions import FEWEST_EVENTS
from patchlight.store.metrics import Curves, Performance, SurvivalCurve

LOW_RISK = "low"
HIGH_RISK = "high"
DECILES = np.arange(1, 10) / 10
MOST_CENSORING_TICKS = 400
IN_A_YEAR = {"days": 365.25, "months": 12.0, "years": 1.0}
# A horizon has figures only if so many patients were followed beyond it.
FEWEST_FOLLOWED = 5
HAZARD_POINTS = 50
MOST_BINS = 5
FEWEST_IN_A_BIN = 20
# Pairs are counted for this many events at a time, which bounds the memory.
EVENTS_AT_ONCE = 256


def _times_and_events(targets: NDArray) -> tuple[NDArray, NDArray[np.bool_]]:
    return targets[:, 0], targets[:, 1] > 0


def concordance(targets: NDArray, risks: NDArray) -> Callable[[NDArray[np.bool_]], float]:
    """Harrell's c-index, as a function of which patients are kept.

    Each patient's pairs are counted once, since a library's index would take a minute in a
    jackknife. Leaving a few patients out then only takes their pairs away.
    """
    of_patient = _pairs_by_patient(targets, risks)
    of_all = of_patient.sum(axis=0) / 2

    def index(kept: NDArray[np.bool_]) -> float:
        out = ~kept
        # A pair of two patients who are both left out would otherwise be taken away twice.
        among_left_out = _pairs_by_patient(targets[out], risks[out]).sum(axis=0) / 2
        pairs, ordered = of_all - of_patient[out].sum(axis=0) + among_left_out
        return float(ordered / pairs) if pairs else math.nan

    return index


def _pairs_by_patient(targets: NDArray, risks: NDArray) -> NDArray:
    """For each patient: the comparable pairs that they are in, and how many are ranked rightly."""
    times, events = _times_and_events(targets)
    counts = np.zeros((len(times), 2))
    with_event = np.flatnonzero(events)
    for start in range(0, len(with_event), EVENTS_AT_ONCE):
        block = with_event[start : start + EVENTS_AT_ONCE]
        event_times = times[block, None]
        event_risks = risks[block, None]
        # Someone censored at the time of an event is known to have outlived it.
        comparable = (event_times < times) | ((event_times == times) & ~events)
        credit = np.where(event_risks == risks, 0.5, event_risks > risks)
        for column, pairs in enumerate((comparable, comparable * credit)):
            counts[block, column] += pairs.sum(axis=1)
            counts[:, column] += pairs.sum(axis=0)
    return counts


def comparable_pairs(targets: NDArray) -> int:
    """The number of pairs of patients in which it is known who had the event first."""
    times, events = _times_and_events(targets)
    # Censoring at the time of an event counts as just after it.
    ends = np.where(events, times, np.nextafter(times, math.inf))
    later = len(ends) - np.searchsorted(np.sort(ends), ends[events], "right")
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
    shares = curve.evaluate(times)
    lower = band.low.evaluate(times)
    upper = band.high.evaluate(times)
    lower = np.where(np.isnan(lower), shares, lower)
    upper = np.where(np.isnan(upper), shares, upper)
    return shares, lower, upper


def following(targets: NDArray) -> Any:
    """The reverse Kaplan-Meier estimate: the share who are still followed."""
    return survival(np.column_stack([targets[:, 0], 1 - targets[:, 1]]))


def median_follow_up(targets: NDArray) -> float | None:
    """The first time at which at most half of the patients are still followed, if there is one."""
    curve = following(targets)
    times = curve.quantiles[curve.probabilities <= 0.5]
    return float(times[0]) if len(times) else None


def outcomes_at(targets: NDArray, horizon: float) -> tuple[NDArray[np.bool_], NDArray]:
    """Who has had the event by a horizon, and the inverse probability of censoring weights."""
    times, events = _times_and_events(targets)
    is_case = events & (times <= horizon)
    is_known = is_case | (times > horizon)
    known_from = np.where(is_case, np.nextafter(times, -1), horizon)
    still_followed = following(targets).evaluate(known_from)
    return is_case, is_known / still_followed.clip(min=1e-12)


def weighted_auroc(is_case: NDArray[np.bool_], risks: NDArray, weights: NDArray) -> float:
    """The AUROC of weighted patients."""
    _, rank = np.unique(risks, return_inverse=True)
    cases = np.bincount(rank, np.where(is_case, weights, 0))
    others = np.bincount(rank, np.where(is_case, 0, weights))
    pairs = cases.sum() * others.sum()
    return float(cases @ (np.cumsum(others) - others / 2) / pairs) if pairs else math.nan


def survival_curves(targets: NDArray, risks: NDArray, per_year: float | None) -> Curves:
    """The risk groups' Kaplan-Meier curves, and the time-dependent AUROC."""
    from matplotlib.ticker import MaxNLocator

    unit = per_year or 1
    longest = targets[:, 0].max() / unit
    ticks = MaxNLocator(8, steps=[1, 2, 5, 10]).tick_values(0, longest or 1)
    ticks = [tick * unit for tick in ticks if tick <= longest]
    is_high = risks > 0
    groups = {LOW_RISK: targets[~is_high], HIGH_RISK: targets[is_high]}
    curves = {name: kaplan_meier(group, ticks) for name, group in groups.items() if len(group)}
    return Curves(
        kaplan_meier=curves,
        at_risk_times=ticks,
        time_dependent_auroc=time_dependent_auroc(targets, risks),
        times_in_a_year=per_year,
    )


def time_dependent_auroc(targets: NDArray, risks: NDArray) -> list[list[float]]:
    """The deciles of the event times, and Uno's time-dependent AUROC at each."""
    times, events = _times_and_events(targets)
    if events.sum() < FEWEST_EVENTS:
        return [[], []]
    horizons = np.unique(np.quantile(times[events], DECILES, method="lower"))
    horizons = horizons[horizons < times.max()]
    areas = []
    for horizon in horizons:
        is_case, weights = outcomes_at(targets, horizon)
        areas.append(weighted_auroc(is_case, risks, weights))
    return [horizons.tolist(), areas]


def kaplan_meier(targets: NDArray, ticks: list[float]) -> SurvivalCurve:
    """A survival curve with its 95% band, who is censored, and how many are at risk."""
    times, events = _times_and_events(targets)
    steps = np.unique([*times[events], times.max()])
    shares, lower, upper = survival_at(targets, steps)
    censored = np.unique(times[~events])
    stride = 1 + len(censored) // MOST_CENSORING_TICKS
    return SurvivalCurve(
        time=[0.0, *steps],
        survival=[1.0, *shares.round(4)],
        lower=[1.0, *lower.round(4)],
        upper=[1.0, *upper.round(4)],
        at_risk=[int(np.sum(times >= tick)) for tick in ticks],
        censored=censored[::stride].tolist(),
    )


def log_rank(targets: NDArray, is_high: NDArray[np.bool_], strata: NDArray | None) -> float | None:
    """The p-value of the log-rank test between the risk groups, if they can be compared."""
    from statsmodels.duration.survfunc import survdiff

    times, events = targets.T
    if not events.any() or is_high.all() or not is_high.any():
        return None
    try:
        with np.errstate(all="ignore"):
            _, p_value = survdiff(times, events, is_high, strata=strata)
        return json_number(float(p_value))
    except np.linalg.LinAlgError:  # The groups are never at risk together.
        return None


def proportional_hazards(targets: NDArray, fitted: Any) -> float | None:
    """The p-value of Grambsch and Therneau's test of a lone column, against the rank of time."""
    from scipy.stats import chi2, rankdata

    times, events = _times_and_events(targets)
    residuals = fitted.schoenfeld_residuals[events, 0]
    ranks = rankdata(times[events])
    ranks = ranks - ranks.mean()
    spread = np.square(ranks).sum()
    if not spread:
        return None
    statistic = (ranks @ residuals * fitted.bse[0]) ** 2 * len(ranks) / spread
    return json_number(float(chi2.sf(statistic, 1)))


def in_years(horizon: str) -> float:
    """A horizon such as 3y or 18m, in years."""
    per_year = {unit[0]: number for unit, number in IN_A_YEAR.items()}
    return float(horizon[:-1]) / per_year[horizon[-1]]


def baseline_hazard(
    targets: NDArray, risks: NDArray, per_year: float
) -> dict[str, tuple[float, ...]]:
    """The cumulative hazard at a risk of 0, at some times in years.

    It is chosen so that the patients' mean predicted survival equals their Kaplan-Meier curve.
    Unlike Breslow's estimate, it does not depend on how well the risks rank patients whom the
    model has seen.
    """
    from scipy.optimize import brentq

    times, events = _times_and_events(targets)
    relative_hazards = np.exp(risks.clip(-15, 15))
    steps = np.unique([*times[events], times.max()])
    kept = np.unique(np.linspace(0, len(steps) - 1, HAZARD_POINTS).round().astype(int))
    grid = steps[kept]

    def excess_survival(hazard: float, observed: float) -> float:
        return np.exp(-hazard * relative_hazards).mean() - observed

    hazards = [
        float(brentq(excess_survival, 0, 1e9, (observed,), maxiter=500))
        for observed in survival(targets).evaluate(grid).clip(min=1e-3)
    ]
    return {"years": (0.0, *(grid / per_year).tolist()), "hazards": (0.0, *hazards)}


def absolute_risks(
    risk: float, fitted: dict[str, tuple[float, ...]], horizons: Sequence[str]
) -> dict[str, float]:
    """The probability of an event by each horizon, given a risk and a `baseline_hazard`."""
    relative_hazard = math.exp(min(risk, 15))
    risks = {}
    for horizon in horizons:
        hazard = np.interp(in_years(horizon), fitted["years"], fitted["hazards"])
        risks[horizon] = -math.expm1(-hazard * relative_hazard)
    return risks


def at_horizon(targets: NDArray, risks: NDArray, patients: NDArray, time: float) -> Performance:
    """How well the absolute risks at a time agree with what happened.

    If too few patients were followed for so long, the only measure is the expected risk.
    """
    measures: dict[str, float | None] = {"expected": float(risks.mean())}
    if np.sum(targets[:, 0] > time) < FEWEST_FOLLOWED:
        return Performance(n=len(risks), measures=measures)
    is_case, weights = outcomes_at(targets, time)
    squared_errors = weights * np.square(is_case - risks)

    def statistic(rows: NDArray) -> dict[str, float]:
        return {
            "brier": float(np.mean(squared_errors[rows])),
            "auroc": weighted_auroc(is_case, risks, np.where(rows, weights, 0)),
        }

    jackknife = Jackknife.of(statistic, patients, np.zeros(len(risks), int))
    observed, lower, upper = _observed(targets, time)
    measures["observed"] = observed
    measures["brier_of_the_mean"] = observed * (1 - observed)
    measures |= json_numbers(jackknife.values)
    intervals = {}
    for key in jackknife.values:
        if measures[key] and (interval := jackknife.interval(key)):
            intervals[key] = interval
    intervals["observed"] = (lower, upper)
    return Performance(
        n=len(risks),
        events=int(is_case.sum()),
        measures=measures,
        intervals=intervals,
        curves=Curves(risk_calibration=_risk_calibration(targets, risks, time)),
    )


def _risk_calibration(targets: NDArray, risks: NDArray, time: float) -> list[list[float]]:
    """For bins of rising risk: the mean risk, the observed one, its interval, and the size."""
    bin_count = np.clip(len(risks) // FEWEST_IN_A_BIN, 1, MOST_BINS)
    bins = np.array_split(np.argsort(risks), bin_count)
    points = [(risks[rows].mean(), *_observed(targets[rows], time), len(rows)) for rows in bins]
    return np.transpose(points).round(4).tolist()


def _observed(targets: NDArray, time: float) -> tuple[float, float, float]:
    """The share with an event by then, and its interval."""
    share, lower, upper = survival_at(targets, time)
    if share == 1:  # With no event, Greenwood's variance is 0.
        lower, upper = wilson_interval(1.0, float(np.sum(targets[:, 0] >= time)))
    return float(1 - share), float(1 - upper), float(1 - lower)
