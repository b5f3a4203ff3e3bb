"""The regressions that a paper reports, from statsmodels, and why a term has no estimate."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Interval
from patchlight.text import count

FEWEST_EVENTS = 5
# Of a standardised column. A coefficient with a larger standard error has run off to infinity.
LARGEST_ERROR = 10
# This penalty stops such a coefficient before it overflows, and is too small to move the others.
RIDGE = 1e-6
# If patients' log hazards lie further apart, the likelihood's derivatives underflow.
WIDEST_LOG_HAZARDS = 300
# A column with a smaller share of information of its own repeats the columns before it.
LEAST_OWN_INFORMATION = 1e-8
REPEATS = (
    "it repeats other terms, or does not vary among the patients who are compared. Leave out one "
    "of the columns that hold the same information"
)
SEPARATES = (
    "the estimate is infinite, because the outcome is predicted without error, as in a group "
    "with no events (separation). Merge such a group with another by --recode"
)
DIVERGED = "the fit did not converge"


@dataclass(frozen=True)
class Coefficient:
    """One term's estimate, with its 95% interval and p-value."""

    value: float
    interval: Interval
    p_value: float

    def as_ratio(self) -> "Coefficient":
        """The hazard or odds ratio, of which this is the logarithm."""
        value, low, high = np.exp([self.value, *self.interval]).tolist()
        return Coefficient(value, (low, high), self.p_value)


@dataclass(frozen=True)
class Fit:
    """A fitted regression. Each term is keyed by the number of its column.

    Attributes:
        coefficients: The estimates of the terms that the data determine.
        why_not: For each other term, why it has no estimate.
        log_likelihood: Its maximum, which is finite even where a coefficient is not.
        scores: Each row's linear predictor.
        results: What statsmodels gave, for the standardised columns.
    """

    coefficients: dict[int, Coefficient] = field(default_factory=dict)
    why_not: dict[int, str] = field(default_factory=dict)
    log_likelihood: float = math.nan
    scores: NDArray | None = None
    results: Any = None

    @classmethod
    def failed(cls, columns: NDArray, why: str) -> "Fit":
        return cls(why_not=dict.fromkeys(range(columns.shape[1]), why))


def cox(targets: NDArray, columns: NDArray, strata: NDArray | None = None) -> Fit:
    """Cox's regression with Efron's ties. With no columns, it is the null model."""
    from statsmodels.duration.hazard_regression import PHReg, PHRegResults

    times, events = targets.T
    if events.sum() < FEWEST_EVENTS:
        had = count(int(events.sum()), "event")
        return Fit.failed(columns, f"these patients had {had}, and {FEWEST_EVENTS} are needed")
    groups = None if strata is None else np.unique(strata, return_inverse=True)[1]
    standard = _standardised(columns)

    def model_of(design: NDArray) -> Any:
        return PHReg(times, design, events, strata=groups, ties="efron")

    kept = []
    if columns.size:
        kept = _independent(-model_of(standard).hessian(np.zeros(columns.shape[1])))
    if not kept:
        null = model_of(np.zeros((len(times), 1))).loglike(np.zeros(1))
        return Fit(why_not=Fit.failed(columns, REPEATS).why_not, log_likelihood=null)
    model = model_of(standard[:, kept])
    weights, has_converged = _maximise(model, len(kept))
    if not has_converged:
        has_run_off = np.ptp(model.exog @ weights) > WIDEST_LOG_HAZARDS / 2
        return Fit.failed(columns, SEPARATES if has_run_off else DIVERGED)
    covariance = _covariance(-model.hessian(weights))
    results = PHRegResults(model, weights, covariance)
    is_infinite = np.diag(covariance) > LARGEST_ERROR**2
    return _fit(results, model.loglike(weights), columns, kept, is_infinite)


def linear(outcomes: NDArray, columns: NDArray, patients: NDArray, is_logistic: bool) -> Fit:
    """Least squares or logistic. If patients have several rows, the errors are clustered."""
    from statsmodels.genmod.families import Binomial, Gaussian
    from statsmodels.genmod.generalized_linear_model import GLM

    if np.ptp(outcomes) == 0:
        return Fit.failed(columns, "all of these patients have the same outcome")
    standard = _standardised(columns)
    kept = _independent(standard.T @ standard)
    design = np.column_stack([standard[:, kept], np.ones(len(columns))])
    names, groups = np.unique(patients, return_inverse=True)
    options: dict[str, Any] = {"use_t": not is_logistic}
    if len(names) < len(groups):
        options |= {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    model = GLM(outcomes, design, Binomial() if is_logistic else Gaussian())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Separation is found below, for each term.
        try:
            results = model.fit(**options)
            means = results.mu
            log_likelihood = results.llf
        except np.linalg.LinAlgError:  # The columns are independent, so no row has any weight left.
            return Fit.failed(columns, SEPARATES)
    is_infinite = np.zeros(len(kept), bool)
    if is_logistic:
        # Clustered errors shrink to 0 under separation, so it shows only in the model's own.
        weights = means * (1 - means)
        variances = np.diag(_covariance(design.T * weights @ design))
        is_infinite = variances[:-1] > LARGEST_ERROR**2
    if not (results.converged or is_infinite.any()):
        return Fit.failed(columns, DIVERGED)
    return _fit(results, log_likelihood, columns, kept, is_infinite)


def _standardised(columns: NDArray) -> NDArray:
    """The columns with mean 0 and standard deviation 1. A constant column becomes 0."""
    varies = np.ptp(columns, axis=0) > 0
    return (columns - columns.mean(axis=0)) / np.where(varies, columns.std(axis=0), np.inf)


def _independent(information: NDArray) -> list[int]:
    """The columns that do not repeat earlier ones, from their information matrix."""
    least = LEAST_OWN_INFORMATION * max(information.diagonal().max(), 1)
    kept: list[int] = []
    for column in range(len(information)):
        candidates = [*kept, column]
        if np.linalg.eigvalsh(information[np.ix_(candidates, candidates)])[0] > least:
            kept = candidates
    return kept


def _maximise(model: Any, terms: int) -> tuple[NDArray, bool]:
    """The likeliest weights, and whether they were reached.

    statsmodels' own Newton steps are undamped, and overshoot on a rare group or a skewed column.
    """
    from scipy.optimize import minimize

    def loss(weights: NDArray) -> float:
        if np.ptp(model.exog @ weights) > WIDEST_LOG_HAZARDS:
            return math.inf
        return RIDGE * weights @ weights / 2 - model.loglike(weights)

    with np.errstate(all="ignore"):  # A step that goes too far is taken again, shorter.
        best = minimize(
            loss,
            np.zeros(terms),
            method="trust-ncg",
            jac=lambda weights: RIDGE * weights - model.score(weights),
            hess=lambda weights: RIDGE * np.eye(terms) - model.hessian(weights),
            options={"gtol": 1e-6, "maxiter": 100},
        )
    return best.x, bool(np.abs(best.jac).max() < 1e-3)


def _covariance(information: NDArray) -> NDArray:
    return np.linalg.inv(information + RIDGE * np.eye(len(information)))


def _fit(
    results: Any, log_likelihood: float, columns: NDArray, kept: list[int], is_infinite: NDArray
) -> Fit:
    """The results for the standardised columns `kept`, in the units of all columns."""
    coefficients = {}
    why_not = {column: REPEATS for column in range(columns.shape[1]) if column not in kept}
    for place, column in enumerate(kept):
        if is_infinite[place]:
            why_not[column] = SEPARATES
            continue
        spread = columns[:, column].std()
        low, high = (results.conf_int()[place] / spread).tolist()
        value = float(results.params[place] / spread)
        p_value = float(results.pvalues[place])
        coefficients[column] = Coefficient(value, (low, high), p_value)
    scores = _standardised(columns)[:, kept] @ results.params[: len(kept)]
    return Fit(coefficients, why_not, float(log_likelihood), scores, results)
