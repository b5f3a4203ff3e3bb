"""Several biomarkers from one model: each slide has, lacks or is untested for each target."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort import vocabulary
from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import Column, LabelRow, Reading
from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.heatmaps.records import Scale, Summary
from patchlight.settings import Settings
from patchlight.stats.classes import NOTABLE_AUROC, mean_ranking_measures
from patchlight.stats.intervals import Statistic, estimate
from patchlight.stats.regressions import Fit
from patchlight.store.metrics import Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import softmax, threshold_for
from patchlight.tasks.classification import Classification, ClassScoring
from patchlight.tasks.measures import MULTILABEL_MEASURES
from patchlight.tasks.percentages import decimals_to_distinguish, precise_percent
from patchlight.tasks.scoring import LabelledPredictions, Scoring, TargetRows
from patchlight.text import count, listing

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

MOST_TARGETS = 100
# A stored label has one of these signs after each target's name, as in "ER+, PR-, HER2?".
_SIGNS = {True: "+", False: "-", None: "?"}
_STATUS_OF_SIGN = {sign: status for status, sign in _SIGNS.items()}
# Each target is a classification of its own, whose two logits differ by the target's output.
_BINARY = Classification(None, ("negative", "positive"), "positive")

Markers = dict[str, bool | None]
"""A label or a prediction: whether each target is positive, or None if it was not tested."""


class _Tested(NamedTuple):
    """The rows that were tested for one target, and its value in them: 0 or 1."""

    rows: NDArray[np.bool_]
    values: NDArray[np.int64]


class MultilabelDisplay(Display):
    uncalibrated = "Read those probabilities as a ranking."
    output_unit = "logits: +0.69 doubles the odds of a positive result"

    task: "Multilabel"

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        cells: dict[str, object] = {}
        words = self._words(self.task.predicted(prediction))
        for name, logit in zip(self.task.outputs, prediction.logits, strict=True):
            cells[f"prediction_{name}"] = words[name]
            cells[f"p_{name}"] = float(_probabilities(logit))
            cells[f"logit_{name}"] = logit
        for name, threshold in zip(self.task.outputs, prediction.values, strict=False):
            cells[f"threshold_{name}"] = threshold
        return cells

    def label_cells(self, label: str | None) -> dict[str, object]:
        if label is None:
            return {f"label_{name}": None for name in self.task.outputs}
        words = self._words(self.task.parse_label(label))
        return {f"label_{name}": word for name, word in words.items()}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        logit = prediction.logits[self.task.outputs.index(str(self.task.positive))]
        return f"Probability of {self.task.positive}", float(_probabilities(logit))

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        """The largest miss in probability among the wrongly predicted targets."""
        true = self.task.parse_label(label)
        predicted = self.task.predicted(prediction)
        probabilities = _probabilities(prediction.logits).tolist()
        misses = []
        for name, probability in zip(self.task.outputs, probabilities, strict=True):
            if true[name] is not None and true[name] != predicted[name]:
                misses.append(1 - probability if true[name] else probability)
        return max(misses, default=None)

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        predicted = self.task.predicted(prediction)
        return {f"{name}+": bool(status) for name, status in predicted.items()}

    def thresholds(self, calibration: Calibration) -> dict[str, float]:
        fitted = calibration.parameters.get("thresholds", [0.5] * len(self.task.outputs))
        return dict(zip(self.task.outputs, fitted, strict=True))

    def uncertainty(self, prediction: BagPrediction) -> float:
        """The uncertainty of the target that is nearest to its threshold."""
        # Predictions of format version 2 stored no thresholds.
        thresholds = np.array(prediction.values or 0.5)
        distances = np.abs(prediction.logits - np.log(thresholds / (1 - thresholds)))
        return math.exp(-distances.min())

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        statuses = self.task.predicted(prediction).values()
        probabilities = _probabilities(prediction.logits)
        # Predictions of format version 2 stored no thresholds.
        thresholds = prediction.values or self.thresholds(calibration).values()
        texts = [
            _status_text(*of_target)
            for of_target in zip(statuses, probabilities, thresholds, strict=True)
        ]
        facts = {f"{name}:": text for name, text in zip(self.task.outputs, texts, strict=True)}
        scale = Scale(texts, _BINARY.outputs, calibration.offset)
        return Legend(str(self.task.positive), Summary(prediction.prediction, facts), scale)

    def methods(self, info: ModelInfo) -> Methods:
        return Methods(
            objective="together, each by a class-balanced loss on the patients who were "
            "tested for it",
            strata="each patient's rarest value",
            mean_pooling="logistic regression for each target",
            calibration="a temperature, an offset for the prevalence and a threshold for each "
            "target",
        )

    def _words(self, markers: Markers) -> dict[str, str | None]:
        """Each target's status as the training table wrote it."""
        words: dict[str, str | None] = dict.fromkeys(markers)
        for name, status in markers.items():
            if status is not None:
                negative, positive = self.task.details[f"words of {name}"]
                words[name] = positive if status else negative
        return words


class MultilabelScoring(Scoring["Multilabel"]):
    declared = MULTILABEL_MEASURES
    notable = NOTABLE_AUROC
    effect = ClassScoring.effect

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        outputs = labelled.outputs

        def measure(rows: NDArray) -> dict[str, float]:
            logits = outputs[rows]
            rankings = [
                (tested.values == 1, logits[tested.rows, k])
                for k, tested in enumerate(_tested(labelled.targets[rows]))
            ]
            return mean_ranking_measures(rankings)

        return measure

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """By the rarest target for which a row is positive, since few positives limit a mean."""
        rarest_first = np.argsort(_positive_shares(targets))
        is_positive = targets[:, rarest_first] == 1
        return np.where(is_positive.any(axis=1), is_positive.argmax(axis=1), len(rarest_first))

    def by_target(self, labelled: LabelledPredictions) -> dict[str, TargetRows]:
        predicted = self.task.encode([self.task.predicted(p) for p in labelled.predictions])
        parts = {}
        for k, tested in enumerate(_tested(labelled.targets)):
            if not tested.rows.any():
                continue
            logits = _two_logits(labelled.outputs[tested.rows, k])
            predictions = [
                BagPrediction(logits=tuple(pair), prediction=_status_word(value == 1))
                for pair, value in zip(logits, predicted[tested.rows, k], strict=True)
            ]
            rows = replace(
                labelled.select(tested.rows),
                targets=tested.values,
                predictions=np.fromiter(predictions, object),
            )
            parts[self.task.outputs[k]] = TargetRows(_BINARY.scoring, rows)
        return parts

    def performance(self, labelled: LabelledPredictions) -> Performance:
        parts = self.by_target(labelled)
        targets = {name: part.scoring.performance(part.rows) for name, part in parts.items()}
        return self.estimates(labelled).having(targets=targets)

    @staticmethod
    def headline(performance: Performance) -> str:
        areas = {name: target.measures["auroc"] for name, target in performance.targets.items()}
        each = listing(f"{name} {area:.3f}" for name, area in areas.items() if area is not None)
        return f"mean AUROC {estimate(performance, 'auroc', '95% interval ')}; {each}"

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        shares = _positive_shares(targets)
        return np.log(shares / (1 - shares))

    def contrasts(self, labelled: LabelledPredictions) -> dict[str, tuple[NDArray, NDArray]]:
        pairs = zip(labelled.targets.T, labelled.outputs.T, strict=True)
        return dict(zip(self.task.outputs, pairs, strict=True))

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Fit:
        return _BINARY.scoring.regress(rows, columns)


class Multilabel(Task[Markers]):
    """The outputs are the targets' log-odds.

    A prediction's `values` are the targets' thresholds, and its text has the form of a label's.
    """

    name = "multilabel"
    display_type = MultilabelDisplay
    scoring_type = MultilabelScoring

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        targets = labels.columns.targets
        if not 2 <= len(targets) <= MOST_TARGETS:
            raise InputError(
                f"--task multilabel takes --target 2 to {MOST_TARGETS} times. For one target, "
                "leave --task out."
            )
        readings = [_read_marker(labels.column(name, slides)) for name in targets]
        labels.read(slides, *readings)
        details = {
            f"words of {r.column.name}": _usual_words(r, labels, settings.folds) for r in readings
        }
        return cls(labels.target, targets, targets[0], details=details).with_positive(
            settings.positive
        )

    def columns(self) -> dict[str, object]:
        return {"target": self.outputs}

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        readings = {
            key(name): _read_marker(labels.column(name, slides)) for name in labels.columns.targets
        }
        known = {key(name) for name in self.outputs}
        unknown = [name for name in labels.columns.targets if key(name) not in known]
        if unknown:
            raise InputError(
                f"The model's targets are {listing(self.outputs, 20)}, and not {listing(unknown)}. "
                "Check --target, or call the table's columns as the model does."
            )
        columns_read = labels.read(slides, *readings.values())
        markers: dict[str, Markers] = {slide: {} for slide in labels.labelled(slides)}
        for name in self.outputs:
            status_of = readings[key(name)].of_slide if key(name) in readings else {}
            for slide, label in markers.items():
                label[name] = status_of.get(slide)
        return self._truth_of(labels, markers, columns_read)

    def format_label(self, label: Markers) -> str:
        return ", ".join(name + _SIGNS[label[name]] for name in self.outputs)

    def parse_label(self, text: str) -> Markers:
        # A target's name may itself hold commas and signs, so the names are matched literally.
        pattern = ", ".join(f"{re.escape(name)}([-+?])" for name in self.outputs)
        match = re.fullmatch(pattern, text)
        if match is None:
            raise InputError(
                f"The stored label '{text}' does not fit the targets {listing(self.outputs, 20)}. "
                "Run the command that made this result again."
            )
        signs = zip(self.outputs, match.groups(), strict=True)
        return {name: _STATUS_OF_SIGN[sign] for name, sign in signs}

    def predicted(self, prediction: BagPrediction) -> Markers:
        """The statuses of a stored prediction."""
        return self.parse_label(prediction.prediction)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        """Each slide is in the stratum of its rarest status, which folds most need to share."""
        statuses = {}
        for slide, label in self.labels_of(rows).items():
            statuses[slide] = [
                name + _SIGNS[status] for name, status in label.items() if status is not None
            ]
        sizes = Counter(chain.from_iterable(statuses.values()))
        rarest_first = sorted(sizes, key=lambda status: (sizes[status], status))
        stratum_of = {slide: min(statuses[slide], key=rarest_first.index) for slide in rows}
        return pooled_strata(rows, stratum_of, rarest_first, folds)

    def encode(self, labels: Sequence[Markers]) -> NDArray:
        """A column for each target: 1 for positive, 0 for negative, and NaN for not tested."""
        rows = []
        for label in labels:
            rows.append([math.nan if label[name] is None else label[name] for name in self.outputs])
        return np.array(rows, np.float64).reshape(-1, len(self.outputs))

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import BinaryCrossEntropy

        return BinaryCrossEntropy(
            np.full(len(self.outputs), 0.5) if trained is None else _positive_shares(trained)
        )

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """Each target is calibrated as a classification of its own."""
        in_training = _tested(trained)
        fits = []
        for k, tested in enumerate(_tested(held_out.targets)):
            of_target = HeldOut(
                outputs=_two_logits(held_out.outputs[tested.rows, k]),
                targets=tested.values,
                patients=min(held_out.patients, len(tested.values)),
                temperature_sd=held_out.temperature_sd,
                offset_sd=held_out.offset_sd,
            )
            fits.append(_BINARY.calibrate(of_target, in_training[k].values, coverage=0.9))
        reasons = {
            name: fit.why_not for name, fit in zip(self.outputs, fits, strict=True) if fit.why_not
        }
        why_not = ""
        if reasons:
            first_reason = next(iter(reasons.values()))
            why_not = f"for {listing(reasons)}, {first_reason}"
        calibration = Calibration(
            temperature=tuple(float(np.mean(fit.temperature)) for fit in fits),
            offset=tuple(fit.offset[1] - fit.offset[0] for fit in fits),
            parameters={"thresholds": tuple(fit.threshold for fit in fits)},
            why_not=why_not,
            is_at_limit=any(fit.is_at_limit for fit in fits),
        )
        return self.aimed(calibration, held_out)

    @property
    def has_threshold(self) -> bool:
        return True

    def aimed(self, calibration: Calibration, held_out: HeldOut) -> Calibration:
        if self.aim is None:
            return calibration
        probabilities = _probabilities(calibration.apply(held_out.outputs))
        thresholds = list(calibration.parameters["thresholds"])
        cases = []
        for k, tested in enumerate(_tested(held_out.targets)):
            threshold, set_on = threshold_for(
                self.aim, probabilities[tested.rows, k], tested.values == 1
            )
            if threshold is not None:
                thresholds[k] = threshold
            cases.append(set_on)
        fitted = {"parameters": {"thresholds": tuple(thresholds)}, "threshold_set_on": min(cases)}
        return calibration.model_copy(update=fitted)

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        """Class-balanced binary cross-entropy, in which an untested target has no weight."""
        shares = _positive_shares(targets)
        wanted = np.nan_to_num(targets)
        weights = np.nan_to_num(targets / shares + (1 - targets) / (1 - shares)) / 2

        def of_logits(logits: NDArray) -> tuple[float, NDArray]:
            value = np.sum(weights * (np.logaddexp(0, logits) - wanted * logits))
            gradient = weights * (_probabilities(logits) - wanted)
            return value, gradient

        return of_logits

    def restated(self, text: str, other: Task) -> str:
        return self.format_label(other.parse_label(text))

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        logits = calibration.apply(outputs)
        thresholds = calibration.parameters.get("thresholds", (0.5,) * len(logits))
        is_positive = _probabilities(logits) >= thresholds
        text = self.format_label(dict(zip(self.outputs, is_positive.tolist(), strict=True)))
        return BagPrediction(logits=tuple(logits.tolist()), prediction=text, values=thresholds)


def _status_text(is_positive: bool | None, probability: float, threshold: float) -> str:
    """A target's status with its probability and, unless it is a half, its threshold."""
    decimals = decimals_to_distinguish(probability, threshold)
    chance = f"chance of positive: {precise_percent(probability, decimals)}"
    if threshold != 0.5:
        chance += f"; positive from {precise_percent(threshold, decimals)}"
    return f"{_status_word(is_positive)} ({chance})"


def _status_word(is_positive: bool | None) -> str:
    return "positive" if is_positive else "negative"


def _read_marker(column: Column) -> Reading[bool]:
    """Whether each value is positive. The user must say what a weak score, such as 1+, means."""
    value_of = {row.written[column.name]: row.cells[column.name] for row in column.rows}
    weak_cells = vocabulary.weak_scores(value_of)
    unsettled = {value_of[cell] for cell in weak_cells if cell not in column.settled}
    meanings = vocabulary.markers(column.values.keys() - unsettled, column.name)
    return Reading(column, meanings, "positive or negative", _status_word)


def _usual_words(reading: Reading[bool], labels: Labels, folds: int) -> tuple[str, ...]:
    """How a target's negative and positive are mostly written. Too few of either are refused."""
    status_of = reading.of_slide
    cells = reading.column.cells
    words = []
    for status in (False, True):
        slides = [slide for slide in status_of if status_of[slide] == status]
        patients = len({labels.rows[slide].patient for slide in slides})
        if patients < folds:
            raise InputError(
                f"The target '{reading.column.name}' is {_status_word(status)} in "
                f"{count(patients, 'patient')}: too few for {folds} folds. Leave it out, or lower "
                "--folds."
            )
        commonest, _ = Counter(cells[slide] for slide in slides).most_common(1)[0]
        words.append(commonest)
    return tuple(words)


def _tested(targets: NDArray) -> list[_Tested]:
    """For each target, the rows that were tested for it and their values."""
    tested = []
    for column in targets.T:
        is_known = ~np.isnan(column)
        tested.append(_Tested(is_known, column[is_known].astype(np.int64)))
    return tested


def _positive_shares(targets: NDArray) -> NDArray:
    """Each target's share of positives among the tested rows, smoothed away from 0 and 1."""
    return (np.nansum(targets, axis=0) + 0.5) / (np.sum(~np.isnan(targets), axis=0) + 1)


def _two_logits(logits: Any) -> NDArray:
    """Log-odds as the logits of the classes negative and positive."""
    return np.stack([-np.asarray(logits), np.asarray(logits)], axis=-1) / 2


def _probabilities(logits: Any) -> NDArray:
    return softmax(_two_logits(logits))[..., 1]
