"""What every task supplies to measure predictions against the truth."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from patchlight.store.metrics import Adjusted, Interval, Performance
from patchlight.tasks.intervals import Statistic, json_numbers, percentile_intervals, resampled

if TYPE_CHECKING:
    from patchlight.tasks.base import Task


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


@dataclass(frozen=True)
class Scoring(ABC):
    """A task's measures.

    Attributes:
        measures: Their keys in the metrics, with their names. The first is the main one.
        explanations: What those measures mean that a co-author may not know.
        notable: The main measure from which a confounder is worth a caution.
    """

    measures: ClassVar[dict[str, str]]
    explanations: ClassVar[dict[str, str]]
    notable: ClassVar[float]
    task: "Task"

    @classmethod
    def main_measure(cls) -> str:
        return next(iter(cls.measures))

    @abstractmethod
    def statistic(self, labelled: LabelledPredictions) -> Statistic:
        """A quick way to the `measures` of any rows, for resampling."""

    def strata(self, targets: NDArray) -> NDArray[np.int64]:
        """A number for each target. Every resample has as many patients of each as the data."""
        return np.zeros(len(targets), np.int64)

    def measure(self, labelled: LabelledPredictions) -> dict[str, float | None]:
        return json_numbers(self.statistic(labelled)(np.arange(len(labelled.names))))

    def resamples(self, labelled: LabelledPredictions) -> dict[str, NDArray]:
        return resampled(labelled.patients, self.strata(labelled.targets), self.statistic(labelled))

    def estimates(
        self, labelled: LabelledPredictions
    ) -> tuple[dict[str, float | None], dict[str, Interval]]:
        """The measures, and the resamples' intervals of those that are defined."""
        measures, drawn = self.measure(labelled), percentile_intervals(self.resamples(labelled))
        return measures, {key: drawn[key] for key in drawn if measures[key] is not None}

    @abstractmethod
    def performance(self, labelled: LabelledPredictions) -> Performance: ...

    @staticmethod
    @abstractmethod
    def headline(performance: Performance) -> str:
        """A performance in a phrase."""

    @abstractmethod
    def prior(self, targets: NDArray, everywhere: NDArray) -> NDArray:
        """The outputs for a bag of which it is only known that it is like some of all targets."""

    def adjusted(
        self, labelled: LabelledPredictions, columns: list[dict[str, str | float | None]]
    ) -> Adjusted | None:
        """Whether the predictions add to each row's other columns, if the task can tell."""
        return None
