"""Several biomarkers from one model: each slide has, lacks or is untested for each target."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.errors import InputError
from patchlight.heatmaps.scores import Scale
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks import class_metrics
from patchlight.tasks.base import (
    HeldOut,
    LabelledPredictions,
    Legend,
    LinearModel,
    Metrics,
    Plot,
    Task,
)
from patchlight.tasks.calibration import softmax
from patchlight.tasks.class_names import says_yes
from patchlight.tasks.classification import Classification
from patchlight.tasks.columns import cells_by_slide, pooled_strata, refuse_cells, with_labels
from patchlight.tasks.intervals import (
    Statistic,
    mean_interval,
    resampled_metrics,
    widen,
    with_interval,
)
from patchlight.text import count, listing, percent

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

MOST_TARGETS = 100
_VALUES = {"-": 0.0, "+": 1.0, "?": math.nan}
# Each target is a classification of its own, whose two logits are 0 and the target's output.
_ONE = Classification(None, ("negative", "positive"), "positive")
_SHOWN = ("auroc", "average_precision", "sensitivity", "specificity")


class Multilabel(Task):
    """The outputs are the targets' log-odds. A label reads "ER+, PR-, HER2?"."""

    name = "multilabel"
    notable = Classification.notable
    uncalibrated = "Read those probabilities as a ranking."
    measures: ClassVar[dict[str, str]] = {
        "auroc": "Mean AUROC",
        "average_precision": "Mean average precision",
    }
    explanations: ClassVar[dict[str, str]] = {
        "auroc": "Means are over the targets, each on those who were tested for it. An AUROC "
        "of 0.5 is chance."
    }

    @classmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        if not 2 <= len(labels.columns) <= MOST_TARGETS:
            raise InputError(
                f"--task multilabel takes --target 2 to {MOST_TARGETS} times. For one target, "
                "leave --task out."
            )
        notes, details = [], {}
        for place, target in enumerate(labels.columns):
            values, words = _read_target(labels, slides, place), []
            for value in (False, True):
                own = [labels.rows[slide] for slide in values if values[slide] == value]
                if (patients := len({row.patient for row in own})) < settings.folds:
                    raise InputError(
                        f"The target '{target}' is {_ONE.outputs[value]} in "
                        f"{count(patients, 'patient')}: too few for {settings.folds} folds. Leave "
                        "it out, or lower --folds."
                    )
                words.append(Counter(str(row.cells[place]) for row in own))
            details[f"words of {target}"] = tuple(own.most_common(1)[0][0] for own in words)
            no, yes = (f"{listing(map(repr, own))} ({own.total():,})" for own in words)
            notes.append(f"In '{target}', {yes} is positive and {no} is negative.")
        task = cls(
            labels.target, labels.columns, labels.columns[0], details=details, notes=tuple(notes)
        )
        return task.showing(settings.positive)

    def columns(self) -> tuple[str, ...]:
        return self.outputs

    def truth(self, labels: Labels) -> dict[str, str]:
        places = {key(name): place for place, name in enumerate(labels.columns)}
        if unknown := places.keys() - map(key, self.outputs):
            raise InputError(
                f"The model's targets are {listing(self.outputs, 20)}, and not {listing(unknown)}. "
                "Check --target."
            )
        values = {
            name: _read_target(labels, labels.rows, places[key(name)])
            for name in self.outputs
            if key(name) in places
        }
        signs = {None: "?", False: "-", True: "+"}
        return {
            slide: ", ".join(name + signs[values.get(name, {}).get(slide)] for name in self.outputs)
            for slide in labels.labelled(labels.rows)
        }

    def cohort(self, labels: Labels, slides: Collection[str], folds: int) -> Cohort:
        """Each slide is in the stratum of its rarest value, which folds most need to share."""
        rows = with_labels(labels, self.truth(labels), slides)
        values = {
            slide: [
                name + sign
                for name, sign in zip(self.outputs, self._signs(str(row.label)), strict=True)
                if sign != "?"
            ]
            for slide, row in rows.items()
        }
        sizes = Counter(value for own in values.values() for value in own)
        order = sorted(sizes, key=lambda value: (sizes[value], value))
        return pooled_strata(
            rows, {s: min(own, key=order.index) for s, own in values.items()}, order, folds
        )

    def targets(self, labels: Sequence[str]) -> NDArray:
        return np.array(
            [[_VALUES[sign] for sign in self._signs(label)] for label in labels]
        ).reshape(-1, len(self.outputs))

    def objective(self, trained: NDArray | None) -> "Objective":
        from patchlight.models.objective import BinaryCrossEntropy

        return BinaryCrossEntropy(
            np.full(len(self.outputs), 0.5) if trained is None else _shares(trained)
        )

    def baseline(self, means: NDArray, targets: NDArray) -> LinearModel:
        return _for_each_target(_ONE.baseline, means, targets)

    def mean_pooling(self, means: NDArray, targets: NDArray) -> LinearModel:
        return _for_each_target(_ONE.mean_pooling, means, targets)

    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        return np.log(_shares(targets) / (1 - _shares(targets)))

    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        each = []
        for k, (rows, targets) in enumerate(_known(held_out.targets)):
            own = HeldOut(
                _two(held_out.outputs[rows, k]),
                targets,
                min(held_out.patients, len(targets)),
                held_out.doubt,
            )
            each.append(_ONE.calibrate(own, _known(trained)[k][1], 0.9))
        skipped = {
            name: own.why_not for name, own in zip(self.outputs, each, strict=True) if own.why_not
        }
        return Calibration(
            temperature=tuple(float(np.mean(own.temperature)) for own in each),
            offset=tuple(own.offset[1] - own.offset[0] for own in each),
            parameters={"thresholds": tuple(own.threshold for own in each)},
            why_not="".join(f"for {listing(skipped)}, {why}" for why in list(skipped.values())[:1]),
        )

    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        logits = calibration.apply(outputs)
        calls = _probabilities(logits) >= calibration.parameters.get("thresholds", 0.5)
        text = ", ".join(
            name + "-+"[call] for name, call in zip(self.outputs, calls.tolist(), strict=True)
        )
        return BagPrediction(logits=tuple(logits.tolist()), prediction=text)

    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        cells: dict[str, object] = {}
        for name, logit, word in zip(
            self.outputs, prediction.logits, self._words(prediction.prediction), strict=True
        ):
            cells |= {
                f"prediction_{name}": word,
                f"p_{name}": float(_probabilities(logit)),
                f"logit_{name}": logit,
            }
        return cells

    def label_cells(self, label: str | None) -> dict[str, object]:
        words = [None] * len(self.outputs) if label is None else self._words(label)
        return {f"label_{name}": word for name, word in zip(self.outputs, words, strict=True)}

    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        logit = prediction.logits[self.outputs.index(str(self.positive))]
        return f"Probability of {self.positive}", float(_probabilities(logit))

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        true, called = self.targets([label, prediction.prediction])
        misses = np.abs(true - _probabilities(prediction.logits))[np.abs(true - called) == 1]
        return float(misses.max()) if len(misses) else None

    def doubt(self, prediction: BagPrediction) -> float:
        return math.exp(-min(map(abs, prediction.logits)))

    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend:
        pairs = zip(
            self._signs(prediction.prediction), _probabilities(prediction.logits), strict=True
        )
        texts = [
            f"{_ONE.outputs[sign == '+']} (chance of positive: {percent(p)})" for sign, p in pairs
        ]
        lines = {f"{name}:": text for name, text in zip(self.outputs, texts, strict=True)}
        lines = {"Prediction": prediction.prediction} | lines
        return Legend(str(self.positive), lines, Scale(texts, _ONE.outputs, calibration.offset))

    def concordance(self, targets: NDArray, outputs: NDArray) -> float:
        areas = [
            class_metrics.binary_auroc(own == 1, outputs[rows, k])
            for k, (rows, own) in enumerate(_known(targets))
        ]
        return class_metrics.mean_of_known(areas)

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """By the rarest target that a patient has, so that no resample lacks its positives."""
        order = np.argsort(_shares(targets))
        return np.column_stack([targets[:, order] == 1, np.ones(len(targets), bool)]).argmax(axis=1)

    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        outputs = labelled.outputs

        def measure(rows: NDArray) -> dict[str, float]:
            targets, logits = labelled.targets[rows], outputs[rows]
            precisions = [
                class_metrics.average_precision(own == 1, logits[known, k])
                for k, (known, own) in enumerate(_known(targets))
            ]
            return {
                "auroc": self.concordance(targets, logits),
                "average_precision": class_metrics.mean_of_known(precisions),
            }

        return measure

    def metrics(self, labelled: LabelledPredictions) -> dict[str, Any]:
        metrics = resampled_metrics(
            labelled.patients, self.strata(labelled.targets), self.statistic(labelled)
        )
        by_target = {}
        for k, (rows, targets) in enumerate(_known(labelled.targets)):
            own = labelled.select(rows)
            made = (
                BagPrediction(
                    logits=(0, p.logits[k]),
                    prediction=_ONE.outputs[self._signs(p.prediction)[k] == "+"],
                )
                for p in own.predictions
            )
            if len(targets):
                by_target[self.outputs[k]] = _ONE.metrics(
                    replace(own, targets=targets, predictions=np.fromiter(made, object))
                )
        for measure in self.measures:
            if known := [own for own in by_target.values() if own[measure] is not None]:
                widen(
                    metrics,
                    measure,
                    mean_interval(
                        [o[measure] for o in known], [o["intervals"][measure] for o in known]
                    ),
                )
        return metrics | {"targets": by_target}

    def tables(self, metrics: Metrics) -> dict[str, list[dict[str, str]]]:
        level = metrics["main_level"]
        baseline = metrics.get("mean_pooling_baseline", {}).get(level, {}).get("targets", {})
        rows = [
            {
                "Target": name,
                f"{level.capitalize()}s": str(own["n"]),
                "Positive": f"{own['prevalence']['positive']:.0%}",
            }
            | {
                _ONE.measures[measure]: with_interval(own, measure)
                for measure in (*_SHOWN, "calibration_error")
            }
            | (
                {"Baseline's AUROC": with_interval(baseline[name], "auroc")}
                if name in baseline
                else {}
            )
            for name, own in metrics[level]["targets"].items()
        ]
        return {"Each target": rows}

    @staticmethod
    def headline(level: Metrics) -> str:
        each = (
            f"{name} {own['auroc']:.3f}"
            for name, own in level["targets"].items()
            if own["auroc"] is not None
        )
        return f"mean AUROC {with_interval(level, 'auroc', '95% interval ')}; {listing(each)}"

    def curves(self, levels: Mapping[str, Metrics]) -> dict[str, Plot]:
        plots: dict[str, Plot] = {}
        for number, name in enumerate(self.outputs, 1):
            if all(name in level["targets"] for level in levels.values()):
                own = _ONE.curves(
                    {result: level["targets"][name] for result, level in levels.items()}
                )
                plots |= _titled(
                    {kind: own[kind] for kind in ("roc", "roc_band") if kind in own}, number, name
                )
        return plots

    def figures(self, level: Metrics) -> dict[str, Plot]:
        plots: dict[str, Plot] = {}
        for name, own in level["targets"].items():
            plots |= _titled(
                {"reliability": _ONE.figures(own)["reliability"]},
                self.outputs.index(name) + 1,
                name,
            )
        return plots

    def methods(self, info: ModelInfo) -> dict[str, str]:
        return {
            "intervals": class_metrics.INTERVALS_IN_WORDS,
            "objective": "together, each by a class-balanced loss on the patients who were "
            "tested for it",
            "strata": "each patient's rarest value",
            "baseline": "logistic regression for each target",
            "calibration": "a temperature, an offset for the prevalence and a threshold for each "
            "target",
        }

    def _signs(self, label: str) -> list[str]:
        """Each target's sign, by its place, since a target's name may hold any letters."""
        return [label[end - 3] for end in accumulate(len(name) + 3 for name in self.outputs)]

    def _words(self, label: str) -> list[str | None]:
        """Each target's value as the training table wrote it."""
        pairs = zip(self.outputs, self._signs(label), strict=True)
        return [
            None if sign == "?" else self.details[f"words of {name}"][sign == "+"]
            for name, sign in pairs
        ]


def _read_target(labels: Labels, slides: Collection[str], place: int) -> dict[str, bool]:
    cells = cells_by_slide(labels, slides, place)
    refuse_cells(
        labels, place, (slide for slide, cell in cells.items() if says_yes(cell) is None),
        "That is neither positive nor negative. Map it, as in --classes gain=1, or drop it, as in "
        "--classes Equivocal=.",
    )  # fmt: skip
    return {slide: bool(says_yes(cell)) for slide, cell in cells.items()}


def _known(targets: NDArray) -> list[tuple[NDArray[np.bool_], NDArray[np.int64]]]:
    """For each target, the rows that have it and their values."""
    return [(~np.isnan(own), own[~np.isnan(own)].astype(np.int64)) for own in targets.T]


def _shares(targets: NDArray) -> NDArray:
    return (np.nansum(targets, axis=0) + 0.5) / (np.sum(~np.isnan(targets), axis=0) + 1)


def _two(logits: Any) -> NDArray:
    return np.stack([-np.asarray(logits), np.asarray(logits)], axis=-1) / 2


def _probabilities(logits: Any) -> NDArray:
    return softmax(_two(logits))[..., 1]


def _for_each_target(
    fit: Callable[[NDArray, NDArray], LinearModel], means: NDArray, targets: NDArray
) -> LinearModel:
    weight, bias = np.zeros((targets.shape[1], means.shape[1])), np.zeros(targets.shape[1])
    for k, (rows, values) in enumerate(_known(targets)):
        if len(set(values)) == 2:
            weight[k], bias[k] = (part[1] - part[0] for part in fit(means[rows], values))
    return LinearModel(weight, bias)


def _titled(plots: dict[str, Plot], number: int, target: str) -> dict[str, Plot]:
    """A target's figures, in files that are called by its number, as its name may not suit one."""
    from patchlight.tasks.plotting import shortened

    for axes, _ in plots.values():
        if axes:
            axes.set_title(f"{shortened(target)}: {axes.get_title()}")
    return {
        f"{kind}_{number}": Plot(axes, [{"target": target, **row} for row in rows])
        for kind, (axes, rows) in plots.items()
    }
