"""What every task supplies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.heatmaps.scores import Scale
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks.class_names import find_class
from patchlight.tasks.intervals import Statistic

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from patchlight.models.objective import Objective

# On a weak signal the folds' temperatures differ by chance, which misorders their pooled
# predictions. A prior of this width holds each near 1 unless its validation part is clear.
FOLD_DOUBT = 0.2
Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class LabelledPredictions:
    """Slides' or patients' predictions beside the truth. Each array has a row for each name."""

    names: NDArray[np.str_]
    patients: NDArray[np.str_]
    targets: NDArray
    predictions: NDArray[np.object_]

    @property
    def outputs(self) -> NDArray[np.float64]:
        return np.array([prediction.logits for prediction in self.predictions])

    def select(self, rows: NDArray) -> "LabelledPredictions":
        return LabelledPredictions(*(array[rows] for array in vars(self).values()))


class HeldOut(NamedTuple):
    """A model's raw outputs for bags that it was not trained on, and their targets.

    `doubt` is how far the logarithm of the temperature is expected to lie from 0.
    `of_trained` gives the outputs for the bags that it was trained on, which takes a pass.
    """

    outputs: NDArray
    targets: NDArray
    patients: int
    doubt: float = math.inf
    of_trained: Callable[[], NDArray] | None = None


class Legend(NamedTuple):
    """The output that a slide's map shows, its page's lines about it, and how to read it."""

    drawn: str
    lines: dict[str, str]
    scale: Scale | None = None
    caution: str = ""


class Plot(NamedTuple):
    """A figure, and its data as the rows of a table. With no axes, it is part of another."""

    axes: "Axes | None"
    rows: list[dict[str, Any]]


class LinearModel(NamedTuple):
    """Mean pooling: a linear model on a bag's mean feature. `weight` is (outputs, features)."""

    weight: NDArray[np.float64]
    bias: NDArray[np.float64]

    def outputs(self, means: NDArray) -> NDArray[np.float64]:
        return means @ self.weight.T + self.bias


@dataclass(frozen=True)
class Task(ABC):
    """What is predicted. A label is a slide's truth as text, and a target the same as numbers.

    Attributes:
        target: The label table's column.
        outputs: The names of the model's outputs.
        positive: The output that heatmaps show, unless each slide has its own.
        background: The output whose slides hold no positive patch, if there is one.
        details: What else was read from the table that a saved model needs.
        notes: Sentences on how the table was understood.
        measures: The keys of its metrics, with their names. The first is the main one.
        explanations: What those measures mean that a co-author may not know.
        notable: The main measure from which a confounder is worth a caution.
        uncalibrated: What it means for the reader if no calibration could be fitted.
        fold_doubt: The `doubt` of a fold's calibration.
    """

    name: ClassVar[str]
    measures: ClassVar[dict[str, str]]
    explanations: ClassVar[dict[str, str]]
    notable: ClassVar[float]
    uncalibrated: ClassVar[str]
    fold_doubt: ClassVar[float] = FOLD_DOUBT
    target: str | None
    outputs: tuple[str, ...]
    positive: str | None = None
    background: str | None = None
    details: dict[str, tuple[str, ...]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @classmethod
    @abstractmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        """The task that a table poses for these slides."""

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        """The task of a saved model."""
        return cls(info.target, info.classes, info.positive, info.background, info.details)

    @abstractmethod
    def cohort(self, labels: Labels, slides: Collection[str], folds: int) -> Cohort:
        """Those of the slides that have a label, in strata that so many folds can share."""

    @abstractmethod
    def truth(self, labels: Labels) -> dict[str, str]:
        """Each slide's label in another table, spelt as the model spells it."""

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> NDArray: ...

    @abstractmethod
    def objective(self, trained: NDArray | None) -> "Objective":
        """The objective for these training targets. A saved model is restored with None."""

    @abstractmethod
    def baseline(self, means: NDArray, targets: NDArray) -> LinearModel:
        """A linear model on bags' mean features, with outputs like a model's raw ones."""

    @abstractmethod
    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        """The outputs for a bag of which it is only known that it is like some of all targets."""

    @abstractmethod
    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """The calibration of a model that was trained on the targets `trained`."""

    @abstractmethod
    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction: ...

    @abstractmethod
    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        """A prediction's columns in the tables."""

    @abstractmethod
    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        """The heading and the number by which a list of slides shows a prediction."""

    @abstractmethod
    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend: ...

    @abstractmethod
    def concordance(self, targets: NDArray, outputs: NDArray) -> float:
        """The share of pairs of bags that the outputs put in the right order."""

    @abstractmethod
    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """A number for each target. Every resample has as many patients of each as the data."""

    @abstractmethod
    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        """A quick way to the `measures` of any rows, for resampling."""

    @abstractmethod
    def metrics(self, labelled: LabelledPredictions) -> dict[str, Any]:
        """What metrics.json holds under `patient` or `slide`."""

    @staticmethod
    @abstractmethod
    def headline(level: Metrics) -> str:
        """Those metrics in a phrase."""

    @abstractmethod
    def curves(self, levels: Mapping[str, Metrics]) -> dict[str, Plot]:
        """The figures in which several results, by name, lie over each other."""

    @abstractmethod
    def figures(self, level: Metrics) -> dict[str, Plot]:
        """The figures of one result alone."""

    @abstractmethod
    def methods(self, info: ModelInfo) -> dict[str, str]:
        """Its words for the methods: objective, strata, baseline, calibration, intervals."""

    def showing(self, output: str | None) -> Self:
        """The task with the output that --positive names, if it names one."""
        return replace(self, positive=find_class(output, self.outputs)) if output else self

    def columns(self) -> tuple[str, ...]:
        """The table's columns as --target named them."""
        return (str(self.target),)

    def title(self) -> str:
        return f"{self.target} ({self.name})"

    def describe(self) -> list[str]:
        return list(self.notes)

    def mean_pooling(self, means: NDArray, targets: NDArray) -> LinearModel:
        """The linear model with which the default model is averaged."""
        return self.baseline(means, targets)

    def baseline_calibration(self, outputs: NDArray, targets: NDArray) -> Calibration:
        """What the baseline gets from its outputs for its training bags, with none held out."""
        return self.calibrate(
            HeldOut(outputs[:0], targets[:0], 0, of_trained=lambda: outputs), targets, 0.9
        )

    def label_cells(self, label: str | None) -> dict[str, object]:
        """A label's columns in the tables."""
        return {"label": label}

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        """How badly a prediction is wrong, or None if it cannot be called wrong."""
        return None

    def doubt(self, prediction: BagPrediction) -> float:
        """How near a prediction is to another call: 0 is far, and 1 is on the line."""
        return 0.0

    def diagnoses(self) -> tuple[str, ...]:
        """The calls among which a reader can choose, if they are few."""
        return ()

    def tissue_classes(self) -> tuple[str, ...]:
        """The outputs, if a marked region can be of one of them."""
        return ()

    def cautions(self, info: ModelInfo) -> list[str]:
        """What anyone who reads this model's maps must know."""
        return []

    def adjusted(
        self, labelled: LabelledPredictions, columns: list[dict[str, str | None]]
    ) -> dict[str, Any]:
        """Whether the predictions add to each row's other columns, if the task can tell."""
        return {}

    def tables(self, metrics: Metrics) -> dict[str, list[dict[str, str]]]:
        """The report's further tables, by their headings."""
        return {}

    def measure(self, labelled: LabelledPredictions) -> dict[str, float]:
        return dict(self.statistic(labelled)(np.arange(len(labelled.names))))

    @classmethod
    def main_measure(cls) -> str:
        return next(iter(cls.measures))

    def identity(self) -> dict[str, Any]:
        """What metrics.json says of the task."""
        return {"task": self.name, "classes": list(self.outputs), "positive": self.positive}
