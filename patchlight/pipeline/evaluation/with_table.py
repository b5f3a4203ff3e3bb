"""The figures that need a table's further columns. None of them needs a model or any training."""

from collections.abc import Collection

from patchlight.cohort.labels import Labels
from patchlight.cohort.tables import key
from patchlight.pipeline.evaluation.adjustment import adjusted
from patchlight.pipeline.evaluation.characteristics import characteristics
from patchlight.pipeline.evaluation.confounders import (
    PREPARATION,
    by_group,
    groups_of,
    preparations,
)
from patchlight.pipeline.evaluation.labelled import labelled_levels, main_rows
from patchlight.pipeline.evaluation.subgroups import by_subgroup, subgroups_of
from patchlight.store.metrics import Metrics, Sites
from patchlight.store.model_info import IMAGE
from patchlight.store.predictions import Covariates, SlidePrediction
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task
from patchlight.tasks.operating_point import at_prevalence


def with_table(
    metrics: Metrics,
    task: Task,
    predictions: Collection[SlidePrediction],
    labels: Labels,
    settings: Settings,
) -> Metrics:
    """The metrics with what --by, the sites, --prevalence and the covariates add to them."""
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
    if labels.site:
        sites = groups_of(levels, {slide: row.site for slide, row in labels.rows.items()})
        earlier = metrics.sites or Sites(column=labels.site, measure=task.scoring.main_measure())
        metrics = metrics.having(sites=by_group(task, labelled, sites, groups, earlier))
        cells = [{c: v for c, v in row.items() if key(c) != key(labels.site)} for row in cells]
    else:
        metrics = metrics.without("sites")
    if preparation := preparations(levels["slide"].names):
        about = Sites(column=PREPARATION, measure=task.scoring.main_measure())
        kinds = groups_of(levels, preparation)
        metrics = metrics.having(preparation=by_group(task, labelled, kinds, groups, about))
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
