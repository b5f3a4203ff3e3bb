"""Moving a classifier's calibration to another prevalence, or to a lab whose slides have shifted.

A lab chooses how many slides of each class it gives, so their shares say nothing of its prevalence.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.store.model_info import Calibration
from patchlight.tasks.calibration import PREVALENCE, TEMPERATURES, is_at_limit, softmax

# A part of a calibration is changed if chance would show so large a shift less often than this.
SIGNIFICANCE = 0.01
# The priors' standard deviations: of a lab's shift in each logit, and in the log temperature.
# They only keep a fit finite where the classes lie wholly apart.
OFFSET_SD, TEMPERATURE_SD = 10.0, 0.5


@dataclass(frozen=True)
class Sample:
    """A model's raw outputs for some bags that it has not seen, and their classes and patients."""

    outputs: NDArray
    labels: NDArray
    patients: NDArray

    @property
    def weights(self) -> NDArray:
        """A patient's bags of one class are alike, and together count as one."""
        pairs = np.column_stack([np.unique(self.patients, return_inverse=True)[1], self.labels])
        _, pair, bags = np.unique(pairs, axis=0, return_inverse=True, return_counts=True)
        return 1 / bags[pair]

    def weights_at(self, prevalence: NDArray) -> NDArray:
        """Each bag's share of a population with this prevalence."""
        weights = self.weights
        return weights * prevalence[self.labels] / np.bincount(self.labels, weights)[self.labels]


def prevalence_of(calibration: Calibration) -> NDArray:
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
    """By Bayes' rule. Of two classes, the threshold moves too, so that no prediction changes.

    The prediction sets' coverage does not carry over, so there are none.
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
    even = calibration.apply(sample.outputs) - prior
    given = _Scaling.of(even, sample, 1.0, np.zeros(len(prior)))
    offsets = _Scaling.fit(even, sample, fits_temperature=False)
    best = offsets if offsets.beats(given, sample, len(prior) - 1) else given
    # With no errors, the likeliest temperature would be 0.
    if may_fit_temperature and not offsets.is_always_right:
        both = _Scaling.fit(even, sample, fits_temperature=True)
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

    likely = softmax(calibration.apply(sample.outputs))
    is_binary = likely.shape[1] == 2
    predicted = likely[:, 1] >= calibration.threshold if is_binary else likely.argmax(axis=1)
    is_unlikely = _of_truth(likely, sample) < (calibration.least_probability or 0)
    weights = sample.weights_at(prevalence_of(calibration))
    missed = weights @ (is_unlikely & (predicted != sample.labels))
    # Kish's effective number of patients.
    size = round(min(1 / np.square(weights).sum(), len(set(sample.patients))))
    return bool(binom.sf(round(missed * size) - 1, size, 1 - coverage) < SIGNIFICANCE)


def with_sets(calibration: Calibration, sample: Sample, coverage: float) -> Calibration:
    """The calibration with conformal sets from the sample, weighted to its own prevalence."""
    of_truth = _of_truth(softmax(calibration.apply(sample.outputs)), sample)
    weights = sample.weights_at(prevalence_of(calibration))
    missed = max(1 - coverage * (1 + np.square(weights).sum()), 0)
    least = np.quantile(of_truth, missed, weights=weights, method="inverted_cdf")
    return calibration.model_copy(update={"least_probability": float(least)})


def _of_truth(by_class: NDArray, sample: Sample) -> NDArray:
    return by_class[np.arange(len(by_class)), sample.labels]


@dataclass(frozen=True)
class _Scaling:
    """A temperature and offsets for logits of even classes, and each bag's log likelihood."""

    temperature: float
    offset: NDArray
    likelihoods: NDArray
    is_always_right: bool

    @classmethod
    def of(cls, even: NDArray, sample: Sample, temperature: float, offset: NDArray) -> "_Scaling":
        from scipy.special import log_softmax

        weights = sample.weights
        logits = even / temperature + offset + np.log(np.bincount(sample.labels, weights))
        likelihoods = weights * _of_truth(log_softmax(logits, axis=1), sample)
        is_always_right = bool((logits.argmax(axis=1) == sample.labels).all())
        return cls(temperature, offset, likelihoods, is_always_right)

    @classmethod
    def fit(cls, even: NDArray, sample: Sample, fits_temperature: bool) -> "_Scaling":
        from scipy.optimize import minimize

        def scaling(values: NDArray) -> _Scaling:
            return cls.of(even, sample, math.exp(values[0]), values[1:])

        def loss(values: NDArray) -> float:
            prior = (values[0] / TEMPERATURE_SD) ** 2 + np.square(values[1:] / OFFSET_SD).sum()
            return prior / 2 - scaling(values).likelihoods.sum()

        temperatures = tuple(np.log(TEMPERATURES)) if fits_temperature else (0, 0)
        bounds = [temperatures] + [(None, None)] * even.shape[1]
        return scaling(minimize(loss, np.zeros(len(bounds)), bounds=bounds).x)

    def beats(self, simpler: "_Scaling", sample: Sample, further_parameters: int) -> bool:
        """By a likelihood-ratio test, in which one wrong label cannot decide.

        The patient who speaks most for the change counts only as much as the next one.
        """
        from scipy.stats import chi2

        patient = np.unique(sample.patients, return_inverse=True)[1]
        gains = np.sort(np.bincount(patient, self.likelihoods - simpler.likelihoods))
        gain = gains[:-1].sum() + gains[-2]
        return bool(chi2.sf(2 * gain, further_parameters) < SIGNIFICANCE)
