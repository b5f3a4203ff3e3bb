"""A folder's result as readers are shown it, whether it is served or copied."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from patchlight.errors import InputError
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.evaluation.readings import OTHER_COLOUR, Readings, readings, region_colours
from patchlight.pipeline.prediction.cases import Case, list_cases
from patchlight.pipeline.prediction.lost_files import was_scored
from patchlight.pipeline.prediction.summary import slide_summary
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import read_metrics
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import require_result
from patchlight.store.reviews import Review, slide_fingerprint
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.tiling.drawings import MOST_CROSSINGS
from patchlight.tiling.overview import blank_overview
from patchlight.tiling.reader import Canvas
from patchlight.tiling.slide import Slide
from patchlight.tiling.tissue import find_tissue


@dataclass(frozen=True)
class ShownResult:
    """`fingerprints` has every slide of the folder, also those with no prediction."""

    folder: OutputFolder
    info: ModelInfo
    task: Task
    predictions: dict[str, SlidePrediction]
    cases: list[Case]
    fingerprints: dict[str, str]

    @classmethod
    def read(cls, folder: OutputFolder) -> "ShownResult":
        info = require_result(folder.root)[1]
        task = task_of(info).showing(read_metrics(folder).positive)
        predictions, outcomes = stored_predictions(folder), read_outcomes(folder)
        fingerprints = {s: slide_fingerprint(outcomes.get(s)) for s in (*outcomes, *predictions)}
        return cls(folder, info, task, predictions, list_cases(folder, task, info), fingerprints)

    @cached_property
    def calls(self) -> dict[str, str]:
        return {slide: p.of_slide.prediction for slide, p in self.predictions.items()}

    @property
    def study(self) -> str:
        """What is predicted, by which a file that was read for another study is known."""
        return f"{self.task.target} ({', '.join(sorted(self.task.outputs))})"

    def readings(self, reviews: Iterable[Review]) -> dict[str, Readings]:
        return readings(self.task, self.info.model_id, self.calls, reviews)

    def scores(self, name: str, slide: Slide | None, with_label: bool = True) -> PatchScores:
        """A slide's scores with today's words and labels, in place of those stored with them."""
        prediction = self.predictions[name]
        prediction = prediction if with_label else prediction.model_copy(update={"label": None})
        path = self.folder.scores(name)
        has_map = was_scored(self.folder, prediction)
        scores = PatchScores.load(path) if has_map else self._without_map(name, slide)
        return replace(scores, summary=slide_summary(self.task, self.info, prediction))

    def canvas(self, name: str) -> Canvas:
        """Where a slide lies, as far as its scores tell."""
        with suppress(InputError):
            return PatchScores.load(self.folder.scores(name)).overview.canvas
        return Canvas()

    def site(
        self, name: str, pages: Mapping[str, str], slides: Mapping[str, str], **facts: Any
    ) -> dict[str, Any]:
        """What site.js reads. The browser keeps a reader's work under `name`.

        `slides` has the slide of each page that goes by a pseudonym.
        """
        return {
            "id": name,
            "model_id": self.info.model_id,
            "study": self.study,
            "pages": list(pages.items()),
            "fingerprints": [self.fingerprints[slides.get(page, page)] for page in pages],
            "diagnoses": list(self.task.display.diagnoses()),
            "region_colours": list(region_colours(self.task).items()),
            "other_colour": OTHER_COLOUR,
            "most_crossings": MOST_CROSSINGS,
            "background": self.task.background or "",
            "server": "",
            "pseudonyms": "",
            "is_blind": False,
        } | facts

    def _without_map(self, name: str, slide: Slide | None) -> PatchScores:
        """Scores of no patch, so that a slide with no heatmap can still be read and reviewed."""
        overview = slide.overview() if slide else blank_overview(1, 1, None)
        return PatchScores(
            slide=name,
            model_id=self.info.model_id,
            inputs_digest="",
            classes=self.task.outputs,
            drawn_class=self.task.outputs[-1],
            slide_logits=np.array(self.predictions[name].of_slide.logits, np.float32),
            summary=slide_summary(self.task, self.info, self.predictions[name]),
            coords=np.zeros((0, 2), np.int64),
            footprint_px=slide.grid().footprint_px if slide else 1,
            overview=overview,
            tissue_mask=find_tissue(overview).tissue if slide else np.zeros((1, 1), bool),
        )
