"""The figures that need a table's further columns. None of them needs a model or any training."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.pipeline.evaluation.adjustment import adjusted
from patchlight.pipeline.evaluation.characteristics import characteristics
from patchlight.pipeline.evaluation.confounders import site_alone
from patchlight.pipeline.evaluation.labelled import labelled_levels, main_rows
from patchlight.pipeline.evaluation.subgroups import NOT_GIVEN, by_subgroup, subgroups_of
from patchlight.store.metrics import Metrics, Sites
from patchlight.store.model_info import IMAGE
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task
from patchlight.tasks.operating_point import at_prevalence
from patchlight.tasks.scoring import LabelledPredictions


def with_table(
    metrics: Metrics,
    task: Task,
    predictions: Collection[SlidePrediction],
    labels: Labels,
    settings: Settings,
) -> Metrics:
    """The metrics with what --by, --site, --prevalence and the model's covariates add to them."""
    levels, by_slide = labelled_levels(task, predictions), {p.slide: p for p in predictions}
    labelled, slides = main_rows(levels)
    cells = _cells(labels, [by_slide[slide] for slide in slides])
    groups = [task.display.group(str(by_slide[slide].label)) for slide in slides]
    metrics = metrics.without("subgroups", "adjusted", "at_prevalence").having(
        endpoint=", ".join(labels.columns.of_label),
        characteristics=characteristics(metrics.main_level, cells, groups),
    )
    if groupings := subgroups_of(labels):
        metrics = metrics.having(
            subgroups={c: by_subgroup(task, levels, g) for c, g in groupings.items()}
        )
    sites = None
    if settings.site:
        sites = np.array([labels.rows[slide].site or NOT_GIVEN for slide in slides])
        earlier = metrics.sites or Sites(column=settings.site, measure=task.scoring.main_measure())
        metrics = metrics.having(sites=_by_site(task, labelled, sites, groups, earlier))
        cells = [{c: v for c, v in row.items() if key(c) != key(settings.site)} for row in cells]
    if found := adjusted(task.scoring, labelled.of_model(IMAGE) or labelled, cells, sites):
        metrics = metrics.having(adjusted=found)
    if settings.prevalence:
        tests = metrics.main.targets or {str(task.positive): metrics.main}
        each = {name: at_prevalence(test, settings.prevalence) for name, test in tests.items()}
        metrics = metrics.having(at_prevalence={name: at for name, at in each.items() if at})
    return metrics


def _cells(labels: Labels, predictions: list[SlidePrediction]) -> list[Covariates]:
    """Each one's covariates, as the model took them, and its further columns of --by."""
    taken = set(map(key, predictions[0].covariates))
    by = {c: r.of_slide for c, r in labels.subgroups(labels.rows).items() if key(c) not in taken}
    return [p.covariates | {column: by[column].get(p.slide) for column in by} for p in predictions]


def _by_site(
    task: Task,
    labelled: LabelledPredictions,
    sites: NDArray,
    groups: list[str | None],
    earlier: Sites,
) -> Sites:
    per_site = {
        str(site): task.scoring.estimates(labelled.select(sites == site)).having(
            labels=dict(Counter(filter(None, np.array(groups)[sites == site].tolist())))
        )
        for site in np.unique(sites)
    }
    within = task.scoring.estimates(replace(labelled, within=sites))
    return site_alone(task, labelled, sites, earlier).having(per_site=per_site, within=within)
