"""Labelled predictions by patient and by slide, and their metrics."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction, by_patient
from patchlight.tasks.base import LabelledPredictions, Task
from patchlight.text import count, listing

log = logging.getLogger(__name__)

Levels = dict[str, LabelledPredictions]


def labelled_levels(task: Task, predictions: Iterable[SlidePrediction]) -> Levels:
    """The labelled predictions by "slide" and, if most patients have one label, by "patient"."""
    predictions = sorted(predictions, key=lambda made: made.slide)
    slides = [made for made in predictions if made.label is not None]
    labelled = ([m for m in own if m.label is not None] for own in by_patient(predictions).values())
    agreed = [own[0] for own in labelled if len({made.label for made in own}) == 1]
    agreed.sort(key=lambda made: made.listed_patient or made.patient)

    def level(name: str, rows: list[SlidePrediction]) -> LabelledPredictions:
        patients = [made.listed_patient or made.patient for made in rows]
        return LabelledPredictions(
            names=np.array(patients if name == "patient" else [made.slide for made in rows]),
            patients=np.array(patients),
            targets=task.targets([str(made.label) for made in rows]),
            predictions=np.fromiter((getattr(made, f"of_{name}") for made in rows), object),
        )

    levels = {"slide": level("slide", slides)}
    if _has_same_patients(slides) and 2 * len(agreed) >= len(set(levels["slide"].patients)):
        return {"patient": level("patient", agreed), **levels}
    return levels


def _has_same_patients(slides: list[SlidePrediction]) -> bool:
    """Whether `predict` joined the slides into the patients that the labels have."""
    pairs = {(made.patient, made.listed_patient or made.patient) for made in slides}
    return all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


def main_level(levels: Levels) -> str:
    """The level to report: by patient, unless that would leave some patients out."""
    patients = len(levels["patient"].names) if "patient" in levels else 0
    return "patient" if patients == len(set(levels["slide"].patients)) else "slide"


def metrics_by_level(task: Task, predictions: Collection[SlidePrediction]) -> dict[str, Any]:
    levels = labelled_levels(task, predictions)
    metrics = {**task.identity(), "main_level": main_level(levels)}
    if metrics["main_level"] == "slide":
        metrics["why_by_slide"] = _why_by_slide([m for m in predictions if m.label is not None])
    return (
        metrics
        | {"patients": len(set(levels["slide"].patients))}
        | {name: task.metrics(labelled) for name, labelled in levels.items()}
    )


def _why_by_slide(slides: list[SlidePrediction]) -> str:
    labels = defaultdict(set)
    for made in slides:
        labels[made.listed_patient or made.patient].add(made.label)
    if mixed := sum(len(own) > 1 for own in labels.values()):
        return f"The slides of {count(mixed, 'patient')} differ in their labels."
    return (
        "A patient's slides were not predicted together. For figures by patient, run 'patchlight "
        "predict' again with --labels."
    )


def relabelled(
    predictions: Mapping[str, SlidePrediction], task: Task, table: Labels, model: ModelInfo | None
) -> list[SlidePrediction]:
    """The predictions with this table's labels and patients, which are looked up in a `model`'s."""
    truth = task.truth(table)
    if missing := [slide for slide in truth if slide not in predictions]:
        log.warning(
            "Not predicted, so left out: %s (%s).", count(len(missing), "slide"), listing(missing)
        )
    if truth.keys().isdisjoint(predictions):
        raise InputError(f"No slide has both a prediction and a label in {table.source}.")
    made_again = []
    for slide, made in predictions.items():
        patient = table.rows[slide].patient if table.has_patients and slide in truth else None
        is_seen = made.patient_in_training or bool(
            model and patient and model.was_trained_on(patient)
        )
        facts = {
            "label": truth.get(slide),
            "listed_patient": patient,
            "patient_in_training": is_seen,
        }
        made_again.append(made.model_copy(update=facts))
    return made_again
