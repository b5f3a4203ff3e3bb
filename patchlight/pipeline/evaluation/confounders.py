"""Results by subgroup, and what predicts the label without the tissue: site, fold and ink."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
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


class Grouping(NamedTuple):
    """A column's subgroups in their order, and each slide's."""

    names: list[str]
    of_slide: dict[str, str]


def subgroups_of(labels: Labels) -> dict[str, Grouping]:
    """For each column of --by. Many different numbers make quartiles."""
    groupings = {}
    for column, reading in labels.subgroups(labels.rows).items():
        values = reading.of_slide
        name_of = quartiles(list(values.values())) or {value: value for value in values.values()}
        ordered = sorted(name_of, key=lambda value: (number(str(value)) or 0, name_of[value]))
        if len(names := dict.fromkeys(map(name_of.__getitem__, ordered))) > MOST_SUBGROUPS:
            raise InputError(
                f"--by {column} has {len(names):,} values; the limit is {MOST_SUBGROUPS}. Add a "
                "column that groups them."
            )
        of_slide = {s: name_of.get(values.get(s), NOT_GIVEN) for s in labels.rows}
        groupings[column] = Grouping([*names, NOT_GIVEN], of_slide)
    return groupings


def by_subgroup(task: Task, levels: Levels, grouping: Grouping) -> Subgroups:
    """The metrics of each subgroup: by patient, unless a patient's slides differ."""
    slides = levels["slide"]
    of_slides = [grouping.of_slide[slide] for slide in slides.names]
    of_patient = dict(zip(slides.patients, of_slides, strict=True))
    agree = [of_patient[patient] for patient in slides.patients] == of_slides
    level = main_level(levels) if agree else "slide"
    of_rows = of_slides if level == "slide" else [of_patient[p] for p in levels[level].names]
    rows = {name: np.array(of_rows) == name for name in grouping.names if name in of_rows}
    groups = {name: task.scoring.performance(levels[level].select(rows[name])) for name in rows}
    return Subgroups(level=level, groups={name: groups[name].without("curves") for name in groups})


def quartiles(values: list[Any]) -> dict[Any, str] | None:
    if not values or (numbers := np.array(values)).dtype.kind != "f":
        return None
    quartile = np.searchsorted(np.quantile(numbers, [0.25, 0.5, 0.75]), numbers)
    spans = {
        k: "{:g} to {:g}".format(*np.sort(numbers[quartile == k])[[0, -1]]) for k in set(quartile)
    }
    return {value: spans[k] for value, k in zip(values, quartile, strict=True)}


SITE_FOLDS, FEWEST_TO_RANK = 5, 10
NOTABLE_GAP = 0.02
PREPARATION = "slide preparation"
# In a TCGA barcode, DX is a diagnostic slide, and TS, MS and BS are cut from the frozen sample.
_PREPARATIONS = {
    "diagnostic": re.compile(r"TCGA-\w\w-\w{4}-\w{3}-\w\w-DX|(?<![a-z])FFPE(?![a-z])", re.I),
    "frozen": re.compile(r"TCGA-\w\w-\w{4}-\w{3}-\w\w-[TMB]S|(?<![a-z])frozen(?![a-z])", re.I),
}


def cohort_rows(
    task: Task, cohort: Cohort, tested: Sequence[tuple[str, list[str]]]
) -> LabelledPredictions:
    """Bags with the folds that test them, under their first slides' names, and not predicted."""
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
    scoring, folds = task.scoring, rows.within
    assert folds is not None
    each = [rows.select(folds == fold) for fold in np.unique(folds)]
    rankable = [
        len(fold.names)
        for fold in each
        if scoring.pairs(fold.targets) and len(set(fold.patients)) >= FEWEST_TO_RANK
    ]
    if len(each) < 2 or 2 * sum(rankable) < len(folds):
        return False
    blind = scoring.main(_usual(task, rows, folds, np.zeros(len(folds))))
    within, pooled = (scoring.main(replace(rows, within=way)) or 0 for way in (folds, None))
    is_uneven = abs((blind or 0) - scoring.chance) > (scoring.notable - scoring.chance) / 4
    return is_uneven and abs(within - pooled) > NOTABLE_GAP


def site_alone(task: Task, rows: LabelledPredictions, sites: NDArray, earlier: Sites) -> Sites:
    """`earlier`, with the measure of predicting what is usual at a site among other patients."""
    scoring, strata = task.scoring, task.scoring.strata(rows.targets).tolist()
    folds = assign_folds(
        rows.patients.tolist(), strata, min(SITE_FOLDS, len(set(rows.patients))), 0
    )
    usual, blank = (
        _usual(task, rows, folds, sites),
        Sites(column=earlier.column, measure=earlier.measure),
    )
    found = earlier.having(alone=scoring.main(usual))
    targets = {
        name: earlier.targets.get(name, blank).having(alone=of_target.main(part))
        for name, (of_target, part) in scoring.by_target(usual).items()
    }
    return found.having(targets=targets) if targets else found


def preparations(slides: Iterable[str]) -> dict[str, str | None]:
    """Whether each slide is frozen or diagnostic by its name, if the names show both kinds."""
    kinds: dict[str, str | None] = {}
    for slide in slides:
        matching = (kind for kind, pattern in _PREPARATIONS.items() if pattern.search(slide))
        kinds[slide] = next(matching, None)
    return kinds if set(kinds.values()) >= set(_PREPARATIONS) else {}


def groups_of(levels: Levels, of_slide: Mapping[str, str | None]) -> NDArray[np.str_]:
    """The group of each row at the main level. A patient may be of several, which is one more."""
    slides, level = levels["slide"], main_level(levels)
    rows = slides.patients if level == "patient" else slides.names
    of_row = defaultdict(set)
    for row, slide in zip(rows, slides.names, strict=True):
        of_row[row].add(of_slide.get(slide) or NOT_GIVEN)
    return np.array([" and ".join(sorted(of_row[row])) for row in levels[level].names])


def by_group(
    task: Task, rows: LabelledPredictions, groups: NDArray, labels: list[str | None], about: Sites
) -> Sites:
    """`about`, with the model's figures in each group, within groups, and of the group alone."""
    scoring, per_group = task.scoring, {}
    for group in np.unique(groups):
        counts = Counter(filter(None, np.array(labels)[groups == group].tolist()))
        of_group = scoring.estimates(rows.select(groups == group))
        per_group[str(group)] = of_group.having(labels=dict(counts))
    found = site_alone(task, rows, groups, about).having(per_site=per_group)
    targets = {}
    for name, (of_target, part) in scoring.by_target(replace(rows, within=groups)).items():
        targets[name] = _with_within(found.targets[name], of_target, part)
    found = _with_within(found, scoring, replace(rows, within=groups))
    return found.having(targets=targets) if targets else found


def _with_within(sites: Sites, scoring: Scoring, rows: LabelledPredictions) -> Sites:
    """A group that predicts the label only weakly still counts, if the model leans on it."""
    within = scoring.estimates(rows)
    overall = scoring.main(replace(rows, within=None)) or 0
    fall = overall - (within.measures[sites.measure] or 0)
    alone, halfway = sites.alone or 0, (scoring.chance + scoring.notable) / 2
    predicts_label = alone >= scoring.notable or (alone >= halfway and fall >= NOTABLE_FALL)
    return sites.having(within=within, predicts_label=bool(predicts_label))


def site_cautions(
    task: Task, cohort: Cohort, site: str | None, settings: Settings
) -> list[Caution]:
    """What the label table alone says of the sites, before any slide is encoded."""
    if not site or settings.folds_by_site:
        return []
    rows = cohort_rows(task, cohort, [("", bag) for bag in cohort.bags(cohort.rows)])
    sites = np.array([cohort.rows[slide].site or NOT_GIVEN for slide in rows.names])
    blank = Sites(column=site, measure=task.scoring.main_measure())
    return list(confounder_cautions(task.scoring, "site", site_alone(task, rows, sites, blank)))


def _usual(
    task: Task, rows: LabelledPredictions, folds: NDArray, groups: NDArray
) -> LabelledPredictions:
    """The rows, each predicted to be as is usual in its group in the other folds."""

    @cache
    def predicted(fold: object, group: object) -> BagPrediction:
        others = folds != fold
        usual = task.scoring.prior(
            rows.targets[others & (groups == group)],
            rows.targets[others] if others.any() else rows.targets,
        )
        return task.predict(usual, Calibration())

    return replace(
        rows, predictions=np.fromiter(map(predicted, folds, groups), object), within=None
    )


def ink_auroc(cohort: Cohort, outcomes: Mapping[str, Outcome]) -> float | None:
    """How well the area of ink alone tells any one stratum. Pens tend to circle what was found."""
    areas = np.array([outcomes[slide].ink_mm2 or 0 for slide in cohort.rows])
    if not areas.any():
        return None
    strata = np.array([cohort.stratum_of[slide] for slide in cohort.rows])
    return max(binary_auroc(strata == name, areas) for name in cohort.strata)
