"""What a slide's page says of its prediction, in a pathologist's words."""

from patchlight.cautions import Caution, CautionKind, most_serious_first
from patchlight.heatmaps.summary import Summary
from patchlight.pipeline.cautions import heatmap_cautions, slide_cautions
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import Task
from patchlight.text import listing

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
        unit = "slide" if prediction.patient == prediction.slide else "patient"
        summary.facts["Fair test"] = f"The model had not seen this {unit}."
    summary.cautions.extend(map(str, page_cautions(task, info, prediction)))
    return summary


def page_cautions(task: Task, info: ModelInfo, prediction: SlidePrediction) -> list[Caution]:
    cautions = [*heatmap_cautions(info, prediction.fold), *slide_cautions(info, prediction)]
    if rivals := task.display.legend(prediction.of_slide, info, info.calibration).rivals:
        cautions.append(CautionKind.UNDECIDED(rivals=listing(rivals)))
    return most_serious_first(cautions)
