"""Readers' reviews side by side, as the report, the list and a slide's page show them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from patchlight.store.reviews import ReadersWork, Review
from patchlight.tasks.base import Task
from patchlight.text import count, natural_order, same_text

DISPUTES = ("", "disagreement with the model", "readers differ")
ARTEFACT = "artefact"
# None is a colour of the heatmap.
_LESION_COLOURS = ("#d50000", "#ff7700", "#7a00cc", "#00707a", "#8a4b00", "#d1008f")
_BACKGROUND_COLOUR, _ARTEFACT_COLOUR, OTHER_COLOUR = "#0033cc", "#000000", "#555555"


@dataclass(frozen=True)
class Readings:
    """All reviews of one slide, whose `call` is that of the model `model_id`."""

    slide: str
    model_id: str
    call: str
    reviews: list[Review]
    task: Task

    @property
    def dispute(self) -> int:
        """Its place in `DISPUTES`."""
        answers = [self._answers(review) for review in self.reviews]
        for question in {question for given in answers for question in given}:
            if len({given[question] for given in answers if question in given}) > 1:
                return 2
        against = ({*given.values()} - {self.call, "agree", "accepted"} for given in answers)
        return int(any(against))

    @property
    def note(self) -> str:
        return DISPUTES[self.dispute]

    def said(self, review: Review) -> str:
        """A review in a line, without its comments."""
        diagnosis = review.diagnosis
        if review.blind_diagnosis == diagnosis:
            diagnosis = diagnosis and f"{diagnosis} (read blind)"
        elif review.blind_diagnosis:
            diagnosis = f"{diagnosis or 'no diagnosis'} ({review.blind_diagnosis} when read blind)"
        elif review.changed_after_call:
            diagnosis += " (unlike the label, and not blind)"
        verdict = review.verdict and f"{review.verdict}s with the call"
        if review.verdict and review.model_id not in ("", self.model_id):
            verdict = f"{review.verdict}d with another model's call"
            verdict += f" of {review.call}" if review.call else ""
        counts = (
            review.accepted and f"{count(review.accepted, 'finding')} accepted",
            review.rejected and f"{count(review.rejected, 'finding')} rejected",
            review.regions and count(len(review.regions), "region"),
        )
        return "; ".join(map(str, filter(None, (diagnosis, verdict, *counts)))) or "a comment"

    def _answers(self, review: Review) -> dict[str, str]:
        """What a reader says to each question that this model's call and findings raise."""
        answers = {k: text for k, text in review.findings.items() if k.startswith(self.model_id)}
        if review.diagnosis and self.task.display.diagnoses():
            answers["diagnosis"] = review.diagnosis
            answers["verdict"] = "agree" if review.diagnosis == self.call else "disagree"
        elif review.verdict and review.model_id == self.model_id:
            answers["verdict"] = review.verdict
        return answers


def readings(
    task: Task, model_id: str, calls: Mapping[str, str], reviews: Iterable[Review]
) -> dict[str, Readings]:
    """Each reviewed slide's, with the disagreements first."""
    by_slide = defaultdict(list)
    for review in reviews:
        if review.slide in calls:
            by_slide[review.slide].append(review)
    each = (Readings(s, model_id, calls[s], by_slide[s], task) for s in by_slide)
    return {r.slide: r for r in sorted(each, key=lambda r: (-r.dispute, natural_order(r.slide)))}


def for_page(work: ReadersWork, slide: str, shown: Readings | None) -> dict[str, Any]:
    """What readers_work.js shows on a slide's page."""
    cautions = [caution.text for caution in work.left_out(slide)]
    if shown is None:
        return {"cautions": cautions, "note": "", "readers": []}
    readers = [
        {
            "id": review.reader_id,
            "name": review.reader,
            "said": shown.said(review),
            "comments": review.comments,
            "findings": review.findings,
            "regions": [
                {
                    "name": region.of_class,
                    "colour": region_colour(shown.task, region.of_class),
                    "polygons": region.polygons,
                }
                for region in review.regions
            ],
        }
        for review in shown.reviews
    ]
    return {"cautions": cautions, "note": shown.note, "readers": readers}


def region_colours(task: Task) -> dict[str, str]:
    """The classes that a region can be given, each with its colour in the viewer and in QuPath."""
    classes = task.display.tissue_classes() or ("of interest",)
    lesions = (name for name in classes if name != task.background)
    colours = {name: _LESION_COLOURS[k % len(_LESION_COLOURS)] for k, name in enumerate(lesions)}
    colours |= {task.background: _BACKGROUND_COLOUR} if task.background else {}
    return colours | {ARTEFACT: colours.get(ARTEFACT, _ARTEFACT_COLOUR)}


def region_colour(task: Task, name: str) -> str:
    colours = {same_text(known): colour for known, colour in region_colours(task).items()}
    return colours.get(same_text(name), OTHER_COLOUR)
