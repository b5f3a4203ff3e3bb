"""results/<slide>.json: a slide's prediction for other systems, with each of its cautions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from pydantic import ConfigDict

from patchlight.addons.drift.measures import scanner_name
from patchlight.cautions import Caution, CautionKind, Scope, most_serious_first
from patchlight.errors import SlideError
from patchlight.heatmaps.scores import stored_ids
from patchlight.release import VERSION
from patchlight.report.cautions import metrics_of, new_slide_cautions, result_cautions
from patchlight.report.slides import page_cautions
from patchlight.store.folder import DRAWN, OutputFolder, is_foreign, name_problem
from patchlight.store.metrics import Metrics, read_metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes, tissue_cautions
from patchlight.store.predictions import SlideFindings, SlidePrediction, week_of
from patchlight.store.records import Record
from patchlight.store.result import require_result, stored_predictions
from patchlight.store.upgrades import FIRST_VERSION
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of

INTENDED_USE = "For research, not for diagnosis."


class _Published(Record):
    model_config = ConfigDict(
        use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )


class Finding(_Published):
    """Hot patches that touch."""

    number: int
    """As in lesions.csv, and on the slide's page."""
    of_class: str
    area_mm2: float | None
    diameter_mm: float | None
    peak_probability: float
    patches: int
    x: int
    """The centre of its likeliest patch, in level-0 pixels."""
    y: int
    false_alarm_rate: float | None
    """The share of normal slides that would show one as strong, if that was measured."""


class SlideRecord(_Published):
    """What a patchlight model says of one slide. Later releases may add properties."""

    format_version: Literal[1] = 1
    intended_use: str = INTENDED_USE
    slide: str
    status: Literal["done", "no_tissue", "failed", "excluded", "pending", "not_predicted"]
    """Only a slide that is done has a prediction."""
    reason: str = ""
    """Why it has none."""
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
    """The call in words: a class, a grade, a rounded value, a risk group, or biomarkers' signs."""
    probabilities: dict[str, float] = {}
    """By class, grade or biomarker. Empty for a value or a risk."""
    threshold: float | None = None
    """Of two classes, the probability from which the one named in `thresholds` is called."""
    thresholds: dict[str, float] = {}
    """The probability from which a class or biomarker is called, for each that has one."""
    prediction_set: tuple[str, ...] | None = None
    """The classes that cannot be ruled out."""
    values: dict[str, float | str | None] = {}
    """The task's other columns of predictions.csv, such as `risk`, `risk_3y` and `score`."""
    covariates: dict[str, float | str | None] = {}
    """What the call rests on besides the image. Null is unknown, and counts as the average."""
    novelty: float | None = None
    """Over 1, the slide is unlike those that the model was trained on."""
    lesions: tuple[Finding, ...] | None = None
    """The largest lesions. Empty if none was found, and null if none was looked for."""
    candidates: tuple[Finding, ...] | None = None
    """Faint findings, of a kind that normal slides often show."""
    lesion_count: int | None = None
    """It is greater than the number listed if a slide has over 100 findings."""
    positive_share: float | None = None
    """The share of the scored tissue that is hot."""
    positive_mm2: float | None = None
    cautions: tuple[str, ...] = ()
    """Sentences to be shown wherever the prediction is, with the most serious first."""
    caution_codes: tuple[str, ...] = ()
    """The code of each caution, which stays the same when its wording changes."""


def record_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = SlideRecord.model_json_schema(mode="serialization")
    schema["required"].remove("caution_codes")  # Records from before 0.4.0 must stay valid.
    return dialect | schema


def slide_records(folder: OutputFolder) -> dict[str, SlideRecord]:
    """A record for each of a result's slides, also for those that have no prediction."""
    kind, info = require_result(folder.root)
    outcomes, predictions = read_outcomes(folder), stored_predictions(folder)
    outcomes |= {s: Outcome(slide=s, path="", status="done") for s in predictions.keys() - outcomes}
    result = _Result(
        folder, info, kind == "train", read_metrics(folder), tissue_cautions(outcomes.values())
    )
    return {
        slide: result.record(outcome, predictions.get(slide))
        for slide, outcome in outcomes.items()
        if name_problem(slide) is None
    }


def write_record(folder: OutputFolder, record: SlideRecord) -> None:
    if is_foreign(path := folder.record(record.slide)):
        raise SlideError(f"{path} was not written by patchlight, and would be replaced. Move it.")
    record.save(path)


@dataclass(frozen=True)
class _Result:
    """What the records of one folder share."""

    folder: OutputFolder
    info: ModelInfo
    is_training: bool
    metrics: Metrics
    of_tissue: dict[str, list[Caution]]

    @cached_property
    def task(self) -> Task:
        return task_of(self.info)

    @cached_property
    def of_model(self) -> list[Caution]:
        """The cautions that concern every slide."""
        metrics = metrics_of(self.info, self.task, "prediction") | self.metrics
        cautions = result_cautions(metrics, self.info)
        return [caution for caution in cautions if caution.kind.scope == Scope.MODEL]

    def record(self, outcome: Outcome, prediction: SlidePrediction | None) -> SlideRecord:
        about: dict[str, Any] = {
            "slide": outcome.slide,
            "fingerprint": (outcome.inputs and outcome.inputs.fingerprint) or None,
            "scanner": outcome.scanner or None,
            **self.info.model_dump(include={"model_id", "task", "target"}),
        }
        if prediction is None:
            status = "not_predicted" if outcome.status == "done" else outcome.status
            reason = self._why_none(outcome.slide) if outcome.status == "done" else outcome.reason
            return SlideRecord(**about, status=status, reason=reason, patchlight_version=VERSION)
        cautions = most_serious_first(self._cautions(outcome, prediction))
        return SlideRecord(
            **about,
            **prediction.model_dump(
                include={"patient", "predicted_at", "fold", "novelty", "covariates"}
            ),
            **self._call(prediction),
            **(_findings(prediction.findings) if prediction.findings else {}),
            status="done",
            patchlight_version=prediction.predicted_by or FIRST_VERSION,
            cautions=tuple(caution.text for caution in cautions),
            caution_codes=tuple(caution.kind.code for caution in cautions),
        )

    def _why_none(self, slide: str) -> str:
        again = f"Run '{'train' if self.is_training else 'predict'}' again."
        if self.folder.prediction(slide).exists():
            return f"Its stored prediction is damaged or stale. {again}"
        return "The training did not test it." if self.is_training else again

    def _call(self, prediction: SlidePrediction) -> dict[str, Any]:
        call, display = prediction.of_slide, self.task.display
        cells = display.cells(call)
        said = call.model_dump(include={"prediction", "threshold", "prediction_set"})
        # A regression's cell is the number that its call rounds.
        exact = (
            {}
            if cells.get("prediction", "") in ("", call.prediction)
            else {"value": cells["prediction"]}
        )
        others = {k: v for k, v in cells.items() if k not in said and not k.startswith("p_")}
        return said | {
            "probabilities": {k[2:]: v for k, v in cells.items() if k.startswith("p_")},
            "thresholds": display.thresholds(self.info.fitted_for(prediction.fold).deciding),
            "values": exact | others,
        }

    def _cautions(self, outcome: Outcome, prediction: SlidePrediction) -> Iterator[Caution]:
        """None holds a count that would grow with the folder, and so change the record."""
        yield from page_cautions(self.task, self.info, prediction)
        yield from self.of_tissue.get(outcome.slide, ())
        if not self.is_training:
            yield from new_slide_cautions(self.info, prediction, outcome)
        if prediction.is_in_shifted_cohort:
            yield CautionKind.COHORT_SHIFT()
        if (drift := self.metrics.drift) and prediction.predicted_at:
            place = (week_of(prediction.predicted_at), scanner_name(outcome))
            yield from (drift.caution(c) for c in drift.changes if c.concerns(*place))
        yield from self.of_model


def _findings(findings: SlideFindings) -> dict[str, Any]:
    listed = [Finding(number=n, **dict(row)) for n, row in enumerate(findings.largest, 1)]
    return {
        "lesions": listed[: findings.lesions],
        "candidates": listed[findings.lesions :],
        "lesion_count": findings.lesions,
        **findings.model_dump(include={"positive_share", "positive_mm2"}),
    }


_LOST = "{} is missing, damaged or stale. Run the command that made it again."


def was_scored(folder: OutputFolder, prediction: SlidePrediction) -> bool:
    """Whether the slide was given patch scores. If they are lost, what was made of them tells."""
    slide = prediction.slide
    paths = [folder.scores(slide), *(folder.heatmap(slide, suffix) for suffix in DRAWN)]
    return prediction.findings is not None or any(path.exists() for path in paths)


def require_scores(folder: OutputFolder, slide: str, model_id: str) -> tuple[str, str]:
    """Fail a slide that lacks this model's scores. Gives the `stored_ids` of their file."""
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
    done = (slide for slide, outcome in outcomes.items() if outcome.status == "done")
    return {
        slide: _LOST.format(folder.prediction(slide))
        for slide in done
        if slide not in predictions
        and (folder.prediction(slide).exists() or folder.scores(slide).exists())
    }
