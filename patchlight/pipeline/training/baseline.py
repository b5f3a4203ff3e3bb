"""What simple means achieve on the same folds, and what else predicts the label."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.models.mean_pooling import MeanPooling
from patchlight.pipeline.extraction.outcomes import Outcome
from patchlight.pipeline.features.bag_store import BagStore
from patchlight.pipeline.results.metrics import (
    Scored,
    auroc,
    binary_auroc,
    json_number,
    point_figures,
)
from patchlight.pipeline.results.predictions import softmax
from patchlight.pipeline.settings import Settings
from patchlight.pipeline.training.cohort import Cohort
from patchlight.pipeline.training.splits import Split, splits_by_group, splits_by_site


@dataclass(frozen=True)
class Baselines:
    """`scored` is the model's own result, whose patients or slides are scored again here."""

    store: BagStore
    cohort: Cohort
    scored: Scored
    level: str

    def mean_pooling(self, splits: list[Split]) -> Scored:
        """Logistic regression on each bag's mean feature."""
        probabilities: dict[str, NDArray] = {}
        for split in (split for split in splits if split.test):
            bags = self.cohort.bags((*split.training, *split.validation))
            labels = np.array(self.cohort.numbers(bags))
            model = MeanPooling.fit(self.store.means(bags), labels)
            units = self._units(split.test)
            found = np.zeros((len(units), len(self.cohort.classes)))
            found[:, np.unique(labels)] = softmax(model.logits(self.store.means(units.values())))
            probabilities |= dict(zip(units, found, strict=True))
        return self._rescored(probabilities)

    def sites(self, splits: list[Split], settings: Settings) -> dict[str, Any]:
        site_of = {
            name: self._site(own[0]) for name, own in self._units(self._tested(splits)).items()
        }
        sites = np.array([site_of[name] for name in self.scored.names])
        mixed = splits_by_group(self.cohort, lambda row: row.patient, settings.folds, settings.seed)
        figures = {
            "column": settings.site,
            "folds_keep_sites_whole": settings.folds_by_site,
            "site_alone_auroc": self._auroc(self._site_alone(mixed)),
            "linear_auroc_sites_mixed": self._auroc(self.mean_pooling(mixed)),
            "linear_auroc_sites_apart": None,
            "per_site": {str(site): self._of_site(sites == site) for site in np.unique(sites)},
        }
        try:
            apart = splits_by_site(self.cohort, settings.folds, settings.seed)
        except InputError as error:
            return figures | {"why_not_apart": str(error)}
        return figures | {"linear_auroc_sites_apart": self._auroc(self.mean_pooling(apart))}

    def _site_alone(self, splits: list[Split]) -> Scored:
        """Each site's share of each class in the training part, as a prediction."""
        probabilities = {}
        for split in splits:
            counts: dict[str, NDArray] = defaultdict(lambda: np.ones(len(self.cohort.classes)))
            for bag in self.cohort.bags(split.training):
                counts[self._site(bag[0])][self.cohort.number(bag[0])] += 1
            for name, own in self._units(split.test).items():
                probabilities[name] = counts[self._site(own[0])] / counts[self._site(own[0])].sum()
        return self._rescored(probabilities)

    def _of_site(self, chosen: NDArray[np.bool_]) -> dict[str, Any]:
        own = self.scored.select(chosen)
        figures = point_figures(own)
        return {
            "n": len(own.labels),
            "labels": dict(Counter(own.classes[label] for label in own.labels)),
            **{name: json_number(figures[name]) for name in ("auroc", "accuracy")},
        }

    def _units(self, slides: tuple[str, ...]) -> dict[str, list[str]]:
        if self.level == "slide":
            return {slide: [slide] for slide in slides}
        return {self.cohort.rows[own[0]].patient: own for own in self.cohort.patients(slides)}

    def _rescored(self, by_name: Mapping[str, NDArray]) -> Scored:
        probabilities = np.stack([by_name[name] for name in self.scored.names])
        predictions = probabilities.argmax(axis=1)
        return replace(
            self.scored, probabilities=probabilities, predictions=predictions, in_set=None
        )

    def _site(self, slide: str) -> str:
        return self.cohort.rows[slide].site or "(not given)"

    @staticmethod
    def _tested(splits: list[Split]) -> tuple[str, ...]:
        return tuple(slide for split in splits for slide in split.test)

    @staticmethod
    def _auroc(scored: Scored) -> float | None:
        return json_number(auroc(scored.labels, scored.probabilities))


def ink_auroc(cohort: Cohort, outcomes: Mapping[str, Outcome]) -> float | None:
    """How well the area of ink alone tells any one class. Pens tend to circle what was found."""
    areas = np.array([outcomes[slide].ink_mm2 or 0 for slide in cohort.rows])
    if not areas.any():
        return None
    labels = np.array([cohort.number(slide) for slide in cohort.rows])
    return max(binary_auroc(labels == one, areas) for one in range(len(cohort.classes)))
