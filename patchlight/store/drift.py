"""How a prediction folder's slides change from week to week, as `drift` in metrics.json."""

from datetime import date
from typing import Literal

from patchlight.cautions import Caution, CautionKind
from patchlight.store.outcomes import Outcome
from patchlight.store.records import Record
from patchlight.text import listing

UNKNOWN_SCANNER = "not stated"


def scanner_name(outcome: Outcome) -> str:
    return outcome.scanner or UNKNOWN_SCANNER


class Measure(Record):
    """A quantity that is measured on each slide and followed over time.

    Attributes:
        heading: Its name in tables and figures.
        subject: Its name in a caution.
        is_share: Whether a group of slides is summarised by its mean, and not by its median.
        directions: A caution's words for a decrease and for an increase.
    """

    heading: str
    subject: str
    is_share: bool = False
    directions: tuple[str, str] = ("lower", "higher")

    def text(self, value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:.0%}" if self.is_share else f"{value:.3f}"


class Group(Record):
    """The slides of a week, of a scanner or of both, with each measure's share or median."""

    week: date | None = None
    scanner: str | None = None
    slides: int
    failed: int = 0
    values: dict[str, float]


class TrainingCohort(Record):
    """The slides that a model was trained on, with their out-of-fold predictions and novelty.

    Attributes:
        model_id: The model whose predictions and novelty these are. `calibrate` makes another.
        quartiles: The lower and upper quartile of each measure that is not a share.
    """

    model_id: str
    slides: int
    values: dict[str, float]
    quartiles: dict[str, tuple[float, float]]


class Change(Record):
    """A sustained change of a measure, in the weeks that begin on `first_week` to `last_week`."""

    measure: str
    direction: Literal["down", "up"]
    scanners: tuple[str, ...]
    first_week: date
    last_week: date
    before: float
    during: float

    def concerns(self, week: date, scanner: str) -> bool:
        return self.first_week <= week <= self.last_week and scanner in self.scanners


class Drift(Record):
    """A folder's slides by week and by scanner.

    Attributes:
        undated: The number of slides whose predictions have no date, and which are in no week.
        unpredicted: The week in which each slide that has no prediction was first attempted.
    """

    measures: dict[str, Measure]
    training: TrainingCohort | None
    weeks: tuple[Group, ...]
    scanners: tuple[Group, ...]
    scanner_weeks: tuple[Group, ...]
    changes: tuple[Change, ...]
    undated: int
    unpredicted: dict[str, date]

    def caution(self, change: Change) -> Caution:
        """A change's caution without figures, so that a slide's record is stable over time."""
        measure = self.measures[change.measure]
        decrease, increase = measure.directions
        noun = "scanners" if len(change.scanners) > 1 else "scanner"
        return CautionKind.DRIFT(
            week=change.first_week,
            subject=measure.subject,
            direction=increase if change.direction == "up" else decrease,
            scanners=f"{noun}: {listing(change.scanners)}",
        )

    def has_changed(self, group: Group, measure: str) -> bool:
        """Whether some of a week's or a scanner's slides are in a change of this measure."""
        changes = [change for change in self.changes if change.measure == measure]
        if group.week:
            return any(change.first_week <= group.week <= change.last_week for change in changes)
        return any(group.scanner in change.scanners for change in changes)

    def cautions(self) -> list[Caution]:
        """Each change's caution, followed by its figures so far."""
        return [
            Caution(CautionKind.DRIFT, f"{self.caution(change)} {self._figures(change)}")
            for change in self.changes
        ]

    def _figures(self, change: Change) -> str:
        measure = self.measures[change.measure]
        sentence = (
            f"{measure.heading}: {measure.text(change.during)} up to the week of "
            f"{change.last_week}, against {measure.text(change.before)}"
        )
        if self.training and change.measure in self.training.values:
            sentence += f" ({measure.text(self.training.values[change.measure])} in training)"
        return f"{sentence}."
