"""predictions.csv, patients.csv and lesions.csv.

Each column is declared once, with the function that computes its cell: in `_columns` for
predictions.csv and patients.csv, and in `LESION_COLUMNS` for lesions.csv. A task's own columns come
from its `Display`, and the columns about a slide's findings from `FindingsRecord.cells`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from patchlight.heatmaps.records import FINDINGS_COLUMNS, LesionRecord
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import CLINICAL, IMAGE, Calibration
from patchlight.store.predictions import BagPrediction, SlidePrediction, by_patient
from patchlight.store.records import write_table
from patchlight.tasks.base import Display, Task

Cells = dict[str, object]

# These of a task's columns come after the label and the fold. Its other columns come before them.
DECISION_COLUMNS = ("threshold", "prediction_set")


@dataclass(frozen=True)
class _Row:
    """What a row is computed from: one slide, or all the slides of one patient."""

    display: Display
    slides: list[SlidePrediction]
    prediction: BagPrediction

    @cached_property
    def most_novel(self) -> SlidePrediction:
        return max(self.slides, key=lambda slide: slide.novelty or 0)

    @cached_property
    def task_cells(self) -> Cells:
        return self.display.cells(self.prediction)

    @cached_property
    def label_cells(self) -> Cells:
        """A patient has a label only if all the patient's slides have the same one."""
        labels = {slide.label for slide in self.slides}
        return dict(self.display.label_cells(labels.pop() if len(labels) == 1 else None))

    @cached_property
    def findings_cells(self) -> Cells:
        findings = self.slides[0].findings
        return findings.cells() if findings else {}

    @cached_property
    def separate_model_cells(self) -> Cells:
        """With covariates, what the image model and the clinical model each predict alone."""
        cells: Cells = {}
        for model in (IMAGE, CLINICAL):
            if model in self.prediction.others:
                for name, cell in self.display.cells(self.prediction.others[model]).items():
                    cells[f"{model}_{name}"] = cell
        return cells


class _Column(NamedTuple):
    """A column's name, the function that computes its cell, and whether the table has it."""

    name: str
    cell: Callable[[_Row], object]
    shown: bool = True


def _columns(rows: Sequence[_Row], *, of_patients: bool) -> list[_Column]:
    """The columns of predictions.csv or of patients.csv, in order, given the slides' rows."""
    slides = [slide for row in rows for slide in row.slides]
    is_training = any(slide.fold for slide in slides)
    has_findings = any(slide.findings for slide in slides)
    has_covariates = any(slide.covariates for slide in slides)
    of_slides = not of_patients

    task_names = dict.fromkeys(name for row in rows for name in row.task_cells)
    output_names = [name for name in task_names if name not in DECISION_COLUMNS]
    decision_names = [name for name in DECISION_COLUMNS if name in task_names]
    label_names = rows[0].display.label_cells(None)

    columns = [
        _Column("slide", lambda row: row.slides[0].slide, shown=of_slides),
        _Column("patient", lambda row: row.slides[0].patient),
        _Column("slides", lambda row: len(row.slides), shown=of_patients),
        *_group(output_names, lambda row: row.task_cells),
        *_group(label_names, lambda row: row.label_cells, shown=is_training),
        _Column("fold", lambda row: row.slides[0].fold, shown=is_training),
        *_group(decision_names, lambda row: row.task_cells),
        _Column("unlike_training", lambda row: row.most_novel.is_unlike),
        _Column("novelty", lambda row: row.most_novel.novelty),
        _Column("in_training", _was_seen, shown=not is_training),
        *_group(FINDINGS_COLUMNS, lambda row: row.findings_cells, shown=has_findings and of_slides),
        _Column("positive_mm2", _total_positive_mm2, shown=has_findings and of_patients),
        _Column("outlier_in_cohort", lambda row: row.most_novel.is_outlier),
        *_group(rows[0].separate_model_cells, lambda row: row.separate_model_cells),
        _Column("missing_covariates", _missing_covariates, shown=has_covariates),
    ]
    return [column for column in columns if column.shown]


def _group(
    names: Iterable[str], cells: Callable[[_Row], Cells], shown: bool = True
) -> list[_Column]:
    """Columns whose cells are computed together."""

    def column(name: str) -> _Column:
        return _Column(name, lambda row: cells(row).get(name), shown)

    return [column(name) for name in names]


def _was_seen(row: _Row) -> bool:
    return any(slide.was_seen for slide in row.slides)


def _total_positive_mm2(row: _Row) -> float | None:
    """The sum of the slides' hot areas, or None if some slide's is not known."""
    areas = []
    for slide in row.slides:
        if slide.findings is None or slide.findings.positive_mm2 is None:
            return None
        areas.append(slide.findings.positive_mm2)
    return sum(area for area in areas if area)


def _missing_covariates(row: _Row) -> str:
    """The covariates that are unknown for every slide of the row."""
    missing = row.slides[0].missing_covariates
    for slide in row.slides[1:]:
        missing = [name for name in missing if name in slide.missing_covariates]
    return ", ".join(missing)


class _LesionRow(NamedTuple):
    slide: str
    number: int
    lesion: LesionRecord
    is_lesion: bool


# The columns of lesions.csv in their order, each with the function that computes its cell.
LESION_COLUMNS: dict[str, Callable[[_LesionRow], object]] = {
    "slide": lambda row: row.slide,
    "lesion": lambda row: row.number,
    "class": lambda row: row.lesion.of_class,
    "area_mm2": lambda row: row.lesion.area_mm2,
    "diameter_mm": lambda row: row.lesion.diameter_mm,
    "peak_probability": lambda row: row.lesion.peak_probability,
    "patches": lambda row: row.lesion.patches,
    "x": lambda row: row.lesion.x,
    "y": lambda row: row.lesion.y,
    "false_alarm_rate": lambda row: row.lesion.false_alarm_rate,
}
# A table that an earlier release's findings fill alone stays as it was, without these.
GROUNDS_COLUMNS: dict[str, Callable[[_LesionRow], object]] = {
    "kind": lambda row: "lesion" if row.is_lesion else "candidate",
    "carries_prediction": lambda row: row.lesion.carries_prediction,
}


def write_prediction_tables(
    folder: OutputFolder, task: Task, predictions: Iterable[SlidePrediction]
) -> None:
    """Write predictions.csv and patients.csv, and lesions.csv if lesions were looked for."""
    slides = sorted(predictions, key=lambda prediction: prediction.slide)
    if any(slide.findings for slide in slides):
        _write_lesions(folder.table("lesions"), slides)

    slide_rows = [_Row(task.display, [slide], slide.of_slide) for slide in slides]
    patient_rows = [
        _Row(task.display, own, own[0].of_patient) for own in by_patient(slides).values()
    ]
    examples = slide_rows or [_blank_row(task)]
    _write(folder.table("predictions"), _columns(examples, of_patients=False), slide_rows)
    _write(folder.table("patients"), _columns(examples, of_patients=True), patient_rows)


def slide_row(task: Task, prediction: SlidePrediction) -> Cells:
    """A slide's row, as it is in a predictions.csv of that slide alone."""
    row = _Row(task.display, [prediction], prediction.of_slide)
    return {column.name: column.cell(row) for column in _columns([row], of_patients=False)}


def _blank_row(task: Task) -> _Row:
    """A row of no slide, from which an empty table takes the names of its task's columns."""
    return _Row(task.display, [], task.predict(np.zeros(len(task.outputs)), Calibration()))


def _write(path: Path, columns: list[_Column], rows: list[_Row]) -> None:
    cells = []
    for row in rows:
        cells.append({column.name: column.cell(row) for column in columns})
    write_table(path, [column.name for column in columns], cells)


def _write_lesions(path: Path, slides: Sequence[SlidePrediction]) -> None:
    columns = dict(LESION_COLUMNS)
    if any(slide.findings and not slide.findings.is_of_earlier_release for slide in slides):
        columns |= GROUNDS_COLUMNS
    cells = []
    for slide in slides:
        if slide.findings is None:
            continue
        for number, lesion in enumerate(slide.findings.largest, 1):
            row = _LesionRow(slide.slide, number, lesion, number <= slide.findings.lesions)
            cells.append({name: cell(row) for name, cell in columns.items()})
    write_table(path, list(columns), cells)
