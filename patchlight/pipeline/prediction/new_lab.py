"""Calibrating a saved model to a few of another lab's slides, without changing its weights.

Three parts can be fitted: the predictions, the false-alarm rates and novelty. The model's own
values rest on far more patients, so each part is kept unless a test shows a shift in the new lab.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from patchlight.cohort.cohort import Cohort
from patchlight.errors import InputError
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet
from patchlight.heatmaps.records import FEWEST_SLIDES, FalseAlarms
from patchlight.models.inference import bag_logits
from patchlight.pipeline.prediction.held_out_maps import (
    HeldOutMap,
    false_alarms_by_area,
    false_alarms_of,
    summarise_maps,
)
from patchlight.pipeline.prediction.novelty import USUAL_SHARE, NoveltyMeter, limit_for
from patchlight.pipeline.prediction.outputs import raw_outputs
from patchlight.pipeline.prediction.predictor import SavedModel, covariates_of_bags
from patchlight.stats.classes import auroc
from patchlight.store.model_info import IMAGE, Calibration, Lab, ModelInfo, patient_digest
from patchlight.store.predictions import Covariates
from patchlight.store.records import digest
from patchlight.tasks.base import HeldOut, Task
from patchlight.tasks.calibration import (
    SIGNIFICANCE,
    Sample,
    rescaled,
    sets_fall_short,
    softmax,
    too_few,
    with_sets,
)
from patchlight.tasks.scoring import LabelledPredictions, TargetRows
from patchlight.text import count

log = logging.getLogger(__name__)

# The fewest patients from whom the predictions, and novelty, are fitted.
FEWEST_OF_A_CLASS = 3
FEWEST_FOR_NOVELTY = 5
# An AUROC under this suggests swapped classes, if it is also significantly under a half.
BACKWARDS_AUROC = 0.35
ONE_SIDED_95_Z = 1.645

PREDICTIONS = "predictions"
FALSE_ALARMS = "false-alarm rates"
NOVELTY = "novelty"
# Each part's name in `Lab.fitted`, which is stored and is part of the model's id.
_STORED_NAMES = {PREDICTIONS: "calls", FALSE_ALARMS: "false-alarm rates", NOVELTY: "novelty"}


def for_lab(
    saved: SavedModel,
    task: Task,
    cohort: Cohort,
    features: FeatureSet,
    bags: BagStore,
    covariates: Mapping[str, Covariates],
    is_aimed: bool,
) -> tuple[ModelInfo, list[HeldOutMap]]:
    """Fit the parts that have shifted. Returns the new description and the heatmaps' summaries.

    With `is_aimed`, the user has asked that the task's operating point be set on these slides.
    """
    info = saved.info
    # For each part that there are enough slides to test, whether it has shifted.
    has_shifted: dict[str, bool] = {}

    if _can_check_predictions(task, cohort, is_aimed):
        info = info.recalibrated(_lab_calibrations(saved, task, cohort, bags, covariates, is_aimed))
        has_shifted[PREDICTIONS] = info != saved.info

    maps_by_patient = _maps_by_patient(saved, task, cohort, features, bags)
    maps = [each for of_patient in maps_by_patient for each in of_patient]
    false_alarms = false_alarms_of(maps)
    if false_alarms and false_alarms.why_no_rates:
        log.warning(
            "The false-alarm rates stay the model's own. They take %d '%s' slides, not %d.",
            FEWEST_SLIDES,
            task.background,
            len(false_alarms.strengths),
        )
    elif false_alarms:
        earlier = false_alarms_by_area(info, info.calibration)
        has_shifted[FALSE_ALARMS] = _alarms_have_shifted(earlier, maps_by_patient)
        if has_shifted[FALSE_ALARMS]:
            calibration = info.calibration.model_copy(update={"false_alarms": false_alarms})
            info = info.recalibrated({IMAGE: calibration})

    lab = info.lab or Lab(slides=0, fitted=())
    patients = cohort.patients(cohort.rows)
    if saved.meter and len(patients) < FEWEST_FOR_NOVELTY:
        log.warning("Novelty stays the model's own. It takes %d patients.", FEWEST_FOR_NOVELTY)
    elif saved.meter:
        means = [bags.means([slide] for slide in slides) for slides in patients]
        has_shifted[NOVELTY] = _novelty_has_shifted(saved.meter, means)
        if has_shifted[NOVELTY]:
            lab = _with_novelty(lab, saved.meter, means)

    if not has_shifted:
        raise InputError(
            f"{count(len(cohort.rows), 'labelled slide')} cannot calibrate anything. Give at least "
            f"{FEWEST_OF_A_CLASS} patients of each class, or {FEWEST_SLIDES} background slides."
        )
    _log_shifts(has_shifted)
    fitted = [_STORED_NAMES[part] for part, shifted in has_shifted.items() if shifted]
    if not fitted:
        return info, maps
    parts = tuple(dict.fromkeys([*lab.fitted, *fitted]))
    lab = lab.model_copy(update={"slides": lab.slides + len(cohort.rows), "fitted": parts})
    return _having_seen(info, cohort, features).model_copy(update={"lab": lab}), maps


def _log_shifts(has_shifted: dict[str, bool]) -> None:
    for part, shifted in has_shifted.items():
        if shifted:
            log.info("Fitted to this lab: the %s.", part)
        else:
            log.info("Left unchanged, since these slides show no shift: the %s.", part)


def _having_seen(info: ModelInfo, cohort: Cohort, features: FeatureSet) -> ModelInfo:
    """Count the lab's slides as training slides, since metrics on them would be optimistic."""
    slides = {digest(features.files[slide].slide_id) for slide in cohort.rows}
    patients = {patient_digest(info.inputs_digest, row.patient) for row in cohort.rows.values()}
    seen = {
        "training_slides": tuple(sorted(slides.union(info.training_slides))),
        "training_patients": tuple(sorted(patients.union(info.training_patients))),
    }
    return info.model_copy(update=seen)


def _can_check_predictions(task: Task, cohort: Cohort, is_aimed: bool) -> bool:
    """Whether the task and the cohort allow the predictions to be fitted. If not, says why."""
    if not task.display.tissue_classes():
        if not task.aim:
            log.warning(
                "The predictions stay the model's own. Only a classification's can be fitted."
            )
        return bool(task.aim)
    if min(cohort.patient_counts()[name] for name in task.outputs) >= FEWEST_OF_A_CLASS:
        return True
    needed = f"Fitting them takes {FEWEST_OF_A_CLASS} patients of each class."
    if is_aimed:
        raise InputError(f"The predictions cannot be set to {task.aim} on these slides. {needed}")
    log.warning("The predictions stay the model's own. %s", needed)
    return False


def _lab_calibrations(
    saved: SavedModel,
    task: Task,
    cohort: Cohort,
    bags: BagStore,
    covariates: Mapping[str, Covariates],
    is_aimed: bool,
) -> dict[str, Calibration]:
    """Each model's calibration in this lab, or none if the model's predictions hold there."""
    info = saved.info
    groups = cohort.bags(cohort.rows)
    loaded = [bags.bag(group) for group in groups]
    targets = task.targets(cohort.labels(groups))
    outputs = raw_outputs(
        info,
        bag_logits(saved.folds, loaded),
        saved.baseline.of_bags(loaded) if saved.baseline else None,
        covariates_of_bags(groups, covariates),
    )
    if task.display.tissue_classes():
        _refuse_backwards(targets, softmax(outputs[info.main_model]))
    patients = np.array([cohort.rows[group[0]].patient for group in groups])
    fitted = {}
    for name, raw in outputs.items():
        sample = Sample(raw, targets, patients)
        fitted[name] = _refitted(task, info.calibrations[name], sample, info.coverage, is_aimed)
    # A shift in the baseline or the clinical model alone does not count: they are only for
    # comparison, and every further test adds false positives.
    has_shifted = any(fitted[name] != info.calibrations[name] for name in (IMAGE, info.main_model))
    return fitted if has_shifted else {}


def _refuse_backwards(labels: NDArray, probabilities: NDArray) -> None:
    """Refuse slides that the model ranks backwards by more than chance explains."""
    rarest = np.bincount(labels).min()
    # The standard error of an AUROC when the predictions are random.
    error = math.sqrt((len(labels) + 1) / (12 * rarest * (len(labels) - rarest)))
    if auroc(labels, probabilities) < min(BACKWARDS_AUROC, 0.5 - ONE_SIDED_95_Z * error):
        raise InputError(
            "The model ranks these slides the wrong way round, which no calibration can repair. "
            "Check that the table's classes are not swapped."
        )


def _refitted(
    task: Task, earlier: Calibration, sample: Sample, coverage: float, is_aimed: bool
) -> Calibration:
    """Fit the offsets, temperature, threshold and prediction sets again, each only if needed.

    A multilabel model gets only new thresholds.
    """
    held_out = HeldOut(sample.outputs, sample.labels, len(set(sample.patients)))
    is_classification = bool(task.display.tissue_classes())
    are_enough = not too_few(held_out, coverage)
    fitted = rescaled(earlier, sample, are_enough) if is_classification else earlier
    if is_aimed or _misses_aim(task, fitted, sample):
        fitted = task.aimed(fitted, held_out)
    if not (is_classification and are_enough) or fitted.why_not:
        return fitted
    if fitted.least_probability is None or sets_fall_short(fitted, sample, coverage):
        return with_sets(fitted, sample, coverage)
    return fitted


def _misses_aim(task: Task, calibration: Calibration, sample: Sample) -> bool:
    """Whether the model's sensitivity or specificity is clearly under what it was set for."""
    if task.aim is None or task.aim.measure == "threshold":
        return False
    predictions = np.fromiter((task.predict(row, calibration) for row in sample.outputs), object)
    labelled = LabelledPredictions(sample.patients, sample.patients, sample.labels, predictions)
    per_target = list(task.scoring.by_target(labelled).values())
    if not per_target:  # Only a multilabel task has several targets.
        per_target = [TargetRows(task.scoring, labelled)]
    for scoring, rows in per_target:
        interval = scoring.estimates(rows).intervals.get(task.aim.measure)
        if interval and interval[1] < task.aim.value:
            return True
    return False


def _maps_by_patient(
    saved: SavedModel, task: Task, cohort: Cohort, features: FeatureSet, bags: BagStore
) -> list[list[HeldOutMap]]:
    """The summaries of each patient's heatmaps, if the model gives patch probabilities."""
    if not (task.background and saved.info.gives_patch_probability):
        return []
    background = task.outputs.index(task.background)
    by_patient = []
    for slides in cohort.patients(cohort.rows):
        is_background = {slide: cohort.rows[slide].label == task.background for slide in slides}
        by_patient.append(
            list(summarise_maps(saved.folds, features, bags, is_background, background))
        )
    return by_patient


def _alarms_have_shifted(earlier: FalseAlarms | None, by_patient: list[list[HeldOutMap]]) -> bool:
    """Whether the background slides' strongest findings differ from those in training."""
    from scipy.stats import mannwhitneyu

    if earlier is None or earlier.why_no_rates:  # The model has no rates that could be kept.
        return True
    strengths = []
    for maps in by_patient:
        normal = [each for each in maps if each.is_background]
        if any(earlier.why_too_large(each.patches) for each in normal):
            return True  # The model's own rates would be unknown on such slides.
        if normal:  # A patient's slides are not independent, so only one of them is tested.
            strengths.append(normal[0].strongest)
    return bool(mannwhitneyu(strengths, earlier.strengths).pvalue < SIGNIFICANCE)


def _novelty_has_shifted(meter: NoveltyMeter, means: list[NDArray]) -> bool:
    """Whether more of these patients are flagged than chance explains, by their slides' means."""
    from scipy.stats import binom

    flagged = sum(np.median(meter.novelty(of_patient)) > 1 for of_patient in means)
    # No model's limit flags more ordinary slides than this share.
    return bool(binom.sf(flagged - 1, len(means), 1 - USUAL_SHARE) < SIGNIFICANCE)


def _with_novelty(lab: Lab, meter: NoveltyMeter, means: list[NDArray]) -> Lab:
    """Centre the novelty meter on the lab's mean, and widen its limit to hold the lab's slides."""
    centres = np.array([of_patient.mean(axis=0) for of_patient in means])
    # A slide's distance from the other patients' mean estimates that of a new patient's slide.
    of_others = (centres.sum(axis=0) - centres) / (len(means) - 1)
    left_out = [
        replace(meter, mean=centre).novelty(of_patient)
        for centre, of_patient in zip(of_others, means, strict=True)
    ]
    limit = meter.limit.item() * max(1, limit_for(np.concatenate(left_out)))
    return lab.model_copy(update={"centre": tuple(centres.mean(axis=0).tolist()), "limit": limit})
