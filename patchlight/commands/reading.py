"""Reading what patchlight has stored, for researchers who go on in Python."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from patchlight.commands.arguments import as_path
from patchlight.commands.keywords import AnyPath
from patchlight.errors import InputError
from patchlight.features.feature_set import find_features
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.models.devices import resolve_devices
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import find_model
from patchlight.store.result import require_result
from patchlight.tasks.catalog import task_of
from patchlight.text import listing

if TYPE_CHECKING:
    from patchlight.models.base import MILModel
    from patchlight.models.inference import BagScores
    from patchlight.pipeline.prediction.saved_model import SavedModel


@dataclass(frozen=True)
class SlideFeatures:
    """A slide's (N, D) features, and its patches' level-0 corners and side if those are known."""

    features: NDArray[np.float32]
    coords: NDArray[np.int64] | None
    footprint_px: int | None


class Model:
    """A saved model.

    Attributes:
        task: As for --task.
        outputs: The names of its outputs, such as its classes.
        folds: Each fold's torch module. Their outputs are averaged, and then calibrated.
    """

    def __init__(self, saved: "SavedModel") -> None:
        self._info, self._task = saved.info, task_of(saved.info)
        self.task: str = saved.info.task
        self.outputs: tuple[str, ...] = saved.info.classes
        self.folds: list[MILModel] = saved.folds

    def predict(self, slide: SlideFeatures | NDArray) -> dict[str, object]:
        """What predictions.csv would say of these features. Their encoder is not checked."""
        prediction = self._task.predict(self._scores(slide).bag_logits, self._info.calibration)
        return self._task.display.cells(prediction)

    def embed(self, slide: SlideFeatures | NDArray) -> NDArray[np.float32]:
        """The slide's features, averaged with the model's weights, or evenly if it has none."""
        features = slide.features if isinstance(slide, SlideFeatures) else np.asarray(slide)
        return (shares(self._scores(slide).weights, len(features)) @ features).astype(np.float32)

    def _scores(self, slide: SlideFeatures | NDArray) -> "BagScores":
        from patchlight.models import Bag, score_bags

        if not isinstance(slide, SlideFeatures):
            slide = SlideFeatures(np.asarray(slide), None, None)
        if slide.features.shape[1:] != (self._info.origin.dimensions,):
            raise InputError(
                f"The model takes (N, {self._info.origin.dimensions}) features, and not "
                f"{slide.features.shape}."
            )
        steps = None
        if slide.coords is not None and slide.footprint_px:
            steps = (slide.coords - slide.coords.min(axis=0)) / slide.footprint_px
        return score_bags(self.folds, [Bag(slide.features, steps)])[0]


def load_model(folder: AnyPath, *, model_class: str | None = None, device: str = "cpu") -> Model:
    """The model of `train` or `run`. One of your own needs its MODULE:CLASS again."""
    from patchlight.pipeline.prediction.saved_model import SavedModel

    path, info = find_model(as_path(folder))
    info.require_named(model_class)
    return Model(SavedModel.load(path, info, resolve_devices(device)[0]))


def read_features(source: AnyPath, slide: str | None = None) -> SlideFeatures:
    """A slide's features from its file, or by its name from a folder such as `train` takes."""
    stored = find_features(as_path(source))
    name = (
        next(iter(stored.outcomes)) if slide is None and len(stored.outcomes) == 1 else str(slide)
    )
    if name not in stored.files:
        outcome = stored.outcomes.get(name)
        reason = outcome.reason if outcome else f"It has {listing(stored.files)}."
        raise InputError(f"{source} has no features of the slide {slide!r}. {reason}")
    return _read(stored.files[name])


def read_scores(folder: AnyPath, slide: str) -> dict[str, NDArray]:
    """A slide's patch scores by column, as `export --to table` writes them."""
    require_result(as_path(folder))
    output = OutputFolder(as_path(folder))
    if slide not in (scored := output.scored_slides()):
        raise InputError(
            f"{output.root} has no scores of '{slide}'. It has {listing(scored) or 'none'}."
        )
    return PatchScores.load(output.scores(slide)).table()


def slide_embeddings(source: AnyPath, model: Model | None = None) -> dict[str, NDArray[np.float32]]:
    """One vector for each slide that has features: their mean, or a `model`'s weighted mean."""
    files = find_features(as_path(source)).files
    if model is None:
        return {slide: file[:].mean(axis=0) for slide, file in files.items()}
    return {slide: model.embed(_read(file)) for slide, file in files.items()}


def _read(file: StoredFeatures) -> SlideFeatures:
    if file.why_no_layout:
        return SlideFeatures(file[:], None, None)
    layout = file.layout()
    return SlideFeatures(file[:], layout.coords, layout.footprint_px)
