"""Summarising a cohort by the typical level of a few measures that each slide has.

model.json stores this summary of the training cohort, so that later cohorts can be set beside it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.store.drift import Measure, TrainingCohort
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of

SlideValues = dict[str, float]
"""One slide's value of each measure that is known for it."""

FAILED = Measure(heading="Failed", subject="the share of slides that fail", is_share=True)
NOVELTY = Measure(heading="Novelty", subject="the slides' novelty")
# By their names in an outcome. They do not depend on the model.
QUALITY = {
    "stain_density": Measure(
        heading="Stain density", subject="the stain", directions=("paler", "darker")
    ),
    "stain_hue": Measure(heading="Stain hue", subject="the stain", directions=("redder", "bluer")),
    "blurred_share": Measure(
        heading="Blurred", subject="the share of tissue out of focus", is_share=True
    ),
}


def with_training_cohort(
    info: ModelInfo, predictions: Collection[SlidePrediction], outcomes: Mapping[str, Outcome]
) -> ModelInfo:
    """Return `info` with the levels of each measure in the out-of-fold predictions."""
    task = task_of(info)
    measures = measures_of(task, predictions)
    del measures["failed"]  # A slide that failed was not trained on.
    slides = [slide_values(task, outcomes[p.slide], p) for p in predictions if p.slide in outcomes]
    quartiles = {}
    for name, measure in measures.items():
        values = values_of(slides, name)
        if len(values) and not measure.is_share:
            quartiles[name] = np.quantile(values, (0.25, 0.75)).round(4).tolist()
    cohort = TrainingCohort(
        model_id=info.model_id,
        slides=len(slides),
        values=levels(slides, measures),
        quartiles=quartiles,
    )
    return info.model_copy(update={"training_cohort": cohort})


def measures_of(task: Task, predictions: Iterable[SlidePrediction]) -> dict[str, Measure]:
    """Return the measures, by the names under which they are stored.

    They include the share of slides predicted as each class or, if the task predicts no class, the
    predicted number.
    """
    of_task = {}
    prediction = next(iter(predictions), None)
    if prediction:
        for name in task.display.positives(prediction.of_slide):
            of_task[f"called_{name}"] = Measure(
                heading=f"Predicted {name}", subject=f"the share predicted as {name}", is_share=True
            )
        if not of_task:
            heading, _ = task.display.listed(prediction.of_slide)
            subject = f"the predicted {heading.lower()}"
            of_task["predicted"] = Measure(heading=heading, subject=subject)
    return {"failed": FAILED, **of_task, "novelty": NOVELTY, **QUALITY}


def slide_values(task: Task, outcome: Outcome, prediction: SlidePrediction | None) -> SlideValues:
    values = {name: getattr(outcome, name) for name in QUALITY}
    values["failed"] = outcome.status == "failed"
    if prediction:
        for name, is_predicted in task.display.positives(prediction.of_slide).items():
            values[f"called_{name}"] = is_predicted
        _, values["predicted"] = task.display.listed(prediction.of_slide)
        values["novelty"] = prediction.novelty
    return {name: float(value) for name, value in values.items() if value is not None}


def values_of(slides: Iterable[SlideValues], name: str) -> NDArray:
    """Return the values of one measure, from the slides that have it."""
    return np.array([slide[name] for slide in slides if name in slide])


def levels(slides: Sequence[SlideValues], measures: Mapping[str, Measure]) -> dict[str, float]:
    """Return the slides' mean of each measure that is a share, and their median of each other."""
    found = {}
    for name, measure in measures.items():
        values = values_of(slides, name)
        if len(values):
            level = np.mean(values) if measure.is_share else np.median(values)
            found[name] = round(float(level), 4)
    return found
