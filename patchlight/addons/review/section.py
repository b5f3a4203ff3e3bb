"""What reviews add to a result's report, metrics and cautions."""

from collections.abc import Collection, Sequence

from patchlight.addons.review.agreement import Readers, labels_changed_after_call
from patchlight.addons.review.log import ReadersWork
from patchlight.cautions import Caution
from patchlight.report.sections import PagePart, ReportSection
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import FinishedResult
from patchlight.tasks.base import Task


class ReviewSection(ReportSection):
    def label_metrics(
        self, label_sources: Sequence[OutputFolder], predictions: Collection[SlidePrediction]
    ) -> Metrics:
        slides = labels_changed_after_call(label_sources, predictions)
        return Metrics(labels_changed_after_call=slides) if slides else Metrics()

    def cautions(self, folder: OutputFolder) -> list[Caution]:
        return ReadersWork.read(folder).left_out()

    def page_part(self, result: FinishedResult, task: Task, metrics: Metrics) -> PagePart:
        readers = Readers.read(result.folder, task, result.model.model_id)
        readers.write_files(result.folder)
        links = {slide: readers.address(slide) for slide in readers.slides}
        return PagePart(__package__, "readers.html", {"readers": readers}, links)
