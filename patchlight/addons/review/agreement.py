"""Agreement between readers and the model, and among readers, for the report and the pages."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from patchlight.addons.review.log import ReadersWork, Review, read_reviews, write_reviews_table
from patchlight.atomic import write_text
from patchlight.heatmaps.html import page_address
from patchlight.heatmaps.style import class_colours
from patchlight.stats.intervals import exact_interval
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Agreement, ReaderPair, Share
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import open_result
from patchlight.tasks.base import Task
from patchlight.text import count, natural_order, same_text

NO_DISPUTE, REJECTS_LESION, DISAGREES_WITH_MODEL, READERS_DIFFER = range(4)
# The note that pages show for each of these levels.
DISPUTES = ("", "a lesion is rejected", "disagreement with the model", "readers differ")
ARTEFACT = "artefact"
_ARTEFACT_COLOUR = "#000000"
OTHER_COLOUR = "#555555"


def agreement(
    task: Task, model_id: str, predicted: Mapping[str, str], reviews: Sequence[Review]
) -> dict[str, Agreement]:
    """Measure each reader's agreement with the model. `predicted` has each slide's prediction."""
    by_reader = {}
    for reader in sorted({review.reader for review in reviews}):
        own = [r for r in reviews if r.reader == reader and r.slide in predicted]
        answers = []
        blind_answers = []
        diagnosis_pairs = []
        for review in own:
            prediction = predicted[review.slide]
            agrees = _agrees(task, model_id, prediction, review)
            if agrees is not None:
                answers.append(agrees)
            if not task.display.diagnoses():
                continue
            if review.blind_diagnosis:
                blind_answers.append(review.blind_diagnosis == prediction)
            if diagnosis := _diagnosis(task, review):
                diagnosis_pairs.append((diagnosis, prediction))
        by_reader[reader] = Agreement(
            slides=sum(review.answers(model_id) for review in own),
            agrees=_share(answers),
            agrees_blind=_share(blind_answers),
            kappa=_kappa(diagnosis_pairs),
            changed_after_call=sum(review.changed_after_call for review in own),
            accepted=sum(review.accepted for review in own),
            rejected=sum(review.rejected for review in own),
            regions=sum(len(review.regions) for review in own),
        )
    return by_reader


def between_readers(task: Task, reviews: Iterable[Review]) -> list[ReaderPair]:
    """Measure the agreement of each pair of readers, on the slides that both have read."""
    by_reader: dict[str, dict[str, Review]] = defaultdict(dict)
    for review in reviews:
        by_reader[review.reader][review.slide] = review
    pairs = []
    for first, second in combinations(sorted(by_reader), 2):
        answers = []
        blind = []
        for slide, one in by_reader[first].items():
            other = by_reader[second].get(slide)
            if other is None:
                continue
            both_answers = _answers(task, one, other)
            if all(both_answers):
                answers.append(both_answers)
            if one.blind_diagnosis and other.blind_diagnosis and task.display.diagnoses():
                blind.append((one.blind_diagnosis, other.blind_diagnosis))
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
    """Return the slides relabelled to a diagnosis that a reader gave after seeing a prediction."""
    changed = {
        (review.slide, review.diagnosis)
        for folder in folders
        for review in read_reviews(folder)
        if review.changed_after_call and review.diagnosis != review.label
    }
    return sorted(p.slide for p in predictions if (p.slide, p.label) in changed)


def _agrees(task: Task, model_id: str, prediction: str, review: Review) -> bool | None:
    """Return whether the reader agrees with the prediction, or None if that is unknown.

    A diagnosis can be compared with any model. A verdict holds only for the model that was shown.
    """
    if review.diagnosis and task.display.diagnoses():
        return review.diagnosis == prediction
    if review.verdict and review.model_id == model_id:
        return review.verdict == "agree"
    return None


def _diagnosis(task: Task, review: Review) -> str:
    """Return the reader's diagnosis, inferring it from a Disagree if they gave none.

    Agree enters the prediction as the diagnosis. If Disagree did not count as well, kappa would be
    too high.
    """
    if review.diagnosis or review.verdict != "disagree" or not review.call:
        return review.diagnosis
    others = [name for name in task.display.diagnoses() if name != review.call]
    return others[0] if len(others) == 1 else f"not {review.call}"


def _answers(task: Task, first: Review, second: Review) -> tuple[str, str]:
    """Return two readers' diagnoses or, if the task has none, their verdicts on one prediction."""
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


@dataclass(frozen=True)
class Readings:
    """All reviews of one slide, with the `prediction` of the model `model_id`."""

    slide: str
    model_id: str
    prediction: str
    reviews: list[Review]
    task: Task

    @property
    def dispute(self) -> int:
        """The level of disagreement about the slide, as an index into `DISPUTES`."""
        by_question = defaultdict(set)
        for review in self.reviews:
            for question, answer in self._answers(review).items():
                by_question[question].add(answer)
        if any(len(answers) > 1 for answers in by_question.values()):
            return READERS_DIFFER
        if "disagree" in by_question["verdict"]:
            return DISAGREES_WITH_MODEL
        # The model does not claim that a candidate is a lesion, nor that it is none.
        candidates = {key for review in self.reviews for key in review.candidates}
        lesions = by_question.keys() - candidates - {"verdict", "diagnosis"}
        if any("rejected" in by_question[lesion] for lesion in lesions):
            return REJECTS_LESION
        return NO_DISPUTE

    @property
    def is_reviewed(self) -> bool:
        return any(self.is_answered_by(review) for review in self.reviews)

    def is_answered_by(self, review: Review) -> bool:
        return review.answers(self.model_id)

    @property
    def note(self) -> str:
        return DISPUTES[self.dispute]

    def said(self, review: Review) -> str:
        """Describe a review in one line, without its comments."""
        parts = [_diagnosis_text(review), self._verdict_text(review)]
        if review.accepted:
            parts.append(f"{count(review.accepted, 'finding')} accepted")
        if review.rejected:
            parts.append(f"{count(review.rejected, 'finding')} rejected")
        if review.regions:
            parts.append(count(len(review.regions), "region"))
        return "; ".join(part for part in parts if part) or "a comment"

    def _verdict_text(self, review: Review) -> str:
        if not review.verdict:
            return ""
        if review.model_id in ("", self.model_id):
            return f"{review.verdict}s with the prediction"
        text = f"{review.verdict}d with another model's prediction"
        return f"{text} of {review.call}" if review.call else text

    def _answers(self, review: Review) -> dict[str, str]:
        """Return the reader's diagnosis, verdict and judgement of each of this model's findings."""
        answers = {k: text for k, text in review.findings.items() if k.startswith(self.model_id)}
        if review.diagnosis and self.task.display.diagnoses():
            answers["diagnosis"] = review.diagnosis
            answers["verdict"] = "agree" if review.diagnosis == self.prediction else "disagree"
        elif review.verdict and review.model_id == self.model_id:
            answers["verdict"] = review.verdict
        return answers


def _diagnosis_text(review: Review) -> str:
    diagnosis = review.diagnosis
    if review.blind_diagnosis == diagnosis:
        return f"{diagnosis} (read blind)" if diagnosis else ""
    if review.blind_diagnosis:
        return f"{diagnosis or 'no diagnosis'} ({review.blind_diagnosis} when read blind)"
    if review.changed_after_call:
        return f"{diagnosis} (unlike the label, and not blind)"
    return diagnosis


def readings(
    task: Task, model_id: str, predicted: Mapping[str, str], reviews: Iterable[Review]
) -> dict[str, Readings]:
    """Group the reviews by slide. Slides with a disagreement come first."""
    by_slide = defaultdict(list)
    for review in reviews:
        if review.slide in predicted:
            by_slide[review.slide].append(review)
    grouped = [Readings(s, model_id, predicted[s], by_slide[s], task) for s in by_slide]
    grouped.sort(key=lambda group: (-group.dispute, natural_order(group.slide)))
    return {group.slide: group for group in grouped}


def for_page(work: ReadersWork, slide: str, shown: Readings | None) -> dict[str, Any]:
    """Return the data that readers_work.js shows on a slide's page."""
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
    colours = class_colours(classes, task.background)
    colours.setdefault(ARTEFACT, _ARTEFACT_COLOUR)
    return colours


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
        reviews = work.reviews()
        predictions = open_result(folder).predictions() if reviews else {}
        predicted = {slide: stored.of_slide.prediction for slide, stored in predictions.items()}
        return cls(
            work=work,
            with_model=agreement(task, model_id, predicted, reviews),
            pairs=between_readers(task, [r for r in reviews if r.slide in predicted]),
            slides=readings(task, model_id, predicted, reviews),
        )

    def address(self, slide: str) -> str:
        """Return a slide page's URL. The query makes a page opened from disk load reviews.js."""
        query = "?reviews" if slide in self.slides else ""
        return page_address(slide) + query

    def write_files(self, folder: OutputFolder) -> None:
        """Write reviews.js and reviews.csv, for the same model and slides as the report."""
        if self.work.names:
            shown = [(s, for_page(self.work, s, self.slides[s])) for s in self.slides]
            write_text(folder.reviews_script, f"showReviews({json.dumps(shown)});\n")
            predictions = open_result(folder).predictions()
            write_reviews_table(folder.reviews_table, self.work.reviews(), predictions)
