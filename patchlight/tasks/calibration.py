"""From raw logits to probabilities, a decision and a prediction set. Fitted on held-out bags."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.model_info import Calibration

TEMPERATURES = (0.5, 4.0)
THRESHOLDS = (0.05, 0.95)
FEWEST_PATIENTS = 30
# With fewer, a fitted threshold is further from the best than 0.5 is.
FEWEST_PER_CLASS = FEWEST_ERRORS = 10


def softmax(logits: NDArray | Sequence[float]) -> NDArray[np.float64]:
    """Probabilities. scipy has this too, but importing it would double the time `status` takes."""
    values = np.asarray(logits, np.float64)
    odds = np.exp(values - values.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def calibrate(
    outputs: NDArray, targets: NDArray, patients: int, coverage: float, doubt: float = math.inf
) -> Calibration:
    """One temperature, and the rest. `doubt` is the deviation of a prior on its logarithm."""
    rank = math.floor(round((len(targets) + 1) * (1 - coverage), 9))
    if patients < FEWEST_PATIENTS or rank < 1:
        needed = max(FEWEST_PATIENTS, math.ceil(round(1 / (1 - coverage), 9)) - 1)
        return Calibration(why_not=f"{patients} held-out patients are too few; {needed} are needed")
    if (outputs.argmax(axis=1) == targets).all():
        return Calibration(why_not="no held-out patient was predicted wrongly")
    temperature = _temperature(outputs, targets, doubt)
    scaled = outputs / temperature
    of_truth = softmax(scaled)[np.arange(len(targets)), targets]
    return Calibration(
        temperature=temperature,
        threshold=_threshold(scaled, targets),
        least_probability=float(np.sort(of_truth)[rank - 1]),
    )


def _temperature(logits: NDArray, labels: NDArray, doubt: float) -> float:
    from scipy.optimize import minimize_scalar
    from scipy.special import log_softmax

    def loss(temperature: float) -> float:
        each = -log_softmax(logits / temperature, axis=1)[np.arange(len(labels)), labels]
        return (each.sum() + (math.log(temperature) / doubt) ** 2 / 2) / len(labels)

    return float(minimize_scalar(loss, bounds=TEMPERATURES, method="bounded").x)


def _threshold(logits: NDArray, labels: NDArray) -> float:
    """The probability at which a class-balanced logistic fit crosses a half: a steady cut."""
    from sklearn.linear_model import LogisticRegression

    rarest, errors = np.bincount(labels, minlength=2).min(), np.sum(logits.argmax(axis=1) != labels)
    if logits.shape[1] > 2 or rarest < FEWEST_PER_CLASS or errors < FEWEST_ERRORS:
        return 0.5
    line = LogisticRegression(class_weight="balanced").fit(np.diff(logits), labels)
    slope, intercept = line.coef_.item(), line.intercept_.item()
    if slope <= 0:
        return 0.5
    return round(float(softmax([0, -intercept / slope])[1].clip(*THRESHOLDS)), 4)
