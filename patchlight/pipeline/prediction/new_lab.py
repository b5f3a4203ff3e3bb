"""Fitting a saved model to a few of another lab's slides, with its weights as they are."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.errors import InputError
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.false_alarms import FEWEST_SLIDES
from patchlight.models.inference import bag_logits
from patchlight.pipeline.prediction.calls import raw_outputs
from patchlight.pipeline.prediction.glances import Glance, false_alarms_of, glances
from patchlight.pipeline.prediction.novelty import NoveltyMeter
from patchlight.pipeline.prediction.operating import derived
from patchlight.pipeline.prediction.saved_model import SavedModel
from patchlight.store.model_info import IMAGE, Calibration, Lab, ModelInfo, patient_digest
from patchlight.store.predictions import Covariates
from patchlight.store.records import digest
from patchlight.tasks.base import FOLD_DOUBT, HeldOut, Task
from patchlight.tasks.calibration import softmax
from patchlight.tasks.class_metrics import auroc
from patchlight.text import count

log = logging.getLogger(__name__)

FEWEST_OF_A_CLASS, FEWEST_FOR_NOVELTY = 3, 5
BACKWARDS_AUROC = 0.35


def for_lab(
    saved: SavedModel,
    task: Task,
    cohort: Cohort,
    features: FeatureSet,
    bags: BagStore,
    covariates: Mapping[str, Covariates],
) -> tuple[ModelInfo, list[Glance]]:
    """The model's description with all that these slides are enough for, and their maps."""
    info, fitted, lab = saved.info, [], {}
    if calls := _calls(saved, task, cohort, bags, covariates):
        info = info.recalibrated(calls)
        fitted.append("calls")
    calibration = info.calibration
    seen = _glances(saved, task, cohort, features, bags)
    if (reference := false_alarms_of(seen)) and not reference.why_no_rates:
        calibration = calibration.model_copy(update={"false_alarms": reference})
        fitted.append("false-alarm rates")
    elif reference:
        log.warning(
            "The false-alarm rates stay the model's own. They take %d '%s' slides, not %d.",
            *(FEWEST_SLIDES, task.background, len(reference.strengths)),
        )
    if saved.meter and len(cohort.patients(cohort.rows)) >= FEWEST_FOR_NOVELTY:
        lab = _novelty(saved.meter, bags.means(cohort.patients(cohort.rows)))
        fitted.append("novelty")
    elif saved.meter:
        log.warning("Novelty stays the model's own. It takes %d patients.", FEWEST_FOR_NOVELTY)
    if not fitted:
        raise InputError(
            f"{count(len(cohort.rows), 'labelled slide')} cannot calibrate anything. Give at least "
            f"{FEWEST_OF_A_CLASS} patients of each class, or {FEWEST_SLIDES} background slides."
        )
    # Its figures on these slides would flatter it, as those on its training slides do.
    slides = {digest(features.files[slide].slide_id) for slide in cohort.rows}
    patients = {patient_digest(info.inputs_digest, row.patient) for row in cohort.rows.values()}
    if known := patients.intersection(info.training_patients):
        log.warning(
            "The model's training included %s with the same ids as these. If they are the same "
            "people, it will be too sure of itself in this lab.",
            count(len(known), "patient"),
        )
    changes = {
        "calibration": calibration,
        "lab": Lab(slides=len(cohort.rows), fitted=tuple(fitted), **lab),
        "training_slides": tuple(sorted(slides.union(info.training_slides))),
        "training_patients": tuple(sorted(patients.union(info.training_patients))),
    }
    return derived(info.model_copy(update=changes), task), seen


def _calls(
    saved: SavedModel,
    task: Task,
    cohort: Cohort,
    bags: BagStore,
    covariates: Mapping[str, Covariates],
) -> dict[str, Calibration]:
    """Each model's new offsets and threshold. Of a multilabel model, only the thresholds."""
    info, groups = saved.info, cohort.bags(cohort.rows)
    is_classes, is_aimed = bool(task.display.tissue_classes()), task.aim != info.aim
    if not (is_classes or task.aim):
        log.warning("The calls stay the model's own. Only those of a classification are fitted.")
        return {}
    if is_classes and min(cohort.patient_counts()[c] for c in task.outputs) < FEWEST_OF_A_CLASS:
        needed = f"They take {FEWEST_OF_A_CLASS} patients of each class."
        if is_aimed:
            raise InputError(f"The calls cannot be set to {task.aim} on these slides. {needed}")
        log.warning("The calls stay the model's own. %s", needed)
        return {}
    each, targets = list(map(bags.bag, groups)), task.targets(cohort.labels(groups))
    outputs = raw_outputs(
        info,
        bag_logits(saved.folds, each),
        saved.baseline.of_bags(each) if saved.baseline else None,
        [[covariates.get(slide, {}) for slide in group] for group in groups],
    )
    if is_classes and auroc(targets, softmax(outputs[IMAGE])) < BACKWARDS_AUROC:
        raise InputError(
            "The model ranks these slides the wrong way round, which no calibration can mend. "
            "Check that the table's classes are not swapped."
        )
    tried = HeldOut(outputs[IMAGE], targets, len(cohort.patients(cohort.rows)), FOLD_DOUBT)

    def refitted(earlier: Calibration, logits: NDArray) -> Calibration:
        if not is_classes:
            return task.aimed(earlier, tried._replace(outputs=logits))
        scale = float(np.mean(earlier.temperature))  # The temperature stays near the model's own.
        calls = task.calibrate(tried._replace(outputs=logits / scale), targets, info.coverage)
        temperature = scale * float(np.mean(calls.temperature))
        return calls.model_copy(
            update={"temperature": temperature, "false_alarms": earlier.false_alarms}
        )

    return {name: refitted(info.calibrations[name], outputs[name]) for name in outputs}


def _glances(
    saved: SavedModel, task: Task, cohort: Cohort, features: FeatureSet, bags: BagStore
) -> list[Glance]:
    if not (task.background and saved.info.gives_patch_probability):
        return []
    is_background = {slide: row.label == task.background for slide, row in cohort.rows.items()}
    background = task.outputs.index(task.background)
    return list(glances(saved.folds, features, bags, is_background, background))


def _novelty(meter: NoveltyMeter, means: NDArray) -> dict:
    """The training cohort's spread around the lab's mean, widened to hold the lab's patients."""
    centre, patients = means.mean(axis=0), len(means)
    # A patient's distance from the mean of the others, which is how a new one would lie.
    left_out = centre + (means - centre) * patients / (patients - 1)
    usual = np.quantile(replace(meter, mean=centre).novelty(left_out), 0.95)
    return {"centre": tuple(centre.tolist()), "limit": float(meter.limit.item() * max(1, usual))}
