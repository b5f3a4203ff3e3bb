"""Reading what patchlight has stored, for researchers who go on in Python."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from patchlight.devices import resolve_devices
from patchlight.errors import InputError, SlideError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.foreign import ForeignFile
from patchlight.features.geometry import features_behind, relocated
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import find_model
from patchlight.store.result import open_result
from patchlight.tasks.catalog import task_of
from patchlight.text import listing

if TYPE_CHECKING:
    from patchlight.models.base import MILModel
    from patchlight.models.inference import BagScores
    from patchlight.pipeline.prediction.predictor import SavedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlideFeatures:
    """A slide's (N, D) features, and its patches' level-0 corners and side if those are known.

    A file that states no side gives its coordinates as they are.
    """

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
        self._info = saved.info
        self._task = task_of(saved.info)
        self.task: str = saved.info.task
        self.outputs: tuple[str, ...] = saved.info.classes
        self.folds: list[MILModel] = saved.folds

    def predict(self, slide: SlideFeatures | NDArray) -> dict[str, object]:
        """The cells that predictions.csv would have for these features.

        The features' encoder is not checked. A model with covariates gives only its `image_`
        columns.
        """
        prediction = self._task.predict(self._scores(slide).bag_logits, self._info.calibration)
        cells = self._task.display.cells(prediction)
        prefix = "image_" if self._info.clinical else ""
        return {prefix + column: cell for column, cell in cells.items()}

    def embed(self, slide: SlideFeatures | NDArray) -> NDArray[np.float32]:
        """The slide's features, averaged with the model's weights, or evenly if it has none."""
        features = slide.features if isinstance(slide, SlideFeatures) else np.asarray(slide)
        weights = shares(self._scores(slide).weights, len(features))
        return (weights @ features).astype(np.float32)

    def _scores(self, slide: SlideFeatures | NDArray) -> "BagScores":
        from patchlight.models import Bag, score_bags

        if not isinstance(slide, SlideFeatures):
            slide = SlideFeatures(np.asarray(slide), None, None)
        if slide.features.shape[1:] != (self._info.origin.dimensions,):
            raise InputError(
                f"The model takes (N, {self._info.origin.dimensions}) features, and not "
                f"{slide.features.shape}."
            )
        positions = None
        if slide.coords is not None and slide.footprint_px:
            positions = (slide.coords - slide.coords.min(axis=0)) / slide.footprint_px
        return score_bags(self.folds, [Bag(slide.features, positions)])[0]


def load_model(folder: AnyPath, *, model_class: str | None = None, device: str = "cpu") -> Model:
    """Load the model of `train` or `run`. For a class of your own, give its MODULE:CLASS again."""
    from patchlight.pipeline.prediction.predictor import SavedModel

    path, info = find_model(as_path(folder))
    info.require_named(model_class)
    return Model(SavedModel.load(path, info, resolve_devices(device)[0]))


def read_features(
    source: AnyPath,
    slide: str | None = None,
    *,
    slide_mpp: float | None = None,
    footprint_px: int | None = None,
) -> SlideFeatures:
    """A slide's features from its file, or by its name from a folder such as `train` takes.

    The keywords are for other tools' files, as --slide-mpp and --footprint-px are.
    """
    stored = located(source, slide_mpp, footprint_px)
    if slide is None and len(stored.outcomes) == 1:
        slide = next(iter(stored.outcomes))
    return slide_features(stored, source, str(slide))


def read_scores(folder: AnyPath, slide: str) -> dict[str, NDArray]:
    """A slide's patch scores by column, as `export --to table` writes them."""
    return stored_scores(folder, slide).table()


def slide_embeddings(source: AnyPath, model: Model | None = None) -> dict[str, NDArray[np.float32]]:
    """One vector for each slide that has features: their mean, or a `model`'s weighted mean."""
    files = features_behind(as_path(source)).files
    if model is None:
        return {slide: file[:].mean(axis=0) for slide, file in files.items()}
    return {slide: model.embed(_read(file)) for slide, file in files.items()}


def located(source: AnyPath, slide_mpp: float | None, footprint_px: int | None) -> FeatureSet:
    """The features at `source`, with the given scale and patch size for other tools' files."""
    settings = resolve_settings({"slide_mpp": slide_mpp, "footprint_px": footprint_px})
    return relocated(features_behind(as_path(source)), None, settings)


def slide_features(stored: FeatureSet, source: AnyPath, slide: str) -> SlideFeatures:
    """Read one slide's features. `source` names the folder in the error if there are none."""
    if slide not in stored.files:
        outcome = stored.outcomes.get(slide)
        reason = outcome.reason if outcome else f"It has {listing(stored.files)}."
        raise InputError(f"{source} has no features of the slide {slide!r}. {reason}")
    file = stored.files[slide]
    bag = _read(file)
    if bag.coords is None and isinstance(file, ForeignFile) and file.stated.side_um:
        log.warning("The coordinates of %s are in microns. For pixels, give slide_mpp=.", slide)
    return bag


def stored_scores(folder: AnyPath, slide: str) -> PatchScores:
    output = OutputFolder(as_path(folder))
    open_result(output).finished()
    scored = output.scored_slides()
    if slide not in scored:
        none = "none, as its features have no positions or its model scores no single patch"
        raise InputError(
            f"{output.root} has no scores of '{slide}'. It has {listing(scored) or none}."
        )
    return PatchScores.load(output.scores(slide))


def _read(file: StoredFeatures) -> SlideFeatures:
    if not file.why_no_layout:
        layout = file.layout()
        return SlideFeatures(file[:], layout.coords, layout.footprint_px)
    # Another tool's file may have coordinates, and lack only the side of its patches.
    if isinstance(file, ForeignFile) and file.stated.has_coords and not file.stated.side_um:
        with suppress(SlideError):
            return SlideFeatures(file[:], file.layout().coords, None)
    return SlideFeatures(file[:], None, None)
