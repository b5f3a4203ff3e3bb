"""What pages and lists say of each slide's prediction, in a pathologist's words."""

import math
from dataclasses import dataclass

from patchlight.cautions import Caution, CautionKind, Scope, Severity, most_serious_first
from patchlight.heatmaps.records import Summary
from patchlight.report.cautions import (
    heatmap_cautions,
    outlier_cautions,
    slide_cautions,
    tiling_differences,
)
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes, tissue_cautions
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.store.result import open_result
from patchlight.tasks.base import Task
from patchlight.text import listing, natural_order

NO_CHANCES = "These figures rank slides, but are not true chances."


def slide_summary(
    task: Task, info: ModelInfo, prediction: SlidePrediction, outcome: Outcome | None
) -> Summary:
    """The prediction, facts and cautions that are shown beside a slide's heatmap."""
    summary = task.display.legend(prediction.of_slide, info, info.calibration).summary
    was_not_fitted = info.fitted_for(prediction.fold).final_calibration.why_not
    if was_not_fitted or tiling_differences(info, prediction, outcome):
        has_chances = "Probability" in summary.facts
        summary.facts["Not calibrated"] = NO_CHANCES if has_chances else task.display.uncalibrated
    if info.clinical:
        alone = task.display.legend(prediction.of_slide.of_image, info, info.calibration).summary
        summary.facts["Rests on"] = f"the image and on {listing(info.covariates, 20)}"
        summary.facts["The image alone"] = (
            f"{alone.prediction}. The colours show only the image's part."
        )
    if prediction.label is not None:
        summary.facts["Label"] = prediction.label
    if prediction.fold is not None:
        unit = "patient" if prediction.has_patient else "slide"
        summary.facts["Fair test"] = f"The model had not seen this {unit}."
    summary.cautions.extend(map(str, page_cautions(task, info, prediction, outcome)))
    return summary


def page_cautions(
    task: Task, info: ModelInfo, prediction: SlidePrediction, outcome: Outcome | None
) -> list[Caution]:
    """The cautions on a slide's page, with the most serious first. None rests on other slides."""
    cautions = [
        *heatmap_cautions(info, prediction.fold),
        *slide_cautions(info, prediction, outcome),
    ]
    if outcome:
        cautions += tissue_cautions([outcome]).get(outcome.slide, [])
    rivals = task.display.rivals(prediction.of_slide)
    if rivals:
        cautions.append(CautionKind.UNDECIDED(rivals=listing(rivals)))
    return most_serious_first(cautions)


@dataclass(frozen=True)
class Case:
    """One slide's row in a list of cases.

    Attributes:
        heading: The heading of the column that holds `value`.
        value: The number by which the task lists slides.
        threshold: The `value` at which the prediction changes, if there is one.
        error: How wrong the prediction is. None if it is right, or if the slide has no label.
        flags: The first sentence of each caution about this slide alone, but for minor ones.
        has_scores: Whether its patch scores are stored, from which a page can be drawn.
        findings: The slide's cells about findings in predictions.csv.
        uncertainty: The uncertainty of the prediction.
        need_of_annotation: A rank for annotating, which grows with a wrong or uncertain
            prediction and with the number of uncertain patches.
        was_seen: Whether the model was trained on the slide or on its patient.
    """

    slide: str
    patient: str
    prediction: BagPrediction
    heading: str
    value: float
    threshold: float | None
    label: str | None
    error: float | None
    flags: str
    is_undecided: bool
    has_scores: bool
    has_page: bool
    findings: dict[str, object]
    uncertainty: float
    need_of_annotation: float
    was_seen: bool


def list_cases(folder: OutputFolder, task: Task, info: ModelInfo) -> list[Case]:
    """A row for each predicted slide, in the natural order of their names."""
    scored = set(folder.scored_slides())
    predictions = open_result(folder).predictions()
    outcomes = read_outcomes(folder)
    return [
        _case(
            task,
            info,
            predictions[slide],
            outcomes.get(slide),
            has_scores=slide in scored,
            has_page=folder.heatmap(slide, ".html").exists(),
        )
        for slide in sorted(predictions, key=natural_order)
    ]


def _case(
    task: Task,
    info: ModelInfo,
    prediction: SlidePrediction,
    outcome: Outcome | None,
    *,
    has_scores: bool,
    has_page: bool,
) -> Case:
    of_slide = prediction.of_slide
    findings = prediction.findings
    cautions = [*page_cautions(task, info, prediction, outcome), *outlier_cautions(prediction)]
    # A minor caution, such as a coarse scan's, tends to be on every row and would hide the others.
    own_cautions = [
        caution
        for caution in cautions
        if caution.kind.scope == Scope.SLIDE and caution.kind.severity != Severity.LOW
    ]
    heading, value = task.display.listed(of_slide)
    error = task.display.error(of_slide, prediction.label) if prediction.label else None
    uncertainty = task.display.uncertainty(of_slide)
    penalty_if_wrong = 0 if error is None else 1
    unsure_patches = findings.unsure_patches if findings else 0
    return Case(
        slide=prediction.slide,
        patient=prediction.patient,
        prediction=of_slide,
        heading=heading,
        value=value,
        threshold=task.display.listed_threshold(of_slide),
        label=prediction.label,
        error=error,
        flags=" ".join(caution.first_sentence for caution in own_cautions),
        is_undecided=any(caution.kind == CautionKind.UNDECIDED for caution in own_cautions),
        has_scores=has_scores,
        has_page=has_page,
        findings=findings.cells() if findings else {},
        uncertainty=uncertainty,
        need_of_annotation=penalty_if_wrong + uncertainty + math.log10(1 + unsure_patches),
        was_seen=prediction.was_seen,
    )
