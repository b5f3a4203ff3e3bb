"""A folder's slides as rows of a list, for the report and the viewer."""

import math
from dataclasses import dataclass

from patchlight.cautions import CautionKind, Scope
from patchlight.pipeline.cautions import new_slide_cautions
from patchlight.pipeline.prediction.summary import page_cautions
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.tasks.base import Task
from patchlight.text import natural_order


@dataclass(frozen=True)
class Case:
    """One slide's row. `value` is the number by which its task lists it, under `heading`.

    `need_of_marks` grows with a wrong or doubtful call, and with patches of unsure class.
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
    need_of_marks: float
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
            need_of_marks=(error is not None) + doubt + math.log10(1 + unsure),
            was_seen=prediction.was_seen,
        )

    predictions = stored_predictions(folder)
    return [case(predictions[slide]) for slide in sorted(predictions, key=natural_order)]
