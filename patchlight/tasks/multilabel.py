"""Several biomarkers from one model: each slide has, lacks or is untested for each target."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort import vocabulary
from patchlight.cohort.cohort import Cohort, pooled_strata
from patchlight.cohort.columns import Column, LabelRow, Reading
from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Scale, Summary
from patchlight.settings import Settings
from patchlight.stats.classes import NOTABLE_AUROC, average_precision, binary_auroc
from patchlight.stats.intervals import Statistic, estimate
from patchlight.store.metrics import Performance
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Display, HeldOut, Legend, Loss, Methods, Task, Truth
from patchlight.tasks.calibration import softmax, threshold_for
from patchlight.tasks.classification import Classification, ClassScoring
from patchlight.tasks.scoring import LabelledPredictions, Part, Scoring, mean_of_known
from patchlight.text import count, listing, percent

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

MOST_TARGETS = 100
_VALUES = {"-": 0.0, "+": 1.0, "?": math.nan}
# Each target is a classification of its own, whose two logits are 0 and the target's output.
_ONE = Classification(None, ("negative", "positive"), "positive")


class MultilabelDisplay(Display):
    uncalibrated = "Read those probabilities as a ranking."

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        cells: dict[str, object] = {}
        words = self._words(prediction.prediction)
        for (name, word), logit in zip(words.items(), prediction.logits, strict=True):
            probability = float(_probabilities(logit))
            cells |= {f"prediction_{name}": word, f"p_{name}": probability, f"logit_{name}": logit}
        thresholds = zip(self.task.outputs, prediction.values, strict=False)
        return cells | {f"threshold_{name}": threshold for name, threshold in thresholds}

    def label_cells(self, label: str | None) -> dict[str, object]:
        words = dict.fromkeys(self.task.outputs) if label is None else self._words(label)
        return {f"label_{name}": word for name, word in words.items()}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        logit = prediction.logits[self.task.outputs.index(str(self.task.positive))]
        return f"Probability of {self.task.positive}", float(_probabilities(logit))

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        true, called = self.task.targets([label, prediction.prediction])
        misses = np.abs(true - _probabilities(prediction.logits))[np.abs(true - called) == 1]
        return float(misses.max()) if len(misses) else None

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        calls = zip(self.task.outputs, self.task.targets([prediction.prediction])[0], strict=True)
        return {f"{name}+": bool(call) for name, call in calls}

    def thresholds(self, calibration: Calibration) -> dict[str, float]:
        fitted = calibration.parameters.get("thresholds", [0.5] * len(self.task.outputs))
        return dict(zip(self.task.outputs, fitted, strict=True))

    def doubt(self, prediction: BagPrediction) -> float:
        """Of the target that is nearest to its threshold. Version 2 stored none."""
        thresholds = np.array(prediction.values or 0.5)
        return math.exp(-np.abs(prediction.logits - np.log(thresholds / (1 - thresholds))).min())

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        calls = self.task.targets([prediction.prediction])[0]
        texts = [
            f"{_ONE.outputs[int(call)]} (chance of positive: {percent(p)})"
            for call, p in zip(calls, _probabilities(prediction.logits), strict=True)
        ]
        facts = {f"{name}:": text for name, text in zip(self.task.outputs, texts, strict=True)}
        scale = Scale(texts, _ONE.outputs, calibration.offset)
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

    def _words(self, label: str) -> dict[str, str | None]:
        """Each target's value as the training table wrote it."""
        values = zip(self.task.outputs, self.task.targets([label])[0], strict=True)
        return {
            name: None if math.isnan(value) else self.task.details[f"words of {name}"][int(value)]
            for name, value in values
        }


class MultilabelScoring(Scoring):
    notable, effect = NOTABLE_AUROC, ClassScoring.effect
    measures: ClassVar[dict[str, str]] = {
        "auroc": "Mean AUROC",
        "average_precision": "Mean average precision",
    }
    explanations: ClassVar[dict[str, str]] = {
        "auroc": "Means are over the targets, each on those who were tested for it. An AUROC "
        "of 0.5 is chance."
    }

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        outputs = labelled.outputs

        def measure(rows: NDArray) -> dict[str, float]:
            each = zip(_known(labelled.targets[rows]), outputs[rows].T, strict=True)
            ranked = [(values == 1, logits[is_known]) for (is_known, values), logits in each]
            return {
                "auroc": mean_of_known([binary_auroc(*pair) for pair in ranked]),
                "average_precision": mean_of_known([average_precision(*pair) for pair in ranked]),
            }

        return measure

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """By the rarest target that a patient has, whose few positives limit a mean."""
        order = np.argsort(_shares(targets))
        return np.column_stack([targets[:, order] == 1, np.ones(len(targets), bool)]).argmax(axis=1)

    def by_target(self, labelled: LabelledPredictions) -> dict[str, Part]:
        calls = self.task.targets([p.prediction for p in labelled.predictions])
        parts: dict[str, Part] = {}
        for k, (rows, values) in enumerate(_known(labelled.targets)):
            predictions = (
                BagPrediction(logits=tuple(logits), prediction=_ONE.outputs[int(call)])
                for logits, call in zip(
                    _two(labelled.outputs[rows, k]), calls[rows, k], strict=True
                )
            )
            of_target = replace(
                labelled.select(rows), targets=values, predictions=np.fromiter(predictions, object)
            )
            parts |= {self.task.outputs[k]: (_ONE.scoring, of_target)} if len(values) else {}
        return parts

    def performance(self, labelled: LabelledPredictions) -> Performance:
        parts = self.by_target(labelled).items()
        return self.estimates(labelled).having(
            targets={name: scoring.performance(rows) for name, (scoring, rows) in parts}
        )

    @staticmethod
    def headline(performance: Performance) -> str:
        areas = {name: target.measures["auroc"] for name, target in performance.targets.items()}
        each = listing(f"{name} {area:.3f}" for name, area in areas.items() if area is not None)
        return f"mean AUROC {estimate(performance, 'auroc', '95% interval ')}; {each}"

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        return np.log(_shares(targets) / (1 - _shares(targets)))

    def contrasts(self, labelled: LabelledPredictions) -> dict[str, tuple[NDArray, NDArray]]:
        pairs = zip(labelled.targets.T, labelled.outputs.T, strict=True)
        return dict(zip(self.task.outputs, pairs, strict=True))

    def regress(self, rows: LabelledPredictions, columns: NDArray) -> Any:
        return _ONE.scoring.regress(rows, columns)


class Multilabel(Task):
    """The outputs are the targets' log-odds. A label reads "ER+, PR-, HER2?".

    A prediction's `values` are the targets' thresholds.
    """

    name = "multilabel"
    display_type, scoring_type = MultilabelDisplay, MultilabelScoring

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
        return cls(labels.target, targets, targets[0], details=details).showing(settings.positive)

    def columns(self) -> dict[str, object]:
        return {"target": self.outputs}

    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        readings = {
            key(name): _read_marker(labels.column(name, slides)) for name in labels.columns.targets
        }
        if unknown := [n for n in labels.columns.targets if key(n) not in map(key, self.outputs)]:
            raise InputError(
                f"The model's targets are {listing(self.outputs, 20)}, and not {listing(unknown)}. "
                "Check --target, or call the table's columns as the model does."
            )
        read, signs = labels.read(slides, *readings.values()), {None: "?", False: "-", True: "+"}
        values = {
            name: readings[key(name)].of_slide if key(name) in readings else {}
            for name in self.outputs
        }
        texts = {
            slide: ", ".join(name + signs[values[name].get(slide)] for name in self.outputs)
            for slide in labels.labelled(slides)
        }
        return Truth.of(labels, texts, read)

    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        """Each slide is in the stratum of its rarest value, which folds most need to share."""
        values = {
            slide: [name + sign for name, sign in self._signs(str(row.label)) if sign != "?"]
            for slide, row in rows.items()
        }
        sizes = Counter(chain.from_iterable(values.values()))
        order = sorted(sizes, key=lambda value: (sizes[value], value))
        rarest = {slide: min(values[slide], key=order.index) for slide in rows}
        return pooled_strata(rows, rarest, order, folds)

    def targets(self, labels: Sequence[str]) -> NDArray:
        values = [[_VALUES[sign] for _, sign in self._signs(label)] for label in labels]
        return np.array(values).reshape(-1, len(self.outputs))

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import BinaryCrossEntropy

        return BinaryCrossEntropy(
            np.full(len(self.outputs), 0.5) if trained is None else _shares(trained)
        )

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        each = []
        for k, (rows, values) in enumerate(_known(held_out.targets)):
            logits, patients = _two(held_out.outputs[rows, k]), min(held_out.patients, len(values))
            of_target = HeldOut(
                logits, values, patients, held_out.doubt, offset_sd=held_out.offset_sd
            )
            each.append(_ONE.calibrate(of_target, _known(trained)[k][1], 0.9))
        skipped = {n: fit.why_not for n, fit in zip(self.outputs, each, strict=True) if fit.why_not}
        calibration = Calibration(
            temperature=tuple(float(np.mean(fit.temperature)) for fit in each),
            offset=tuple(fit.offset[1] - fit.offset[0] for fit in each),
            parameters={"thresholds": tuple(fit.threshold for fit in each)},
            why_not="".join(f"for {listing(skipped)}, {why}" for why in list(skipped.values())[:1]),
            is_at_limit=any(fit.is_at_limit for fit in each),
        )
        return self.aimed(calibration, held_out)

    @property
    def has_threshold(self) -> bool:
        return True

    def aimed(self, calibration: Calibration, held_out: HeldOut) -> Calibration:
        if self.aim is None:
            return calibration
        likely = _probabilities(calibration.apply(held_out.outputs))
        each = [
            threshold_for(self.aim, likely[rows, k], values == 1)
            for k, (rows, values) in enumerate(_known(held_out.targets))
        ]
        pairs = zip(each, calibration.parameters["thresholds"], strict=True)
        parameters = {"thresholds": tuple(new or old for (new, _), old in pairs)}
        set_on = min(patients for _, patients in each)
        return calibration.model_copy(update={"parameters": parameters, "threshold_set_on": set_on})

    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        shares, wanted = _shares(targets), np.nan_to_num(targets)
        weights = np.nan_to_num(targets / shares + (1 - targets) / (1 - shares)) / 2
        return lambda logits: (
            np.sum(weights * (np.logaddexp(0, logits) - wanted * logits)),
            weights * (_probabilities(logits) - wanted),
        )

    def restated(self, text: str, other: Task) -> str:
        assert isinstance(other, Multilabel)
        signs = dict(other._signs(text))
        return ", ".join(name + signs[name] for name in self.outputs)

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        logits = calibration.apply(outputs)
        thresholds = calibration.parameters.get("thresholds", (0.5,) * len(logits))
        calls = _probabilities(logits) >= thresholds
        text = ", ".join(
            name + "-+"[call] for name, call in zip(self.outputs, calls.tolist(), strict=True)
        )
        return BagPrediction(logits=tuple(logits.tolist()), prediction=text, values=thresholds)

    def _signs(self, label: str) -> list[tuple[str, str]]:
        """Each target with its sign, which is found by its place: a name may hold any letters."""
        ends = accumulate(len(name) + 3 for name in self.outputs)
        return [(name, label[end - 3]) for name, end in zip(self.outputs, ends, strict=True)]


def _read_marker(column: Column) -> Reading[bool]:
    written = {row.written[column.name]: row.cells[column.name] for row in column.rows}
    weak = {written[cell] for cell in vocabulary.weak_scores(written) if cell not in column.settled}
    meanings = vocabulary.markers(column.values.keys() - weak, column.name)
    return Reading(column, meanings, "positive or negative", _ONE.outputs.__getitem__)


def _usual_words(reading: Reading[bool], labels: Labels, folds: int) -> tuple[str, ...]:
    """How a target's negative and positive are mostly written. Too few of either are refused."""
    words, values = [], reading.of_slide
    for side, name in enumerate(_ONE.outputs):
        slides = [slide for slide in values if values[slide] == side]
        if (patients := len({labels.rows[slide].patient for slide in slides})) < folds:
            raise InputError(
                f"The target '{reading.column.name}' is {name} in {count(patients, 'patient')}: "
                f"too few for {folds} folds. Leave it out, or lower --folds."
            )
        words.append(Counter(map(reading.column.cells.__getitem__, slides)).most_common(1)[0][0])
    return tuple(words)


def _known(targets: NDArray) -> list[tuple[NDArray[np.bool_], NDArray[np.int64]]]:
    """For each target, the rows that have it and their values."""
    return [(~np.isnan(column), column[~np.isnan(column)].astype(np.int64)) for column in targets.T]


def _shares(targets: NDArray) -> NDArray:
    return (np.nansum(targets, axis=0) + 0.5) / (np.sum(~np.isnan(targets), axis=0) + 1)


def _two(logits: Any) -> NDArray:
    return np.stack([-np.asarray(logits), np.asarray(logits)], axis=-1) / 2


def _probabilities(logits: Any) -> NDArray:
    return softmax(_two(logits))[..., 1]
