"""A folder's result as readers are shown it, whether it is served or copied."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.prediction.cases import Case, list_cases
from patchlight.pipeline.prediction.summary import slide_summary
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import read_metrics
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import require_result
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of


@dataclass(frozen=True)
class ShownResult:
    folder: OutputFolder
    info: ModelInfo
    task: Task
    predictions: dict[str, SlidePrediction]
    cases: list[Case]

    @classmethod
    def read(cls, folder: OutputFolder) -> "ShownResult":
        info = require_result(folder.root)[1]
        task = task_of(info).showing(read_metrics(folder).positive)
        return cls(folder, info, task, stored_predictions(folder), list_cases(folder, task, info))

    def scores(self, slide: str, with_label: bool = True) -> PatchScores:
        """A slide's scores with today's words and labels, in place of those stored with them."""
        prediction = self.predictions[slide]
        prediction = prediction if with_label else prediction.model_copy(update={"label": None})
        summary = slide_summary(self.task, self.info, prediction)
        return replace(PatchScores.load(self.folder.scores(slide)), summary=summary)

    def site(self, name: str, pages: Mapping[str, str], **facts: Any) -> dict[str, Any]:
        """What site.js reads. The browser keeps a reader's work under `name`."""
        classes = self.task.display.tissue_classes() or ("of interest",)
        return {
            "id": name,
            "pages": list(pages.items()),
            "diagnoses": list(self.task.display.diagnoses()),
            "region_classes": list(
                dict.fromkeys(
                    [*sorted(classes, key=lambda c: c == self.task.background), "artefact"]
                )
            ),
            "background": self.task.background or "",
            "server": "",
            "pseudonyms": "",
        } | facts
