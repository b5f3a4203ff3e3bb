"""Each slide predicted by the fold that did not see its patient, and the metrics of that."""

from typing import Any

import numpy as np

from patchlight.concurrency import threaded_map
from patchlight.models.faithfulness import aopcr
from patchlight.pipeline.evaluation.baselines import Baselines, ink_auroc
from patchlight.pipeline.evaluation.comparison import paired_differences
from patchlight.pipeline.evaluation.labelled import labelled_levels, main_level, metrics_by_level
from patchlight.pipeline.prediction.drawing import draw_slide
from patchlight.pipeline.prediction.heatmap_files import drawing_threads
from patchlight.pipeline.prediction.predictor import Predictor
from patchlight.pipeline.prediction.saved_model import SavedModel
from patchlight.pipeline.training.study import Study
from patchlight.progress import Progress
from patchlight.store.folder import OutputFolder
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import LabelledPredictions, Task
from patchlight.tasks.intervals import json_number

# AOPCR scores a slide 41 times, so it is measured on a sample.
AOPCR_SLIDES, AOPCR_PATCHES = 50, 250_000


def predict_and_draw(
    folder: OutputFolder, study: Study, saved: SavedModel, progress: Progress
) -> list[SlidePrediction]:
    """Out-of-fold predictions. Each patient is drawn at once, so no patch scores pile up."""
    rows, jobs = study.cohort.rows, []
    for split, model, fold in zip(study.splits, saved.folds, saved.info.folds, strict=True):
        meter = study.novelty_meter(split.training + split.validation)
        predictor = Predictor(saved.info, study.task, [model], fold.calibration, meter)
        jobs += [(predictor, split.name, slides) for slides in study.cohort.patients(split.test)]

    def process(job: tuple[Predictor, str, list[str]]) -> list[SlidePrediction]:
        predictor, fold, slides = job
        drawn = []
        for made, scores in predictor.predict(study.bags, rows[slides[0]].patient, slides):
            made = made.model_copy(update={"label": rows[made.slide].label, "fold": fold})
            drawn.append(draw_slide(folder, study.features, predictor, made, scores))
        return drawn

    predictions: list[SlidePrediction] = []
    threads = drawing_threads(study.settings.workers)
    for own in threaded_map(process, jobs, threads, ahead=threads):
        predictions += own
        progress("Scoring slides", len(predictions), sum(len(s.test) for s in study.splits))
    return predictions


def cross_validation_metrics(
    study: Study, saved: SavedModel, predictions: list[SlidePrediction]
) -> dict[str, Any]:
    """The contents of metrics.json."""
    task = study.task
    levels = labelled_levels(task, predictions)
    level = main_level(levels)
    baselines = Baselines(task, study.bags, study.cohort, levels[level], level)
    flags = [made.is_unlike for made in predictions if made.is_unlike is not None]
    baseline, by_level = baselines.mean_pooling(study.splits), metrics_by_level(task, predictions)
    results = {"model": levels[level], "baseline": baseline}
    measured = {"model": by_level[level], "baseline": task.metrics(baseline)}
    has_patches = saved.info.origin.vectors == "for each patch"
    metrics = {
        "model_id": saved.info.model_id,
        "kind": "cross-validation",
        **by_level,
        "patch": _faithfulness(study, saved) if saved.info.has_maps and has_patches else {},
        f"fold_{task.main_measure()}": _by_fold(task, levels[level], predictions),
        "mean_pooling_baseline": {level: measured["baseline"]},
        "against_baseline": paired_differences(task, results, measured)[0]["measures"],
        "unlike_training_share": float(np.mean(flags)) if flags else None,
        "ink_alone_auroc": ink_auroc(study.cohort, study.features.outcomes),
    }
    metrics |= {"marks": study.marks.about} if study.marks.about else {}
    return metrics | ({"sites": baselines.sites(study.settings)} if study.settings.site else {})


def _by_fold(
    task: Task, labelled: LabelledPredictions, predictions: list[SlidePrediction]
) -> dict[str, float | None]:
    fold_of = {made.patient: str(made.fold) for made in predictions}
    folds = np.array([fold_of[patient] for patient in labelled.patients])
    parts = {fold: labelled.select(folds == fold) for fold in dict.fromkeys(fold_of.values())}
    return {
        fold: json_number(task.measure(own)[task.main_measure()]) for fold, own in parts.items()
    }


def _faithfulness(study: Study, saved: SavedModel) -> dict[str, Any]:
    tested = [(s, index) for index, split in enumerate(study.splits) for s in split.test]
    values, patches = [], 0
    for chosen in np.random.default_rng(study.settings.seed).permutation(len(tested))[
        :AOPCR_SLIDES
    ]:
        slide, index = tested[chosen]
        bag = study.bags.bag([slide])
        temperature = np.mean(saved.info.folds[index].calibration.temperature)
        values.append(aopcr(saved.folds[index], bag) / temperature)
        if (patches := patches + len(bag)) > AOPCR_PATCHES:
            break
    return {"aopcr": float(np.mean(values)), "aopcr_slides": len(values)}
