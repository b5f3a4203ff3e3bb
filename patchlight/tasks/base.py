"""What every task supplies: reading its labels, predicting, and words for tables and pages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, Self, TypeVar

from numpy.typing import NDArray

from patchlight.class_names import find_class
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import LabelRow, Reading
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.heatmaps.records import Scale, Summary
from patchlight.settings import AIMS, Settings
from patchlight.store.metrics import ColumnRead
from patchlight.store.model_info import Calibration, ModelInfo, OperatingPoint
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.scoring import Scoring

if TYPE_CHECKING:
    from patchlight.models.objective import Objective


# On a weak signal the folds' temperatures differ by chance, which misorders their pooled
# predictions. A prior of this width holds each near 1 unless its validation part is clear.
FOLD_TEMPERATURE_SD = 0.2
# How far, in log-odds, a model's own bias is expected to lie from the one that was trained for.
OFFSET_SD = 3.0

Label = TypeVar("Label")
Loss = Callable[[NDArray], tuple[float, NDArray]]
"""Gives the negative log likelihood of some bags' raw outputs, and its gradient."""


class Legend(NamedTuple):
    """What a slide's page says about its prediction and its heatmap.

    Attributes:
        drawn: The output that the heatmap shows.
        summary: The prediction in words.
        scale: How to read the heatmap's values, if they are not the logits of classes.
    """

    drawn: str
    summary: Summary
    scale: Scale | None = None


class Methods(NamedTuple):
    """A task's words for the methods paragraph."""

    objective: str
    strata: str
    mean_pooling: str
    calibration: str
    measures: str = ""


@dataclass(frozen=True)
class Display(ABC):
    """Puts a task's predictions and labels into table cells and words.

    A `label` argument is the text that files store, which the task's `parse_label` reads.

    Attributes:
        uncalibrated: What it means for the reader if no calibration could be fitted.
        output_unit: The unit of the model's outputs, as the end of a sentence.
    """

    uncalibrated: ClassVar[str]
    output_unit: ClassVar[str]
    task: "Task"

    def title(self) -> str:
        """What is predicted, as a heading."""
        return f"{self.task.target} ({self.task.name})"

    def choices(self) -> str:
        """A hint at the options that would read the table's columns differently."""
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
    ) -> Legend:
        """What the slide's page says about this prediction."""

    def error(self, prediction: BagPrediction, label: str) -> float | None:
        """How badly a prediction is wrong, or None if it does not count as wrong."""
        return None

    def uncertainty(self, prediction: BagPrediction) -> float:
        """How uncertain a prediction is: 0 is far from the decision boundary, and 1 is on it."""
        return 0.0

    def group(self, label: str) -> str | None:
        """A label's column in the table of the patients' characteristics."""
        return None

    def rivals(self, prediction: BagPrediction) -> list[str]:
        """The classes that an undecided prediction cannot rule out, with the likeliest first."""
        return []

    def listed_threshold(self, prediction: BagPrediction) -> float | None:
        """The value of `listed` at which the prediction changes, if there is one."""
        return None

    def diagnoses(self) -> tuple[str, ...]:
        """The diagnoses among which a reviewer can choose, if they are few."""
        return ()

    def positives(self, prediction: BagPrediction) -> dict[str, bool]:
        """The positive results whose rates are monitored, and whether this prediction is each."""
        monitored = [name for name in self.diagnoses() if name != self.task.background]
        if len(self.diagnoses()) == 2:
            monitored = [self.task.positive] if self.task.positive in monitored else monitored[-1:]
        return {name: prediction.prediction == name for name in monitored}

    def thresholds(self, calibration: Calibration) -> dict[str, float]:
        """The probability from which an output is predicted, for each output that has one."""
        return {}

    def tissue_classes(self) -> tuple[str, ...]:
        """The outputs, if an annotated region can belong to one of them."""
        return ()

    @abstractmethod
    def methods(self, info: ModelInfo) -> Methods:
        """The task's phrases for the methods paragraph."""


class HeldOut(NamedTuple):
    """A model's raw outputs for bags that it was not trained on, and their targets.

    Attributes:
        patients: How many patients the bags are from.
        temperature_sd: The prior standard deviation of the log temperature.
        of_trained: Computes the outputs for the training bags, which takes a forward pass.
        folds: The fold whose model gave each output, if the outputs are from several.
        offset_sd: The prior standard deviation of the outputs' offsets.
    """

    outputs: NDArray
    targets: NDArray
    patients: int
    temperature_sd: float = math.inf
    of_trained: Callable[[], NDArray] | None = None
    folds: NDArray | None = None
    offset_sd: float = OFFSET_SD


class Truth(NamedTuple):
    """The labelled slides' rows, and how each column of the table was read."""

    rows: dict[str, LabelRow]
    columns: list[ColumnRead]


@dataclass(frozen=True)
class Task(ABC, Generic[Label]):
    """What is predicted.

    A slide's truth has three forms. Its label is a value of the task's own type. Files, table rows
    and stored predictions hold the label as text, which only `format_label` writes and only
    `parse_label` reads. Models and metrics take targets, which are labels encoded as numbers.

    The task's `display` puts predictions into tables and words, and its `scoring` measures them.

    Attributes:
        target: The label table's column.
        outputs: The names of the model's outputs.
        positive: The output that heatmaps show, unless each slide has its own.
        background: The output whose slides hold no positive patch, if there is one.
        details: What else was read from the table that a saved model needs.
        aim: The operating point that sets the threshold, if the user gave one.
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

    def with_positive(self, output: str | None) -> Self:
        """The task with the output that --positive names, if it names one."""
        if not output:
            return self
        return replace(self, positive=find_class(output, self.outputs))

    def aiming(self, settings: Settings) -> Self:
        """The task with the operating point that the settings give, if they give one."""
        aims = []
        for measure in AIMS:
            value = getattr(settings, measure)
            if value:
                aims.append(OperatingPoint(measure=measure, value=value))
        if not aims:
            return self
        if len(aims) > 1:
            raise InputError("Give only one of --sensitivity, --specificity and --threshold.")
        self.require_threshold(f"--{aims[0].measure}")
        return replace(self, aim=aims[0])

    def with_horizons(self, horizons: Sequence[str]) -> Self:
        """The task with absolute risks at the times that --horizon names, if it names any."""
        if horizons:
            raise InputError(f"--horizon is for survival, and this is a {self.name}.")
        return self

    def against(self, labels: Labels, settings: Settings) -> Self:
        """The task for scoring a model's predictions against another table's column."""
        return replace(self, target=labels.target).with_horizons(settings.horizon)

    @property
    def time_unit(self) -> str | None:
        """The unit of the targets, if they are times in a known unit."""
        stored = self.details.get("time_unit")
        return stored[0] if stored else None

    @property
    def has_threshold(self) -> bool:
        """Whether a threshold makes each prediction positive or negative."""
        return False

    def require_threshold(self, option: str) -> None:
        """Refuse an option that needs a threshold, unless the task has one."""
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
        """The slides that have a label, with each label spelt as the model spells it."""

    def _truth_of(
        self, table: Labels, labels: Mapping[str, Label], readings: Iterable[Reading]
    ) -> Truth:
        """The table's rows of the slides in `labels`, each with its label as stored text."""
        rows = {
            slide: replace(table.rows[slide], label=self.format_label(labels[slide]))
            for slide in sorted(labels)
        }
        return Truth(rows, [reading.summary() for reading in readings])

    @abstractmethod
    def format_label(self, label: Label) -> str:
        """A label as the text that files store."""

    @abstractmethod
    def parse_label(self, text: str) -> Label:
        """The label that `format_label` wrote as this text."""

    def labels_of(self, rows: Mapping[str, LabelRow]) -> dict[str, Label]:
        """The label of each row of a `Truth`."""
        return {slide: self.parse_label(str(row.label)) for slide, row in rows.items()}

    @abstractmethod
    def encode(self, labels: Sequence[Label]) -> NDArray:
        """Labels as targets, with a row for each."""

    def targets(self, texts: Sequence[str]) -> NDArray:
        """The targets of stored labels."""
        return self.encode([self.parse_label(text) for text in texts])

    @abstractmethod
    def cohort(self, rows: dict[str, LabelRow], folds: int) -> Cohort:
        """The rows of a `Truth`, in strata that are large enough for this many folds."""

    @abstractmethod
    def objective(self, trained: NDArray | None) -> "Objective":
        """The objective for these training targets. A saved model is restored with None."""

    @abstractmethod
    def calibrate(self, held_out: HeldOut, trained: NDArray, coverage: float) -> Calibration:
        """The calibration of a model that was trained on the targets `trained`."""

    @abstractmethod
    def predict(self, outputs: NDArray, calibration: Calibration) -> BagPrediction:
        """The prediction for one bag's raw outputs."""

    @abstractmethod
    def loss(self, targets: NDArray, trained: NDArray, folds: NDArray | None = None) -> Loss:
        """The loss for fitting a linear model to `targets`.

        The linear model's outputs are on the scale of a network that was trained on `trained`.
        """

    def aimed(self, calibration: Calibration, held_out: HeldOut) -> Calibration:
        """The calibration with the thresholds that meet the `aim`."""
        return calibration

    def with_risks(self, prediction: BagPrediction, calibration: Calibration) -> BagPrediction:
        """The prediction with its absolute risks at the task's horizons."""
        return prediction

    def restated(self, text: str, other: "Task") -> str:
        """Another task's stored label or prediction, with the same outputs in this task's order."""
        return text
