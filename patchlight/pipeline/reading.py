"""Reading what patchlight has stored, and using a model, for researchers who go on in Python."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from patchlight.devices import resolve_devices
from patchlight.errors import InputError, SlideError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.foreign import ForeignFile
from patchlight.features.geometry import features_behind, relocated
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.scores import PatchScores, shares
from patchlight.pipeline.arguments import AnyPath, AnyTable, as_path, stopping_on_disk_errors
from patchlight.pipeline.named_model import open_model
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome, read_outcomes
from patchlight.store.result import open_result
from patchlight.text import listing

if TYPE_CHECKING:
    from patchlight.models.base import MILModel
    from patchlight.models.inference import BagScores
    from patchlight.pipeline.prediction.one_slide import ScoredSlide
    from patchlight.pipeline.prediction.predictor import SavedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SlideFeatures:
    """The features of one slide's N patches.

    Attributes:
        features: (N, D), a row for each patch.
        coords: (N, 2), each patch's top-left corner as (x, y) in level-0 pixels, if known. If the
            side of a patch is not known, they are the file's own numbers.
        footprint_px: The side of a patch in level-0 pixels, if known.
    """

    features: NDArray[np.float32]
    coords: NDArray[np.int64] | None
    footprint_px: int | None


class Prediction(dict[str, object]):
    """A slide's row of predictions.csv as a dict, with what else is known of the slide.

    Attributes:
        cautions: What to distrust about this prediction, the most serious first.
        features: The slide's features, as `read_features` gives them.
    """

    def __init__(self, scored: "ScoredSlide") -> None:
        super().__init__(scored.row)
        self.cautions: list[str] = [caution.text for caution in scored.cautions]
        self.features: SlideFeatures = _read(scored.file)
        self._patch_scores = scored.scores
        self._outcome = scored.outcome

    @property
    def scores(self) -> dict[str, NDArray]:
        """The patch scores by column, as `read_scores` gives them."""
        patch_scores, _ = scored_slide(self, None)
        return patch_scores.table()


class Model:
    """A saved model.

    Attributes:
        task: As for --task.
        outputs: The names of its outputs, such as its classes.
        folds: Each fold's torch module. Their outputs are averaged, and then calibrated.
    """

    def __init__(self, saved: "SavedModel", **settings: Any) -> None:
        from patchlight.pipeline.prediction.one_slide import SlideScorer

        self._info = saved.info
        self._scorer = SlideScorer(saved, settings)
        self._task = self._scorer.task
        self.task: str = saved.info.task
        self.outputs: tuple[str, ...] = saved.info.classes
        self.folds: list[MILModel] = saved.folds

    @overload
    def predict(
        self,
        slide: AnyPath,
        *,
        labels: AnyTable | None = None,
        slide_mpp: float | None = None,
        roi: AnyPath | None = None,
        masks: AnyPath | None = None,
    ) -> Prediction: ...

    @overload
    def predict(self, slide: SlideFeatures | NDArray) -> dict[str, object]: ...

    def predict(
        self,
        slide: AnyPath | SlideFeatures | NDArray,
        *,
        labels: AnyTable | None = None,
        slide_mpp: float | None = None,
        roi: AnyPath | None = None,
        masks: AnyPath | None = None,
    ) -> dict[str, object]:
        """Predict one slide, from the path of the slide or its feature file, or from features.

        A path gives a `Prediction` with the numbers of `patchlight.predict`, whose keywords these
        are. The encoder is loaded for the first slide, and stays loaded. A slide that cannot be
        used raises `SlideError`.

        Features in memory give the task's cells of predictions.csv. Their encoder is not checked,
        and a model with covariates gives only its `image_` columns.
        """
        keywords = {"slide_mpp": slide_mpp, "roi": roi, "masks": masks}
        of_slide = {name: value for name, value in keywords.items() if value is not None}
        if isinstance(slide, str | PathLike):
            return self._predict_file(slide, labels, of_slide)
        if _is_list_of_slides(slide):
            raise InputError(
                "Model.predict takes one slide, and not a list. Call it for each slide, or call "
                "patchlight.predict for a cohort."
            )
        if of_slide or labels is not None:
            raise InputError("Keywords go with a path, and these are features. Leave them out.")
        return self._predict_features(slide)

    @stopping_on_disk_errors()
    def _predict_file(
        self, path: AnyPath, labels: AnyTable | None, of_slide: dict[str, Any]
    ) -> Prediction:
        with self._scorer.scoring(as_path(path), labels, of_slide) as scored:
            return Prediction(scored)

    def _predict_features(self, slide: SlideFeatures | NDArray) -> dict[str, object]:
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

        if isinstance(slide, str | PathLike):
            raise InputError("Give features, such as those of model.predict(path).features.")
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


def _is_list_of_slides(given: object) -> bool:
    """Whether this lists slides, as a list of a slide's feature rows does not."""
    if not isinstance(given, Collection):
        return False
    return isinstance(next(iter(given), None), str | PathLike | SlideFeatures)


def load_model(
    folder: AnyPath, *, model_class: str | None = None, device: str = "cpu", **settings: Any
) -> Model:
    """Load a model from its folder, or from hf-hub:OWNER/REPO[@REVISION].

    For a class of your own, give its MODULE:CLASS again. The other settings are those of
    `patchlight.predict`, such as `encoder` and `workers`.
    """
    from patchlight.pipeline.prediction.predictor import SavedModel

    path, info = open_model(folder)
    info.require_named(model_class)
    saved = SavedModel.load(path, info, resolve_devices(device)[0])
    return Model(saved, device=device, **settings)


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
        outcome = read_outcomes(output).get(slide)
        if outcome and outcome.status != "done":
            raise InputError(
                f"'{slide}' was not scored: its status in slides.csv is {outcome.status}. "
                f"{outcome.reason}".strip()
            )
        none = "none, as its features have no positions or its model scores no single patch"
        raise InputError(
            f"{output.root} has no scores of '{slide}'. It has {listing(scored) or none}."
        )
    return PatchScores.load(output.scores(slide))


def scored_slide(source: AnyPath | Prediction, slide: str | None) -> tuple[PatchScores, Outcome]:
    """The patch scores and the outcome of a folder's slide, or of a prediction in memory."""
    if isinstance(source, Prediction):
        if source._patch_scores is None:
            raise InputError(
                f"'{source._outcome.slide}' has no patch scores, as its features have no positions "
                "or its model scores no single patch."
            )
        return source._patch_scores, source._outcome
    if isinstance(source, dict):
        raise InputError("A prediction from features has no heatmap. Predict the slide's path.")
    if slide is None:
        raise InputError(f"Give the name of a slide in {source}.")
    return stored_scores(source, slide), read_outcomes(OutputFolder(as_path(source)))[slide]


def _read(file: StoredFeatures) -> SlideFeatures:
    if not file.why_no_layout:
        layout = file.layout()
        return SlideFeatures(file[:], layout.coords, layout.footprint_px)
    # Another tool's file may have coordinates, and lack only the side of its patches.
    if isinstance(file, ForeignFile) and file.stated.has_coords and not file.stated.side_um:
        with suppress(SlideError):
            return SlideFeatures(file[:], file.layout().coords, None)
    return SlideFeatures(file[:], None, None)
