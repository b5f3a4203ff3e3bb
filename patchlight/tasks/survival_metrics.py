"""Metrics and fits for times to an event. A target is a time, and an event of 1 or 0."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cells import measurements
from patchlight.tasks.intervals import json_number
from patchlight.text import same_id

HORIZONS = np.arange(1, 10) / 10
FEWEST_EVENTS = 5
FEWEST_IN_A_GROUP = 5


def concordance(targets: NDArray, risks: NDArray) -> Callable[[NDArray], float]:
    """Harrell's c-index, as a function of how often each patient is drawn.

    The pairs are worked out once, since a library's index would take a minute over all resamples.
    """
    times, events = targets[:, 0], targets[:, 1] > 0
    own_times, own_risks = times[events, None], risks[events, None]
    # Someone censored at the time of an event is known to have outlived it.
    comparable = ((own_times < times) | ((own_times == times) & ~events)).astype(np.float32)
    right = comparable * ((own_risks > risks) + np.float32(0.5) * (own_risks == risks))

    def index(drawn: NDArray) -> float:
        weights = drawn.astype(np.float32)
        pairs, ordered = (
            weights[events].astype(float) @ (table @ weights) for table in (comparable, right)
        )
        return float(ordered / pairs) if pairs else math.nan

    return index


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


def kaplan_meier(targets: NDArray, ticks: NDArray) -> dict[str, list[float]]:
    """A survival curve with its 95% band, and how many are at risk at the ticks."""
    from scipy.stats import CensoredData, ecdf

    times, events = targets[:, 0], targets[:, 1] > 0
    curve = ecdf(CensoredData.right_censored(times, ~events)).sf
    steps = np.unique([*times[events], times.max()])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # The band is undefined at 0 and 1.
        band = curve.confidence_interval(method="log-log")
    survival = curve.evaluate(steps)
    ends = {"lower": band.low.evaluate(steps), "upper": band.high.evaluate(steps)}
    columns = {"survival": survival} | {
        k: np.where(np.isnan(v), survival, v) for k, v in ends.items()
    }
    at_risk = [int(np.sum(times >= tick)) for tick in ticks]
    return {
        "time": [0.0, *steps.tolist()],
        **{k: [1.0, *v.round(4).tolist()] for k, v in columns.items()},
        "at_risk": at_risk,
    }


def log_rank(targets: NDArray, is_high: NDArray[np.bool_]) -> float | None:
    from scipy.stats import CensoredData, logrank

    if not (targets[:, 1].any() and 0 < is_high.sum() < len(is_high)):
        return None
    groups = (
        CensoredData.right_censored(own[:, 0], own[:, 1] == 0)
        for own in (targets[is_high], targets[~is_high])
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


def hazard_ratio(fitted: Any) -> tuple[float | None, list[float] | None]:
    """The hazard ratio of a fit's last column, with its 95% interval."""
    if fitted is None:
        return None, None
    return float(np.exp(fitted.params[-1])), np.exp(fitted.conf_int()[-1]).tolist()


def added_value(
    targets: NDArray, risks: NDArray, rows: list[dict[str, str | None]]
) -> dict[str, Any]:
    """Cox regressions on some columns with and without the risk, for patients who have them all."""
    from scipy.stats import chi2

    is_whole = np.array([None not in row.values() for row in rows])
    about: dict[str, Any] = {
        "columns": list(rows[0]),
        "n": int(is_whole.sum()),
        "events": int(targets[is_whole, 1].sum()),
    }
    cells = [[str(row[name]) for row in rows if None not in row.values()] for name in rows[0]]
    parts = [part for column in cells for part in _design(column)]
    targets, risks = targets[is_whole], risks[is_whole]
    if not parts or about["events"] < FEWEST_EVENTS + len(parts):
        return about | {
            "why_not": "The columns do not vary, or have too many values for so few events."
        }
    alone = np.column_stack(parts)
    both = np.column_stack([alone, risks / (risks.std() or 1)])
    without, with_risk = cox(targets, alone, checked=False), cox(targets, both)
    if without is None or with_risk is None:
        return about | {
            "why_not": "The Cox regression did not converge. Leave out a column, or merge its "
            "rare values."
        }
    ratio, interval = hazard_ratio(with_risk)
    once = np.ones(len(risks))
    return about | {
        "hazard_ratio_per_sd": ratio,
        "intervals": {"hazard_ratio_per_sd": interval},
        "likelihood_ratio_p": float(chi2.sf(2 * (with_risk.llf - without.llf), 1)),
        "c_index_of_columns": concordance(targets, alone @ without.params)(once),
        "c_index_with_risk": concordance(targets, both @ with_risk.params)(once),
    }


def _design(cells: list[str]) -> list[NDArray]:
    """A measurement as it is, or a column for each value but the commonest and the very rare."""
    if (numbers := measurements(cells)) is not None:
        return [(numbers - numbers.mean()) / (numbers.std() or 1)]
    values = np.array([same_id(cell) for cell in cells])
    others = Counter(values.tolist()).most_common()[1:]
    return [(values == value).astype(float) for value, size in others if size >= FEWEST_IN_A_GROUP]


def partial_likelihood(targets: NDArray, risks: NDArray) -> tuple[float, NDArray]:
    """Cox's negative log likelihood with Breslow's ties, and its gradient in the risks."""
    _, step = np.unique(targets[:, 0], return_inverse=True)
    events, hazards = targets[:, 1], np.exp(np.maximum(risks - risks.max(), -300))
    at_risk = np.cumsum(np.bincount(step, hazards)[::-1])[::-1]
    expected = hazards * np.cumsum(np.bincount(step, events) / at_risk)[step]
    return float(events @ (np.log(at_risk[step]) - risks + risks.max())), expected - events


def ridge_cox(targets: NDArray, features: NDArray, penalty: float) -> NDArray:
    """The weights of a penalised Cox regression. Libraries' Newton steps are slow on a thousand."""
    from scipy.optimize import minimize

    def loss(weights: NDArray) -> tuple[float, NDArray]:
        value, gradient = partial_likelihood(targets, features @ weights)
        return value + penalty * weights @ weights / 2, gradient @ features + penalty * weights

    return minimize(loss, np.zeros(features.shape[1]), jac=True, method="L-BFGS-B").x
