"""How well the features, or another column, tell a column on held-out patients."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from patchlight.addons.explore.collection import SlideCollection
from patchlight.addons.explore.drivers import HeldOutResult
from patchlight.addons.explore.records import Predictable, Together
from patchlight.cautions import CautionKind
from patchlight.cohort.columns import Reading, require_read
from patchlight.cohort.labels import Labels
from patchlight.cohort.vocabulary import number
from patchlight.folds import assign_folds
from patchlight.pipeline.evaluation.confounders import quartiles
from patchlight.store.metrics import ColumnRead
from patchlight.tasks.catalog import task_of
from patchlight.text import count, listing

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


FOLDS, FEWEST_PATIENTS = 5, 3
# Shares of the way from chance to no error.
NOTABLE_SKILL, HIGH_SKILL = 0.3, 0.7


def from_features(
    slides: SlideCollection, vectors: NDArray, name: str, groups: Groups, seed: int
) -> Predictable:
    """`vectors` has a row for each of the slides."""
    found = _probe(slides, vectors, groups, seed)
    if found.balanced_accuracy is None:
        sentence = (
            f"'{name}' cannot be tried: it needs two values with {FEWEST_PATIENTS} patients each."
        )
        return found.model_copy(update={"sentence": sentence})
    if not found.is_above_chance:
        verdict = f"The features do not tell '{name}' clearly better than chance"
    elif found.skill < NOTABLE_SKILL:
        verdict = f"The features tell a little about '{name}'"
    else:
        verdict = f"The features tell '{name}' {'well' if found.skill >= HIGH_SKILL else 'in part'}"
    among = count(len(found.values), "quartile" if groups.are_quartiles else "value")
    rare = len({groups.of_slide.get(slide) for slide in slides.names} - {None, *found.values})
    left_out = f" Not tried: {count(rare, 'value')} of fewer than {FEWEST_PATIENTS} patients."
    sentence = f"{verdict}: {_figures(found)} among {among}.{left_out if rare else ''}"
    return found.model_copy(update={"sentence": sentence})


def going_together(
    slides: SlideCollection, columns: Mapping[str, Groups], seed: int
) -> Iterator[Together]:
    """The pairs of columns of which the one with more values largely gives the other away."""
    for finer, coarser in combinations(sorted(columns, key=lambda c: -len(columns[c].values)), 2):
        given, told = columns[finer], columns[coarser]
        both = {s: value for s, value in told.of_slide.items() if s in given.of_slide}
        cells = np.array([given.of_slide.get(slide, "") for slide in slides.names])
        indicators = (cells[:, None] == np.array(given.values, str)).astype(np.float32)
        found = _probe(slides, indicators, Groups(told.values, both), seed)
        if found.is_above_chance and found.skill >= NOTABLE_SKILL:
            counts = _patients_by_values(slides, given, both)
            shown = f"{_figures(found)}.{_one_sided(finer, counts)}"
            caution = CautionKind.COLUMNS_GO_TOGETHER(finer=finer, coarser=coarser, figures=shown)
            sentence = caution.text
            figures = found.model_dump(exclude={"sentence"})
            yield Together(**figures, sentence=sentence, columns=(finer, coarser), counts=counts)


def _probe(slides: SlideCollection, vectors: NDArray, groups: Groups, seed: int) -> Predictable:
    """A logistic regression in folds of whole patients. Values, and their patients, count alike."""
    from sklearn.linear_model import LogisticRegression
    from statsmodels.stats.proportion import proportion_confint

    cells = np.array([groups.of_slide.get(slide, "") for slide in slides.names])
    sizes = {value: len(set(slides.patients[cells == value])) for value in groups.values}
    values = [value for value, size in sizes.items() if size >= FEWEST_PATIENTS]
    if len(values) < 2:
        return Predictable()
    rows = np.isin(cells, values)
    vectors, cells, patients = vectors[rows], cells[rows], slides.patients[rows]
    repeats = Counter(pairs := list(zip(cells, patients, strict=True)))
    weights = np.array([1 / (repeats[pair] * sizes[pair[0]]) for pair in pairs]) / len(values)
    classes = np.unique(cells, return_inverse=True)[1]
    fold_of, told = assign_folds(patients.tolist(), classes.tolist(), FOLDS, seed), classes.copy()
    for tested in (fold_of == fold for fold in np.unique(fold_of)):
        seen = classes[~tested]
        # Values are balanced anew in each fold, or the one that it tests most would lose ties.
        balanced = weights[~tested] / np.bincount(seen, weights[~tested])[seen]
        if len(set(seen)) < 2:
            return Predictable()
        model = LogisticRegression(max_iter=1000, tol=1e-3)
        model.fit(vectors[~tested], seen, balanced / balanced.mean())
        told[tested] = model.predict(vectors[tested])
    accuracy = min(1.0, float(weights @ (told == classes)))
    # A mean of the values' recalls varies no more than a proportion of so many patients.
    size = min(len(set(patients)), len(values) ** 2 / sum(1 / sizes[value] for value in values))
    low, high = np.nan_to_num(proportion_confint(accuracy * size, size, method="beta")).tolist()
    return Predictable(
        balanced_accuracy=round(accuracy, 4),
        chance=1 / len(values),
        interval=(round(low, 4), round(high, 4)),
        values=tuple(values),
        patients=len(set(patients)),
    )


def _figures(found: Predictable) -> str:
    return (
        f"a balanced accuracy of {found.balanced_accuracy:.0%}, where chance is {found.chance:.0%}"
    )


def _patients_by_values(
    slides: SlideCollection, given: Groups, told: Mapping[str, str]
) -> dict[str, dict[str, int]]:
    """For each value of one column, from the commonest, its patients by the other column."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    cases = {(given.of_slide[s], told[s], slides.patient(s)) for s in slides.names if s in told}
    for first, second, _ in sorted(cases):
        counts[first][second] += 1
    return {
        value: dict(counts[value]) for value in sorted(counts, key=lambda v: -counts[v].total())
    }


def _one_sided(finer: str, counts: Mapping[str, Mapping[str, int]]) -> str:
    pure = [
        f"{value} is all {next(iter(row))}"
        for value, row in counts.items()
        if len(row) == 1 and sum(row.values()) >= FEWEST_PATIENTS
    ]
    more = f", and {len(pure) - 3:,} more are as one-sided" if len(pure) > 3 else ""
    return f" In '{finer}', {listing(pure[:3])}{more}." if pure else ""
