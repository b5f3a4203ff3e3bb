"""results/<slide>.json: a slide's prediction for other systems, with each of its cautions."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from pydantic import ConfigDict

from patchlight.atomic import holds_text
from patchlight.cautions import Caution, CautionKind, Scope, most_serious_first
from patchlight.concurrency import map_files
from patchlight.errors import SlideError
from patchlight.heatmaps.records import FindingsRecord, LesionRecord
from patchlight.release import VERSION
from patchlight.report.cautions import metrics_of, outlier_cautions, result_cautions
from patchlight.report.slides import page_cautions
from patchlight.store.drift import scanner_name
from patchlight.store.folder import DRAWN, OutputFolder, is_foreign, name_problem
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes, tissue_cautions
from patchlight.store.predictions import SlidePrediction, week_of
from patchlight.store.records import Record
from patchlight.store.result import open_result
from patchlight.store.scores import stored_ids
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of

INTENDED_USE = "For research, not for diagnosis."
_LOST = "{} is missing, damaged or stale. Run the command that made it again."
# The columns of predictions.csv that hold probabilities start with this.
_PROBABILITY_PREFIX = "p_"


class _Published(Record):
    model_config = ConfigDict(
        use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )


class _Numbered(_Published):
    number: int
    """As in lesions.csv, and on the slide's page."""


# The stored lesion with its number. The published schema refers to it by this class's name.
# pydantic puts the fields of the last base first, so `number` leads the JSON object.
class Finding(LesionRecord, _Numbered):
    """A lesion or a candidate: hot patches that touch."""


class SlideRecord(_Published):
    """What a patchlight model says of one slide. Later releases may add properties."""

    format_version: Literal[1] = 1
    intended_use: str = INTENDED_USE
    slide: str
    status: Literal["done", "no_tissue", "failed", "excluded", "pending", "not_predicted"]
    """Only a slide that is done has a prediction."""
    reason: str = ""
    """Why the slide has no prediction."""
    fingerprint: str | None
    """SHA-256 of the slide file's size and of a megabyte sampled across it; null if not known."""
    scanner: str | None
    patient: str | None = None
    """As the label table or a TCGA barcode names them; otherwise the slide's name."""
    model_id: str
    task: str
    target: str | None
    """The column that the model was trained on."""
    patchlight_version: str
    """The release that made the prediction."""
    predicted_at: datetime | None = None
    """Null if a release before 0.3.0 made the prediction."""
    fold: str | None = None
    """In a training's folder, the fold that predicted the slide without having seen its patient."""
    prediction: str | None = None
    """In words: a class, a grade, a rounded value, a risk group, or biomarkers' signs."""
    probabilities: dict[str, float] = {}
    """By class, grade or biomarker. Empty for a value or a risk."""
    threshold: float | None = None
    """With two classes, the probability from which the one named in `thresholds` is predicted."""
    thresholds: dict[str, float] = {}
    """The probability from which a class or biomarker is predicted, for each that has one."""
    prediction_set: tuple[str, ...] | None = None
    """The classes that cannot be ruled out."""
    values: dict[str, float | str | None] = {}
    """The task's other columns of predictions.csv, such as `risk`, `risk_3y` and `score`."""
    covariates: dict[str, float | str | None] = {}
    """The model's inputs besides the image. Null is unknown, and counts as the average."""
    novelty: float | None = None
    """Over 1, the slide is unlike those that the model was trained on."""
    lesions: tuple[Finding, ...] | None = None
    """Those that carry the prediction come first. Null if no lesion was looked for."""
    candidates: tuple[Finding, ...] | None = None
    """Findings that neither carry the prediction nor are known to be rare in normal slides."""
    findings_text: str | None = None
    """The findings in a few sentences, as on the slide's page."""
    lesion_count: int | None = None
    """The number of lesions. It can exceed the number listed if a slide has over 100 findings."""
    positive_share: float | None = None
    """The share of the scored tissue that is hot."""
    positive_mm2: float | None = None
    cautions: tuple[str, ...] = ()
    """Sentences to be shown wherever the prediction is, with the most serious first."""
    caution_codes: tuple[str, ...] = ()
    """The code of each caution, which stays the same when its wording changes."""


def record_schema() -> dict[str, Any]:
    """The JSON Schema of a slide's record, as published in docs/result.schema.json."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = SlideRecord.model_json_schema(mode="serialization")
    # Records from before 0.4.0 must stay valid.
    schema["required"].remove("caution_codes")
    schema["required"].remove("findings_text")
    schema["$defs"]["Finding"]["required"].remove("carries_prediction")
    return dialect | schema


def slide_records(folder: OutputFolder) -> dict[str, SlideRecord]:
    """A record for each of a result's slides, also for those that have no prediction."""
    stored = open_result(folder).finished()
    outcomes = read_outcomes(folder)
    predictions = stored.predictions()
    for slide in predictions:
        if slide not in outcomes:
            outcomes[slide] = Outcome(slide=slide, path="", status="done")
    result = _Result(
        folder,
        stored.model,
        stored.kind == "train",
        stored.metrics(),
        tissue_cautions(outcomes.values()),
    )
    return {
        slide: result.record(outcome, predictions.get(slide))
        for slide, outcome in outcomes.items()
        if name_problem(slide) is None
    }


def unwritten_records(folder: OutputFolder, records: Collection[SlideRecord]) -> set[str]:
    """The slides whose files in results/ do not hold these records."""

    def is_written(record: SlideRecord) -> bool:
        return holds_text(folder.record(record.slide), record.as_text())

    verdicts = zip(records, map_files(is_written, records), strict=True)
    return {record.slide for record, written in verdicts if not written}


def write_record(folder: OutputFolder, record: SlideRecord) -> None:
    path = folder.record(record.slide)
    if is_foreign(path):
        raise SlideError(f"{path} was not written by patchlight, and would be replaced. Move it.")
    record.save(path)


@dataclass(frozen=True)
class _Result:
    """What the records of one folder share."""

    folder: OutputFolder
    info: ModelInfo
    is_training: bool
    metrics: Metrics
    tissue_cautions: dict[str, list[Caution]]

    @cached_property
    def task(self) -> Task:
        return task_of(self.info)

    @cached_property
    def model_cautions(self) -> list[Caution]:
        """The cautions that concern every slide."""
        metrics = metrics_of(self.info, self.task, "prediction") | self.metrics
        cautions = result_cautions(metrics, self.info)
        return [caution for caution in cautions if caution.kind.scope == Scope.MODEL]

    def record(self, outcome: Outcome, prediction: SlidePrediction | None) -> SlideRecord:
        fingerprint = outcome.inputs.fingerprint if outcome.inputs else ""
        fields: dict[str, Any] = {
            "slide": outcome.slide,
            "fingerprint": fingerprint or None,
            "scanner": outcome.scanner or None,
            "model_id": self.info.model_id,
            "task": self.info.task,
            "target": self.info.target,
        }
        if prediction is None:
            if outcome.status == "done":
                fields |= {"status": "not_predicted", "reason": self._why_none(outcome.slide)}
            else:
                fields |= {"status": outcome.status, "reason": outcome.reason}
            return SlideRecord(**fields, patchlight_version=VERSION)

        fields |= self._prediction_fields(prediction)
        if prediction.findings:
            fields |= _findings_fields(prediction.findings)
        cautions = most_serious_first(self._cautions(outcome, prediction))
        return SlideRecord(
            **fields,
            status="done",
            patient=prediction.patient,
            patchlight_version=prediction.release,
            predicted_at=prediction.predicted_at,
            fold=prediction.fold,
            covariates=prediction.covariates,
            novelty=prediction.novelty,
            cautions=tuple(caution.text for caution in cautions),
            caution_codes=tuple(caution.kind.code for caution in cautions),
        )

    def _why_none(self, slide: str) -> str:
        """Why a slide that has features has no prediction."""
        command = "train" if self.is_training else "predict"
        again = f"Run '{command}' again."
        if self.folder.prediction(slide).exists():
            return f"Its stored prediction is damaged or stale. {again}"
        return "The training did not test it." if self.is_training else again

    def _prediction_fields(self, prediction: SlidePrediction) -> dict[str, Any]:
        """The task's cells of predictions.csv, sorted into the fields of a record."""
        of_slide = prediction.of_slide
        display = self.task.display
        cells = display.cells(of_slide)
        fields = of_slide.model_dump(include={"prediction", "threshold", "prediction_set"})
        probabilities = {}
        values = {}
        # In a regression, the cell holds the exact number, which the prediction in words rounds.
        if cells.get("prediction", "") not in ("", of_slide.prediction):
            values["value"] = cells["prediction"]
        for column, cell in cells.items():
            if column.startswith(_PROBABILITY_PREFIX):
                probabilities[column.removeprefix(_PROBABILITY_PREFIX)] = cell
            elif column not in fields:
                values[column] = cell
        return fields | {
            "probabilities": probabilities,
            "thresholds": display.thresholds(
                self.info.fitted_for(prediction.fold).final_calibration
            ),
            "values": values,
        }

    def _cautions(self, outcome: Outcome, prediction: SlidePrediction) -> Iterator[Caution]:
        """A slide's cautions. They hold no counts, which would change as the folder grows."""
        yield from page_cautions(self.task, self.info, prediction, outcome)
        yield from self.tissue_cautions.get(outcome.slide, ())
        if not self.is_training:
            yield from outlier_cautions(prediction)
        if prediction.is_in_shifted_cohort:
            yield CautionKind.COHORT_SHIFT()
        drift = self.metrics.drift
        if drift and prediction.predicted_at:
            week = week_of(prediction.predicted_at)
            for change in drift.changes:
                if change.concerns(week, scanner_name(outcome)):
                    yield drift.caution(change)
        yield from self.model_cautions


def _findings_fields(findings: FindingsRecord) -> dict[str, Any]:
    listed = [
        Finding(number=number, **lesion.model_dump())
        for number, lesion in enumerate(findings.largest, 1)
    ]
    return {
        "lesions": listed[: findings.lesions],
        "candidates": listed[findings.lesions :],
        "findings_text": findings.describe_all(),
        "lesion_count": findings.lesions,
        "positive_share": findings.positive_share,
        "positive_mm2": findings.positive_mm2,
    }


def was_scored(folder: OutputFolder, prediction: SlidePrediction) -> bool:
    """Whether the slide was given patch scores, even if their file has since been lost."""
    if prediction.findings is not None:
        return True
    slide = prediction.slide
    paths = [folder.scores(slide), *(folder.heatmap(slide, suffix) for suffix in DRAWN)]
    return any(path.exists() for path in paths)


def require_scores(folder: OutputFolder, slide: str, model_id: str) -> tuple[str, str]:
    """The `stored_ids` of a slide's scores. Raises SlideError if it has none of this model."""
    ids = stored_ids(folder.scores(slide))
    if ids is None or ids[0] != model_id:
        raise SlideError(_LOST.format(folder.scores(slide)))
    return ids


def lost_predictions(
    folder: OutputFolder,
    outcomes: Mapping[str, Outcome],
    predictions: Mapping[str, SlidePrediction],
) -> dict[str, str]:
    """The reason for each slide that was predicted, and whose prediction cannot be read."""
    reasons = {}
    for slide, outcome in outcomes.items():
        if outcome.status != "done" or slide in predictions:
            continue
        if folder.prediction(slide).exists() or folder.scores(slide).exists():
            reasons[slide] = _LOST.format(folder.prediction(slide))
    return reasons
