"""The report's part on readers, and the files beside the report that show their work."""

import json
from dataclasses import dataclass

from patchlight.atomic import write_text
from patchlight.heatmaps.html import page_address
from patchlight.pipeline.evaluation.agreement import agreement, between_readers
from patchlight.pipeline.evaluation.readings import Readings, for_page, readings
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Agreement, ReaderPair
from patchlight.store.migration import stored_predictions
from patchlight.store.review_table import write_reviews_table
from patchlight.store.reviews import ReadersWork
from patchlight.tasks.base import Task


@dataclass(frozen=True)
class Readers:
    """What readers.html shows."""

    work: ReadersWork
    with_model: dict[str, Agreement]
    pairs: list[ReaderPair]
    slides: dict[str, Readings]

    @classmethod
    def read(cls, folder: OutputFolder, task: Task, model_id: str) -> "Readers":
        work = ReadersWork.read(folder)
        predictions = stored_predictions(folder) if (reviews := work.reviews()) else {}
        calls = {slide: prediction.of_slide.prediction for slide, prediction in predictions.items()}
        return cls(
            work,
            agreement(task, model_id, calls, reviews),
            between_readers(task, [review for review in reviews if review.slide in calls]),
            readings(task, model_id, calls, reviews),
        )

    def address(self, slide: str) -> str:
        """Of a slide's page. With the query, one that is opened from a disk reads reviews.js."""
        return page_address(slide) + "?reviews" * (slide in self.slides)

    def write_files(self, folder: OutputFolder) -> None:
        """Write what the report links to, as of the same model and slides as itself."""
        if self.work.names:
            shown = [(s, for_page(self.work, s, self.slides[s])) for s in self.slides]
            write_text(folder.reviews_script, f"showReviews({json.dumps(shown)});\n")
            predictions = stored_predictions(folder)
            write_reviews_table(folder.reviews_table, self.work.reviews(), predictions)
