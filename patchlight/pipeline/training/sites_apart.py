"""What mean pooling loses when it is tested on sites that it has not seen."""

from dataclasses import replace

import numpy as np

from patchlight.cohort.splits import Split, splits_by_group, splits_by_site, with_validation
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.confounders import cohort_rows, pooling_misleads
from patchlight.pipeline.training.study import Study
from patchlight.store.metrics import Sites
from patchlight.tasks.scoring import LabelledPredictions


def baseline_by_site(study: Study) -> Sites:
    cohort, settings, scoring = study.cohort, study.settings, study.task.scoring
    about = Sites(column=str(settings.site), measure=scoring.main_measure(), mixed=None, apart=None)
    sites = about.having(folds_keep_sites_whole=settings.folds_by_site)
    deals = {
        "mixed": lambda: splits_by_group(
            cohort, lambda r: r.patient, settings.folds, settings.seed
        ),
        "apart": lambda: splits_by_site(cohort, settings.folds, settings.seed),
    }
    for name, deal in deals.items():
        try:
            result = _out_of_fold(study, deal())
        except InputError as error:
            return sites.having(
                why_not_apart=f"The baseline could not be tested with sites {name}. {error}"
            )
        if name == "mixed" or not pooling_misleads(study.task, result):
            result = replace(result, within=None)
        sites = sites.having(**{name: scoring.main(result)})
        if targets := scoring.by_target(result):
            each = {
                t: sites.targets.get(t, about).having(**{name: s.main(rows)})
                for t, (s, rows) in targets.items()
            }
            sites = sites.having(targets=each)
    return sites


def _out_of_fold(study: Study, splits: list[Split]) -> LabelledPredictions:
    predictions = []
    for split in splits:
        baseline = study.baseline(with_validation(study.cohort, split, study.settings.seed))
        outputs = baseline.model.of_bags(study.labelled(split.test)[0])
        predictions += [study.task.predict(row, baseline.calibration) for row in outputs]
    rows = cohort_rows(study.task, study.cohort, splits)
    return replace(rows, predictions=np.fromiter(predictions, object))
