"""Each slide scored by the fold that did not see its patient, and the figures from that."""

from typing import Any

import numpy as np

from patchlight.concurrency import threaded_map
from patchlight.models.faithfulness import aopcr
from patchlight.pipeline.results.levels import main_level, read_levels
from patchlight.pipeline.results.maps import drawing_threads
from patchlight.pipeline.results.metrics import Scored, auroc, json_number, level_metrics
from patchlight.pipeline.results.predictions import SlidePrediction, is_unlike
from patchlight.pipeline.results.scoring import Scorer
from patchlight.pipeline.training.baseline import Baselines, ink_auroc
from patchlight.pipeline.training.crossval import CrossValidation
from patchlight.pipeline.training.saved_model import SavedModel

# AOPCR scores a slide 41 times, so it is measured on a sample.
AOPCR_SLIDES, AOPCR_PATCHES = 50, 250_000


def predict_out_of_fold(run: CrossValidation, saved: SavedModel) -> list[SlidePrediction]:
    rows, jobs = run.cohort.rows, []
    for split, model, fold in zip(run.splits, saved.folds, saved.info.folds, strict=True):
        meter = run.novelty_meter([*split.training, *split.validation])
        scorer = Scorer(
            run.folder, run.found, saved.info, [model], fold.calibration, meter, run.cohort.positive
        )
        jobs += [(scorer, split.name, slides) for slides in run.cohort.patients(split.test)]

    def score(job: tuple[Scorer, str, list[str]]) -> list[SlidePrediction]:
        scorer, fold, slides = job
        facts = {slide: {"label": rows[slide].label, "fold": fold} for slide in slides}
        return scorer.score_patient(run.store, rows[slides[0]].patient, facts)

    predictions: list[SlidePrediction] = []
    threads = drawing_threads(run.settings.workers)
    for own in threaded_map(score, jobs, threads, ahead=threads):
        predictions += own
        run.progress("Scoring slides", len(predictions), sum(len(s.test) for s in run.splits))
    return predictions


def cross_validation_metrics(
    run: CrossValidation, saved: SavedModel, predictions: list[SlidePrediction]
) -> dict[str, Any]:
    """The contents of metrics.json."""
    levels = read_levels(run.folder, None, run.cohort.positive)
    level = main_level(levels)
    baselines = Baselines(run.store, run.cohort, levels[level], level)
    flags = [bool(is_unlike(one.novelty)) for one in predictions if one.novelty is not None]
    metrics = {
        "model_id": saved.info.model_id,
        "kind": "cross-validation",
        "classes": saved.info.classes,
        "positive": saved.info.positive,
        "main_level": level,
        **{name: level_metrics(scored) for name, scored in levels.items()},
        "patch": _faithfulness(run, saved),
        "fold_auroc": _fold_aurocs(levels[level], predictions),
        "mean_pooling_baseline": {level: level_metrics(baselines.mean_pooling(run.splits))},
        "unlike_training_share": float(np.mean(flags)) if flags else None,
        "ink_alone_auroc": ink_auroc(run.cohort, run.found.outcomes),
    }
    if run.settings.site:
        metrics["sites"] = baselines.sites(run.splits, run.settings)
    return metrics


def _fold_aurocs(scored: Scored, predictions: list[SlidePrediction]) -> dict[str, float | None]:
    fold_of = {one.patient: str(one.fold) for one in predictions}
    folds = np.array([fold_of[patient] for patient in scored.patients])
    parts = {fold: scored.select(folds == fold) for fold in dict.fromkeys(fold_of.values())}
    return {fold: json_number(auroc(own.labels, own.probabilities)) for fold, own in parts.items()}


def _faithfulness(run: CrossValidation, saved: SavedModel) -> dict[str, Any]:
    tested = [(s, index) for index, split in enumerate(run.splits) for s in split.test]
    values, patches = [], 0
    for chosen in np.random.default_rng(run.settings.seed).permutation(len(tested))[:AOPCR_SLIDES]:
        slide, index = tested[chosen]
        bag = run.store.bag([slide])
        temperature = saved.info.folds[index].calibration.temperature
        values.append(aopcr(saved.folds[index], bag) / temperature)
        if (patches := patches + len(bag)) > AOPCR_PATCHES:
            break
    return {"aopcr": float(np.mean(values)), "aopcr_slides": len(values)}
