"""What every task supplies to read its table, and to turn a model's outputs into predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from patchlight.class_names import find_class
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import Reading
from patchlight.cohort.labels import Labels
from patchlight.cohort.rows import LabelRow
from patchlight.store.metrics import ColumnRead
from patchlight.store.model_info import Calibration, ModelInfo
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks.display import Display
from patchlight.tasks.scoring import Scoring

if TYPE_CHECKING:
    from patchlight.models.objective import Objective

# On a weak signal the folds' temperatures differ by chance, which misorders their pooled
# predictions. A prior of this width holds each near 1 unless its validation part is clear.
FOLD_DOUBT = 0.2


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
        fold_doubt: The `doubt` of a fold's calibration, where no mean pooling sets its scale.
    """

    name: ClassVar[str]
    display_type: ClassVar[type[Display]]
    scoring_type: ClassVar[type[Scoring]]
    fold_doubt: ClassVar[float] = FOLD_DOUBT
    target: str | None
    outputs: tuple[str, ...]
    positive: str | None = None
    background: str | None = None
    details: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    @abstractmethod
    def read(cls, labels: Labels, slides: Collection[str], settings: Settings) -> Self:
        """The task that a table poses for these slides."""

    @classmethod
    def of(cls, info: ModelInfo) -> Self:
        """The task of a saved model."""
        return cls(info.target, info.classes, info.positive, info.background, info.details)

    def showing(self, output: str | None) -> Self:
        """The task with the output that --positive names, if it names one."""
        return replace(self, positive=find_class(output, self.outputs)) if output else self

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
