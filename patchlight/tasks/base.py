"""What every task supplies: reading its table, predicting, and words for tables and pages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from patchlight.class_names import find_class
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import LabelRow, Reading
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.summary import Scale, Summary
from patchlight.settings import AIMS, Settings
from patchlight.store.metrics import ColumnRead
from patchlight.store.model_info import Calibration, ModelInfo, OperatingPoint
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.scoring import Scoring

if TYPE_CHECKING:
    from patchlight.models.objective import Objective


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


# On a weak signal the folds' temperatures differ by chance, which misorders their pooled
# predictions. A prior of this width holds each near 1 unless its validation part is clear.
FOLD_TEMPERATURE_SD = 0.2
# How far, in log-odds, a model's own bias is expected to lie from the one that was trained for.
OFFSET_SD = 3.0


class HeldOut(NamedTuple):
    """A model's raw outputs for bags that it was not trained on, and their targets.

    `doubt` is how far the logarithm of the temperature is expected to lie from 0.
    `offset_sd` is the same for the outputs' offsets.
    `of_trained` gives the outputs for the bags that it was trained on, which takes a pass.
    `folds` says which fold's model gave each output, if they are from several.
    """

    outputs: NDArray
    targets: NDArray
    patients: int
    doubt: float = math.inf
    of_trained: Callable[[], NDArray] | None = None
    folds: NDArray | None = None
    offset_sd: float = OFFSET_SD


Loss = Callable[[NDArray], tuple[float, NDArray]]
"""Gives the negative log likelihood of some bags' raw outputs, and its gradient in them."""


class Truth(NamedTuple):
    """The labelled slides' rows, and how each column of the table was read."""

    rows: dict[str, LabelRow]
    columns: list[ColumnRead]

    @classmethod
    def of(cls, table: Labels, labels: Mapping[str, str], readings: Iterable[Reading]) -> "Truth":
        rows = {slide: replace(table.rows[slide], label=label) for slide, label in labels.items()}
        return cls(dict(sorted(rows.items())), [reading.summary() for reading in readings])


@dataclass(frozen=True)
class Task(ABC):
    """What is predicted. A label is a slide's truth as text, and a target the same as numbers.

    Its `display` puts predictions into tables and words, and its `scoring` measures them.

    Attributes:
        target: The label table's column.
        outputs: The names of the model's outputs.
        positive: The output that heatmaps show, unless each slide has its own.
        background: The output whose slides hold no positive patch, if there is one.
        details: What else was read from the table that a saved model needs.
        aim: What its threshold is to achieve, if the user has said so.
        fold_temperature_sd: The prior SD of a fold's log temperature, with no mean pooling.
    """

    name: ClassVar[str]
    display_type: ClassVar[type[Display]]
    scoring_type: ClassVar[type[Scoring]]
    fold_temperature_sd: ClassVar[float] = FOLD_TEMPERATURE_SD
    target: str | None
    outputs: tuple[str, ...]
    positive: str | None = None
    background: str | None = None
    details: dict[str, tuple[str, ...]] = field(default_factory=dict)
    aim: OperatingPoint | None = None

    @classmethod
    @abstractmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        """The task that a table poses for these slides."""

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        """The task of a saved model."""
        return cls(
            info.target, info.classes, info.positive, info.background, info.details, info.aim
        )

    def showing(self, output: str | None) -> Self:
        """The task with the output that --positive names, if it names one."""
        return replace(self, positive=find_class(output, self.outputs)) if output else self

    def aiming(self, settings: Settings) -> Self:
        """The task with the operating point that the settings give, if they give one."""
        aims = [
            OperatingPoint(measure=name, value=value)
            for name in AIMS
            if (value := getattr(settings, name))
        ]
        if len(aims) > 1:
            raise InputError("Give only one of --sensitivity, --specificity and --threshold.")
        for aim in aims:
            self.require_threshold(f"--{aim.measure}")
        return replace(self, aim=aims[0]) if aims else self

    def at(self, horizons: Sequence[str]) -> Self:
        """The task with absolute risks at the times that --horizon names, if it names any."""
        if horizons:
            raise InputError(f"--horizon is for survival, and this is a {self.name}.")
        return self

    def against(self, labels: Labels, settings: Settings) -> Self:
        """The task for scoring a model's predictions against another table's column."""
        return replace(self, target=labels.target).at(settings.horizon)

    @property
    def time_unit(self) -> str | None:
        """That of the targets, if they are times."""
        return next(iter(self.details.get("time_unit", ())), None)

    @property
    def has_threshold(self) -> bool:
        """Whether its calls are positive or negative."""
        return False

    def require_threshold(self, option: str) -> None:
        if not self.has_threshold:
            raise InputError(
                f"{option} is for a classification with two classes, or for --task multilabel. "
                "Leave it out, or merge the labels into two with --classes."
            )

    @property
    def display(self) -> Display:
        return self.display_type(self)

    @property
    def scoring(self) -> Scoring:
        return self.scoring_type(self)

    def columns(self) -> dict[str, object]:
        """The settings that named the table's columns."""
        return {"target": (str(self.target),)}

    @abstractmethod
    def truth(self, labels: Labels, slides: Collection[str]) -> Truth:
        """Those of the slides that have a label, which is spelt as the model spells it."""

    @abstractmethod
    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        """The rows of a `Truth`, in strata that so many folds can share."""

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> NDArray: ...

    @abstractmethod
    def objective(self, trained: NDArray | None) -> "Objective":
        """The objective for these training targets. A saved model is restored with None."""

    @abstractmethod
    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """The calibration of a model that was trained on the targets `trained`."""

    @abstractmethod
    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction: ...

    @abstractmethod
    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        """For a linear model whose outputs are on the scale of a network's that saw `trained`."""

    def aimed(self, calibration: Calibration, held_out: HeldOut) -> Calibration:
        """The calibration with the thresholds that meet the `aim`."""
        return calibration

    def with_risks(self, prediction: BagPrediction, calibration: Calibration) -> BagPrediction:
        """The prediction with its absolute risks at the task's horizons."""
        return prediction

    def restated(self, text: str, other: "Task") -> str:
        """A label or call of a task that has the same outputs in another order, in this one's."""
        return text
