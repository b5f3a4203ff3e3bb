"""From raw logits to probabilities, thresholds and prediction sets, here or in another lab."""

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
        bias = np.square(values[1:] / held_out.offset_sd).sum()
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


# A threshold keeps this far from the probability at which it was set, and from 0 and 1.
_MARGIN = 1e-9


def threshold_for(
    aim: OperatingPoint, probabilities: NDArray, is_positive: NDArray[np.bool_]
) -> tuple[float | None, int]:
    """The threshold at which new cases like these meet the aim on average, and how many set it."""
    if aim.measure == "threshold":
        return aim.value, 0
    side = -1 if aim.measure == "sensitivity" else 1
    if not len(counted := probabilities[is_positive == (side < 0)]):
        return None, 0
    limit = side * (conformal_limit(side * counted, aim.value) + _MARGIN)
    return float(np.clip(limit, _MARGIN, 1 - _MARGIN)), len(counted)


def at_prevalence(performance: Performance, prevalence: float) -> Performance | None:
    """What the sensitivity and specificity give by Bayes' rule, with intervals from theirs."""
    keys, rest = ("sensitivity", "specificity"), 1 - prevalence
    if not all(key in performance.intervals for key in keys):
        return None

    def share(right: float, wrong: float) -> float:
        return right / (right + wrong) if right + wrong else math.nan

    rules: dict[str, Callable[[float, float], float]] = {
        "ppv": lambda found, cleared: share(prevalence * found, rest * (1 - cleared)),
        "npv": lambda found, cleared: share(rest * cleared, prevalence * (1 - found)),
        "tests_saved": lambda found, cleared: rest * cleared + prevalence * (1 - found),
    }
    found, cleared = (performance.measures[key] or 0 for key in keys)
    measures: dict[str, float | None] = dict.fromkeys(rules)
    intervals = {}
    for key, rule in rules.items():
        if math.isnan(value := rule(found, cleared)):
            continue
        moved = [rule(end, cleared) for end in performance.intervals["sensitivity"]]
        moved += [rule(found, end) for end in performance.intervals["specificity"]]
        below, above = (
            math.hypot(*(m - value for m in moved if s * m > s * value)) for s in (-1, 1)
        )
        measures[key], intervals[key] = value, (max(value - below, 0), min(value + above, 1))
    return Performance(
        n=performance.n, measures=measures, intervals=intervals, prevalence={"positive": prevalence}
    )


# Moving a classifier's calibration to another prevalence, or to a lab whose slides have shifted.
# A lab chooses how many slides of each class it gives, so their shares say nothing of its
# prevalence.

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
