"""The baseline: the blend's mean pooling alone, fitted and calibrated as in a fold's model."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.splits import Split, splits_by_group, splits_by_site, with_validation
from patchlight.errors import InputError
from patchlight.models.catalog import find_record
from patchlight.models.fold import FoldBags
from patchlight.pipeline.evaluation.confounders import site_alone, site_of
from patchlight.pipeline.training.study import Study
from patchlight.store.metrics import Level, Performance, Sites
from patchlight.store.predictions import BagPrediction
from patchlight.tasks.base import FOLD_DOUBT
from patchlight.tasks.scoring import LabelledPredictions


@dataclass(frozen=True)
class Baseline:
    """Mean pooling's predictions for the patients or slides of `result`, which is the model's."""

    study: Study
    result: LabelledPredictions
    level: Level

    def out_of_fold(self, splits: Iterable[Split]) -> LabelledPredictions:
        by_name = dict(pair for split in splits if split.test for pair in self._predict(split))
        predictions = np.fromiter(map(by_name.get, self.result.names), object)
        return replace(self.result, predictions=predictions)

    def sites(self) -> Sites:
        """Results by site, and how far the site alone would explain them."""
        cohort, settings = self.study.cohort, self.study.settings
        units = self._units(cohort.rows)
        slides = np.array([units[name][0] for name in self.result.names])
        names = np.array([site_of(cohort, slide) for slide in slides])
        per_site = {str(name): self._of_site(names == name, slides) for name in np.unique(names)}
        sites = site_alone(self.study.task, cohort, settings).model_copy(
            update={"folds_keep_sites_whole": settings.folds_by_site, "per_site": per_site}
        )
        found: dict[str, object] = {"mixed": None, "apart": None}
        try:
            mixed = splits_by_group(cohort, lambda row: row.patient, settings.folds, settings.seed)
            found["mixed"] = self._measure(mixed)
            found["apart"] = self._measure(splits_by_site(cohort, settings.folds, settings.seed))
        except InputError as error:
            found["why_not_apart"] = str(error)
        return sites.model_copy(update=found)

    def _predict(self, split: Split) -> Iterable[tuple[str, BagPrediction]]:
        study = self.study
        data = FoldBags.of(find_record(study.spec.name).members, *study.parts(split))
        fitted = data.mean_pooling(study.objective(split), study.spec.classes)
        assert fitted
        (pooling, logits), rows = fitted, study.rows(split)
        held_out = [rows[row] for row in np.concatenate(data.parts)]
        calibration = study.calibrate(held_out, logits, split.seen, pooling.of_bags, FOLD_DOUBT)
        units = self._units(split.test)
        outputs = pooling.of_bags([study.bags.bag(slides) for slides in units.values()])
        return zip(units, (study.task.predict(row, calibration) for row in outputs), strict=True)

    def _of_site(self, chosen: NDArray[np.bool_], slides: NDArray[np.str_]) -> Performance:
        labels = Counter(self.study.cohort.stratum_of[slide] for slide in slides[chosen])
        measures = self.study.task.scoring.measure(self.result.select(chosen))
        return Performance(n=int(chosen.sum()), labels=labels, measures=measures)

    def _units(self, slides: Collection[str]) -> dict[str, list[str]]:
        """The slides of each patient, or each slide alone, by the name that `result` has for it."""
        if self.level == "slide":
            return {slide: [slide] for slide in slides}
        cohort = self.study.cohort
        return {cohort.rows[group[0]].patient: group for group in cohort.patients(slides)}

    def _measure(self, splits: list[Split]) -> float | None:
        study, scoring = self.study, self.study.task.scoring
        splits = [with_validation(study.cohort, split, study.settings.seed) for split in splits]
        return scoring.measure(self.out_of_fold(splits))[scoring.main_measure()]
