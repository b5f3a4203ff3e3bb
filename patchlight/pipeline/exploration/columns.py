"""The table's columns as groups of slides."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from patchlight.cohort.columns import Reading, require_read
from patchlight.cohort.labels import Labels
from patchlight.cohort.vocabulary import number
from patchlight.pipeline.evaluation.subgroups import quartiles
from patchlight.pipeline.exploration.evidence import HeldOutResult
from patchlight.store.metrics import ColumnRead
from patchlight.tasks.catalog import task_of

MOST_CALLS = 20


@dataclass(frozen=True)
class Groups:
    """A column's values in their order, and that of each slide that has one."""

    values: list[str]
    of_slide: dict[str, str]
    are_quartiles: bool = False

    @classmethod
    def of(cls, cells: Mapping[str, str] | Mapping[str, float]) -> "Groups":
        """Numbers are put into quartiles."""
        spans = quartiles(list(cells.values()))
        name_of = spans or {value: str(value) for value in cells.values()}
        ordered = sorted(name_of, key=lambda value: (number(str(value)) or 0, name_of[value]))
        values = list(dict.fromkeys(map(name_of.__getitem__, ordered)))
        return cls(values, {slide: name_of[value] for slide, value in cells.items()}, bool(spans))


@dataclass(frozen=True)
class Columns:
    """What a table says of the slides.

    Attributes:
        shown: Every column that can colour the map.
        asked: Those that the user named or, if there are none, the label and the site.
        examined: Those, with the label and the site. Only they are checked for going together.
        unshown: Those with values that cannot be read without a guess, or that name single slides.
    """

    shown: dict[str, Groups] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    examined: dict[str, Groups] = field(default_factory=dict)
    unshown: list[str] = field(default_factory=list)
    read: tuple[ColumnRead, ...] = ()

    @classmethod
    def of(cls, labels: Labels, slides: Collection[str], asked: Collection[str]) -> "Columns":
        """A column that was asked for is refused if it cannot be read. Any other is left out."""
        readings = labels.subgroups(set(slides))
        require_read(labels.source, [readings[name] for name in asked])
        shown = {
            name: Groups.of(reading.of_slide)
            for name, reading in readings.items()
            if name in asked or _has_groups(reading)
        }
        usual = (*labels.columns.targets, labels.columns.site)
        examined = {name: shown[name] for name in shown if name in asked or name in usual}
        unshown = [name for name in readings if name not in shown]
        read = tuple(readings[name].summary() for name in examined)
        return cls(shown, list(asked or examined), examined, unshown, read)

    def with_predictions(self, result: HeldOutResult) -> "Columns":
        """The map can also show what the model was told, and what it said."""
        display, predictions = task_of(result.info).display, result.predictions.items()
        listed = {slide: display.listed(p.of_slide) for slide, p in predictions}
        labels = Groups.of({slide: p.label for slide, p in predictions if p.label})
        calls = Groups.of({slide: p.of_slide.prediction for slide, p in predictions})
        named = {"Model: Label": labels, "Model: Prediction": calls}
        shown = {
            name: groups for name, groups in named.items() if 0 < len(groups.values) <= MOST_CALLS
        }
        for heading, _ in list(listed.values())[:1]:
            values = {slide: float(f"{value:.3g}") for slide, (_, value) in listed.items()}
            shown[f"Model: {heading}"] = Groups.of(values)
        return replace(self, shown=self.shown | shown)


def _has_groups(reading: Reading) -> bool:
    """Names, paths and free text make no groups, and must not reach a page unasked."""
    column = reading.column
    patients = {row.patient for row in column.rows if row.slide in column.cells}
    are_few = 0 < 2 * len(column.values) <= len(patients)
    return not reading.unread and (are_few or isinstance(reading.taken_for, str))
