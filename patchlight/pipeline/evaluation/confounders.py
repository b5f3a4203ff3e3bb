"""Results by subgroup, and what predicts the label without the tissue: site, fold and ink."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from patchlight.cautions import Caution
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.vocabulary import number
from patchlight.errors import InputError
from patchlight.folds import assign_folds
from patchlight.pipeline.evaluation.labelled import Levels, main_level
from patchlight.report.cautions import NOTABLE_FALL, confounder_cautions
from patchlight.settings import Settings
from patchlight.stats.classes import binary_auroc
from patchlight.store.metrics import Sites, Subgroups
from patchlight.store.model_info import Calibration
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import Task
from patchlight.tasks.scoring import LabelledPredictions, Scoring

NOT_GIVEN = "(not given)"
MOST_SUBGROUPS = 100
SITE_FOLDS = 5
# A fold's own ranking counts only if it has so many patients.
FEWEST_TO_RANK = 10
# From this gap between ranking within folds and across them, pooling changes the result.
NOTABLE_GAP = 0.02
PREPARATION = "slide preparation"
# In a TCGA barcode, DX is a diagnostic slide, and TS, MS and BS are cut from the frozen sample.
_PREPARATIONS = {
    "diagnostic": re.compile(r"TCGA-\w\w-\w{4}-\w{3}-\w\w-DX|(?<![a-z])FFPE(?![a-z])", re.I),
    "frozen": re.compile(r"TCGA-\w\w-\w{4}-\w{3}-\w\w-[TMB]S|(?<![a-z])frozen(?![a-z])", re.I),
}


class Grouping(NamedTuple):
    """A column's subgroups in their order, and each slide's."""

    names: list[str]
    of_slide: dict[str, str]


def subgroups_of(labels: Labels) -> dict[str, Grouping]:
    """The subgroups of each column of --by. A numeric column is cut into quartiles."""
    return {
        column: _grouping(column, reading.of_slide, labels.rows)
        for column, reading in labels.subgroups(labels.rows).items()
    }


def _grouping(column: str, value_of: Mapping[str, Any], slides: Iterable[str]) -> Grouping:
    name_of = quartiles(list(value_of.values()))
    if name_of is None:
        name_of = {value: value for value in value_of.values()}
    ordered = sorted(name_of, key=lambda value: (number(str(value)) or 0, name_of[value]))
    names = list(dict.fromkeys(name_of[value] for value in ordered))
    if len(names) > MOST_SUBGROUPS:
        raise InputError(
            f"--by {column} has {len(names):,} values; the limit is {MOST_SUBGROUPS}. Add a "
            "column that groups them."
        )
    of_slide = {slide: name_of.get(value_of.get(slide), NOT_GIVEN) for slide in slides}
    return Grouping([*names, NOT_GIVEN], of_slide)


def by_subgroup(task: Task, levels: Levels, grouping: Grouping) -> Subgroups:
    """The metrics of each subgroup: by patient, unless a patient's slides differ."""
    slides = levels["slide"]
    of_slides = [grouping.of_slide[slide] for slide in slides.names]
    of_patient = dict(zip(slides.patients, of_slides, strict=True))
    agree = [of_patient[patient] for patient in slides.patients] == of_slides
    level = main_level(levels) if agree else "slide"
    of_rows = of_slides if level == "slide" else [of_patient[p] for p in levels[level].names]
    groups = {}
    for name in grouping.names:
        if name in of_rows:
            rows = levels[level].select(np.array(of_rows) == name)
            groups[name] = task.scoring.performance(rows).without("curves")
    return Subgroups(level=level, groups=groups)


def quartiles(values: list[Any]) -> dict[Any, str] | None:
    """Each value's quartile, named by its range, or None if the values are not numbers."""
    numbers = np.array(values)
    if not values or numbers.dtype.kind != "f":
        return None
    quartile_of = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
    names = {}
    for quartile in set(quartile_of):
        members = numbers[quartile_of == quartile]
        names[quartile] = f"{members.min():g} to {members.max():g}"
    return {value: names[quartile] for value, quartile in zip(values, quartile_of, strict=True)}


def cohort_rows(
    task: Task, cohort: Cohort, tested: Sequence[tuple[str, list[str]]]
) -> LabelledPredictions:
    """Rows with no predictions yet, for pairs of a fold and a bag that it tests.

    Each row has the name of its bag's first slide.
    """
    folds, bags = zip(*tested, strict=True)
    return LabelledPredictions(
        names=np.array([bag[0] for bag in bags]),
        patients=np.array([cohort.rows[bag[0]].patient for bag in bags]),
        targets=task.targets(cohort.labels(bags)),
        predictions=np.empty(len(bags), object),
        within=np.array(folds),
    )


def pooling_misleads(task: Task, rows: LabelledPredictions) -> bool:
    """Whether the folds' outcomes differ, and ranking across the folds changes the result.

    A model that knows nothing predicts what is usual in the other folds, which is then low where
    the truth is high.
    """
    scoring = task.scoring
    folds = rows.within
    assert folds is not None
    rankable_rows = 0
    for name in np.unique(folds):
        fold = rows.select(folds == name)
        if scoring.pairs(fold.targets) and len(set(fold.patients)) >= FEWEST_TO_RANK:
            rankable_rows += len(fold.names)
    if len(set(folds)) < 2 or 2 * rankable_rows < len(folds):
        return False
    one_group = np.zeros(len(folds))
    uninformed = scoring.main(_predicted_by_group(task, rows, folds, one_group)) or 0
    is_uneven = abs(uninformed - scoring.chance) > (scoring.notable - scoring.chance) / 4
    within = scoring.main(rows) or 0
    pooled = scoring.main(replace(rows, within=None)) or 0
    return is_uneven and abs(within - pooled) > NOTABLE_GAP


def site_alone(task: Task, rows: LabelledPredictions, sites: NDArray, earlier: Sites) -> Sites:
    """`earlier`, with the main measure of predicting each row from its site's other patients."""
    scoring = task.scoring
    strata = scoring.strata(rows.targets).tolist()
    fold_count = min(SITE_FOLDS, len(set(rows.patients)))
    folds = assign_folds(rows.patients.tolist(), strata, fold_count, 0)
    predicted = _predicted_by_group(task, rows, folds, sites)
    found = earlier.having(alone=scoring.main(predicted))
    blank = Sites(column=earlier.column, measure=earlier.measure)
    targets = {}
    for name, target in scoring.by_target(predicted).items():
        alone = target.scoring.main(target.rows)
        targets[name] = earlier.targets.get(name, blank).having(alone=alone)
    return found.having(targets=targets) if targets else found


def preparations(barcodes: Mapping[str, str]) -> dict[str, str | None]:
    """Whether each slide is frozen or diagnostic by its barcode, if the barcodes show both."""
    kinds: dict[str, str | None] = {}
    for slide, barcode in barcodes.items():
        matching = (kind for kind, pattern in _PREPARATIONS.items() if pattern.search(barcode))
        kinds[slide] = next(matching, None)
    return kinds if set(kinds.values()) >= set(_PREPARATIONS) else {}


def groups_of(levels: Levels, of_slide: Mapping[str, str | None]) -> NDArray[np.str_]:
    """The group of each row at the main level. A patient in groups A and B is in 'A and B'."""
    slides = levels["slide"]
    level = main_level(levels)
    rows = slides.patients if level == "patient" else slides.names
    of_row = defaultdict(set)
    for row, slide in zip(rows, slides.names, strict=True):
        of_row[row].add(of_slide.get(slide) or NOT_GIVEN)
    return np.array([" and ".join(sorted(of_row[row])) for row in levels[level].names])


def by_group(
    task: Task, rows: LabelledPredictions, groups: NDArray, labels: list[str | None], about: Sites
) -> Sites:
    """`about`, with the model's figures in each group, within groups, and of the group alone."""
    scoring = task.scoring
    per_group = {}
    for group in np.unique(groups):
        is_member = groups == group
        counts = Counter(label for label in compress(labels, is_member) if label)
        performance = scoring.estimates(rows.select(is_member))
        per_group[str(group)] = performance.having(labels=dict(counts))
    found = site_alone(task, rows, groups, about).having(per_site=per_group)
    within_groups = replace(rows, within=groups)
    targets = {
        name: _with_within(found.targets[name], target.scoring, target.rows)
        for name, target in scoring.by_target(within_groups).items()
    }
    found = _with_within(found, scoring, within_groups)
    return found.having(targets=targets) if targets else found


def _with_within(sites: Sites, scoring: Scoring, rows: LabelledPredictions) -> Sites:
    """`sites`, with the measures within groups, and whether the group predicts the label.

    A group that predicts the label only weakly still counts, if the model relies on it.
    """
    within = scoring.estimates(rows)
    overall = scoring.main(replace(rows, within=None)) or 0
    fall = overall - (within.measures[sites.measure] or 0)
    alone = sites.alone or 0
    halfway = (scoring.chance + scoring.notable) / 2
    predicts_label = alone >= scoring.notable or (alone >= halfway and fall >= NOTABLE_FALL)
    return sites.having(within=within, predicts_label=bool(predicts_label))


def site_cautions(
    task: Task, cohort: Cohort, site: str | None, settings: Settings
) -> list[Caution]:
    """The cautions about sites that need only the label table, before any slide is encoded."""
    if not site or settings.folds_by_site:
        return []
    rows = cohort_rows(task, cohort, [("", bag) for bag in cohort.bags(cohort.rows)])
    sites = np.array([cohort.rows[slide].site or NOT_GIVEN for slide in rows.names])
    blank = Sites(column=site, measure=task.scoring.main_measure())
    return list(confounder_cautions(task.scoring, "site", site_alone(task, rows, sites, blank)))


def _predicted_by_group(
    task: Task, rows: LabelledPredictions, folds: NDArray, groups: NDArray
) -> LabelledPredictions:
    """The rows, each predicted to be as is usual in its group in the other folds."""

    @cache
    def predicted(fold: object, group: object) -> BagPrediction:
        others = folds != fold
        of_group = rows.targets[others & (groups == group)]
        everywhere = rows.targets[others] if others.any() else rows.targets
        return task.predict(task.scoring.prior(of_group, everywhere), Calibration())

    predictions = [predicted(fold, group) for fold, group in zip(folds, groups, strict=True)]
    return replace(rows, predictions=np.fromiter(predictions, object), within=None)


def ink_auroc(cohort: Cohort, outcomes: Mapping[str, Outcome]) -> float | None:
    """The best AUROC of the area of ink alone for any stratum. Pens tend to circle findings."""
    areas = np.array([outcomes[slide].ink_mm2 or 0 for slide in cohort.rows])
    if not areas.any():
        return None
    strata = np.array([cohort.stratum_of[slide] for slide in cohort.rows])
    return max(binary_auroc(strata == name, areas) for name in cohort.strata)
