"""predictions.csv, patients.csv and lesions.csv."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import CLINICAL, IMAGE, Calibration
from patchlight.store.predictions import (
    FINDINGS_COLUMNS,
    BagPrediction,
    LesionRow,
    SlideFindings,
    SlidePrediction,
    by_patient,
)
from patchlight.store.records import write_table
from patchlight.tasks.base import Display, Task

_NOVELTY = ("unlike_training", "novelty")
_LAST_COLUMNS = ("threshold", "prediction_set", *_NOVELTY, "in_training")


def write_prediction_tables(
    folder: OutputFolder, task: Task, predictions: Iterable[SlidePrediction]
) -> None:
    display = task.display
    slides = sorted(predictions, key=lambda slide: slide.slide)
    blank = task.predict(np.zeros(len(task.outputs)), Calibration())
    cells = {
        c: None for call in [s.of_slide for s in slides] or [blank] for c in display.cells(call)
    }
    further = ["outlier_in_cohort", *_of_parts(display, slides[0].of_slide if slides else blank)]
    further += ["missing_covariates"] * any(slide.covariates for slide in slides)
    source = (
        [*display.label_cells(None), "fold"] if any(s.fold for s in slides) else ["in_training"]
    )
    shared = sorted([*cells, *source, *_NOVELTY], key=_place)
    findings = {slide.slide: slide.findings for slide in slides if slide.findings}
    if findings:
        _write_lesions(folder.table("lesions"), findings)
    slide_rows = (
        {"slide": slide.slide, **_row(display, [slide], slide.of_slide)}
        | (slide.findings.cells() if slide.findings else {})
        for slide in slides
    )
    columns = ["slide", "patient", *shared, *(FINDINGS_COLUMNS if findings else ()), *further]
    write_table(folder.table("predictions"), columns, slide_rows)
    patients = by_patient(slides).values()
    rows = (_row(display, ps, ps[0].of_patient) | _area(ps) for ps in patients)
    columns = ["patient", "slides", *shared, *["positive_mm2"] * bool(findings), *further]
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


def _of_parts(display: Display, call: BagPrediction) -> dict[str, object]:
    """With covariates, what the image and the clinical model each say alone."""
    parts = {
        name: display.cells(call.others[name]) for name in (IMAGE, CLINICAL) if name in call.others
    }
    return {f"{name}_{column}": cell for name in parts for column, cell in parts[name].items()}


def _row(display: Display, slides: list[SlidePrediction], call: BagPrediction) -> dict[str, object]:
    labels = {slide.label for slide in slides}
    strangest = max(slides, key=lambda slide: slide.novelty or 0)
    return {
        "patient": slides[0].patient,
        "slides": len(slides),
        **display.label_cells(labels.pop() if len(labels) == 1 else None),
        "fold": slides[0].fold,
        "unlike_training": strangest.is_unlike,
        "outlier_in_cohort": strangest.is_outlier,
        "novelty": strangest.novelty,
        "missing_covariates": ", ".join(
            name for name in slides[0].covariates if all(s.covariates[name] is None for s in slides)
        ),
        **display.cells(call),
        **_of_parts(display, call),
        "in_training": any(slide.in_training or slide.patient_in_training for slide in slides),
    }
