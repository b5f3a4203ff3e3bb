"""Each slide's record: its prediction under plain names, with every caution that concerns it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from patchlight.errors import SlideError
from patchlight.pipeline.cautions import cautions_of, metrics_of, tiling_cautions
from patchlight.pipeline.extraction.slide_notes import enlargement_note
from patchlight.pipeline.prediction.dates import week_of
from patchlight.pipeline.prediction.drift import scanner_name
from patchlight.pipeline.prediction.summary import slide_summary
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder, is_foreign, name_problem
from patchlight.store.metrics import Metrics, read_metrics
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.predictions import SlideFindings, SlidePrediction
from patchlight.store.quality import doubts
from patchlight.store.result import require_result
from patchlight.store.slide_record import Finding, SlideRecord
from patchlight.store.upgrades import FIRST_VERSION
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of

SHIFTED = (
    "This cohort has shifted: most of its slides are unlike those that the model was trained on. "
    "Check it against labels from this cohort before relying on its probabilities and threshold."
)
OUTLIER = "This slide also stands out from the rest of that cohort."
# The cautions of these parts of the metrics are about certain slides, or about the figures alone.
_NOT_OF_MODEL = (
    "drift",
    "predictions_id",
    "labels_changed_after_call",
    "changed_covariates",
    "marks",
    "patch",
    "has_patients",
)


def slide_records(folder: OutputFolder) -> dict[str, SlideRecord]:
    """A record for each of a result's slides, also for those that have no prediction."""
    kind, info = require_result(folder.root)
    outcomes, predictions = read_outcomes(folder), stored_predictions(folder)
    outcomes |= {s: Outcome(slide=s, path="", status="done") for s in predictions.keys() - outcomes}
    result = _Result(folder, info, kind == "train", read_metrics(folder), doubts(outcomes.values()))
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
    doubts: dict[str, list[str]]

    @cached_property
    def task(self) -> Task:
        return task_of(self.info)

    @cached_property
    def of_model(self) -> list[str]:
        """The cautions that concern every slide."""
        ignored = (*_NOT_OF_MODEL, *["columns"] * (not self.is_training))

        def pruned(metrics: Metrics) -> Metrics:
            beneath = {str(index): pruned(part) for index, part in enumerate(metrics.evaluations)}
            return metrics.without(*ignored, "evaluation") | Metrics(other_endpoints=beneath)

        about = metrics_of(self.info, self.task, "prediction")
        return cautions_of(about | pruned(self.metrics), self.info, [], [])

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
        return SlideRecord(
            **about,
            **prediction.model_dump(
                include={"patient", "predicted_at", "fold", "novelty", "covariates"}
            ),
            **self._call(prediction),
            **(_findings(prediction.findings) if prediction.findings else {}),
            status="done",
            patchlight_version=prediction.predicted_by or FIRST_VERSION,
            cautions=tuple(dict.fromkeys(self._cautions(outcome, prediction))),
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

    def _cautions(self, outcome: Outcome, prediction: SlidePrediction) -> Iterator[str]:
        """The slide's own come first. None holds a count that would grow with the folder."""
        for caution in slide_summary(self.task, self.info, prediction).cautions:
            if not any(fuller.startswith(caution) for fuller in self.of_model):
                yield caution
        yield from self.doubts.get(outcome.slide, ())
        yield from [outcome.reason] * bool(outcome.damaged_patches)
        if outcome.inputs and (note := enlargement_note([outcome], outcome.inputs.mpp)):
            yield note
        if not self.is_training:
            yield from tiling_cautions(self.info, [outcome])
        if prediction.novelty_limit > 1:
            yield from [SHIFTED, *[OUTLIER] * bool(prediction.is_outlier)]
        if (drift := self.metrics.drift) and prediction.predicted_at:
            place = (week_of(prediction.predicted_at), scanner_name(outcome))
            yield from (drift.statement(c) for c in drift.changes if c.concerns(*place))
        yield from self.of_model


def _findings(findings: SlideFindings) -> dict[str, Any]:
    listed = [Finding(number=n, **dict(row)) for n, row in enumerate(findings.largest, 1)]
    return {
        "lesions": listed[: findings.lesions],
        "candidates": listed[findings.lesions :],
        "lesion_count": findings.lesions,
        **findings.model_dump(include={"positive_share", "positive_mm2"}),
    }
