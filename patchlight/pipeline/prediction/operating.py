"""Another operating point for a saved model, from the held-out predictions of its training."""

from collections.abc import Iterable

import numpy as np

from patchlight.pipeline.prediction.calls import raw_outputs
from patchlight.release import VERSION
from patchlight.store.model_info import BASELINE, ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction, by_patient
from patchlight.tasks.base import HeldOut, Task


def at_operating_point(
    info: ModelInfo, task: Task, held_out: Iterable[SlidePrediction]
) -> ModelInfo:
    """The model with the thresholds that `train` would have given it for the task's aim."""
    bags: list[tuple[BagPrediction, list[SlidePrediction]]] = []
    for slides in by_patient(p for p in held_out if p.label).values():
        is_one_bag = len({slide.label for slide in slides}) == 1
        bags += (
            [(slides[0].of_patient, slides)] if is_one_bag else [(s.of_slide, [s]) for s in slides]
        )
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
    aimed = {
        name: task.aimed(info.calibrations[name], HeldOut(outputs[name], targets, len(bags)))
        for name in outputs
    }
    return derived(info.recalibrated(aimed), task)


def derived(info: ModelInfo, task: Task) -> ModelInfo:
    """A changed description, as that of a model of its own."""
    about = {"patchlight_version": VERSION, "parent_id": info.model_id, "aim": task.aim}
    return info.model_copy(update=about).identified()
