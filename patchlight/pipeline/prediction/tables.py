"""predictions.csv, patients.csv and lesions.csv."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import Calibration
from patchlight.store.predictions import (
    FINDINGS_COLUMNS,
    LesionRow,
    SlideFindings,
    SlidePrediction,
    by_patient,
)
from patchlight.store.tables import write_table
from patchlight.tasks.base import Task

_LAST_COLUMNS = ("threshold", "prediction_set", "unlike_training", "novelty", "in_training")


def write_prediction_tables(
    folder: OutputFolder, task: Task, predictions: Iterable[SlidePrediction]
) -> None:
    slides = sorted(predictions, key=lambda made: made.slide)
    blank = task.cells(task.predict(np.zeros(len(task.outputs)), Calibration()))
    source = (
        [*task.label_cells(None), "fold"] if any(made.fold for made in slides) else ["in_training"]
    )
    shared = sorted([*blank, *source, "unlike_training", "novelty"], key=_place)
    findings = {made.slide: made.findings for made in slides if made.findings}
    if findings:
        _write_lesions(folder.table("lesions"), findings)
    slide_rows = (
        {"slide": made.slide, **_row(task, [made]), **task.cells(made.of_slide)}
        | (made.findings.cells() if made.findings else {})
        for made in slides
    )
    columns = ["slide", "patient", *shared, *(FINDINGS_COLUMNS if findings else ())]
    write_table(folder.table("predictions"), columns, slide_rows)
    rows = (
        _row(task, own) | task.cells(own[0].of_patient) for _, own in by_patient(slides).items()
    )
    write_table(folder.table("patients"), ["patient", "slides", *shared], rows)


def _place(column: str) -> int:
    return _LAST_COLUMNS.index(column) if column in _LAST_COLUMNS else -1


def _write_lesions(path: Path, findings: Mapping[str, SlideFindings]) -> None:
    rows = (
        {"slide": slide, "lesion": number, "class": lesion.of_class, **dict(lesion)}
        for slide, own in findings.items()
        for number, lesion in enumerate(own.largest, 1)
    )
    measures = [name for name in LesionRow.model_fields if name != "of_class"]
    write_table(path, ["slide", "lesion", "class", *measures], rows)


def _row(task: Task, slides: list[SlidePrediction]) -> dict[str, object]:
    labels = {made.label for made in slides}
    strangest = max(slides, key=lambda made: made.novelty or 0)
    return {
        "patient": slides[0].patient,
        "slides": len(slides),
        **task.label_cells(labels.pop() if len(labels) == 1 else None),
        "fold": slides[0].fold,
        "unlike_training": strangest.is_unlike,
        "novelty": strangest.novelty,
        "in_training": any(made.in_training or made.patient_in_training for made in slides),
    }
