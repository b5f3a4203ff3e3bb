"""From raw logits to probabilities, thresholds and prediction sets.

`calibrate_classes` fits them on a training's held-out bags. `moved_to`, `rescaled` and `with_sets`
adapt them to another lab. A lab chooses how many slides of each class it gives, so the classes'
shares in its `Sample` say nothing of its prevalence.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.store.metrics import Performance
from patchlight.store.model_info import Calibration, OperatingPoint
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
# A threshold keeps this far from the probability at which it was set, and from 0 and 1.
_MARGIN = 1e-9
# A part of a calibration is changed if chance would show so large a shift less often than this.
SIGNIFICANCE = 0.01
# The priors' standard deviations: of a lab's shift in each logit, and in the log temperature.
# They only keep a fit finite where the classes are perfectly separated.
OFFSET_SD = 10.0
TEMPERATURE_SD = 0.5


def softmax(logits: NDArray | Sequence[float]) -> NDArray[np.float64]:
    """Probabilities. scipy has this too, but importing it would double the time `status` takes."""
    values = np.asarray(logits, np.float64)
    odds = np.exp(values - values.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def calibrate_classes(held_out: HeldOut, prevalence: NDArray, coverage: float) -> Calibration:
    """A temperature, offsets that bring back the classes' prevalence, a threshold and a set.

    Training counts every class alike, so its logits are those of a cohort with balanced classes.
    """
    logits = held_out.outputs
    labels = held_out.targets
    why_not = too_few(held_out, coverage)
    if not why_not and (logits.argmax(axis=1) == labels).all():
        why_not = "no held-out patient was predicted wrongly"
    temperature, offset = _fit_scaling(held_out, prevalence, fits_temperature=not why_not)
    scaled = logits / temperature + offset
    of_label = softmax(scaled)[np.arange(len(labels)), labels]
    return Calibration(
        temperature=temperature,
        offset=tuple(offset.tolist()),
        threshold=_threshold(scaled, labels, prevalence, is_fitted=not why_not),
        least_probability=None if why_not else -conformal_limit(-of_label, coverage),
        parameters={PREVALENCE: tuple(prevalence.tolist())},
        why_not=why_not,
        is_at_limit=is_at_limit(temperature, TEMPERATURES),
    )


def too_few(held_out: HeldOut, coverage: float) -> str:
    """Why these patients are too few to calibrate on, or an empty text if they are enough."""
    needed = max(FEWEST_PATIENTS, fewest_for(coverage))
    if held_out.patients >= FEWEST_PATIENTS and len(held_out.targets) >= needed:
        return ""
    return f"{held_out.patients} held-out patients are too few; {needed} are needed"


def fewest_for(coverage: float) -> int:
    """How many held-out patients a conformal limit of this coverage needs."""
    return math.ceil(round(1 / (1 - coverage), 9)) - 1


def conformal_limit(errors: NDArray, coverage: float) -> float:
    """The error that a new patient like these stays within, as often as `coverage` says.

    If there are too few errors for that coverage, it is the largest of them.
    """
    rank = math.ceil(round((len(errors) + 1) * coverage, 9))
    return float(np.sort(errors)[min(rank, len(errors)) - 1])


def is_at_limit(value: float, limits: tuple[float, float]) -> bool:
    """Whether a fitted value stopped at one of its limits, to within half a per cent."""
    low, high = limits
    return not low * 1.005 < value < high / 1.005


def _fit_scaling(
    held_out: HeldOut, prevalence: NDArray, fits_temperature: bool
) -> tuple[float, NDArray]:
    """The likeliest temperature and offsets.

    With few bags they stay near 1 and the log prevalence.
    """
    from scipy.special import log_softmax

    labels = held_out.targets
    prior = np.log(prevalence) - np.log(prevalence).mean()
    if len(set(labels)) < len(prevalence):
        weights = np.ones(len(labels))
    else:
        # A validation part rounds each class to whole patients, so weights restore its true share.
        weights = len(labels) * prevalence[labels] / np.bincount(labels)[labels]

    def loss(log_temperature: float, offsets: NDArray) -> float:
        logits = held_out.outputs / math.exp(log_temperature) + prior + offsets
        likelihood = weights @ log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
        temperature_penalty = (log_temperature / held_out.temperature_sd) ** 2 / 2
        offset_penalty = np.square(offsets / held_out.offset_sd).sum()
        return temperature_penalty + offset_penalty - likelihood

    temperature, offsets = _minimise_scaling(loss, len(prior), fits_temperature)
    return temperature, prior + offsets - offsets.mean()


def _minimise_scaling(
    loss: Callable[[float, NDArray], float], classes: int, fits_temperature: bool
) -> tuple[float, NDArray]:
    """The temperature and offsets that minimise a loss of the log temperature and the offsets."""
    from scipy.optimize import minimize

    log_temperatures = tuple(np.log(TEMPERATURES)) if fits_temperature else (0, 0)
    bounds = [log_temperatures] + [(None, None)] * classes
    start = np.zeros(len(bounds))
    best = minimize(lambda values: loss(values[0], values[1:]), start, bounds=bounds).x
    return math.exp(best[0]), best[1:]


def _threshold(logits: NDArray, labels: NDArray, prevalence: NDArray, is_fitted: bool) -> float:
    """The probability from which both classes' errors count alike: the prevalence, or a fit."""
    if len(prevalence) > 2:
        return 0.5
    cut = 0.5
    if is_fitted and np.bincount(labels, minlength=2).min() >= FEWEST_PER_CLASS:
        balanced_log_odds = np.diff(logits - np.log(prevalence))[:, 0]
        cut = _balanced_cut(balanced_log_odds, labels)
    # The cut is a probability for balanced classes, which Bayes' rule moves to the prevalence.
    _, threshold = softmax(np.log(prevalence * [1 - cut, cut]))
    return round(float(threshold), 4)


def _balanced_cut(log_odds: NDArray, labels: NDArray) -> float:
    """Where a class-balanced logistic curve crosses a half. It is steadier than the best cut."""
    from scipy.optimize import minimize
    from scipy.special import expit

    weights = len(labels) / 2 / np.bincount(labels)[labels]
    signs = 2 * labels - 1

    def loss(values: NDArray) -> float:
        log_slope, cut = values
        of_label = expit(signs * math.exp(log_slope) * (log_odds - cut))
        fit = weights @ np.log(WRONG_LABELS + (1 - 2 * WRONG_LABELS) * of_label)
        return values @ values / 2 - fit

    _, cut = minimize(loss, np.zeros(2), bounds=[(-2, 2), (None, None)]).x
    return float(expit(cut).clip(*THRESHOLDS))


def threshold_for(
    aim: OperatingPoint, probabilities: NDArray, is_positive: NDArray[np.bool_]
) -> tuple[float | None, int]:
    """The threshold at which new cases like these meet the aim on average, and how many set it.

    It is None if no case is of the class that the aim is about.
    """
    if aim.measure == "threshold":
        return aim.value, 0
    is_for_sensitivity = aim.measure == "sensitivity"
    counted = probabilities[is_positive] if is_for_sensitivity else probabilities[~is_positive]
    if not len(counted):
        return None, 0
    if is_for_sensitivity:
        limit = -conformal_limit(-counted, aim.value) - _MARGIN
    else:
        limit = conformal_limit(counted, aim.value) + _MARGIN
    return float(np.clip(limit, _MARGIN, 1 - _MARGIN)), len(counted)


def at_prevalence(performance: Performance, prevalence: float) -> Performance | None:
    """The predictive values and tests saved at another prevalence, by Bayes' rule.

    Their intervals follow from those of the sensitivity and the specificity.
    """
    known = performance.intervals
    if "sensitivity" not in known or "specificity" not in known:
        return None
    sensitivity = performance.measures["sensitivity"] or 0
    specificity = performance.measures["specificity"] or 0
    at_ends = [_by_bayes(prevalence, end, specificity) for end in known["sensitivity"]]
    at_ends += [_by_bayes(prevalence, sensitivity, end) for end in known["specificity"]]
    measures: dict[str, float | None] = {}
    intervals = {}
    for key, value in _by_bayes(prevalence, sensitivity, specificity).items():
        if math.isnan(value):
            measures[key] = None
            continue
        shifts = [at_end[key] - value for at_end in at_ends]
        below = math.hypot(*(shift for shift in shifts if shift < 0))
        above = math.hypot(*(shift for shift in shifts if shift > 0))
        measures[key] = value
        intervals[key] = (max(value - below, 0), min(value + above, 1))
    return Performance(
        n=performance.n, measures=measures, intervals=intervals, prevalence={"positive": prevalence}
    )


def _by_bayes(prevalence: float, sensitivity: float, specificity: float) -> dict[str, float]:
    true_positives = prevalence * sensitivity
    true_negatives = (1 - prevalence) * specificity
    positives = true_positives + (1 - prevalence) * (1 - specificity)
    negatives = true_negatives + prevalence * (1 - sensitivity)
    return {
        "ppv": true_positives / positives if positives else math.nan,
        "npv": true_negatives / negatives if negatives else math.nan,
        "tests_saved": negatives,
    }


@dataclass(frozen=True)
class Sample:
    """A model's raw outputs for some bags that it has not seen, and their classes and patients."""

    outputs: NDArray
    labels: NDArray
    patients: NDArray

    @property
    def weights(self) -> NDArray:
        """A patient's bags of one class are alike, and together count as one."""
        _, patient_of = np.unique(self.patients, return_inverse=True)
        pairs = np.column_stack([patient_of, self.labels])
        _, pair, bags = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
        return 1 / bags[pair]

    def weights_at(self, prevalence: NDArray) -> NDArray:
        """Each bag's share of a population with this prevalence."""
        weights = self.weights
        return weights * prevalence[self.labels] / np.bincount(self.labels, weights)[self.labels]


def prevalence_of(calibration: Calibration) -> NDArray:
    """The classes' shares for which a calibration's probabilities hold."""
    if PREVALENCE not in calibration.parameters:
        raise InputError(
            "This model is from an earlier patchlight, and does not state how common its classes "
            "were in training. Give the whole output folder of its cross-validation, or train it "
            "again with 'patchlight train OLD --out NEW'."
        )
    return np.array(calibration.parameters[PREVALENCE])


def with_prevalence(calibration: Calibration, prevalence: NDArray) -> Calibration:
    """The calibration, which states that its probabilities are for this prevalence."""
    parameters = calibration.parameters | {PREVALENCE: tuple(prevalence.tolist())}
    return calibration.model_copy(update={"parameters": parameters})


def moved_to(calibration: Calibration, prevalence: NDArray) -> Calibration:
    """The calibration for another prevalence, by Bayes' rule.

    Of two classes, the threshold moves too, so that no prediction changes. The coverage of
    prediction sets does not carry over, so the result has no sets.
    """
    shift = np.log(prevalence / prevalence_of(calibration))
    threshold = calibration.threshold
    if len(prevalence) == 2:
        threshold = float(softmax(np.log([1 - threshold, threshold]) + shift)[1])
    offset = tuple((shift - shift.mean() + (calibration.offset or 0)).tolist())
    moved = {"offset": offset, "threshold": threshold, "least_probability": None}
    return with_prevalence(calibration, prevalence).model_copy(update=moved)


def rescaled(calibration: Calibration, sample: Sample, may_fit_temperature: bool) -> Calibration:
    """The calibration with the sample's own offsets, or temperature too, if those have shifted."""
    prior = np.log(prevalence_of(calibration))
    prior -= prior.mean()
    balanced = calibration.apply(sample.outputs) - prior
    given = _Scaling.of(balanced, sample, 1.0, np.zeros(len(prior)))
    offsets = _Scaling.fit(balanced, sample, fits_temperature=False)
    best = offsets if offsets.beats(given, sample, len(prior) - 1) else given
    # With no errors, the likeliest temperature would be 0.
    if may_fit_temperature and not offsets.is_always_right:
        both = _Scaling.fit(balanced, sample, fits_temperature=True)
        had_no_temperature = bool(calibration.why_not) and best is offsets
        if had_no_temperature or both.beats(offsets, sample, 1):
            best = both
    if best is given:
        return calibration
    offset = (np.array(calibration.offset or 0) - prior) / best.temperature + best.offset + prior
    fitted: dict[str, object] = {"offset": tuple(offset.tolist())}
    if best is not offsets:
        fitted["temperature"] = float(np.mean(calibration.temperature)) * best.temperature
        fitted["is_at_limit"] = is_at_limit(best.temperature, TEMPERATURES)
        fitted["why_not"] = ""
    return calibration.model_copy(update=fitted)


def sets_fall_short(calibration: Calibration, sample: Sample, coverage: float) -> bool:
    """Whether the prediction sets miss the sample's classes more often than chance explains."""
    from scipy.stats import binom

    probabilities = softmax(calibration.apply(sample.outputs))
    is_binary = probabilities.shape[1] == 2
    predicted = (
        probabilities[:, 1] >= calibration.threshold if is_binary else probabilities.argmax(axis=1)
    )
    is_unlikely = _of_label(probabilities, sample) < (calibration.least_probability or 0)
    weights = sample.weights_at(prevalence_of(calibration))
    missed = weights @ (is_unlikely & (predicted != sample.labels))
    # Kish's effective number of patients.
    size = round(min(1 / np.square(weights).sum(), len(set(sample.patients))))
    return bool(binom.sf(round(missed * size) - 1, size, 1 - coverage) < SIGNIFICANCE)


def with_sets(calibration: Calibration, sample: Sample, coverage: float) -> Calibration:
    """The calibration with conformal sets from the sample, weighted to its own prevalence."""
    of_label = _of_label(softmax(calibration.apply(sample.outputs)), sample)
    weights = sample.weights_at(prevalence_of(calibration))
    missed = max(1 - coverage * (1 + np.square(weights).sum()), 0)
    least = np.quantile(of_label, missed, weights=weights, method="inverted_cdf")
    return calibration.model_copy(update={"least_probability": float(least)})


def _of_label(by_class: NDArray, sample: Sample) -> NDArray:
    return by_class[np.arange(len(by_class)), sample.labels]


@dataclass(frozen=True)
class _Scaling:
    """A temperature and offsets for logits of balanced classes, and each bag's log likelihood."""

    temperature: float
    offset: NDArray
    likelihoods: NDArray
    is_always_right: bool

    @classmethod
    def of(
        cls, balanced: NDArray, sample: Sample, temperature: float, offset: NDArray
    ) -> "_Scaling":
        from scipy.special import log_softmax

        weights = sample.weights
        logits = balanced / temperature + offset + np.log(np.bincount(sample.labels, weights))
        likelihoods = weights * _of_label(log_softmax(logits, axis=1), sample)
        is_always_right = bool((logits.argmax(axis=1) == sample.labels).all())
        return cls(temperature, offset, likelihoods, is_always_right)

    @classmethod
    def fit(cls, balanced: NDArray, sample: Sample, fits_temperature: bool) -> "_Scaling":
        def loss(log_temperature: float, offsets: NDArray) -> float:
            scaling = cls.of(balanced, sample, math.exp(log_temperature), offsets)
            penalty = (log_temperature / TEMPERATURE_SD) ** 2 + np.square(offsets / OFFSET_SD).sum()
            return penalty / 2 - scaling.likelihoods.sum()

        temperature, offsets = _minimise_scaling(loss, balanced.shape[1], fits_temperature)
        return cls.of(balanced, sample, temperature, offsets)

    def beats(self, simpler: "_Scaling", sample: Sample, further_parameters: int) -> bool:
        """Whether this fits significantly better than a simpler scaling, by likelihood ratio.

        The patient with the largest gain counts only as much as the next one, so that one wrong
        label cannot decide.
        """
        from scipy.stats import chi2

        _, patient_of = np.unique(sample.patients, return_inverse=True)
        gains = np.sort(np.bincount(patient_of, self.likelihoods - simpler.likelihoods))
        gain = gains[:-1].sum() + gains[-2]
        return bool(chi2.sf(2 * gain, further_parameters) < SIGNIFICANCE)
