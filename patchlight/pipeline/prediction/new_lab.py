"""Fitting a saved model to a few of another lab's slides, with its weights as they are.

The model's own calibration rests on far more patients. So each part of it stays, unless these
slides show that it does not hold in their lab.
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
from patchlight.heatmaps.summary import FEWEST_SLIDES, FalseAlarms
from patchlight.models.inference import bag_logits
from patchlight.pipeline.prediction.held_out_maps import HeldOutMap, false_alarms_of, glances
from patchlight.pipeline.prediction.novelty import USUAL_SHARE, NoveltyMeter, limit_for
from patchlight.pipeline.prediction.outputs import raw_outputs
from patchlight.pipeline.prediction.predictor import SavedModel
from patchlight.stats.classes import auroc
from patchlight.store.model_info import COMBINED, IMAGE, Calibration, Lab, ModelInfo, patient_digest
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
from patchlight.tasks.scoring import LabelledPredictions
from patchlight.text import count

log = logging.getLogger(__name__)

FEWEST_OF_A_CLASS, FEWEST_FOR_NOVELTY = 3, 5
BACKWARDS_AUROC = 0.35
CALLS, FALSE_ALARMS, NOVELTY = "calls", "false-alarm rates", "novelty"


def for_lab(
    saved: SavedModel,
    task: Task,
    cohort: Cohort,
    features: FeatureSet,
    bags: BagStore,
    covariates: Mapping[str, Covariates],
    is_aimed: bool,
) -> tuple[ModelInfo, list[HeldOutMap]]:
    """The model's description with the parts that have shifted fitted again, and the slides' maps.

    With `is_aimed`, the user has asked that the task's operating point be set on these slides.
    """
    info, is_changed = saved.info, {}
    if _can_check_calls(task, cohort, is_aimed):
        info = info.recalibrated(_calls(saved, task, cohort, bags, covariates, is_aimed))
        is_changed[CALLS] = info != saved.info

    by_patient = _glances(saved, task, cohort, features, bags)
    seen = [glance for of_patient in by_patient for glance in of_patient]
    reference = false_alarms_of(seen)
    if reference and reference.why_no_rates:
        log.warning(
            "The false-alarm rates stay the model's own. They take %d '%s' slides, not %d.",
            *(FEWEST_SLIDES, task.background, len(reference.strengths)),
        )
    elif reference:
        is_changed[FALSE_ALARMS] = _alarms_have_shifted(info.calibration.false_alarms, by_patient)
    if is_changed.get(FALSE_ALARMS):
        calibration = info.calibration.model_copy(update={"false_alarms": reference})
        info = info.recalibrated({IMAGE: calibration})

    lab = info.lab or Lab(slides=0, fitted=())
    patients = cohort.patients(cohort.rows)
    if saved.meter and len(patients) < FEWEST_FOR_NOVELTY:
        log.warning("Novelty stays the model's own. It takes %d patients.", FEWEST_FOR_NOVELTY)
    elif saved.meter:
        means = [bags.means([slide] for slide in slides) for slides in patients]
        is_changed[NOVELTY] = _are_unlike(saved.meter, means)
        if is_changed[NOVELTY]:
            lab = lab.model_copy(update=_novelty(saved.meter, means))

    if not is_changed:
        raise InputError(
            f"{count(len(cohort.rows), 'labelled slide')} cannot calibrate anything. Give at least "
            f"{FEWEST_OF_A_CLASS} patients of each class, or {FEWEST_SLIDES} background slides."
        )
    _tell(is_changed)
    fitted = [part for part in is_changed if is_changed[part]]
    if not fitted:
        return info, seen
    parts = tuple(dict.fromkeys([*lab.fitted, *fitted]))
    lab = lab.model_copy(update={"slides": lab.slides + len(cohort.rows), "fitted": parts})
    return _having_seen(info, cohort, features).model_copy(update={"lab": lab}), seen


def _tell(is_changed: dict[str, bool]) -> None:
    for part in is_changed:
        if is_changed[part]:
            log.info("Fitted to this lab: the %s.", part)
        else:
            log.info("Left unchanged, since these slides show no shift: the %s.", part)


def _having_seen(info: ModelInfo, cohort: Cohort, features: FeatureSet) -> ModelInfo:
    """Its figures on these slides would flatter it, as those on its training slides do."""
    slides = {digest(features.files[slide].slide_id) for slide in cohort.rows}
    patients = {patient_digest(info.inputs_digest, row.patient) for row in cohort.rows.values()}
    seen = {
        "training_slides": tuple(sorted(slides.union(info.training_slides))),
        "training_patients": tuple(sorted(patients.union(info.training_patients))),
    }
    return info.model_copy(update=seen)


def _can_check_calls(task: Task, cohort: Cohort, is_aimed: bool) -> bool:
    if not task.display.tissue_classes():
        if not task.aim:
            log.warning(
                "The calls stay the model's own. Only those of a classification are fitted."
            )
        return bool(task.aim)
    if min(cohort.patient_counts()[name] for name in task.outputs) >= FEWEST_OF_A_CLASS:
        return True
    needed = f"They take {FEWEST_OF_A_CLASS} patients of each class."
    if is_aimed:
        raise InputError(f"The calls cannot be set to {task.aim} on these slides. {needed}")
    log.warning("The calls stay the model's own. %s", needed)
    return False


def _calls(
    saved: SavedModel,
    task: Task,
    cohort: Cohort,
    bags: BagStore,
    covariates: Mapping[str, Covariates],
    is_aimed: bool,
) -> dict[str, Calibration]:
    """Each model's calibration in this lab, or none if the model's predictions hold there."""
    info, groups = saved.info, cohort.bags(cohort.rows)
    each, targets = list(map(bags.bag, groups)), task.targets(cohort.labels(groups))
    outputs = raw_outputs(
        info,
        bag_logits(saved.folds, each),
        saved.baseline.of_bags(each) if saved.baseline else None,
        [[covariates.get(slide, {}) for slide in group] for group in groups],
    )
    deciding = COMBINED if info.clinical else IMAGE
    if task.display.tissue_classes():
        _refuse_backwards(targets, softmax(outputs[deciding]))
    patients = np.array([cohort.rows[group[0]].patient for group in groups])
    fitted = {
        name: _refitted(
            task, info.calibrations[name], Sample(raw, targets, patients), info.coverage, is_aimed
        )
        for name, raw in outputs.items()
    }
    # The baseline and the clinical model are only for comparison, and each test can err.
    has_shifted = any(fitted[name] != info.calibrations[name] for name in (IMAGE, deciding))
    return fitted if has_shifted else {}


def _refuse_backwards(labels: NDArray, likely: NDArray) -> None:
    rarest = np.bincount(labels).min()
    error = math.sqrt((len(labels) + 1) / (12 * rarest * (len(labels) - rarest)))
    # A few slides can be ranked backwards by chance, as far as this error of an AUROC allows.
    if auroc(labels, likely) < min(BACKWARDS_AUROC, 0.5 - 1.645 * error):
        raise InputError(
            "The model ranks these slides the wrong way round, which no calibration can mend. "
            "Check that the table's classes are not swapped."
        )


def _refitted(
    task: Task, earlier: Calibration, sample: Sample, coverage: float, is_aimed: bool
) -> Calibration:
    """Offsets, temperature, threshold and sets, each if needed. In multilabel, only thresholds."""
    held_out = HeldOut(sample.outputs, sample.labels, len(set(sample.patients)))
    is_classes, are_enough = bool(task.display.tissue_classes()), not too_few(held_out, coverage)
    fitted = rescaled(earlier, sample, are_enough) if is_classes else earlier
    if is_aimed or _misses_aim(task, fitted, sample):
        fitted = task.aimed(fitted, held_out)
    if not (is_classes and are_enough) or fitted.why_not:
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
    for scoring, rows in task.scoring.by_target(labelled).values() or [(task.scoring, labelled)]:
        interval = scoring.estimates(rows).intervals.get(task.aim.measure)
        if interval and interval[1] < task.aim.value:
            return True
    return False


def _glances(
    saved: SavedModel, task: Task, cohort: Cohort, features: FeatureSet, bags: BagStore
) -> list[list[HeldOutMap]]:
    """Each patient's maps."""
    if not (task.background and saved.info.gives_patch_probability):
        return []
    background, by_patient = task.outputs.index(task.background), []
    for slides in cohort.patients(cohort.rows):
        is_background = {slide: cohort.rows[slide].label == task.background for slide in slides}
        by_patient.append(list(glances(saved.folds, features, bags, is_background, background)))
    return by_patient


def _alarms_have_shifted(earlier: FalseAlarms | None, by_patient: list[list[HeldOutMap]]) -> bool:
    """Whether the background slides' strongest findings rank apart from the model's own."""
    from scipy.stats import mannwhitneyu

    if earlier is None or earlier.why_no_rates:  # The model has no rates that could be kept.
        return True
    normal = ([each.strongest for each in maps if each.is_background] for maps in by_patient)
    # One slide speaks for each patient, whose others are alike.
    strengths = [of_patient[0] for of_patient in normal if of_patient]
    return bool(mannwhitneyu(strengths, earlier.strengths).pvalue < SIGNIFICANCE)


def _are_unlike(meter: NoveltyMeter, means: list[NDArray]) -> bool:
    """Whether more of these patients are flagged than chance explains, by their slides' means."""
    from scipy.stats import binom

    flagged = sum(np.median(meter.novelty(of_patient)) > 1 for of_patient in means)
    # No model's limit flags more ordinary slides than this share.
    return bool(binom.sf(flagged - 1, len(means), 1 - USUAL_SHARE) < SIGNIFICANCE)


def _novelty(meter: NoveltyMeter, means: list[NDArray]) -> dict[str, object]:
    """The training cohort's spread around the lab's mean, widened to hold the lab's slides."""
    centres = np.array([of_patient.mean(axis=0) for of_patient in means])
    # A slide's distance from the other patients' mean is how a new patient's would lie.
    of_others = (centres.sum(axis=0) - centres) / (len(means) - 1)
    left_out = [
        replace(meter, mean=centre).novelty(of_patient)
        for centre, of_patient in zip(of_others, means, strict=True)
    ]
    limit = meter.limit.item() * max(1, limit_for(np.concatenate(left_out)))
    return {"centre": tuple(centres.mean(axis=0).tolist()), "limit": limit}
