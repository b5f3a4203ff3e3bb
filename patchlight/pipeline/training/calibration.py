"""From raw logits to probabilities, a decision and a prediction set. Fitted on held-out bags."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.pipeline.folder import Record
from patchlight.pipeline.results.predictions import Call, softmax

TEMPERATURES = (0.5, 4.0)
# On a weak signal the folds' temperatures differ by chance, which misorders their pooled
# predictions. A prior of this width holds each near 1 unless its validation part is clear.
FOLD_DOUBT = 0.2
THRESHOLDS = (0.05, 0.95)
FEWEST_PATIENTS = 30
# With fewer, a fitted threshold is further from the best than 0.5 is.
FEWEST_PER_CLASS = FEWEST_ERRORS = 10


class Calibration(Record):
    """One temperature and no bias, so that evidence still adds up to the logit.

    Attributes:
        threshold: Of two classes, the probability from which the second is predicted.
        least_probability: A class this likely is in the prediction set. None gives no set.
        why_not: Why there is neither a temperature nor a set, if so.
    """

    temperature: float = 1.0
    threshold: float = 0.5
    least_probability: float | None = None
    why_not: str = ""

    def call(self, raw_logits: NDArray, classes: Sequence[str]) -> Call:
        logits = np.asarray(raw_logits, np.float64) / self.temperature
        probabilities = softmax(logits)
        is_binary = len(classes) == 2
        chosen = int(probabilities[1] >= self.threshold if is_binary else probabilities.argmax())
        in_set = None
        if self.least_probability is not None:
            likely = probabilities >= self.least_probability
            in_set = tuple(name for i, name in enumerate(classes) if likely[i] or i == chosen)
        return Call(
            logits=tuple(logits.tolist()),
            prediction=classes[chosen],
            threshold=self.threshold if is_binary else None,
            prediction_set=in_set,
        )


def calibrate(
    logits: NDArray,
    labels: NDArray,
    patients: int,
    coverage: float,
    doubt: float = math.inf,
) -> Calibration:
    """`doubt` is the standard deviation of a prior on the log of the temperature, around 0."""
    rank = math.floor(round((len(labels) + 1) * (1 - coverage), 9))
    if patients < FEWEST_PATIENTS or rank < 1:
        needed = max(FEWEST_PATIENTS, math.ceil(round(1 / (1 - coverage), 9)) - 1)
        return Calibration(why_not=f"{patients} held-out patients are too few; {needed} are needed")
    if (logits.argmax(axis=1) == labels).all():
        return Calibration(why_not="no held-out patient was predicted wrongly")
    temperature = _temperature(logits, labels, doubt)
    scaled = logits / temperature
    of_truth = softmax(scaled)[np.arange(len(labels)), labels]
    return Calibration(
        temperature=temperature,
        threshold=_threshold(scaled, labels),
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
    """Where a class-balanced logistic fit crosses a half: steadier than a sample's best cut."""
    from sklearn.linear_model import LogisticRegression

    rarest, errors = np.bincount(labels, minlength=2).min(), np.sum(logits.argmax(axis=1) != labels)
    if logits.shape[1] > 2 or rarest < FEWEST_PER_CLASS or errors < FEWEST_ERRORS:
        return 0.5
    line = LogisticRegression(class_weight="balanced").fit(np.diff(logits), labels)
    slope, intercept = line.coef_.item(), line.intercept_.item()
    if slope <= 0:
        return 0.5
    return round(float(softmax([0, -intercept / slope])[1].clip(*THRESHOLDS)), 4)
