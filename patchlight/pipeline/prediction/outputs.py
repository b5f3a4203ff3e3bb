"""From the image model's raw outputs to the prediction that is given, and those beside it."""

from collections.abc import Mapping

from numpy.typing import NDArray

from patchlight.store.model_info import BASELINE, COMBINED, IMAGE, Fitted, ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.clinical import Bags, with_covariates


def raw_outputs(
    fitted: Fitted, image: NDArray, baseline: NDArray | None, covariates: Bags
) -> dict[str, NDArray]:
    """Each of the models' (bags, outputs), by the names of their calibrations."""
    outputs = {IMAGE: image, **with_covariates(fitted.clinical, image, covariates)}
    if baseline is not None and BASELINE in fitted.other_calibrations:
        outputs[BASELINE] = baseline
    return outputs


def call(task: Task, fitted: Fitted, outputs: Mapping[str, NDArray], row: int) -> BagPrediction:
    each = {name: task.predict(outputs[name][row], fitted.calibrations[name]) for name in outputs}
    return each.pop(COMBINED if fitted.clinical else IMAGE).model_copy(update={"others": each})


def at_horizons(task: Task, info: ModelInfo, prediction: SlidePrediction) -> SlidePrediction:
    """A stored prediction with its risks at the task's horizons, which may be others."""
    fitted = info.fitted_for(prediction.fold)

    def restated(bag: BagPrediction) -> BagPrediction:
        known = bag.others.keys() & fitted.calibrations.keys()
        others = {
            name: task.with_risks(bag.others[name], fitted.calibrations[name]) for name in known
        }
        return task.with_risks(bag, fitted.deciding).model_copy(
            update={"others": bag.others | others}
        )

    return prediction.with_bags(restated)
