"""What every task supplies."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks.intervals import Statistic

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from patchlight.models.objective import Objective

# Standardised features number in the hundreds, and cohorts are seldom much larger.
BASELINE_INVERSE_PENALTY = 0.05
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
    """

    outputs: NDArray
    targets: NDArray
    patients: int
    doubt: float = math.inf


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
        explanations: What those measures mean that a co-author may not know.
        notable: The main measure from which a confounder is worth a caution.
        uncalibrated: What it means for the reader if no calibration could be fitted.
        measures: The keys of its metrics, with their names. The first is the main one.
    """

    name: ClassVar[str]
    measures: ClassVar[dict[str, str]]
    explanations: ClassVar[dict[str, str]]
    notable: ClassVar[float]
    uncalibrated: ClassVar[str]
    target: str | None
    outputs: tuple[str, ...]
    positive: str | None = None
    background: str | None = None

    @classmethod
    @abstractmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        """The task that a table poses for these slides."""

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        """The task of a saved model."""
        return cls(info.target, info.classes, info.positive, info.background)

    @abstractmethod
    def showing(self, output: str | None) -> Self:
        """The task with the output that --positive names, if it names one."""

    @abstractmethod
    def cohort(self, labels: Labels, slides: Collection[str]) -> Cohort:
        """Those of the slides that have a label, in their strata."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Sentences on how the table was understood."""

    @abstractmethod
    def truth(self, labels: Labels) -> dict[str, str]:
        """Each slide's label in another table, spelt as the model spells it."""

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> NDArray: ...

    @abstractmethod
    def objective(self) -> "Objective": ...

    @abstractmethod
    def baseline(self, means: NDArray, targets: NDArray, inverse_penalty: float) -> LinearModel:
        """Mean pooling, fitted on bags' mean features."""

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
    def error(self, prediction: BagPrediction, label: str) -> float | None:
        """How badly a prediction is wrong, or None if it is right."""

    @abstractmethod
    def legend(self, prediction: BagPrediction, info: ModelInfo) -> tuple[str, dict[str, str]]:
        """The output that a slide's map shows, and the lines that its page has about it."""

    @abstractmethod
    def cautions(self, info: ModelInfo) -> list[str]:
        """What anyone who reads this model's maps must know."""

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

    def baseline_calibration(self, outputs: NDArray, targets: NDArray) -> Calibration:
        """What the baseline gets from its training bags alone, with none held out."""
        return self.calibrate(HeldOut(outputs[:0], targets[:0], 0), targets, 0.9)

    def measure(self, labelled: LabelledPredictions) -> dict[str, float]:
        return dict(self.statistic(labelled)(np.arange(len(labelled.names))))

    @classmethod
    def main_measure(cls) -> str:
        return next(iter(cls.measures))

    def identity(self) -> dict[str, Any]:
        """What metrics.json says of the task."""
        return {"task": self.name, "classes": list(self.outputs), "positive": self.positive}
