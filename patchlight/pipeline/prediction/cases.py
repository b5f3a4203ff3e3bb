"""A folder's slides as rows of a list, for the report and the viewer."""

from dataclasses import dataclass

from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.predictions import BagPrediction, SlidePrediction
from patchlight.tasks.base import Task


@dataclass(frozen=True)
class Case:
    """One slide's row. `value` is the number by which its task lists it, under `heading`."""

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


def list_cases(folder: OutputFolder, task: Task) -> list[Case]:
    drawn = set(folder.scored_slides())

    def case(made: SlidePrediction) -> Case:
        flags = {"unlike the training cohort": made.is_unlike, "was in training": made.in_training}
        flags["its patient's id was in training"] = (
            made.patient_in_training and not made.in_training
        )
        heading, value = task.listed(made.of_slide)
        return Case(
            slide=made.slide,
            patient=made.patient,
            prediction=made.of_slide,
            heading=heading,
            value=value,
            label=made.label,
            error=task.error(made.of_slide, made.label) if made.label else None,
            flags="; ".join(text for text, holds in flags.items() if holds),
            has_page=made.slide in drawn,
            findings=made.findings.cells() if made.findings else {},
        )

    return [case(made) for made in stored_predictions(folder).values()]
