"""When, and by which release, a slide was predicted."""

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
    stamp = {"predicted_at": now(), "predicted_by": VERSION}
    if earlier and np.allclose(earlier.of_slide.logits, prediction.of_slide.logits, 1e-4, 1e-4):
        stamp = earlier.model_dump(include=set(stamp))
    return prediction.model_copy(update=stamp)
