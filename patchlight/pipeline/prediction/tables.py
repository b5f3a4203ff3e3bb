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
from patchlight.tasks.display import Display

_LAST_COLUMNS = ("threshold", "prediction_set", "unlike_training", "novelty", "in_training")


def write_prediction_tables(
    folder: OutputFolder, task: Task, predictions: Iterable[SlidePrediction]
) -> None:
    display = task.display
    slides = sorted(predictions, key=lambda slide: slide.slide)
    blank = display.cells(task.predict(np.zeros(len(task.outputs)), Calibration()))
    source = (
        [*display.label_cells(None), "fold"] if any(s.fold for s in slides) else ["in_training"]
    )
    shared = sorted([*blank, *source, "unlike_training", "novelty"], key=_place)
    findings = {slide.slide: slide.findings for slide in slides if slide.findings}
    if findings:
        _write_lesions(folder.table("lesions"), findings)
    slide_rows = (
        {"slide": slide.slide, **_row(display, [slide]), **display.cells(slide.of_slide)}
        | (slide.findings.cells() if slide.findings else {})
        for slide in slides
    )
    columns = ["slide", "patient", *shared, *(FINDINGS_COLUMNS if findings else ())]
    write_table(folder.table("predictions"), columns, slide_rows)
    patients = by_patient(slides).values()
    rows = (_row(display, ps) | display.cells(ps[0].of_patient) | _area(ps) for ps in patients)
    columns = ["patient", "slides", *shared, *["positive_mm2"] * bool(findings)]
    write_table(folder.table("patients"), columns, rows)


def _area(slides: list[SlidePrediction]) -> dict[str, object]:
    """The slides' hot area together, unless some slide's is not known."""
    areas = [slide.findings.positive_mm2 if slide.findings else None for slide in slides]
    return {"positive_mm2": None if None in areas else sum(filter(None, areas))}


def _place(column: str) -> int:
    return _LAST_COLUMNS.index(column) if column in _LAST_COLUMNS else -1


def _write_lesions(path: Path, findings: Mapping[str, SlideFindings]) -> None:
    rows = (
        {"slide": slide, "lesion": number, "class": lesion.of_class, **dict(lesion)}
        for slide, found in findings.items()
        for number, lesion in enumerate(found.largest, 1)
    )
    measures = [name for name in LesionRow.model_fields if name != "of_class"]
    write_table(path, ["slide", "lesion", "class", *measures], rows)


def _row(display: Display, slides: list[SlidePrediction]) -> dict[str, object]:
    labels = {slide.label for slide in slides}
    strangest = max(slides, key=lambda slide: slide.novelty or 0)
    return {
        "patient": slides[0].patient,
        "slides": len(slides),
        **display.label_cells(labels.pop() if len(labels) == 1 else None),
        "fold": slides[0].fold,
        "unlike_training": strangest.is_unlike,
        "novelty": strangest.novelty,
        "in_training": any(slide.in_training or slide.patient_in_training for slide in slides),
    }
