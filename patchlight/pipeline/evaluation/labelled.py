"""Predictions joined to their labels, by patient and by slide, and their metrics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from patchlight.store.predictions import SlidePrediction
from patchlight.tasks.base import LabelledPredictions, Task

Levels = dict[str, LabelledPredictions]


def join_labels(
    task: Task, predictions: Iterable[SlidePrediction], labels: Mapping[str, str]
) -> Levels:
    """The labelled predictions under "slide", and under "patient" if any patient has one label."""
    slides = sorted((made for made in predictions if made.slide in labels), key=lambda m: m.slide)
    by_patient = defaultdict(list)
    for made in slides:
        by_patient[made.patient].append(made)
    agreed = [
        own[0] for _, own in sorted(by_patient.items()) if len({labels[m.slide] for m in own}) == 1
    ]

    def level(name: str, rows: list[SlidePrediction]) -> LabelledPredictions:
        predictions = (getattr(made, f"of_{name}") for made in rows)
        return LabelledPredictions(
            names=np.array([getattr(made, name) for made in rows]),
            patients=np.array([made.patient for made in rows]),
            targets=task.targets([labels[made.slide] for made in rows]),
            predictions=np.fromiter(predictions, object),
        )

    levels = {"patient": agreed, "slide": slides}
    return {name: level(name, rows) for name, rows in levels.items() if rows}


def main_level(levels: Levels) -> str:
    """The level to report: by patient, unless that would leave some patients out."""
    patients = len(levels["patient"].names) if "patient" in levels else 0
    return "patient" if patients == len(set(levels["slide"].patients)) else "slide"


def metrics_by_level(task: Task, levels: Levels) -> dict[str, Any]:
    metrics = {name: task.metrics(labelled) for name, labelled in levels.items()}
    return {**task.identity(), "main_level": main_level(levels), **metrics}
