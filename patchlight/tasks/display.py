"""What every task supplies to tables, pages and the methods paragraph."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from patchlight.heatmaps.summary import Scale, Summary
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction

if TYPE_CHECKING:
    from patchlight.tasks.base import Task


class Legend(NamedTuple):
    """The output that a slide's map shows, its page's words about it, and how to read it.

    `rivals` are the classes that an undecided prediction cannot rule out.
    """

    drawn: str
    summary: Summary
    scale: Scale | None = None
    rivals: tuple[str, ...] = ()


class Methods(NamedTuple):
    """A task's words for the methods paragraph."""

    objective: str
    strata: str
    mean_pooling: str
    calibration: str
    measures: str = ""


@dataclass(frozen=True)
class Display(ABC):
    """A task's predictions as cells and words.

    `uncalibrated` says what it means for the reader if no calibration could be fitted.
    """

    uncalibrated: ClassVar[str]
    task: "Task"

    def title(self) -> str:
        return f"{self.task.target} ({self.task.name})"

    def choices(self) -> str:
        """What else the user could make of the table's columns."""
        return ""

    @abstractmethod
    def cells(self, prediction: BagPrediction) -> dict[str, object]:
        """A prediction's columns in the tables."""

    def label_cells(self, label: str | None) -> dict[str, object]:
        """A label's columns in the tables."""
        return {"label": label}

    @abstractmethod
    def listed(self, prediction: BagPrediction) -> tuple[str, float]:
        """The heading and the number by which a list of slides shows a prediction."""

    @abstractmethod
    def legend(
        self, prediction: BagPrediction, info: ModelInfo, calibration: Calibration
    ) -> Legend: ...

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        """How badly a prediction is wrong, or None if it cannot be called wrong."""
        return None

    def doubt(self, prediction: BagPrediction) -> float:
        """How near a prediction is to another call: 0 is far, and 1 is on the line."""
        return 0.0

    def group(self, label: str) -> str | None:
        """A label's column in the table of the patients' characteristics."""
        return None

    def diagnoses(self) -> tuple[str, ...]:
        """The calls among which a reader can choose, if they are few."""
        return ()

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        """The calls whose rates are worth watching, and whether this prediction makes each."""
        calls = [call for call in self.diagnoses() if call != self.task.background]
        if len(self.diagnoses()) == 2:
            calls = [self.task.positive] if self.task.positive in calls else calls[-1:]
        return {call: prediction.prediction == call for call in calls}

    def thresholds(self, calibration: Calibration) -> dict[str, float]:
        """The probability from which an output is called, for each that has one."""
        return {}

    def tissue_classes(self) -> tuple[str, ...]:
        """The outputs, if a marked region can be of one of them."""
        return ()

    @abstractmethod
    def methods(self, info: ModelInfo) -> Methods: ...
