"""Predictions for slides and patients, and their tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from patchlight.errors import InputError
from patchlight.pipeline.cohort.tables import read_table, write_table
from patchlight.pipeline.folder import OutputFolder, Record

SET_SEPARATOR = " | "
_GREATEST = {"largest_area_mm2": "area_mm2", "longest_diameter_mm": "diameter_mm"}
FINDINGS_COLUMNS = ("lesions", "positive_share", *_GREATEST)


class Call(Record):
    """What a model says of one bag. `prediction_set` is None where none could be calibrated."""

    logits: tuple[float, ...]
    prediction: str
    threshold: float | None = None
    prediction_set: tuple[str, ...] | None = None


class LesionRow(Record):
    """One lesion, as a row of lesions.csv. `x` and `y` are its peak, in level-0 pixels."""

    of_class: str
    area_mm2: float | None = None
    diameter_mm: float | None = None
    peak_probability: float
    patches: int
    x: int
    y: int


class SlideFindings(Record):
    """`largest` may be fewer than the slide's `lesions`."""

    lesions: int
    positive_share: float
    largest: tuple[LesionRow, ...]

    def cells(self) -> dict[str, object]:
        """The slide's cells in predictions.csv. With no lesion, each is 0."""
        cells: dict[str, object] = {"lesions": self.lesions, "positive_share": self.positive_share}
        for column, field in _GREATEST.items():
            values = [getattr(lesion, field) for lesion in self.largest]
            cells[column] = None if None in values else max(values, default=0)
        return cells


class SlidePrediction(Record):
    """`basis` identifies the model and the features of all the patient's slides."""

    slide: str
    patient: str
    model_id: str
    basis: str = ""
    of_slide: Call
    of_patient: Call
    novelty: float | None = None
    in_training: bool | None = None
    label: str | None = None
    fold: str | None = None
    findings: SlideFindings | None = None


def is_unlike(novelty: float | None) -> bool | None:
    """Whether a slide is flagged as unlike the training cohort. None if that was not measured."""
    return None if novelty is None else novelty > 1


def softmax(logits: NDArray | Sequence[float]) -> NDArray[np.float64]:
    """scipy has one, but importing it would double the time that `status` takes."""
    values = np.asarray(logits, np.float64)
    odds = np.exp(values - values.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def write_predictions(
    folder: OutputFolder, classes: Sequence[str], predictions: Iterable[SlidePrediction]
) -> None:
    slides = sorted(predictions, key=lambda one: one.slide)
    by_patient: dict[str, list[SlidePrediction]] = {}
    for one in slides:
        by_patient.setdefault(one.patient, []).append(one)
    scores = [f"{kind}_{name}" for kind in ("p", "logit") for name in classes]
    is_cross_validated = any(one.fold is not None for one in slides)
    shared = [
        "prediction",
        *scores,
        *(["label", "fold"] if is_cross_validated else []),
        *(["threshold"] if len(classes) == 2 else []),
        "prediction_set",
        "unlike_training",
        "novelty",
        *([] if is_cross_validated else ["in_training"]),
    ]
    measured = {one.slide: one.findings for one in slides if one.findings}
    slide_rows = (
        {"slide": one.slide, **_row([one], one.of_slide, scores)}
        | (one.findings.cells() if one.findings else {})
        for one in slides
    )
    columns = ["slide", "patient", *shared]
    if measured:
        columns += FINDINGS_COLUMNS
        _write_lesions(folder.table("lesions"), measured)
    write_table(folder.table("predictions"), columns, slide_rows)
    patient_rows = (_row(own, own[0].of_patient, scores) for _, own in sorted(by_patient.items()))
    write_table(folder.table("patients"), ["patient", "slides", *shared], patient_rows)


def _write_lesions(path: Path, findings: Mapping[str, SlideFindings]) -> None:
    rows = (
        {"slide": slide, "lesion": number, "class": lesion.of_class, **dict(lesion)}
        for slide, own in findings.items()
        for number, lesion in enumerate(own.largest, 1)
    )
    measures = [name for name in LesionRow.model_fields if name != "of_class"]
    write_table(path, ["slide", "lesion", "class", *measures], rows)


def _row(slides: list[SlidePrediction], call: Call, scores: list[str]) -> dict[str, object]:
    labels = {one.label for one in slides}
    novelty = max((one.novelty for one in slides if one.novelty is not None), default=None)
    classes_in_set = call.prediction_set
    return {
        "patient": slides[0].patient,
        "slides": len(slides),
        "prediction": call.prediction,
        **dict(zip(scores, [*softmax(call.logits).tolist(), *call.logits], strict=True)),
        "label": labels.pop() if len(labels) == 1 else None,
        "fold": slides[0].fold,
        "threshold": call.threshold,
        "prediction_set": None if classes_in_set is None else SET_SEPARATOR.join(classes_in_set),
        "unlike_training": is_unlike(novelty),
        "novelty": novelty,
        "in_training": any(one.in_training for one in slides),
    }


@dataclass(frozen=True)
class PredictionTable:
    """predictions.csv or patients.csv, read back. `rows` holds its cells as text."""

    classes: tuple[str, ...]
    rows: list[dict[str, str]]

    @classmethod
    def read(cls, path: Path) -> "PredictionTable":
        if not path.is_file():
            raise InputError(
                f"{path.parent} has no {path.name}. Give the output folder of 'patchlight run', "
                "'train' or 'predict'."
            )
        table = read_table(path, ["prediction"])
        classes = [name[6:] for name in table.columns if name.startswith("logit_")]
        return cls(tuple(classes), table.records())

    def logits(self) -> NDArray[np.float64]:
        cells = [[row[f"logit_{name}"] for name in self.classes] for row in self.rows]
        return np.array(cells, np.float64).reshape(-1, len(self.classes))
