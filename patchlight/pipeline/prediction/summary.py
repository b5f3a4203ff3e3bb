"""What a slide's page says of its prediction, in a pathologist's words."""

from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import Task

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


def slide_summary(task: Task, info: ModelInfo, made: SlidePrediction) -> dict[str, str]:
    """Headings and their text. "Caution" has a line for each, whose first sentence stands alone."""
    legend = task.legend(made.of_slide, info, info.calibration)
    lines = dict(legend.lines)
    if made.label is not None:
        lines["Label"] = made.label
    if made.fold is not None:
        lines["Fair test"] = "The model had not seen this patient."
    holds = {
        legend.caution: bool(legend.caution),
        UNLIKE: made.is_unlike,
        TRAINED_ON_SLIDE: made.in_training,
        TRAINED_ON_PATIENT: made.patient_in_training and not made.in_training,
    }
    cautions = [text for text in holds if holds[text]] + task.cautions(info)
    return lines | ({"Caution": "\n".join(cautions)} if cautions else {})
