"""How far readers agree with the model, and which labels may follow from its calls."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from patchlight.store.folder import OutputFolder
from patchlight.store.predictions import SlidePrediction
from patchlight.store.reviews import Review, read_reviews
from patchlight.tasks.base import Task
from patchlight.tasks.intervals import exact_interval


def agreement(
    task: Task, model_id: str, calls: Mapping[str, str], reviews: Sequence[Review]
) -> dict[str, dict[str, Any]]:
    """Each reader's figures. A diagnosis can be set against any model, but a verdict only one."""
    figures = {}
    for reader in sorted({review.reader for review in reviews}):
        own = [review for review in reviews if review.reader == reader and review.slide in calls]
        agrees = (_agrees(task, model_id, calls[review.slide], review) for review in own)
        blind = [
            (r.blind_diagnosis, calls[r.slide])
            for r in own
            if r.blind_diagnosis and task.diagnoses()
        ]
        pairs = [(r.diagnosis, calls[r.slide]) for r in own if r.diagnosis and task.diagnoses()]
        figures[reader] = {
            "slides": len(own),
            "agrees": _share([agreed for agreed in agrees if agreed is not None]),
            "agrees_blind": _share([given == call for given, call in blind]),
            "kappa": _kappa(pairs),
            **{
                name: sum(getattr(review, name) for review in own)
                for name in ("changed_after_call", "accepted", "rejected", "regions")
            },
        }
    return figures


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
    return sorted(made.slide for made in predictions if (made.slide, made.label) in changed)


def _agrees(task: Task, model_id: str, call: str, review: Review) -> bool | None:
    if review.diagnosis and task.diagnoses():
        return review.diagnosis == call
    return review.verdict == "agree" if review.verdict and review.model_id == model_id else None


def _share(answers: list[bool]) -> dict[str, Any] | None:
    if not answers:
        return None
    interval = exact_interval(sum(answers) / len(answers), len(answers))
    return {"yes": sum(answers), "n": len(answers), "interval": list(interval)}


def _kappa(pairs: list[tuple[str, str]]) -> float | None:
    if len(pairs) < 2 or len({name for pair in pairs for name in pair}) < 2:
        return None
    from sklearn.metrics import cohen_kappa_score

    return float(cohen_kappa_score(*zip(*pairs, strict=True)))
