"""Mean pooling: a linear model on a bag's mean feature. It is the baseline, and the blend's part.

Each fit takes (bags, features) means and the targets as their objective encodes them. Its outputs
are on the scale of a network's that was trained towards that objective.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError

if TYPE_CHECKING:
    from patchlight.models.bags import Bag

# Standardised features number in the hundreds, and cohorts are seldom much larger. A weak signal
# wants the stronger penalty, and averaging over several is steadier than choosing on few bags.
INVERSE_PENALTIES = (0.05, 0.005)
RIDGE_PENALTIES = np.logspace(0, 6, 13)
# For each feature, since their number sets how much a penalty must hold back.
COX_PENALTIES = (0.3, 1, 3, 10, 30)


class LinearModel(NamedTuple):
    """`weight` is (outputs, features)."""

    weight: NDArray[np.float64]
    bias: NDArray[np.float64]

    @classmethod
    def average(cls, models: Iterable["LinearModel"]) -> "LinearModel":
        return cls(*(np.mean(part, axis=0) for part in zip(*models, strict=True)))

    def of_bags(self, bags: Sequence["Bag"]) -> NDArray[np.float64]:
        """Their outputs, (bags, outputs)."""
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

    if absent := set(range(classes)) - set(labels):
        raise InputError(f"No training bag has the label {min(absent)}. Give some of each class.")

    def fit(inverse_penalty: float) -> LinearModel:
        fitted = LogisticRegression(C=inverse_penalty, class_weight="balanced", max_iter=1000)
        fitted.fit(means, labels)
        rows = np.column_stack([fitted.coef_, fitted.intercept_])
        rows = np.vstack([-rows, rows]) / 2 if classes == 2 else rows - rows.mean(axis=0)
        return LinearModel(rows[:, :-1], rows[:, -1])

    return LinearModel.average(map(fit, INVERSE_PENALTIES))


def logistic_for_each(means: NDArray, targets: NDArray) -> LinearModel:
    """Each target's log-odds, from the bags in which it is known."""
    weight, bias = np.zeros((targets.shape[1], means.shape[1])), np.zeros(targets.shape[1])
    for k, values in enumerate(targets.T):
        if len(set(values[is_known := ~np.isnan(values)])) == 2:
            fitted = logistic(means[is_known], values[is_known], 2)
            weight[k], bias[k] = (part[1] - part[0] for part in fitted)
    return LinearModel(weight, bias)


def ridge(means: NDArray, values: NDArray) -> LinearModel:
    """Ridge regression, with the penalty that predicts best when each bag is left out."""
    from sklearn.linear_model import RidgeCV

    fitted = RidgeCV(RIDGE_PENALTIES).fit(means, values[:, 0])
    return LinearModel(fitted.coef_[None], np.array([fitted.intercept_]))


def cox(means: NDArray, targets: NDArray) -> LinearModel:
    fits = [ridge_cox(targets, means, penalty * means.shape[1]) for penalty in COX_PENALTIES]
    return LinearModel(np.mean(fits, axis=0)[None], np.zeros(1))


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
