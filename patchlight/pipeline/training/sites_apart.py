"""What mean pooling loses when it is tested on sites that it has not seen."""

from dataclasses import replace

import numpy as np

from patchlight.cohort.splits import splits_by_group, splits_by_site, with_validation
from patchlight.errors import InputError
from patchlight.pipeline.evaluation.confounders import cohort_rows, pooling_misleads
from patchlight.pipeline.training.study import Study
from patchlight.store.metrics import Level, Sites
from patchlight.store.model_info import BASELINE
from patchlight.tasks.scoring import LabelledPredictions


def baseline_by_site(study: Study, column: str, level: Level, tested: LabelledPredictions) -> Sites:
    """The study's own folds give one of the two figures, so that a report has one baseline.

    `tested` are its out-of-fold predictions, at the report's `level`.
    """
    scoring, keeps_whole = study.task.scoring, _keeps_sites_whole(study)
    own, other = ("apart", "mixed") if keeps_whole else ("mixed", "apart")
    about = Sites(column=column, measure=scoring.main_measure(), mixed=None, apart=None)
    sites = about.having(folds_keep_sites_whole=keeps_whole)
    results = {own: tested.of_model(BASELINE)}
    try:
        results[other] = _in_other_folds(study, level, keep_sites_whole=not keeps_whole)
    except InputError as error:
        reason = f"The baseline could not be tested with sites {other}. {error}"
        sites = sites.having(why_not_apart=reason)
    targets: dict[str, Sites] = {}
    for way, result in results.items():
        if result is None:
            continue
        sites = sites.having(**{way: scoring.main(result)})
        for name, (of_target, rows) in scoring.by_target(result).items():
            targets[name] = targets.get(name, about).having(**{way: of_target.main(rows)})
    return sites.having(targets=targets) if targets else sites


def _keeps_sites_whole(study: Study) -> bool:
    """The user's own folds may do so too."""
    rows = study.cohort.rows
    for split in study.splits:
        if {rows[slide].site for slide in split.seen} & {rows[slide].site for slide in split.test}:
            return False
    return True


def _in_other_folds(study: Study, level: Level, keep_sites_whole: bool) -> LabelledPredictions:
    cohort, folds, seed = study.cohort, study.settings.folds, study.settings.seed
    if keep_sites_whole:
        splits = splits_by_site(cohort, folds, seed)
    else:
        splits = splits_by_group(cohort, lambda row: row.patient, folds, seed)
    tested, predictions = [], []
    for split in splits:
        baseline = study.baseline(with_validation(cohort, split, seed))
        bags = cohort.bags(split.test) if level == "patient" else [[s] for s in split.test]
        outputs = baseline.model.of_bags([study.bags.bag(slides) for slides in bags])
        predictions += [study.task.predict(row, baseline.calibration) for row in outputs]
        tested += [(split.name, slides) for slides in bags]
    rows = cohort_rows(study.task, cohort, tested)
    rows = replace(rows, predictions=np.fromiter(predictions, object))
    if keep_sites_whole and pooling_misleads(study.task, rows):
        return rows
    return replace(rows, within=None)
