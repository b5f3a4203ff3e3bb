"""What simple means achieve on the same folds, and what else predicts the label."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.splits import Split, splits_by_group, splits_by_site
from patchlight.errors import InputError
from patchlight.features.bag_store import BagStore
from patchlight.store.model_info import Calibration
from patchlight.store.outcomes import Outcome
from patchlight.store.settings import Settings
from patchlight.tasks.base import BASELINE_INVERSE_PENALTY, LabelledPredictions, Task
from patchlight.tasks.class_metrics import binary_auroc
from patchlight.tasks.intervals import json_number


@dataclass(frozen=True)
class Baselines:
    """Other predictions for the patients or slides of `result`, which is the model's own."""

    task: Task
    bags: BagStore
    cohort: Cohort
    result: LabelledPredictions
    level: str

    def mean_pooling(self, splits: list[Split]) -> LabelledPredictions:
        """A linear model on each bag's mean feature."""
        outputs: dict[str, NDArray] = {}
        for split in (split for split in splits if split.test):
            trained = self.cohort.bags(split.training + split.validation)
            means, tested = self.bags.means(trained), self._units(split.test)
            model = self.task.baseline(means, self._targets(trained), BASELINE_INVERSE_PENALTY)
            outputs |= zip(tested, model.outputs(self.bags.means(tested.values())), strict=True)
        return self._predicted(outputs)

    def sites(self, settings: Settings) -> dict[str, Any]:
        """Results by site, and how far the site alone would explain them."""
        units, key = self._units(self.cohort.rows), self.task.main_measure()
        slides = [units[name][0] for name in self.result.names]
        sites = np.array([self._site(slide) for slide in slides])
        mixed = splits_by_group(self.cohort, lambda row: row.patient, settings.folds, settings.seed)
        figures = {
            "column": settings.site,
            "folds_keep_sites_whole": settings.folds_by_site,
            f"site_alone_{key}": self._measure(self._site_alone(mixed)),
            f"linear_{key}_sites_mixed": self._measure(self.mean_pooling(mixed)),
            f"linear_{key}_sites_apart": None,
            "per_site": {str(s): self._of_site(sites == s, slides) for s in np.unique(sites)},
        }
        try:
            apart = splits_by_site(self.cohort, settings.folds, settings.seed)
        except InputError as error:
            return figures | {"why_not_apart": str(error)}
        return figures | {f"linear_{key}_sites_apart": self._measure(self.mean_pooling(apart))}

    def _site_alone(self, splits: list[Split]) -> LabelledPredictions:
        """What is usual at each site in the training part, as a prediction."""
        outputs = {}
        for split in splits:
            by_site = defaultdict(list)
            for bag in self.cohort.bags(split.training):
                by_site[self._site(bag[0])].append(bag)
            for name, slides in self._units(split.test).items():
                outputs[name] = self.task.prior(self._targets(by_site[self._site(slides[0])]))
        return self._predicted(outputs)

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

    def _predicted(self, outputs: Mapping[str, NDArray]) -> LabelledPredictions:
        made = (self.task.predict(outputs[name], Calibration()) for name in self.result.names)
        return replace(self.result, predictions=np.fromiter(made, object))

    def _targets(self, bags: list[list[str]]) -> NDArray:
        return self.task.targets(self.cohort.labels(bags))

    def _site(self, slide: str) -> str:
        return self.cohort.rows[slide].site or "(not given)"

    def _measure(self, labelled: LabelledPredictions) -> float | None:
        return json_number(self.task.measure(labelled)[self.task.main_measure()])


def ink_auroc(cohort: Cohort, outcomes: Mapping[str, Outcome]) -> float | None:
    """How well the area of ink alone tells any one stratum. Pens tend to circle what was found."""
    areas = np.array([outcomes[slide].ink_mm2 or 0 for slide in cohort.rows])
    if not areas.any():
        return None
    strata = np.array([cohort.stratum_of[slide] for slide in cohort.rows])
    return max(binary_auroc(strata == name, areas) for name in cohort.strata)
