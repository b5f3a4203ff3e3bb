"""A folder's slides as rows of a list, for the report and the viewer."""

import math
from dataclasses import dataclass

from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.tasks.base import Task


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
    has_page: bool
    findings: dict[str, object]
    doubt: float
    need_of_marks: float


def list_cases(folder: OutputFolder, task: Task, info: ModelInfo) -> list[Case]:
    drawn = set(folder.scored_slides())

    def case(made: SlidePrediction) -> Case:
        flags = {
            "looks different from the training slides": made.is_unlike,
            "the model was trained on it": made.in_training,
            "the model was trained on this patient id": made.patient_in_training
            and not made.in_training,
            "undecided": bool(task.legend(made.of_slide, info, info.calibration).caution),
        }
        error = task.error(made.of_slide, made.label) if made.label else None
        unsure = made.findings.unsure_patches if made.findings else 0
        heading, value = task.listed(made.of_slide)
        return Case(
            slide=made.slide,
            patient=made.patient,
            prediction=made.of_slide,
            heading=heading,
            value=value,
            label=made.label,
            error=error,
            flags="; ".join(text for text, holds in flags.items() if holds),
            has_page=made.slide in drawn,
            findings=made.findings.cells() if made.findings else {},
            doubt=task.doubt(made.of_slide),
            need_of_marks=(error is not None) + task.doubt(made.of_slide) + math.log10(1 + unsure),
        )

    return [case(made) for made in stored_predictions(folder).values()]
