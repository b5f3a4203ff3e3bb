"""What predicts the label with no look at the tissue: the site, and pen ink."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import splits_by_group
from patchlight.pipeline.cautions import site_cautions
from patchlight.pipeline.evaluation.subgroups import NOT_GIVEN
from patchlight.store.metrics import Sites
from patchlight.store.model_info import Calibration
from patchlight.store.outcomes import Outcome
from patchlight.store.settings import Settings
from patchlight.tasks.base import Task
from patchlight.tasks.class_metrics import binary_auroc
from patchlight.tasks.scoring import LabelledPredictions


def site_of(cohort: Cohort, slide: str) -> str:
    return cohort.rows[slide].site or NOT_GIVEN


def site_alone(task: Task, cohort: Cohort, settings: Settings) -> Sites:
    """The main measure of predicting, for each bag, what is usual at its site in other folds."""
    bags, predictions, key = [], [], task.scoring.main_measure()
    for split in splits_by_group(cohort, lambda row: row.patient, settings.folds, settings.seed):
        by_site, trained = defaultdict(list), cohort.bags(split.training)
        for bag, label in zip(trained, cohort.labels(trained), strict=True):
            by_site[site_of(cohort, bag[0])].append(label)
        everywhere = task.targets(cohort.labels(trained))
        for bag in cohort.bags(split.test):
            outputs = task.scoring.prior(task.targets(by_site[site_of(cohort, bag[0])]), everywhere)
            bags.append(bag)
            predictions.append(task.predict(outputs, Calibration()))
    names, targets = np.array([bag[0] for bag in bags]), task.targets(cohort.labels(bags))
    labelled = LabelledPredictions(names, names, targets, np.fromiter(predictions, object))
    return Sites(column=str(settings.site), measure=key, alone=task.scoring.measure(labelled)[key])


def site_warnings(task: Task, cohort: Cohort, settings: Settings) -> list[str]:
    """What the label table alone says of the sites, before any slide is encoded."""
    if not settings.site:
        return []
    return list(site_cautions(task.scoring, site_alone(task, cohort, settings)))


def ink_auroc(cohort: Cohort, outcomes: Mapping[str, Outcome]) -> float | None:
    """How well the area of ink alone tells any one stratum. Pens tend to circle what was found."""
    areas = np.array([outcomes[slide].ink_mm2 or 0 for slide in cohort.rows])
    if not areas.any():
        return None
    strata = np.array([cohort.stratum_of[slide] for slide in cohort.rows])
    return max(binary_auroc(strata == name, areas) for name in cohort.strata)
