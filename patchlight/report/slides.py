"""What pages and lists say of each slide's prediction, in a pathologist's words."""

import math
from dataclasses import dataclass

from patchlight.cautions import Caution, CautionKind, Scope, most_serious_first
from patchlight.heatmaps.summary import Summary
from patchlight.report.cautions import heatmap_cautions, new_slide_cautions, slide_cautions
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.store.result import stored_predictions
from patchlight.tasks.base import Task
from patchlight.text import listing, natural_order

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


@dataclass(frozen=True)
class Case:
    """One slide's row. `value` is the number by which its task lists it, under `heading`.

    `need_of_annotation` grows with a wrong or doubtful call, and with patches of unsure class.
    """

    slide: str
    patient: str
    prediction: BagPrediction
    heading: str
    value: float
    label: str | None
    error: float | None
    flags: str
    is_undecided: bool
    has_page: bool
    findings: dict[str, object]
    doubt: float
    need_of_annotation: float
    was_seen: bool


def list_cases(folder: OutputFolder, task: Task, info: ModelInfo) -> list[Case]:
    drawn, display = set(folder.scored_slides()), task.display

    def case(prediction: SlidePrediction) -> Case:
        call, label, findings = prediction.of_slide, prediction.label, prediction.findings
        own = [*page_cautions(task, info, prediction), *new_slide_cautions(info, prediction, None)]
        own = [caution for caution in own if caution.kind.scope == Scope.SLIDE]
        error, doubt = display.error(call, label) if label else None, display.doubt(call)
        unsure, (heading, value) = findings.unsure_patches if findings else 0, display.listed(call)
        return Case(
            slide=prediction.slide,
            patient=prediction.patient,
            prediction=call,
            heading=heading,
            value=value,
            label=label,
            error=error,
            flags=" ".join(caution.first_sentence for caution in own),
            is_undecided=any(caution.kind == CautionKind.UNDECIDED for caution in own),
            has_page=prediction.slide in drawn,
            findings=findings.cells() if findings else {},
            doubt=doubt,
            need_of_annotation=(error is not None) + doubt + math.log10(1 + unsure),
            was_seen=prediction.was_seen,
        )

    predictions = stored_predictions(folder)
    return [case(predictions[slide]) for slide in sorted(predictions, key=natural_order)]
