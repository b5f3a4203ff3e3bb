"""The regressions that a paper reports, from statsmodels. Each is None if it cannot be fitted."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_EVENTS = 5
# Of a standardised column. A coefficient with a larger standard error has run off to infinity.
LARGEST_ERROR = 10


def cox(targets: NDArray, columns: NDArray, strata: NDArray | None = None) -> Any:
    from statsmodels.duration.hazard_regression import PHReg

    if targets[:, 1].sum() < FEWEST_EVENTS:
        return None
    groups = None if strata is None else np.unique(strata, return_inverse=True)[1]
    times, events = targets.T
    return _fitted(
        columns, lambda: PHReg(times, columns, events, strata=groups, ties="efron").fit()
    )


def linear(outcomes: NDArray, columns: NDArray, patients: NDArray, is_logistic: bool) -> Any:
    """Least squares or logistic. If patients have several rows, its errors allow for that."""
    from statsmodels.genmod.families import Binomial, Gaussian
    from statsmodels.genmod.generalized_linear_model import GLM

    names, groups = np.unique(patients, return_inverse=True)
    errors = {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    design = np.column_stack([np.ones(len(columns)), columns])
    model = GLM(outcomes, design, Binomial() if is_logistic else Gaussian())
    return _fitted(columns, lambda: model.fit(**errors if len(names) < len(groups) else {}))


def _fitted(columns: NDArray, fit: Callable[[], Any]) -> Any:
    if np.linalg.matrix_rank(columns - columns.mean(axis=0)) < columns.shape[1]:
        return None
    with warnings.catch_warnings(), suppress(np.linalg.LinAlgError):
        warnings.simplefilter("ignore")  # Whether it converged shows in its standard errors.
        fitted = fit()
        return fitted if np.isfinite(fitted.llf) and np.isfinite(fitted.bse).any() else None
    return None
