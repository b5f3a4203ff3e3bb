"""The sections that add-ons contribute to a result's report, metrics and cautions.

The core knows a section only by its name in `SECTIONS`, and imports it when it is first needed.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from patchlight.cautions import Caution
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import FinishedResult
from patchlight.tasks.base import Task

# In the order in which the report shows them.
SECTIONS = (
    "patchlight.addons.review.section:ReviewSection",
    "patchlight.addons.drift.section:DriftSection",
)


@dataclass(frozen=True)
class NewPredictions:
    """All slides of a `predict` folder, and the model that predicted them."""

    info: ModelInfo
    model_folder: Path
    predictions: Mapping[str, SlidePrediction]
    outcomes: Collection[Outcome]


@dataclass(frozen=True)
class PagePart:
    """A section's part of report.html.

    Attributes:
        package: The package whose templates/ has the `template`.
        values: What the template needs besides the report's own values.
        slide_links: For some slides, the address that the report links to in place of their page's.
    """

    package: str
    template: str
    values: dict[str, Any]
    slide_links: dict[str, str] = field(default_factory=dict)


class ReportSection:
    """What an add-on can contribute. A section overrides only the methods that it needs."""

    def label_metrics(
        self, label_sources: Sequence[OutputFolder], predictions: Collection[SlidePrediction]
    ) -> Metrics:
        """Metrics to add when `train` or `evaluate` scores predictions against labels.

        `label_sources` are the output folders from which those labels may have come.
        """
        return Metrics()

    def prediction_metrics(self, new: NewPredictions, earlier: Metrics) -> Metrics:
        """Metrics to add when `predict` has run. `earlier` are the folder's metrics so far."""
        return Metrics()

    def cautions(self, folder: OutputFolder) -> list[Caution]:
        return []

    def page_part(self, result: FinishedResult, task: Task, metrics: Metrics) -> PagePart | None:
        """The section's part of the page, if it has one. This writes the files that it links to."""
        return None


@cache
def sections() -> list[ReportSection]:
    return [resolve_name(name)() for name in SECTIONS]


def with_label_metrics(
    metrics: Metrics,
    label_sources: Sequence[OutputFolder],
    predictions: Collection[SlidePrediction],
) -> Metrics:
    for section in sections():
        metrics |= section.label_metrics(label_sources, predictions)
    return metrics


def with_prediction_metrics(metrics: Metrics, new: NewPredictions) -> Metrics:
    for section in sections():
        metrics |= section.prediction_metrics(new, metrics)
    return metrics
