"""Metrics and fits for times to an event. A target is a time, and an event of 1 or 0."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Curves, Interval, SurvivalCurve
from patchlight.tasks.intervals import json_number

GROUPS = ("low", "high")
HORIZONS = np.arange(1, 10) / 10
FEWEST_EVENTS = 5
FEWEST_IN_A_GROUP = 5
_TOO_FEW_EVENTS = "The columns do not vary, or have too many values for so few events."
_NOT_CONVERGED = (
    "The Cox regression did not converge. Leave out a column, or merge its rare values."
)


def concordance(targets: NDArray, risks: NDArray) -> Callable[[NDArray], float]:
    """Harrell's c-index, as a function of how often each patient is drawn.

    The pairs are worked out once, since a library's index would take a minute over all resamples.
    """
    times, events = targets[:, 0], targets[:, 1] > 0
    event_times, event_risks = times[events, None], risks[events, None]
    # Someone censored at the time of an event is known to have outlived it.
    comparable = ((event_times < times) | ((event_times == times) & ~events)).astype(np.float32)
    right = comparable * ((event_risks > risks) + np.float32(0.5) * (event_risks == risks))

    def index(drawn: NDArray) -> float:
        weights = drawn.astype(np.float32)
        pairs, ordered = (
            weights[events].astype(float) @ (table @ weights) for table in (comparable, right)
        )
        return float(ordered / pairs) if pairs else math.nan

    return index


def survival_curves(targets: NDArray, risks: NDArray) -> Curves:
    from matplotlib.ticker import MaxNLocator

    longest = targets[:, 0].max()
    ticks = [tick for tick in MaxNLocator(5).tick_values(0, longest or 1) if tick <= longest]
    groups = {GROUPS[int(high)]: targets[(risks > 0) == high] for high in np.unique(risks > 0)}
    return Curves(
        kaplan_meier={name: kaplan_meier(group, ticks) for name, group in groups.items()},
        at_risk_times=ticks,
        time_dependent_auroc=time_dependent_auroc(targets, risks),
    )


def time_dependent_auroc(targets: NDArray, risks: NDArray) -> list[list[float]]:
    """How well risk tells who has had the event, at the deciles of the event times.

    Events are weighted by the inverse chance of being still in the study, as Uno et al. do.
    """
    from scipy.stats import CensoredData, ecdf
    from sklearn.metrics import roc_auc_score

    times, events = targets[:, 0], targets[:, 1] > 0
    if events.sum() < FEWEST_EVENTS:
        return [[], []]
    staying = ecdf(CensoredData.right_censored(times, events)).sf.evaluate(np.nextafter(times, -1))
    horizons = np.unique(np.quantile(times[events], HORIZONS, method="lower"))
    horizons, areas = horizons[horizons < times.max()], []
    for horizon in horizons:
        is_case = events & (times <= horizon)
        weights = np.where(is_case, 1 / staying, times > horizon)
        areas.append(float(roc_auc_score(is_case, risks, sample_weight=weights)))
    return [horizons.tolist(), areas]


def kaplan_meier(targets: NDArray, ticks: list[float]) -> SurvivalCurve:
    """A survival curve with its 95% band, and how many are at risk at the ticks."""
    from scipy.stats import CensoredData, ecdf

    times, events = targets[:, 0], targets[:, 1] > 0
    curve = ecdf(CensoredData.right_censored(times, ~events)).sf
    steps = np.unique([*times[events], times.max()])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The band is undefined at 0 and 1.
        band = curve.confidence_interval(method="log-log")
    survival = curve.evaluate(steps)
    lower, upper = (end.evaluate(steps) for end in (band.low, band.high))

    def from_one(values: NDArray) -> list[float]:
        return [1.0, *np.where(np.isnan(values), survival, values).round(4)]

    return SurvivalCurve(
        time=[0.0, *steps],
        survival=from_one(survival),
        lower=from_one(lower),
        upper=from_one(upper),
        at_risk=[int(np.sum(times >= tick)) for tick in ticks],
    )


def log_rank(targets: NDArray, is_high: NDArray[np.bool_]) -> float | None:
    from scipy.stats import CensoredData, logrank

    if not (targets[:, 1].any() and 0 < is_high.sum() < len(is_high)):
        return None
    groups = (
        CensoredData.right_censored(group[:, 0], group[:, 1] == 0)
        for group in (targets[is_high], targets[~is_high])
    )
    with np.errstate(all="ignore"):
        return json_number(float(logrank(*groups).pvalue))


def cox(targets: NDArray, columns: NDArray, checked: bool = True) -> Any:
    """statsmodels' Cox regression, or None if the data do not determine its last column."""
    from statsmodels.duration.hazard_regression import PHReg

    if targets[:, 1].sum() < FEWEST_EVENTS or np.ptp(columns, axis=0).min() == 0:
        return None
    with warnings.catch_warnings(), suppress(np.linalg.LinAlgError):
        warnings.simplefilter("ignore")  # Whether it converged shows in its standard errors.
        fitted = PHReg(targets[:, 0], columns, targets[:, 1], ties="efron").fit()
        return fitted if np.isfinite(fitted.llf) and (fitted.bse[-1] < 10 or not checked) else None
    return None


def hazard_ratio(fitted: Any) -> tuple[float, Interval]:
    """The hazard ratio of a fit's last column, with its 95% interval."""
    return float(np.exp(fitted.params[-1])), tuple(np.exp(fitted.conf_int()[-1]))


def added_value(
    targets: NDArray, risks: NDArray, rows: list[dict[str, str | float | None]]
) -> Adjusted:
    """Cox regressions on some columns with and without the risk, for patients who have them all."""
    from scipy.stats import chi2

    is_whole = np.array([None not in row.values() for row in rows])
    cells = [[row[name] for row in rows if None not in row.values()] for name in rows[0]]
    parts = [part for column in cells for part in _design(column)]
    targets, risks = targets[is_whole], risks[is_whole]
    events, once = int(targets[:, 1].sum()), np.ones(len(risks))
    adjusted = partial(Adjusted, columns=list(rows[0]), n=len(risks), events=events, measures={})
    if not parts or events < FEWEST_EVENTS + len(parts):
        return adjusted(why_not=_TOO_FEW_EVENTS)
    alone = np.column_stack(parts)
    both = np.column_stack([alone, risks / (risks.std() or 1)])
    without, with_risk = cox(targets, alone, checked=False), cox(targets, both)
    if without is None or with_risk is None:
        return adjusted(why_not=_NOT_CONVERGED)
    ratio, interval = hazard_ratio(with_risk)
    measures = {
        "hazard_ratio_per_sd": ratio,
        "likelihood_ratio_p": float(chi2.sf(2 * (with_risk.llf - without.llf), 1)),
        "c_index_of_columns": concordance(targets, alone @ without.params)(once),
        "c_index_with_risk": concordance(targets, both @ with_risk.params)(once),
    }
    return adjusted(measures={**measures}, intervals={"hazard_ratio_per_sd": interval})


def _design(cells: list[Any]) -> list[NDArray]:
    """A measurement as it is, or a column for each value but the commonest and the very rare."""
    values = np.array(cells)
    if values.dtype.kind == "f":
        return [(values - values.mean()) / (values.std() or 1)] if cells else []
    others = Counter(cells).most_common()[1:]
    return [(values == value).astype(float) for value, size in others if size >= FEWEST_IN_A_GROUP]
