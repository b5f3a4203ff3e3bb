"""What a slide's page says of its prediction, in a pathologist's words."""

from patchlight.heatmaps.summary import Summary
from patchlight.pipeline.cautions import BAD_MAP, EDITED, RUNS_HOT
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import Task
from patchlight.text import listing

UNLIKE = (
    "This slide looks different from those that the model learned from. That may be its stain, "
    "scanner or tissue. Do not rely on the call or the colours; read the slide yourself."
)
TRAINED_ON_SLIDE = (
    "The model was trained on this slide. It has been told the answer, so this call proves nothing."
)
TRAINED_ON_PATIENT = (
    "The model was trained on a patient with this id. If that is the same person, this call is "
    "easier for it than a new patient's."
)
MISSING = "The table has no {} for this slide, so the call takes that of the average patient."
FAR = "This patient's {} lies far outside what the model learned from. Check it in the table."
OUTVOTED = (
    "The call rests mostly on the slide's overall look, which the colours do not show. They come "
    "from a part of the model that has under half of the say."
)
NO_CHANCES = "These figures rank slides, but are not true chances."


def slide_summary(task: Task, info: ModelInfo, prediction: SlidePrediction) -> Summary:
    summary = task.display.legend(prediction.of_slide, info, info.calibration).summary
    if info.fitted_for(prediction.fold).deciding.why_not:
        has_chances = "Probability" in summary.facts
        summary.facts["Not calibrated"] = NO_CHANCES if has_chances else task.display.uncalibrated
    if info.clinical:
        alone = task.display.legend(prediction.of_slide.of_image, info, info.calibration).summary
        summary.facts["Rests on"] = f"the image and on {listing(info.covariates, 20)}"
        summary.facts["The image alone"] = f"{alone.call}. The colours show only the image's part."
    if prediction.label is not None:
        summary.facts["Label"] = prediction.label
    if prediction.fold is not None:
        summary.facts["Fair test"] = "The model had not seen this patient."
    missing, far = prediction.missing_covariates, info.far_covariates(prediction.covariates)
    holds = {
        BAD_MAP: info.map_check and not info.map_check.tells_apart,
        UNLIKE: prediction.is_unlike,
        TRAINED_ON_SLIDE: prediction.in_training,
        TRAINED_ON_PATIENT: prediction.patient_in_training and not prediction.in_training,
        MISSING.format(listing(missing)): missing,
        FAR.format(listing(far)): far,
        EDITED: info.is_edited,
        RUNS_HOT: info.runs_hot,
        OUTVOTED: info.gives_patch_probability and info.network_share(prediction.fold) < 0.5,
    }
    summary.cautions.extend(text for text in holds if holds[text])
    return summary
