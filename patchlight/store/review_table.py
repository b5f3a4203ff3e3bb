"""reviews.csv: a row for each slide and reader."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from patchlight.store.predictions import SlidePrediction
from patchlight.store.reviews import Review
from patchlight.store.tables import write_table


def write_reviews_table(
    path: Path, reviews: Iterable[Review], predictions: Mapping[str, SlidePrediction]
) -> None:
    rows = [_row(review, predictions.get(review.slide)) for review in reviews]
    columns = dict.fromkeys(column for row in rows for column in row) or ("slide", "reader")
    write_table(path, list(columns), rows)


def _row(review: Review, now: SlidePrediction | None) -> dict[str, object]:
    """`prediction` is the call that the reader was given. A later model's stands beside it."""
    call = now.of_slide.prediction if now else ""
    is_same_model = now is not None and review.model_id in ("", now.model_id)
    return {
        "slide": review.slide,
        "patient": now and now.patient,
        "reader": review.reader,
        "verdict": review.verdict,
        "diagnosis": review.diagnosis,
        "blind_diagnosis": review.blind_diagnosis,
        "changed_after_call": review.changed_after_call,
        "label_before": review.label,
        "prediction": review.call or (call if is_same_model else ""),
        "comment": "\n".join(review.comments),
        "findings_accepted": review.accepted,
        "findings_rejected": review.rejected,
        "regions": len(review.regions),
        "reviewed_model": review.model_id,
        "time": datetime.fromtimestamp(review.time // 1000, UTC).isoformat(),
    } | ({} if is_same_model else {"prediction_now": call})
