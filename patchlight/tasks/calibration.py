"""From raw logits to probabilities, a decision and a prediction set. Fitted on held-out bags."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.model_info import Calibration
from patchlight.tasks.base import HeldOut

TEMPERATURES = (0.5, 4.0)
THRESHOLDS = (0.05, 0.95)
FEWEST_PATIENTS = 30
# With fewer, a fitted threshold is further from the best than the prevalence is.
FEWEST_PER_CLASS = 10
# The threshold allows for this share of labels being wrong, so that a few cannot drag it.
WRONG_LABELS = 0.05
# Among a calibration's parameters, the classes' shares for which its probabilities hold.
PREVALENCE = "prevalence"


def softmax(logits: NDArray | Sequence[float]) -> NDArray[np.float64]:
    """Probabilities. scipy has this too, but importing it would double the time `status` takes."""
    values = np.asarray(logits, np.float64)
    odds = np.exp(values - values.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def calibrate_classes(held_out: HeldOut, prevalence: NDArray, coverage: float) -> Calibration:
    """A temperature, offsets that bring back the classes' prevalence, a threshold and a set.

    Training counts every class alike, so its logits are those of a cohort with even classes.
    """
    logits, labels, why_not = held_out.outputs, held_out.targets, too_few(held_out, coverage)
    if not why_not and (logits.argmax(axis=1) == labels).all():
        why_not = "no held-out patient was predicted wrongly"
    temperature, offset = _scaling(held_out, prevalence, fits_temperature=not why_not)
    scaled = logits / temperature + offset
    of_truth = softmax(scaled)[np.arange(len(labels)), labels]
    return Calibration(
        temperature=temperature,
        offset=tuple(offset.tolist()),
        threshold=_threshold(scaled, labels, prevalence, is_fitted=not why_not),
        least_probability=None if why_not else -conformal_limit(-of_truth, coverage),
        parameters={PREVALENCE: tuple(prevalence.tolist())},
        why_not=why_not,
        is_at_limit=is_at_limit(temperature, TEMPERATURES),
    )


def too_few(held_out: HeldOut, coverage: float) -> str:
    """Why these patients are too few to calibrate on, or nothing."""
    needed = max(FEWEST_PATIENTS, fewest_for(coverage))
    if held_out.patients >= FEWEST_PATIENTS and len(held_out.targets) >= needed:
        return ""
    return f"{held_out.patients} held-out patients are too few; {needed} are needed"


def fewest_for(coverage: float) -> int:
    """How many held-out patients a conformal limit of this coverage needs."""
    return math.ceil(round(1 / (1 - coverage), 9)) - 1


def conformal_limit(errors: NDArray, coverage: float) -> float:
    """The error that a new patient like these stays within, as often as `coverage` says.

    If they are too few for that, it is their largest.
    """
    return float(np.sort(errors)[: math.ceil(round((len(errors) + 1) * coverage, 9))][-1])


def is_at_limit(value: float, limits: tuple[float, float]) -> bool:
    return not limits[0] * 1.005 < value < limits[1] / 1.005


def _scaling(
    held_out: HeldOut, prevalence: NDArray, fits_temperature: bool
) -> tuple[float, NDArray]:
    """The likeliest temperature and offsets.

    With few bags they stay at 1 and the log prevalence.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    labels, prior = held_out.targets, np.log(prevalence) - np.log(prevalence).mean()
    # A validation part rounds each class to whole patients, so weights restore its true share.
    weights = len(labels) * prevalence[labels] / np.bincount(labels)[labels]
    if len(set(labels)) < len(prevalence):
        weights = np.ones(len(labels))

    def loss(values: NDArray) -> float:
        logits = held_out.outputs / math.exp(values[0]) + prior + values[1:]
        fit = weights @ log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
        bias = np.square(values[1:] / held_out.bias_doubt).sum()
        return (values[0] / held_out.doubt) ** 2 / 2 + bias - fit

    bounds = [tuple(np.log(TEMPERATURES) * fits_temperature), *[(None, None)] * len(prior)]
    best = minimize(loss, np.zeros(len(bounds)), bounds=bounds).x
    return math.exp(best[0]), prior + best[1:] - best[1:].mean()


def _threshold(logits: NDArray, labels: NDArray, prevalence: NDArray, is_fitted: bool) -> float:
    """The probability from which both classes' errors count alike: the prevalence, or a fit."""
    if len(prevalence) > 2:
        return 0.5
    cut = 0.5
    if is_fitted and np.bincount(labels, minlength=2).min() >= FEWEST_PER_CLASS:
        cut = _even_cut(np.diff(logits - np.log(prevalence))[:, 0], labels)
    return round(float(softmax(np.log(prevalence * [1 - cut, cut]))[1]), 4)


def _even_cut(log_odds: NDArray, labels: NDArray) -> float:
    """Where a class-balanced logistic curve crosses a half. It is steadier than the best cut."""
    from scipy.optimize import minimize
    from scipy.special import expit

    weights, signs = len(labels) / 2 / np.bincount(labels)[labels], 2 * labels - 1

    def loss(values: NDArray) -> float:
        of_label = expit(signs * math.exp(values[0]) * (log_odds - values[1]))
        fit = weights @ np.log(WRONG_LABELS + (1 - 2 * WRONG_LABELS) * of_label)
        return values @ values / 2 - fit

    _, cut = minimize(loss, np.zeros(2), bounds=[(-2, 2), (None, None)]).x
    return float(expit(cut).clip(*THRESHOLDS))
