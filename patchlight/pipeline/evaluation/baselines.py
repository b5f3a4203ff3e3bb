"""What simple means achieve on the same folds, and what else predicts the label."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import Split, splits_by_group, splits_by_site
from patchlight.errors import InputError
from patchlight.pipeline.cautions import site_cautions
from patchlight.pipeline.evaluation.subgroups import NOT_GIVEN
from patchlight.store.model_info import Calibration
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import BagPrediction
from patchlight.store.settings import Settings
from patchlight.tasks.base import LabelledPredictions, Task
from patchlight.tasks.class_metrics import binary_auroc
from patchlight.tasks.intervals import json_number

if TYPE_CHECKING:
    from patchlight.features.bag_store import BagStore


@dataclass(frozen=True)
class Baselines:
    """Other predictions for the patients or slides of `result`, which is the model's own."""

    task: Task
    bags: "BagStore"
    cohort: Cohort
    result: LabelledPredictions
    level: str

    def mean_pooling(self, splits: list[Split]) -> LabelledPredictions:
        """A linear model on each bag's mean feature."""
        made: dict[str, BagPrediction] = {}
        for split in (split for split in splits if split.test):
            trained, tested = (
                self.cohort.bags(split.training + split.validation),
                self._units(split.test),
            )
            means, targets = self.bags.means(trained), _targets(self.task, self.cohort, trained)
            model = self.task.baseline(means, targets)
            calibration = self.task.baseline_calibration(model.outputs(means), targets)
            outputs = model.outputs(self.bags.means(tested.values()))
            made |= zip(
                tested, (self.task.predict(own, calibration) for own in outputs), strict=True
            )
        return replace(
            self.result, predictions=np.fromiter(map(made.get, self.result.names), object)
        )

    def sites(self, settings: Settings) -> dict[str, Any]:
        """Results by site, and how far the site alone would explain them."""
        units, key = self._units(self.cohort.rows), self.task.main_measure()
        slides = [units[name][0] for name in self.result.names]
        sites = np.array([_site(self.cohort, slide) for slide in slides])
        mixed = splits_by_group(self.cohort, lambda row: row.patient, settings.folds, settings.seed)
        figures = {
            "column": settings.site,
            "folds_keep_sites_whole": settings.folds_by_site,
            f"site_alone_{key}": site_alone(self.task, self.cohort, settings),
            f"linear_{key}_sites_mixed": self._measure(mixed),
            f"linear_{key}_sites_apart": None,
            "per_site": {str(s): self._of_site(sites == s, slides) for s in np.unique(sites)},
        }
        try:
            apart = splits_by_site(self.cohort, settings.folds, settings.seed)
        except InputError as error:
            return figures | {"why_not_apart": str(error)}
        return figures | {f"linear_{key}_sites_apart": self._measure(apart)}

    def _of_site(self, chosen: NDArray[np.bool_], slides: list[str]) -> dict[str, Any]:
        measures = self.task.measure(self.result.select(chosen))
        return {
            "n": int(chosen.sum()),
            "labels": dict(Counter(self.cohort.stratum_of[s] for s in np.array(slides)[chosen])),
            **{name: json_number(value) for name, value in measures.items()},
        }

    def _units(self, slides: Collection[str]) -> dict[str, list[str]]:
        if self.level == "slide":
            return {slide: [slide] for slide in slides}
        return {self.cohort.rows[own[0]].patient: own for own in self.cohort.patients(slides)}

    def _measure(self, splits: list[Split]) -> float | None:
        return json_number(self.task.measure(self.mean_pooling(splits))[self.task.main_measure()])


def site_alone(task: Task, cohort: Cohort, settings: Settings) -> float | None:
    """The main measure of predicting, for each bag, what is usual at its site in other folds."""
    bags, made = [], []
    for split in splits_by_group(cohort, lambda row: row.patient, settings.folds, settings.seed):
        by_site, trained = defaultdict(list), cohort.bags(split.training)
        for bag in trained:
            by_site[_site(cohort, bag[0])].append(bag)
        everywhere = _targets(task, cohort, trained)
        for bag in cohort.bags(split.test):
            outputs = task.prior(_targets(task, cohort, by_site[_site(cohort, bag[0])]), everywhere)
            bags.append(bag)
            made.append(task.predict(outputs, Calibration()))
    names = np.array([bag[0] for bag in bags])
    labelled = LabelledPredictions(
        names, names, _targets(task, cohort, bags), np.fromiter(made, object)
    )
    return json_number(task.measure(labelled)[task.main_measure()])


def _targets(task: Task, cohort: Cohort, bags: list[list[str]]) -> NDArray:
    return task.targets(cohort.labels(bags))


def _site(cohort: Cohort, slide: str) -> str:
    return cohort.rows[slide].site or NOT_GIVEN


def ink_auroc(cohort: Cohort, outcomes: Mapping[str, Outcome]) -> float | None:
    """How well the area of ink alone tells any one stratum. Pens tend to circle what was found."""
    areas = np.array([outcomes[slide].ink_mm2 or 0 for slide in cohort.rows])
    if not areas.any():
        return None
    strata = np.array([cohort.stratum_of[slide] for slide in cohort.rows])
    return max(binary_auroc(strata == name, areas) for name in cohort.strata)


def site_warnings(task: Task, cohort: Cohort, settings: Settings) -> list[str]:
    """What the label table alone says of the sites, before any slide is encoded."""
    if not settings.site:
        return []
    alone = {f"site_alone_{task.main_measure()}": site_alone(task, cohort, settings)}
    return list(site_cautions(task, {"column": settings.site, **alone}))
