"""The steps of `predict` for a single slide, whose results stay in memory."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchlight.cautions import CAUTIONS_LOGGER, Caution, Scope, most_serious_first
from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.labels import Labels
from patchlight.concurrency import silent
from patchlight.errors import InputError, SlideError
from patchlight.features.bag_store import BagStore
from patchlight.features.feature_set import FeatureSet, find_features, holds_features
from patchlight.features.geometry import with_geometry
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.arguments import AnyTable, labels_for, require_table, slide_batch
from patchlight.pipeline.extraction.kept_encoder import KeptEncoder
from patchlight.pipeline.named_model import require_usable_encoder
from patchlight.pipeline.predict import (
    refuse_unused_regions,
    require_origin_of,
    require_recipe_of,
    settings_of_model,
    task_for_predicting,
)
from patchlight.pipeline.prediction import tables
from patchlight.pipeline.prediction.plan import (
    patients_of,
    require_regions,
    require_roi_option,
    with_training_flags,
)
from patchlight.pipeline.prediction.predictor import Predictor, SavedModel
from patchlight.report.cautions import result_cautions
from patchlight.report.slides import page_cautions
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.outcomes import Outcome, tissue_cautions
from patchlight.store.predictions import SlidePrediction
from patchlight.store.recipe import Origin
from patchlight.text import count, listing
from patchlight.threads import use_cpus

# The settings of `predict` that mean nothing without an output folder and a cohort.
_FOLDER_SETTINGS = ("overwrite", "retile", "format", "heatmaps", "only_listed", "shard", "engine")
# A smaller bag is scored in milliseconds, and on a busy machine threads wait far longer than that.
_FEWEST_PATCHES_FOR_TORCH_THREADS = 2000


@dataclass(frozen=True)
class ScoredSlide:
    """A slide's row of predictions.csv, and all else that `predict` would store of it.

    `scores` is None if the model scores no single patch, or the patches' places are not known.
    """

    row: dict[str, object]
    cautions: list[Caution]
    scores: PatchScores | None
    outcome: Outcome
    file: StoredFeatures


class SlideScorer:
    """Predicts one slide after another with a loaded model. `given` are `predict`'s settings."""

    def __init__(self, saved: SavedModel, given: Mapping[str, Any]) -> None:
        unused = [name for name in given if name in _FOLDER_SETTINGS]
        if unused:
            raise InputError(
                f"{listing(unused)} is for an output folder, and a loaded model has none. Leave "
                "it out, or call patchlight.predict."
            )
        info = saved.info
        self._info = info
        self._given = given
        self.task = task_for_predicting(info, settings_of_model(info, "predict", given))
        self._predictor = Predictor(
            info, self.task, saved.folds, fitted=info, meter=saved.meter, baseline=saved.baseline
        )
        # By process id, since a forked process must not talk to its parent's worker.
        self._encoders: dict[int, KeptEncoder] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as joblib sends to another process, loads an encoder of its own."""
        return vars(self) | {"_encoders": {}}

    @contextmanager
    def scoring(
        self, source: Path, labels: AnyTable | None, of_slide: Mapping[str, Any]
    ) -> Iterator[ScoredSlide]:
        """Score the slide at `source`. Its feature file can be read until the block ends."""
        given = {**self._given, **of_slide}
        require_table(labels, given)
        settings = settings_of_model(self._info, "predict", given)
        if holds_features(source):
            yield self._score_stored(source, labels, settings, given)
            return
        require_recipe_of(self._info)
        require_usable_encoder(settings, given, None)
        require_roi_option(self._info, settings)
        if os.getpid() not in self._encoders:
            self._encoders[os.getpid()] = KeptEncoder()
        encoder = self._encoders[os.getpid()]
        with encoder.empty_folder() as folder:
            yield self._extract_and_score(encoder, folder, source, labels, settings)

    def _score_stored(
        self, source: Path, labels: AnyTable | None, settings: Settings, given: Mapping[str, Any]
    ) -> ScoredSlide:
        features = find_features(source)
        _require_one_slide(source, features.outcomes)
        refuse_unused_regions(features, given)
        table = None
        if labels is not None:
            table = labels_for(labels, features.outcomes, settings, need_labels=False)
        if features.files:
            require_origin_of(self._info, features.origin(), "The model")
        features = with_geometry(features, table, settings, self._info.origin)
        require_regions(self._info, features)
        return self._score(features, table, settings)

    def _extract_and_score(
        self,
        encoder: KeptEncoder,
        folder: OutputFolder,
        source: Path,
        labels: AnyTable | None,
        settings: Settings,
    ) -> ScoredSlide:
        info = self._info
        batch = slide_batch(
            source, labels, folder, settings, silent, trained_classes=info.roi_classes
        )
        _require_one_slide(source, batch.slides)
        new_covariates(batch.labels, batch.slides, info)  # Refuses a table before any encoding.
        outcomes = encoder.lent_to(batch).extract(
            lambda loaded: require_origin_of(info, Origin.of(loaded), "The model"),
            info.origin.recipe,
        )
        return self._score(batch.features(outcomes), batch.labels, settings)

    def _score(self, features: FeatureSet, table: Labels | None, settings: Settings) -> ScoredSlide:
        info = self._info
        bags = BagStore(features, features.files, info.needs_positions)
        (outcome,) = features.with_failures(bags.damaged).outcomes.values()
        _require_done(outcome)
        slide = outcome.slide
        file = features.files[slide]
        patient = patients_of(features, {}, table, settings)[slide]
        covariates, _ = new_covariates(table, [slide], info)
        patches, _ = file.shape
        with use_cpus(1 if patches < _FEWEST_PATCHES_FOR_TORCH_THREADS else settings.workers):
            ((prediction, bag_scores),) = self._predictor.predict(
                bags, patient, [slide], covariates
            )
        prediction = with_training_flags(prediction, info, file)

        scores = None
        if info.has_maps and not file.why_no_layout:
            scores = self._predictor.patch_scores(prediction, bag_scores, file, outcome)
            if scores.findings:
                prediction = prediction.model_copy(update={"findings": scores.findings.record})
        row = tables.slide_row(self.task, prediction)
        return ScoredSlide(row, self._cautions(prediction, outcome), scores, outcome, file)

    def _cautions(self, prediction: SlidePrediction, outcome: Outcome) -> list[Caution]:
        """The cautions of the slide's record, which are also logged."""
        info = self._info
        of_result = result_cautions(Metrics(), info)
        of_model = [caution for caution in of_result if caution.kind.scope == Scope.MODEL]
        cautions = most_serious_first(
            page_cautions(self.task, info, prediction, outcome) + of_model
        )
        of_tissue = tissue_cautions([outcome]).get(outcome.slide, [])  # Extraction logs these.
        for caution in cautions:
            if caution not in of_tissue:
                logging.getLogger(CAUTIONS_LOGGER).warning("%s", caution.about(outcome.slide))
        return cautions


def _require_one_slide(source: Path, slides: Collection[str]) -> None:
    if len(slides) != 1:
        raise InputError(
            f"{source} has {count(len(slides), 'slide')} to predict, and Model.predict takes one. "
            "Give one slide's file, or call patchlight.predict for a cohort."
        )


def _require_done(outcome: Outcome) -> None:
    if outcome.status == "no_tissue":  # Its reason points to a picture in the output folder.
        raise SlideError(
            f"{outcome.slide}: No patch has enough tissue. 'patchlight tile' shows the tissue that "
            "is found, and min_tissue= of load_model sets how much a patch needs."
        )
    if outcome.status != "done":
        raise SlideError(f"{outcome.slide}: {outcome.reason}")
