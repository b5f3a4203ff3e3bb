"""Telling a slide whose result was lost from one that never had a prediction or a heatmap."""

from collections.abc import Mapping

from patchlight.errors import SlideError
from patchlight.heatmaps.scores import stored_ids
from patchlight.store.folder import DRAWN, OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction

_LOST = "{} is missing, damaged or stale. Run the command that made it again."


def was_scored(folder: OutputFolder, prediction: SlidePrediction) -> bool:
    """Whether the slide was given patch scores. If they are lost, what was made of them tells."""
    slide = prediction.slide
    paths = [folder.scores(slide), *(folder.heatmap(slide, suffix) for suffix in DRAWN)]
    return prediction.findings is not None or any(path.exists() for path in paths)


def require_scores(folder: OutputFolder, slide: str, model_id: str) -> tuple[str, str]:
    """Fail a slide that lacks this model's scores. Gives the `stored_ids` of their file."""
    ids = stored_ids(folder.scores(slide))
    if ids is None or ids[0] != model_id:
        raise SlideError(_LOST.format(folder.scores(slide)))
    return ids


def lost_predictions(
    folder: OutputFolder,
    outcomes: Mapping[str, Outcome],
    predictions: Mapping[str, SlidePrediction],
) -> dict[str, str]:
    """The reason for each slide that was predicted, and whose prediction cannot be read."""
    done = (slide for slide, outcome in outcomes.items() if outcome.status == "done")
    return {
        slide: _LOST.format(folder.prediction(slide))
        for slide in done
        if slide not in predictions
        and (folder.prediction(slide).exists() or folder.scores(slide).exists())
    }
