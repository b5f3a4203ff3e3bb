"""Predictions for slides and patients as they are stored, each with its date."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date, datetime, timedelta
from typing import Self

import numpy as np
from pydantic import Field

from patchlight.concurrency import map_files
from patchlight.heatmaps.records import FindingsRecord
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import IMAGE
from patchlight.store.outcomes import MAD_TO_STANDARD_DEVIATION
from patchlight.store.records import Record, load_records
from patchlight.store.upgrades import FIRST_VERSION

# It takes this many new slides to find that their cohort has shifted.
FEWEST_SHIFTED = 5
# In a shifted cohort, an outlier's novelty is at least this many times the cohort's median.
LEAST_STANDING_OUT = 1.25

Covariates = dict[str, float | str | None]
"""A slide's number or group in each column of --covariate. None is unknown."""


class BagPrediction(Record):
    """A slide's or patient's calibrated outputs, and what the task makes of them.

    Attributes:
        logits: The outputs. The patches' evidence adds up to the logits of `of_image`.
        prediction: The prediction in words.
        values: Further numbers of the task's, such as an interval's ends.
        risks: The chance of the event by each horizon.
        others: The baseline's prediction and, with covariates, the image and clinical models'.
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


class SlidePrediction(Record):
    """A model's predictions for a slide and for its patient, as they are stored.

    Attributes:
        inputs_digest: Identifies the model and the features of all the patient's slides.
        novelty_limit: The novelty above which the slide is an outlier in its own cohort.
        in_training: Whether the model was trained on this very file.
        patient_in_training: Whether the model was trained on a patient with this id.
        label: The training label or, for a new slide, that of the table last given to `evaluate`.
        fold: In a training, the fold that held the slide out.
        listed_patient: A new slide's patient in the table last given to `evaluate`.
        predicted_by: The release that made the prediction.
        is_ranked_in_fold: Whether metrics rank the slide only against the slides of its own fold.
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
    findings: FindingsRecord | None = None
    predicted_at: datetime | None = None
    predicted_by: str | None = None
    covariates: Covariates = Field(default_factory=dict)
    is_ranked_in_fold: bool = False

    def with_bags(self, change: Callable[[BagPrediction], BagPrediction]) -> Self:
        bags = {"of_slide": change(self.of_slide), "of_patient": change(self.of_patient)}
        return self.model_copy(update=bags)

    @property
    def release(self) -> str:
        """The release that made the prediction. The earliest ones did not record that."""
        return self.predicted_by or FIRST_VERSION

    @property
    def has_patient(self) -> bool:
        """Whether the patient is known. If not, the slide's name stands in for the patient's."""
        return self.patient != self.slide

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
        """Whether the slide is unlike both the training cohort and the slides predicted with it."""
        return None if self.novelty is None else self.novelty > self.novelty_limit

    @property
    def missing_covariates(self) -> list[str]:
        return [column for column, value in self.covariates.items() if value is None]


def novelty_limit(novelties: Iterable[float | None], ordinary: float) -> float:
    """The novelty from which one of these new slides is an outlier.

    If most slides are over the `ordinary` novelty, their cohort as a whole has shifted, and only a
    slide that stands out from the cohort is worth a look. `ordinary` may be under 1, because a
    smaller shift can be detected in a cohort than in one slide.
    """
    logs = np.log([max(novelty, 1e-9) for novelty in novelties if novelty is not None])
    shifted = np.log(np.clip(ordinary, 1 / LEAST_STANDING_OUT, 1))
    if len(logs) < FEWEST_SHIFTED:
        return 1.0
    usual = np.median(logs)
    if usual <= shifted:
        return 1.0
    spread = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(logs - usual))
    return float(np.exp(usual + max(3 * spread, np.log(LEAST_STANDING_OUT))))


def by_patient(predictions: Iterable[SlidePrediction]) -> dict[str, list[SlidePrediction]]:
    """The predictions of each patient whose slides were all scored together, sorted by name."""
    patients = defaultdict(list)
    for prediction in sorted(predictions, key=lambda each: (each.patient, each.slide)):
        patients[prediction.patient].append(prediction)
    return {name: slides for name, slides in patients.items() if _were_scored_together(slides)}


def _were_scored_together(slides: list[SlidePrediction]) -> bool:
    return all(slide.of_patient == slides[0].of_patient for slide in slides[1:])


def write_predictions(folder: OutputFolder, predictions: Iterable[SlidePrediction]) -> None:
    map_files(lambda prediction: prediction.save(folder.prediction(prediction.slide)), predictions)


def read_predictions(folder: OutputFolder, model_id: str) -> dict[str, SlidePrediction]:
    """A model's stored predictions, by slide."""
    stored = load_records(SlidePrediction, folder.scores_folder)
    of_model = {p.slide: p for p in stored if p.model_id == model_id}
    return dict(sorted(of_model.items()))


def now() -> datetime:
    """The local time with its offset, so that weeks are the lab's own."""
    return datetime.now().astimezone().replace(microsecond=0)


def week_of(moment: datetime | None = None) -> date:
    """The Monday of a moment's week, or of the current week."""
    day = (moment or now()).date()
    return day - timedelta(day.weekday())


def dated(prediction: SlidePrediction, earlier: SlidePrediction | None) -> SlidePrediction:
    """The prediction with its date and release.

    A slide keeps its earlier date if it is scored again with the same result, as happens when its
    patient gains a slide or its heatmap is lost.
    """
    logits = prediction.of_slide.logits
    if earlier and np.allclose(earlier.of_slide.logits, logits, rtol=1e-4, atol=1e-4):
        return prediction.model_copy(update=_stamp(earlier))
    return prediction.model_copy(update=_stamp(None))


def dated_together(
    predictions: Iterable[SlidePrediction], earlier: Iterable[SlidePrediction]
) -> list[SlidePrediction]:
    """Give a training's predictions one date: that of any earlier prediction, or else now."""
    stamp = _stamp(next(iter(earlier), None))
    return [prediction.model_copy(update=stamp) for prediction in predictions]


def _stamp(kept: SlidePrediction | None) -> dict[str, object]:
    if kept is None:
        return {"predicted_at": now(), "predicted_by": VERSION}
    return {"predicted_at": kept.predicted_at, "predicted_by": kept.predicted_by}
