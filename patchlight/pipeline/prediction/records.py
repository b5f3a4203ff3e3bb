"""Each slide's record: its prediction under plain names, with every caution that concerns it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from patchlight.cautions import Caution, CautionKind, Scope, most_serious_first
from patchlight.errors import SlideError
from patchlight.pipeline.cautions import metrics_of, new_slide_cautions, result_cautions
from patchlight.pipeline.prediction.dates import week_of
from patchlight.pipeline.prediction.drift import scanner_name
from patchlight.pipeline.prediction.summary import page_cautions
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder, is_foreign, name_problem
from patchlight.store.metrics import Metrics, read_metrics
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.predictions import SlideFindings, SlidePrediction
from patchlight.store.quality import tissue_cautions
from patchlight.store.result import require_result
from patchlight.store.slide_record import Finding, SlideRecord
from patchlight.store.upgrades import FIRST_VERSION
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of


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
