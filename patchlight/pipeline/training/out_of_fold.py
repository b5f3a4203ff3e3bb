"""Each slide predicted by the fold that did not see its patient, and the metrics of that."""

from dataclasses import replace

import numpy as np

from patchlight.cohort.splits import splits_by_group, splits_by_site, with_validation
from patchlight.concurrency import Progress
from patchlight.errors import InputError
from patchlight.models.inference import aopcr
from patchlight.pipeline.evaluation.confounders import cohort_rows, ink_auroc, pooling_misleads
from patchlight.pipeline.evaluation.labelled import labelled_levels, main_rows, metrics_by_level
from patchlight.pipeline.prediction.predictor import (
    Predictor,
    SavedModel,
    draw_slide,
    score_patients,
)
from patchlight.pipeline.training.study import Study
from patchlight.report.cautions import metrics_of
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Level, Metrics, PatchMetrics, Sites
from patchlight.store.model_info import BASELINE
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.scoring import LabelledPredictions, Scoring

# AOPCR scores a slide 41 times, so it is measured on a sample.
AOPCR_SLIDES = 50
AOPCR_PATCHES = 250_000


def baseline_by_site(study: Study, column: str, level: Level, tested: LabelledPredictions) -> Sites:
    """The baseline's main measure with sites mixed in the folds, and with sites kept apart.

    The study's own folds give one of the two figures, so that a report has one baseline. `tested`
    are the study's out-of-fold predictions, at the report's `level`.
    """
    scoring = study.task.scoring
    keeps_apart = _keeps_sites_apart(study)
    own = "apart" if keeps_apart else "mixed"
    other = "mixed" if keeps_apart else "apart"
    about = Sites(column=column, measure=scoring.main_measure(), mixed=None, apart=None)
    sites = about.having(folds_keep_sites_whole=keeps_apart)
    results = {own: tested.of_model(BASELINE)}
    try:
        results[other] = _in_other_folds(study, level, keep_sites_apart=not keeps_apart)
    except InputError as error:
        reason = f"The baseline could not be tested with sites {other}. {error}"
        sites = sites.having(why_not_apart=reason)
    targets: dict[str, Sites] = {}
    for way, result in results.items():
        if result is None:
            continue
        sites = sites.having(**{way: scoring.main(result)})
        for name, target in scoring.by_target(result).items():
            value = target.scoring.main(target.rows)
            targets[name] = targets.get(name, about).having(**{way: value})
    return sites.having(targets=targets) if targets else sites


def _keeps_sites_apart(study: Study) -> bool:
    """Whether no fold tests a site that it trains on. The user's own folds may qualify too."""
    rows = study.cohort.rows
    for split in study.splits:
        if {rows[slide].site for slide in split.seen} & {rows[slide].site for slide in split.test}:
            return False
    return True


def _in_other_folds(study: Study, level: Level, keep_sites_apart: bool) -> LabelledPredictions:
    """The baseline's out-of-fold predictions in newly assigned folds."""
    cohort = study.cohort
    folds = study.settings.folds
    seed = study.settings.seed_of_folds
    if keep_sites_apart:
        splits = splits_by_site(cohort, folds, seed)
    else:
        splits = splits_by_group(cohort, lambda row: row.patient, folds, seed)
    tested = []
    predictions = []
    for split in splits:
        baseline = study.baseline(with_validation(cohort, split, seed))
        bags = cohort.bags(split.test) if level == "patient" else [[s] for s in split.test]
        outputs = baseline.model.of_bags([study.bags.bag(slides) for slides in bags])
        predictions += [study.task.predict(row, baseline.calibration) for row in outputs]
        tested += [(split.name, slides) for slides in bags]
    rows = cohort_rows(study.task, cohort, tested)
    rows = replace(rows, predictions=np.fromiter(predictions, object))
    if keep_sites_apart and pooling_misleads(study.task, rows):
        return rows
    return replace(rows, within=None)


def predict_and_draw(
    folder: OutputFolder, study: Study, saved: SavedModel, progress: Progress
) -> list[SlidePrediction]:
    """Out-of-fold predictions. Each patient is drawn at once, so no patch scores pile up."""
    rows = study.cohort.rows
    drawn = study.settings.draws_heatmaps
    jobs = []
    folds = zip(study.splits, saved.folds, saved.info.folds, study.baselines, strict=True)
    for split, model, fold, baseline in folds:
        fitted = fold.recalibrated({BASELINE: baseline.calibration})
        meter = study.novelty_meter(split.seen)
        predictor = Predictor(saved.info, study.task, [model], fitted, meter, baseline.model)
        jobs += [(predictor, split.name, slides) for slides in study.cohort.patients(split.test)]

    def process(job: tuple[Predictor, str, list[str]]) -> list[SlidePrediction]:
        predictor, fold, slides = job
        patient = rows[slides[0]].patient
        of_patient = []
        for prediction, scores in predictor.predict(study.bags, patient, slides, study.covariates):
            prediction = prediction.model_copy(
                update={"label": rows[prediction.slide].label, "fold": fold}
            )
            of_patient.append(
                draw_slide(folder, study.features, predictor, prediction, scores, drawn=drawn)
            )
        return of_patient

    predictions: list[SlidePrediction] = []
    total = sum(len(split.test) for split in study.splits)
    for of_patient in score_patients(process, jobs, study.features, drawn=drawn):
        predictions += of_patient
        progress("Scoring slides", len(predictions), total)
    return _ranked_in_folds_if_needed(study, predictions)


def _ranked_in_folds_if_needed(
    study: Study, pooled: list[SlidePrediction]
) -> list[SlidePrediction]:
    """The predictions, flagged to be ranked only within their folds if pooling would mislead.

    Stratified folds share the outcomes evenly, but folds by site and the user's own need not.
    """
    if not (study.settings.folds_by_site or study.settings.fold_column or study.settings.splits):
        return pooled
    ranked = [prediction.model_copy(update={"is_ranked_in_fold": True}) for prediction in pooled]
    rows, _ = main_rows(labelled_levels(study.task, ranked))
    return ranked if pooling_misleads(study.task, rows) else pooled


def cross_validation_metrics(
    study: Study, saved: SavedModel, predictions: list[SlidePrediction], site: str | None
) -> Metrics:
    """The metrics of the out-of-fold predictions. `site` is the table's column of sites."""
    task = study.task
    scoring = task.scoring
    info = saved.info
    metrics = metrics_of(info, task, "cross-validation") | metrics_by_level(task, predictions)
    result = labelled_levels(task, predictions)[metrics.main_level]
    flags = [p.is_unlike for p in predictions if p.is_unlike is not None]
    has_patches = info.has_maps and info.origin.vectors == "for each patch"
    metrics |= Metrics(
        patch=_faithfulness(study, saved) if has_patches else PatchMetrics(),
        measure=scoring.main_measure(),
        by_fold=_by_fold(scoring, result, predictions),
        unlike_training_share=float(np.mean(flags)) if flags else None,
        ink_alone_auroc=ink_auroc(study.cohort, study.features.outcomes),
    )
    validated = [fold.validation for fold in info.folds if fold.validation is not None]
    if validated:
        metrics |= Metrics(validation=float(np.mean(validated)))
    if any(fold.tuned for fold in info.folds):
        metrics |= Metrics(tuned={fold.name: fold.tuned for fold in info.folds})
    if study.annotations.counts:
        metrics |= Metrics(marks=study.annotations.counts)
    if site:
        metrics |= Metrics(sites=baseline_by_site(study, site, metrics.main_level, result))
    return metrics


def _by_fold(
    scoring: Scoring, labelled: LabelledPredictions, predictions: list[SlidePrediction]
) -> dict[str, float | None]:
    fold_of = {p.patient: str(p.fold) for p in predictions}
    folds = np.array([fold_of[patient] for patient in labelled.patients])
    return {
        fold: scoring.main(labelled.select(folds == fold))
        for fold in dict.fromkeys(fold_of.values())
    }


def _faithfulness(study: Study, saved: SavedModel) -> PatchMetrics:
    """The mean AOPCR of a sample of slides, each by the fold that tests it."""
    tested = []
    for index, split in enumerate(study.splits):
        tested += [(slide, index) for slide in split.test]
    values = []
    patches = 0
    order = np.random.default_rng(study.settings.seed).permutation(len(tested))
    for chosen in order[:AOPCR_SLIDES]:
        slide, index = tested[chosen]
        bag = study.bags.bag([slide])
        temperature = np.mean(saved.info.folds[index].calibration.temperature)
        values.append(aopcr(saved.folds[index], bag) / temperature)
        patches += len(bag)
        if patches > AOPCR_PATCHES:
            break
    return PatchMetrics(aopcr=float(np.mean(values)), aopcr_slides=len(values))
