"""Readers' reviews beside the model's predictions and each other's, for the report and pages."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from patchlight.addons.review.log import ReadersWork, Review, read_reviews, write_reviews_table
from patchlight.atomic import write_text
from patchlight.heatmaps.html import page_address
from patchlight.stats.intervals import exact_interval
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Agreement, ReaderPair, Share
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import stored_predictions
from patchlight.tasks.base import Task
from patchlight.text import count, natural_order, same_text


def agreement(
    task: Task, model_id: str, calls: Mapping[str, str], reviews: Sequence[Review]
) -> dict[str, Agreement]:
    """Each reader's figures. A diagnosis can be set against any model, but a verdict only one."""
    figures = {}
    for reader in sorted({review.reader for review in reviews}):
        theirs = [review for review in reviews if review.reader == reader and review.slide in calls]
        agrees = (_agrees(task, model_id, calls[review.slide], review) for review in theirs)
        diagnosed = [(r, calls[r.slide]) for r in theirs if task.display.diagnoses()]
        blind = [r.blind_diagnosis == call for r, call in diagnosed if r.blind_diagnosis]
        figures[reader] = Agreement(
            slides=len(theirs),
            agrees=_share([agreed for agreed in agrees if agreed is not None]),
            agrees_blind=_share(blind),
            kappa=_kappa([(said, call) for r, call in diagnosed if (said := _diagnosis(task, r))]),
            changed_after_call=sum(review.changed_after_call for review in theirs),
            accepted=sum(review.accepted for review in theirs),
            rejected=sum(review.rejected for review in theirs),
            regions=sum(len(review.regions) for review in theirs),
        )
    return figures


def between_readers(task: Task, reviews: Iterable[Review]) -> list[ReaderPair]:
    """Each pair's figures, on the slides that both have read."""
    by_reader: dict[str, dict[str, Review]] = defaultdict(dict)
    for review in reviews:
        by_reader[review.reader][review.slide] = review
    pairs = []
    for first, second in combinations(sorted(by_reader), 2):
        theirs = by_reader[second]
        both = [(one, theirs[slide]) for slide, one in by_reader[first].items() if slide in theirs]
        answers = [pair for a, b in both if all(pair := _answers(task, a, b))]
        blind = [(a.blind_diagnosis, b.blind_diagnosis) for a, b in both]
        blind = [pair for pair in blind if all(pair) and task.display.diagnoses()]
        if answers or blind:
            pairs.append(
                ReaderPair(
                    readers=(first, second),
                    agree=_share([a == b for a, b in answers]),
                    kappa=_kappa(answers),
                    agree_blind=_share([a == b for a, b in blind]),
                    kappa_blind=_kappa(blind),
                )
            )
    return pairs


def labels_changed_after_call(
    folders: Iterable[OutputFolder], predictions: Iterable[SlidePrediction]
) -> list[str]:
    """The slides whose label has become what a reader said with the call in sight."""
    changed = {
        (review.slide, review.diagnosis)
        for folder in folders
        for review in read_reviews(folder)
        if review.changed_after_call and review.diagnosis != review.label
    }
    return sorted(p.slide for p in predictions if (p.slide, p.label) in changed)


def _agrees(task: Task, model_id: str, call: str, review: Review) -> bool | None:
    if review.diagnosis and task.display.diagnoses():
        return review.diagnosis == call
    return review.verdict == "agree" if review.verdict and review.model_id == model_id else None


def _diagnosis(task: Task, review: Review) -> str:
    """To agree is to enter the call as one. To disagree must count too, or kappa would flatter."""
    if review.diagnosis or review.verdict != "disagree" or not review.call:
        return review.diagnosis
    others = [name for name in task.display.diagnoses() if name != review.call]
    return others[0] if len(others) == 1 else f"not {review.call}"


def _answers(task: Task, first: Review, second: Review) -> tuple[str, str]:
    """Two readers' diagnoses or, where a task has none to choose from, verdicts on one call."""
    if task.display.diagnoses():
        return _diagnosis(task, first), _diagnosis(task, second)
    return (first.verdict, second.verdict) if first.model_id == second.model_id else ("", "")


def _share(answers: list[bool]) -> Share | None:
    if not answers:
        return None
    interval = exact_interval(sum(answers) / len(answers), len(answers))
    return Share(yes=sum(answers), n=len(answers), interval=interval)


def _kappa(pairs: list[tuple[str, str]]) -> float | None:
    if len(pairs) < 2 or len({name for pair in pairs for name in pair}) < 2:
        return None
    from sklearn.metrics import cohen_kappa_score

    return float(cohen_kappa_score(*zip(*pairs, strict=True)))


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
