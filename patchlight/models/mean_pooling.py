"""Mean pooling: a linear model on a bag's mean feature. It is the baseline, and part of a blend.

Each fitting function takes (bags, features) means, and targets as their objective encodes them. The
fitted model's outputs are on the same scale as those of a network trained on that objective.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError

if TYPE_CHECKING:
    from patchlight.models.bags import Bag

# Standardised features number in the hundreds, and cohorts are seldom much larger. A weak signal
# needs the stronger penalty, and averaging over several is more stable than choosing on few bags.
INVERSE_PENALTIES = (0.05, 0.005)
RIDGE_PENALTIES = np.logspace(0, 6, 13)
# These are multiplied by the number of features, since more features need a stronger penalty.
COX_PENALTIES = (0.3, 1, 3, 10, 30)


class LinearModel(NamedTuple):
    """A linear model of the mean feature. `weight` is (outputs, features)."""

    weight: NDArray[np.float64]
    bias: NDArray[np.float64]

    @classmethod
    def average(cls, models: Iterable["LinearModel"]) -> "LinearModel":
        weights, biases = zip(*models, strict=True)
        return cls(np.mean(weights, axis=0), np.mean(biases, axis=0))

    def of_bags(self, bags: Sequence["Bag"]) -> NDArray[np.float64]:
        """The bags' outputs, (bags, outputs)."""
        means = np.reshape([view_means(bag)[0] for bag in bags], (-1, self.weight.shape[1]))
        return means @ self.weight.T + self.bias


def view_means(bag: "Bag") -> NDArray[np.float64]:
    """The bag's mean feature, and then that of each of its views."""
    if bag.means is not None:
        return bag.means
    return np.array([view[:].mean(axis=0, dtype=float) for view in (bag.instances, *bag.views)])


def logistic(means: NDArray, labels: NDArray, classes: int) -> LinearModel:
    """Logistic regression in which every class counts alike."""
    from sklearn.linear_model import LogisticRegression

    absent = set(range(classes)) - set(labels)
    if absent:
        raise InputError(f"No training bag has the label {min(absent)}. Give some of each class.")

    def fit(inverse_penalty: float) -> LinearModel:
        fitted = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
        fitted.fit(means, labels)
        rows = np.column_stack([fitted.coef_, fitted.intercept_])
        # A network has a logit for each class, centred on 0. For two, scikit-learn fits one row.
        rows = np.vstack([-rows, rows]) / 2 if classes == 2 else rows - rows.mean(axis=0)
        return LinearModel(rows[:, :-1], rows[:, -1])

    return LinearModel.average(fit(inverse_penalty) for inverse_penalty in INVERSE_PENALTIES)


def logistic_for_each(means: NDArray, targets: NDArray) -> LinearModel:
    """Each target's log-odds, from the bags in which it is known."""
    weight = np.zeros((targets.shape[1], means.shape[1]))
    bias = np.zeros(targets.shape[1])
    for target, values in enumerate(targets.T):
        is_known = ~np.isnan(values)
        if len(set(values[is_known])) == 2:
            fitted = logistic(means[is_known], values[is_known], 2)
            weight[target] = fitted.weight[1] - fitted.weight[0]
            bias[target] = fitted.bias[1] - fitted.bias[0]
    return LinearModel(weight, bias)


def ridge(means: NDArray, values: NDArray) -> LinearModel:
    """Ridge regression, with the penalty that predicts best when each bag is left out."""
    from sklearn.linear_model import RidgeCV

    fitted = RidgeCV(RIDGE_PENALTIES).fit(means, values[:, 0])
    return LinearModel(fitted.coef_[None], np.array([fitted.intercept_]))


def cox(means: NDArray, targets: NDArray) -> LinearModel:
    """The average of Cox regressions with several ridge penalties."""
    fits = [ridge_cox(targets, means, penalty * means.shape[1]) for penalty in COX_PENALTIES]
    return LinearModel(np.mean(fits, axis=0)[None], np.zeros(1))


def partial_likelihood(targets: NDArray, risks: NDArray) -> tuple[float, NDArray]:
    """Cox's negative log likelihood with Breslow's ties, and its gradient in the risks."""
    times, events = targets[:, 0], targets[:, 1]
    _, time_rank = np.unique(times, return_inverse=True)
    hazards = np.exp(np.maximum(risks - risks.max(), -300))
    # For each distinct time, the summed hazard of all who are still at risk.
    at_risk = np.cumsum(np.bincount(time_rank, hazards)[::-1])[::-1]
    baseline_hazard = np.cumsum(np.bincount(time_rank, events) / at_risk)
    expected_events = hazards * baseline_hazard[time_rank]
    loss = events @ (np.log(at_risk[time_rank]) - risks + risks.max())
    return float(loss), expected_events - events


def ridge_cox(targets: NDArray, features: NDArray, penalty: float) -> NDArray:
    """The weights of a Cox regression with a ridge penalty.

    It uses L-BFGS, because the Newton steps of survival libraries are slow on a thousand features.
    """
    from scipy.optimize import minimize

    def loss(weights: NDArray) -> tuple[float, NDArray]:
        value, gradient = partial_likelihood(targets, features @ weights)
        return value + penalty * weights @ weights / 2, gradient @ features + penalty * weights

    return minimize(loss, np.zeros(features.shape[1]), jac=True, method="L-BFGS-B").x
