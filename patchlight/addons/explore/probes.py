"""Linear probes: how well the features, or one column, predict a column for held-out patients."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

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

# The map is coloured by labels or predictions only if they have at most this many values.
MOST_CLASSES = 20
FOLDS = 5
FEWEST_PATIENTS = 3
# Limits of `Predictable.skill`, which is 0 at chance and 1 with no error.
NOTABLE_SKILL = 0.3
HIGH_SKILL = 0.7


@dataclass(frozen=True)
class Groups:
    """A column's distinct values in order, and the value of each slide that has one."""

    values: list[str]
    of_slide: dict[str, str]
    are_quartiles: bool = False

    @classmethod
    def of(cls, cells: Mapping[str, str] | Mapping[str, float]) -> "Groups":
        """Group slides by their cells. Numbers are put into quartiles."""
        spans = quartiles(list(cells.values()))
        name_of = spans or {value: str(value) for value in cells.values()}
        ordered = sorted(name_of, key=lambda value: (number(str(value)) or 0, name_of[value]))
        values = list(dict.fromkeys(name_of[value] for value in ordered))
        return cls(values, {slide: name_of[value] for slide, value in cells.items()}, bool(spans))

    def numbered(self, slides: Sequence[str]) -> NDArray[np.int64]:
        """For each slide, its value's place in `values`, or -1 if it has none."""
        place_of = {value: place for place, value in enumerate(self.values)}
        places = [place_of[self.of_slide[s]] if s in self.of_slide else -1 for s in slides]
        return np.array(places, np.int64)


@dataclass(frozen=True)
class Columns:
    """What a table says of the slides.

    Attributes:
        shown: Every column that can colour the map.
        asked: The columns that the user named or, if there are none, the label and the site.
        examined: The asked columns, the label and the site. They are checked for association.
        unshown: Columns that cannot be read without a guess, or whose values name single slides.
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
        """Add the model's labels, predictions and main number as columns to colour the map by."""
        display = task_of(result.info).display
        predictions = result.predictions
        labels = Groups.of({slide: p.label for slide, p in predictions.items() if p.label})
        predicted = Groups.of({slide: p.of_slide.prediction for slide, p in predictions.items()})
        added = {}
        for name, groups in (("Model: Label", labels), ("Model: Prediction", predicted)):
            if 0 < len(groups.values) <= MOST_CLASSES:
                added[name] = groups
        if predictions:
            listed = {slide: display.listed(p.of_slide) for slide, p in predictions.items()}
            heading, _ = next(iter(listed.values()))
            values = {slide: float(f"{value:.3g}") for slide, (_, value) in listed.items()}
            added[f"Model: {heading}"] = Groups.of(values)
        return replace(self, shown=self.shown | added)


def _has_groups(reading: Reading) -> bool:
    """Whether a column forms groups. Names, paths and free text must not reach a page unasked."""
    column = reading.column
    patients = {row.patient for row in column.rows if row.slide in column.cells}
    are_few = 0 < 2 * len(column.values) <= len(patients)
    return not reading.unread and (are_few or isinstance(reading.taken_for, str))


def probe_features(
    slides: SlideCollection, vectors: NDArray, name: str, groups: Groups, seed: int
) -> Predictable:
    """Test how well `vectors`, with a row for each slide, predict the column `name`."""
    found = _probe(slides, vectors, groups, seed)
    if found.balanced_accuracy is None:
        sentence = (
            f"'{name}' cannot be tested: it needs two values with {FEWEST_PATIENTS} patients each."
        )
        return found.model_copy(update={"sentence": sentence})
    if not found.is_above_chance:
        verdict = f"The features do not predict '{name}' clearly better than chance"
    elif found.skill < NOTABLE_SKILL:
        verdict = f"The features predict '{name}' weakly"
    else:
        verdict = (
            f"The features predict '{name}' {'well' if found.skill >= HIGH_SKILL else 'in part'}"
        )
    among = count(len(found.values), "quartile" if groups.are_quartiles else "value")
    rare = len({groups.of_slide.get(slide) for slide in slides.names} - {None, *found.values})
    left_out = f" Not tested: {count(rare, 'value')} of fewer than {FEWEST_PATIENTS} patients."
    sentence = f"{verdict}: {_accuracy_text(found)} among {among}.{left_out if rare else ''}"
    return found.model_copy(update={"sentence": sentence})


def associated_columns(
    slides: SlideCollection, columns: Mapping[str, Groups], seed: int
) -> Iterator[Together]:
    """Yield the pairs of columns in which the one with more values largely predicts the other."""
    for finer, coarser in combinations(sorted(columns, key=lambda c: -len(columns[c].values)), 2):
        given = columns[finer]
        target = columns[coarser]
        both = {s: value for s, value in target.of_slide.items() if s in given.of_slide}
        found = _probe(slides, _indicators(given, slides.names), Groups(target.values, both), seed)
        if found.is_above_chance and found.skill >= NOTABLE_SKILL:
            counts = _patients_by_values(slides, given, both)
            shown = f"{_accuracy_text(found)}.{_one_sided(finer, counts)}"
            caution = CautionKind.COLUMNS_GO_TOGETHER(finer=finer, coarser=coarser, figures=shown)
            figures = found.model_dump(exclude={"sentence"})
            yield Together(
                **figures, sentence=caution.text, columns=(finer, coarser), counts=counts
            )


def _indicators(groups: Groups, slides: Sequence[str]) -> csr_array:
    """A one-hot row for each slide. It is sparse, since a large cohort may have many sites."""
    places = groups.numbered(slides)
    rows = np.flatnonzero(places >= 0)
    ones = np.ones(len(rows), np.float32)
    return csr_array((ones, (rows, places[rows])), shape=(len(slides), len(groups.values)))


def _probe(
    slides: SlideCollection, vectors: NDArray | csr_array, groups: Groups, seed: int
) -> Predictable:
    """Cross-validate a logistic regression from `vectors` to a column, with folds by patient.

    Each of the column's values has the same weight, and so has each patient within a value.
    """
    from statsmodels.stats.proportion import proportion_confint

    cells = np.array([groups.of_slide.get(slide, "") for slide in slides.names])
    sizes = Counter(value for value, _ in set(zip(cells, slides.patients, strict=True)))
    values = [value for value in groups.values if sizes[value] >= FEWEST_PATIENTS]
    if len(values) < 2:
        return Predictable()
    is_used = np.isin(cells, values)
    cells = cells[is_used]
    patients = slides.patients[is_used]
    pairs = list(zip(cells, patients, strict=True))
    repeats = Counter(pairs)
    weights = np.array([1 / (repeats[value, patient] * sizes[value]) for value, patient in pairs])
    weights /= len(values)
    _, classes = np.unique(cells, return_inverse=True)
    fold_of = assign_folds(patients.tolist(), classes.tolist(), FOLDS, seed)
    predicted = _cross_validate(vectors[is_used], classes, weights, fold_of)
    if predicted is None:
        return Predictable()
    accuracy = min(1.0, float(weights @ (predicted == classes)))
    # The mean of the values' recalls varies no more than a proportion among `size` patients.
    size = min(len(set(patients)), len(values) ** 2 / sum(1 / sizes[value] for value in values))
    low, high = np.nan_to_num(proportion_confint(accuracy * size, size, method="beta")).tolist()
    return Predictable(
        balanced_accuracy=round(accuracy, 4),
        chance=1 / len(values),
        interval=(round(low, 4), round(high, 4)),
        values=tuple(values),
        patients=len(set(patients)),
    )


def _cross_validate(
    vectors: NDArray | csr_array, classes: NDArray, weights: NDArray, fold_of: NDArray
) -> NDArray | None:
    """Return out-of-fold predictions, or None if some fold has only one class to train on."""
    from sklearn.linear_model import LogisticRegression

    predicted = classes.copy()
    for fold in np.unique(fold_of):
        is_training = fold_of != fold
        training_classes = classes[is_training]
        if len(set(training_classes)) < 2:
            return None
        # Balance the classes in each fold, or the class that it holds out most would lose ties.
        class_weights = np.bincount(training_classes, weights[is_training])
        balanced = weights[is_training] / class_weights[training_classes]
        model = LogisticRegression(max_iter=1000, tol=1e-3)
        model.fit(vectors[is_training], training_classes, balanced / balanced.mean())
        predicted[~is_training] = model.predict(vectors[~is_training])
    return predicted


def _accuracy_text(found: Predictable) -> str:
    return (
        f"a balanced accuracy of {found.balanced_accuracy:.0%}, where chance is {found.chance:.0%}"
    )


def _patients_by_values(
    slides: SlideCollection, given: Groups, target: Mapping[str, str]
) -> dict[str, dict[str, int]]:
    """For each value of one column, from the commonest, its patients by the other column."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    cases = {(given.of_slide[s], target[s], slides.patient(s)) for s in slides.names if s in target}
    for first, second, _ in sorted(cases):
        counts[first][second] += 1
    return {
        value: dict(counts[value]) for value in sorted(counts, key=lambda v: -counts[v].total())
    }


def _one_sided(finer: str, counts: Mapping[str, Mapping[str, int]]) -> str:
    """Return a sentence on the values that occur with only one value of the other column."""
    pure = [
        f"{value} is all {next(iter(row))}"
        for value, row in counts.items()
        if len(row) == 1 and sum(row.values()) >= FEWEST_PATIENTS
    ]
    more = f", and {len(pure) - 3:,} more are as one-sided" if len(pure) > 3 else ""
    return f" In '{finer}', {listing(pure[:3])}{more}." if pure else ""
