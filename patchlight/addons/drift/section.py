"""What drift adds to the report and metrics of a `predict` folder."""

from contextlib import suppress
from pathlib import Path

from patchlight.addons.drift.figure import drift_figure
from patchlight.addons.drift.measures import measure_drift
from patchlight.errors import InputError
from patchlight.report.cohort_summary import with_training_cohort
from patchlight.report.sections import NewPredictions, PagePart, ReportSection
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.result import FinishedResult, open_result
from patchlight.tasks.base import Task


class DriftSection(ReportSection):
    def prediction_metrics(self, new: NewPredictions, earlier: Metrics) -> Metrics:
        info = _with_known_cohort(new.info, new.model_folder)
        return Metrics(drift=measure_drift(info, new.predictions, new.outcomes, earlier.drift))

    def page_part(self, result: FinishedResult, task: Task, metrics: Metrics) -> PagePart | None:
        if metrics.drift is None:
            return None
        figure = drift_figure(result.folder.figures, metrics.drift)
        return PagePart(__package__, "drift.html", {"drift_figure": figure})


def _with_known_cohort(info: ModelInfo, model_folder: Path) -> ModelInfo:
    """If the model has no summary of its cohort, make one from the predictions beside it."""
    if info.training_cohort:
        return info
    training = OutputFolder(model_folder.parent)
    with suppress(InputError):
        predictions = open_result(training).predictions().values()
        if predictions and all(p.fold and p.model_id == info.model_id for p in predictions):
            return with_training_cohort(info, predictions, read_outcomes(training))
    return info
