"""How far readers agree with the model, and which labels may follow from its calls."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations

from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Agreement, ReaderPair, Share
from patchlight.store.predictions import SlidePrediction
from patchlight.store.reviews import Review, read_reviews
from patchlight.tasks.base import Task
from patchlight.tasks.intervals import exact_interval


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
