"""From the image model's raw outputs to the main prediction and those of the other models."""

from collections.abc import Mapping

from numpy.typing import NDArray

from patchlight.store.model_info import BASELINE, IMAGE, Fitted, ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.clinical import Bags, with_covariates


def raw_outputs(
    fitted: Fitted, image: NDArray, baseline: NDArray | None, covariates: Bags
) -> dict[str, NDArray]:
    """Each model's uncalibrated (bags, outputs) array, by the model's name."""
    outputs = {IMAGE: image, **with_covariates(fitted.clinical, image, covariates)}
    if baseline is not None and BASELINE in fitted.other_calibrations:
        outputs[BASELINE] = baseline
    return outputs


def bag_prediction(
    task: Task, fitted: Fitted, outputs: Mapping[str, NDArray], row: int
) -> BagPrediction:
    """The main model's prediction for one row of `raw_outputs`, with the others' attached."""
    others = {name: task.predict(outputs[name][row], fitted.calibrations[name]) for name in outputs}
    main = others.pop(fitted.main_model)
    return main.model_copy(update={"others": others})


def at_horizons(task: Task, info: ModelInfo, prediction: SlidePrediction) -> SlidePrediction:
    """A stored prediction with its risks computed again, at the task's current horizons."""
    fitted = info.fitted_for(prediction.fold)

    def with_new_risks(bag: BagPrediction) -> BagPrediction:
        others = dict(bag.others)
        for name, calibration in fitted.calibrations.items():
            if name in others:
                others[name] = task.with_risks(others[name], calibration)
        return task.with_risks(bag, fitted.final_calibration).model_copy(update={"others": others})

    return prediction.with_bags(with_new_risks)
