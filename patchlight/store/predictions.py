"""Predictions for slides and patients as they are stored, each with its date."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from functools import partial
from typing import Self

import numpy as np
from pydantic import Field

from patchlight.concurrency import map_files
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import IMAGE
from patchlight.store.records import Record, load_record

FEWEST_SHIFTED = 5
LEAST_STANDING_OUT = 1.25
_GREATEST = {"largest_area_mm2": "area_mm2", "longest_diameter_mm": "diameter_mm"}
FINDINGS_COLUMNS = ("lesions", "positive_share", *_GREATEST, "positive_mm2", "candidates")
Covariates = dict[str, float | str | None]
"""A slide's number or group in each column of --covariate. None is unknown."""


class BagPrediction(Record):
    """A slide's or patient's calibrated outputs, and what the task makes of them.

    Attributes:
        logits: The outputs. The patches' evidence adds up to those `of_image`.
        prediction: The call in words.
        values: Further numbers of the task's, such as an interval's ends.
        risks: The chance of the event by each horizon.
        others: What the baseline says and, with covariates, the image and clinical models alone.
    """

    logits: tuple[float, ...]
    prediction: str
    threshold: float | None = None
    prediction_set: tuple[str, ...] | None = None
    values: tuple[float, ...] = ()
    risks: dict[str, float] = Field(default_factory=dict)
    others: dict[str, "BagPrediction"] = Field(default_factory=dict)

    @property
    def of_image(self) -> "BagPrediction":
        return self.others.get(IMAGE, self)

    @property
    def set_text(self) -> str:
        return " | ".join(self.prediction_set or ())


class LesionRow(Record):
    """One lesion, as a row of lesions.csv. `x` and `y` are its peak, in level-0 pixels."""

    of_class: str
    area_mm2: float | None = None
    diameter_mm: float | None = None
    peak_probability: float
    patches: int
    x: int
    y: int
    false_alarm_rate: float | None = None


class SlideFindings(Record):
    """A slide's numbers of lesions and of faint candidates, its hot tissue, and the listed ones."""

    lesions: int
    positive_share: float
    largest: tuple[LesionRow, ...]
    unsure_patches: int = 0
    candidates: int = 0
    positive_mm2: float | None = None

    def cells(self) -> dict[str, object]:
        """The slide's cells in predictions.csv. With no lesion, each is 0."""
        cells = self.model_dump(include=set(FINDINGS_COLUMNS))
        for column, field in _GREATEST.items():
            values = [getattr(lesion, field) for lesion in self.largest[: self.lesions]]
            cells[column] = None if None in values else max(values, default=0)
        return cells


class SlidePrediction(Record):
    """All that a model says of a slide and its patient. Out of fold, it has a label and a fold.

    `inputs_digest` identifies the model and the features of all the patient's slides.
    `in_training` is about this very file, and `patient_in_training` about the patient's id.
    For a new slide, `label` and `listed_patient` are from the table last given to `evaluate`.
    With `is_ranked_in_fold`, it is scored against the slides of its own fold alone.
    """

    format_version: int = 1
    slide: str
    patient: str
    model_id: str
    inputs_digest: str = Field(default="", validation_alias="basis")
    of_slide: BagPrediction
    of_patient: BagPrediction
    novelty: float | None = None
    novelty_limit: float = 1.0
    in_training: bool | None = None
    patient_in_training: bool = False
    label: str | None = None
    fold: str | None = None
    listed_patient: str | None = None
    findings: SlideFindings | None = None
    predicted_at: datetime | None = None
    predicted_by: str | None = None
    covariates: Covariates = Field(default_factory=dict)
    is_ranked_in_fold: bool = False

    def with_bags(self, change: Callable[[BagPrediction], BagPrediction]) -> Self:
        bags = {"of_slide": change(self.of_slide), "of_patient": change(self.of_patient)}
        return self.model_copy(update=bags)

    @property
    def was_seen(self) -> bool:
        """Whether the model was trained on the slide or on its patient."""
        return bool(self.in_training) or self.patient_in_training

    @property
    def is_unlike(self) -> bool | None:
        """Whether the slide is unlike the training cohort, if that was measured."""
        return None if self.novelty is None else self.novelty > 1

    @property
    def is_in_shifted_cohort(self) -> bool:
        return self.novelty_limit > 1

    @property
    def is_outlier(self) -> bool | None:
        """Whether it is, and also stands out from the slides that were predicted with it."""
        return None if self.novelty is None else self.novelty > self.novelty_limit

    @property
    def missing_covariates(self) -> list[str]:
        return [column for column, value in self.covariates.items() if value is None]


def novelty_limit(novelties: Iterable[float | None], ordinary: float) -> float:
    """The novelty from which one of these new slides is an outlier.

    If most are over the `ordinary` novelty, it is their cohort that has shifted, and only a slide
    that stands out from it is worth a look. A cohort shows a smaller shift than one slide can.
    """
    logs = np.log([max(novelty, 1e-9) for novelty in novelties if novelty is not None])
    shifted = np.log(np.clip(ordinary, 1 / LEAST_STANDING_OUT, 1))
    if len(logs) < FEWEST_SHIFTED or (usual := np.median(logs)) <= shifted:
        return 1.0
    spread = 1.4826 * np.median(np.abs(logs - usual))
    return float(np.exp(usual + max(3 * spread, np.log(LEAST_STANDING_OUT))))


def by_patient(predictions: Iterable[SlidePrediction]) -> dict[str, list[SlidePrediction]]:
    """The predictions of each patient whose slides were all scored together."""
    patients = defaultdict(list)
    for prediction in sorted(
        predictions, key=lambda prediction: (prediction.patient, prediction.slide)
    ):
        patients[prediction.patient].append(prediction)
    return {
        name: ps
        for name, ps in patients.items()
        if all(p.of_patient == ps[0].of_patient for p in ps)
    }


def write_predictions(folder: OutputFolder, predictions: Iterable[SlidePrediction]) -> None:
    map_files(lambda prediction: prediction.save(folder.prediction(prediction.slide)), predictions)


def read_predictions(folder: OutputFolder, model_id: str) -> dict[str, SlidePrediction]:
    """A model's stored predictions, by slide."""
    stored = map_files(partial(load_record, SlidePrediction), folder.prediction_files())
    of_model = {p.slide: p for p in stored if p and p.model_id == model_id}
    return dict(sorted(of_model.items()))


def now() -> datetime:
    """The local time with its offset, so that weeks are the lab's own."""
    return datetime.now().astimezone().replace(microsecond=0)


def week_of(moment: datetime | None = None) -> date:
    """The Monday on which its week, or else this one, begins."""
    day = (moment or now()).date()
    return day - timedelta(day.weekday())


def dated(prediction: SlidePrediction, earlier: SlidePrediction | None) -> SlidePrediction:
    """A slide that is only scored again, for its patient or a lost heatmap, keeps its date."""
    is_same = earlier and np.allclose(
        earlier.of_slide.logits, prediction.of_slide.logits, 1e-4, 1e-4
    )
    return prediction.model_copy(update=_stamp(earlier if is_same else None))


def dated_together(
    predictions: Iterable[SlidePrediction], earlier: Iterable[SlidePrediction]
) -> list[SlidePrediction]:
    """A training's predictions have one date, which any that is left of them still tells."""
    stamp = _stamp(next(iter(earlier), None))
    return [prediction.model_copy(update=stamp) for prediction in predictions]


def _stamp(kept: SlidePrediction | None) -> dict[str, object]:
    new = {"predicted_at": now(), "predicted_by": VERSION}
    return kept.model_dump(include=set(new)) if kept else new
