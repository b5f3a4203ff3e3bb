"""How a prediction folder's slides change from week to week, as `drift` in metrics.json."""

from datetime import date
from typing import Literal

from patchlight.cautions import Caution, CautionKind
from patchlight.store.records import Record
from patchlight.text import listing

UNKNOWN_SCANNER = "not stated"


class Measure(Record):
    """Something that each slide has. `is_share` if slides are summed up by its mean.

    Attributes:
        subject: What a caution calls it.
        directions: A caution's words for less of it, and for more.
    """

    heading: str
    subject: str
    is_share: bool = False
    directions: tuple[str, str] = ("lower", "higher")

    def text(self, value: float | None) -> str:
        return "" if value is None else f"{value:.0%}" if self.is_share else f"{value:.3f}"


class Group(Record):
    """Some slides: their number, and each measure's share or median. Some have one scanner."""

    week: date | None = None
    scanner: str | None = None
    slides: int
    failed: int = 0
    values: dict[str, float]


class TrainingCohort(Record):
    """The slides that a model was trained on, with their out-of-fold calls and novelty.

    Attributes:
        model_id: The model whose calls and novelty these are. `calibrate` makes another.
        quartiles: The lower and upper one of each measure that is no share.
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
        undated: How many slides an earlier release has predicted, which are in no week.
        unpredicted: The week in which each slide that has no prediction was first tried.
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
        """A change in words that stay the same while it lasts, for the records of its slides."""
        measure = self.measures[change.measure]
        noun = "scanners" if len(change.scanners) > 1 else "scanner"
        return CautionKind.DRIFT(
            week=change.first_week,
            subject=measure.subject,
            direction=measure.directions[change.direction == "up"],
            scanners=f"{noun}: {listing(change.scanners)}",
        )

    def has_changed(self, group: Group, measure: str) -> bool:
        """Whether some of a week's or a scanner's slides are in a change of this measure."""
        return any(
            change.first_week <= group.week <= change.last_week
            if group.week
            else group.scanner in change.scanners
            for change in self.changes
            if change.measure == measure
        )

    def cautions(self) -> list[Caution]:
        """Each change's caution, followed by its figures so far."""
        return [
            Caution(CautionKind.DRIFT, f"{self.caution(change)} {self._figures(change)}")
            for change in self.changes
        ]

    def _figures(self, change: Change) -> str:
        heading, text = (measure := self.measures[change.measure]).heading, measure.text
        trained = self.training.values.get(change.measure) if self.training else None
        return (
            f"{heading}: {text(change.during)} up to the week of {change.last_week}, against "
            f"{text(change.before)}{'' if trained is None else f' ({text(trained)} in training)'}."
        )
