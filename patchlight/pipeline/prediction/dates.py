"""When, and by which release, a slide was predicted."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta

import numpy as np

from patchlight.release import VERSION
from patchlight.store.predictions import SlidePrediction


def now() -> datetime:
    """The local time with its offset, so that weeks are the lab's own."""
    return datetime.now().astimezone().replace(microsecond=0)


def week_of(moment: datetime | None = None) -> date:
    """The Monday on which its week, or else this one, begins."""
    day = (moment or now()).date()
    return day - timedelta(day.weekday())


def dated(prediction: SlidePrediction, earlier: SlidePrediction | None) -> SlidePrediction:
    """A slide that is only scored again, for its patient or a lost heatmap, keeps its date."""
    is_same = earlier and np.allclose(
        earlier.of_slide.logits, prediction.of_slide.logits, 1e-4, 1e-4
    )
    return prediction.model_copy(update=_stamp(earlier if is_same else None))


def dated_together(
    predictions: Iterable[SlidePrediction], earlier: Iterable[SlidePrediction]
) -> list[SlidePrediction]:
    """A training's predictions have one date, which any that is left of them still tells."""
    stamp = _stamp(next(iter(earlier), None))
    return [prediction.model_copy(update=stamp) for prediction in predictions]


def _stamp(kept: SlidePrediction | None) -> dict[str, object]:
    new = {"predicted_at": now(), "predicted_by": VERSION}
    return kept.model_dump(include=set(new)) if kept else new
