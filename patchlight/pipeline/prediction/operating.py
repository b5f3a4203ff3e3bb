"""Another operating point or prevalence for a saved model, from its held-out predictions."""

from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.pipeline.prediction.calls import raw_outputs
from patchlight.release import VERSION
from patchlight.store.model_info import BASELINE, ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction, by_patient
from patchlight.tasks.base import HeldOut, Task
from patchlight.tasks.calibration import PREVALENCE, softmax
from patchlight.tasks.recalibration import (
    Sample,
    moved_to,
    prevalence_of,
    with_prevalence,
    with_sets,
)


def at_operating_point(
    info: ModelInfo, task: Task, held_out: Iterable[SlidePrediction]
) -> ModelInfo:
    """The model with the thresholds that `train` would have given it for the task's aim."""
    aimed = {
        name: task.aimed(
            info.calibrations[name], HeldOut(each.outputs, each.labels, len(each.labels))
        )
        for name, each in _samples(info, task, held_out).items()
    }
    return info.recalibrated(aimed)


def stating_prevalence(
    info: ModelInfo, task: Task, held_out: Collection[SlidePrediction]
) -> ModelInfo:
    """A classifier's description with its prevalence, if that can be found. Early ones lack it."""
    own = info.calibration
    if PREVALENCE in own.parameters or not task.display.tissue_classes():
        return info
    if not own.offset:  # Its probabilities take all classes to be equally common.
        shares = np.ones(len(task.outputs))
    elif held_out:
        labels = task.targets([str(slides[0].label) for _, slides in _bags(held_out)])
        shares = np.bincount(labels, minlength=len(task.outputs)).clip(min=0.5)
    elif task.has_threshold and not info.aim:  # This threshold estimates the prevalence.
        shares = np.array([1 - own.threshold, own.threshold])
    elif not task.background:  # Its network has next to no bias of its own to be offset.
        shares = softmax(own.offset)
    else:
        return info
    shares = shares / shares.sum()
    stated = {name: with_prevalence(each, shares) for name, each in info.calibrations.items()}
    return info.recalibrated(stated)


def at_prevalence(
    info: ModelInfo, task: Task, share: float | None, held_out: Collection[SlidePrediction]
) -> ModelInfo:
    """The model for a population of which this share is positive, if one is given.

    Its prediction sets are fitted again, if there are held-out predictions.
    """
    if share is None:
        return info
    shares = _class_shares(task, prevalence_of(info.calibration), share)
    if np.allclose(shares, prevalence_of(info.calibration)):
        return info
    samples, moved = _samples(info, task, held_out), {}
    for name, earlier in info.calibrations.items():
        moved[name] = moved_to(earlier, shares)
        if task.aim and task.aim.measure == "threshold":  # The user chose that very probability.
            moved[name] = moved[name].model_copy(update={"threshold": earlier.threshold})
        if held_out and earlier.least_probability is not None:
            moved[name] = with_sets(moved[name], samples[name], info.coverage)
    return info.recalibrated(moved)


def require_positives(task: Task) -> None:
    """Refuse --prevalence where one number does not say how common each class is."""
    if not (task.display.tissue_classes() and (task.has_threshold or task.background)):
        raise InputError(
            "In 'calibrate', --prevalence is for a classification with two classes, or with a "
            "background, where it is the share of all other classes. Leave it out."
        )


def _class_shares(task: Task, earlier: NDArray, share: float) -> NDArray:
    """Of more than two classes, all but the background are positive, and keep their proportions."""
    classes = np.array(task.outputs)
    is_positive = classes != task.background
    if task.has_threshold:
        is_positive = classes == (task.positive or classes[1])
    return np.where(is_positive, share * earlier / earlier[is_positive].sum(), 1 - share)


def _bags(held_out: Iterable[SlidePrediction]) -> list[tuple[BagPrediction, list[SlidePrediction]]]:
    """The bags as training made them, each with its prediction and its slides."""
    bags: list[tuple[BagPrediction, list[SlidePrediction]]] = []
    for slides in by_patient(p for p in held_out if p.label).values():
        is_one_bag = len({slide.label for slide in slides}) == 1
        bags += (
            [(slides[0].of_patient, slides)] if is_one_bag else [(s.of_slide, [s]) for s in slides]
        )
    return bags


def _samples(info: ModelInfo, task: Task, held_out: Iterable[SlidePrediction]) -> dict[str, Sample]:
    """Each of the models' raw outputs for the held-out bags, by the name of its calibration."""
    bags = _bags(held_out)
    image, baseline = np.zeros((2, len(bags), len(task.outputs)))
    for row, (call, slides) in enumerate(bags):
        fold = info.fitted_for(slides[0].fold)
        image[row] = fold.calibration.undo(call.of_image.logits)
        if BASELINE in fold.other_calibrations:
            baseline[row] = fold.other_calibrations[BASELINE].undo(call.others[BASELINE].logits)
    outputs = raw_outputs(
        info, image, baseline, [[s.covariates for s in slides] for _, slides in bags]
    )
    targets = task.targets([str(slides[0].label) for _, slides in bags])
    patients = np.array([slides[0].patient for _, slides in bags])
    return {name: Sample(outputs[name], targets, patients) for name in outputs}


def derived(info: ModelInfo, task: Task) -> ModelInfo:
    """A changed description, as that of a model of its own."""
    about = {"patchlight_version": VERSION, "parent_id": info.model_id, "aim": task.aim}
    return info.model_copy(update=about).identified()
