"""Bringing an output folder up to date with a set of slides."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress
from patchlight.encoding.catalog import is_general_purpose
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile
from patchlight.features.feature_set import FeatureSet, folder_features, vectors_label, with_vectors
from patchlight.pipeline.extraction.plan import (
    guard_features,
    guard_predictions,
    plan_slides,
    withdraw_predictions,
)
from patchlight.pipeline.extraction.supervisor import NodeWorkers, Setup, Step, Tally, Workers
from patchlight.settings import Settings
from patchlight.store.config import write_step_config
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import (
    Outcome,
    add_to_manifest,
    file_notes,
    quality_cautions,
    write_outcomes,
    write_slides_table,
)
from patchlight.store.recipe import Recipe, require_recipe
from patchlight.text import count

if TYPE_CHECKING:
    from patchlight.pipeline.extraction.vectors import VectorJob

log = logging.getLogger(__name__)

_GENERAL_ENCODER = "%s learned from ImageNet-like photos; a pathology encoder does better."
_STAGES = {"check": "Reading headers", "tile": "Finding tissue", "encode": "Encoding slides"}
_NEW_FOLDER = "Choose another folder with --out."


@dataclass(frozen=True)
class SlideBatch:
    """Checks, tiles or encodes a cohort's slides into an output folder.

    Attributes:
        share: The slides of this job's shard. None means all of them.
        encoders: Starts the workers that encode: on this machine, or on a Ray cluster.
        vector_job: A slide encoder that is already loaded. Otherwise `extract` loads one.
    """

    folder: OutputFolder
    slides: Mapping[str, Path]
    labels: Labels | None
    settings: Settings
    progress: Progress
    share: Collection[str] | None = None
    encoders: Callable[[Setup], Workers] = NodeWorkers
    vector_job: "VectorJob | None" = None

    def tile(self) -> dict[str, Outcome]:
        """Find each slide's tissue and draw it, and encode nothing."""
        return self._process("tile")

    def read_headers(self) -> dict[str, Outcome]:
        """Open each slide, in a worker, because even that can crash a native library."""
        return self._process("check")

    def extract(
        self, check: Callable[[Recipe], None] = lambda recipe: None, like: Recipe | None = None
    ) -> dict[str, Outcome]:
        """Store each slide's patch features and, with a slide encoder, its vector.

        Args:
            check: Is given the recipe before anything is written, and may raise to refuse it.
            like: The recipe of the model that will read the features, if there is one.
        """
        if self.settings.slide_encoder is None:
            return self._process("encode", check, like)
        from patchlight.pipeline.extraction.vectors import VectorJob

        vectors = self.vector_job or VectorJob(self.settings)
        vector_recipe = None

        def check_vector_recipe(patch_recipe: Recipe) -> None:
            nonlocal vector_recipe
            vector_recipe = vectors.recipe_after(patch_recipe)
            check(vector_recipe)

        outcomes = self._process("encode", check_vector_recipe, like)
        if vector_recipe is not None:
            outcomes |= vectors.run(self.folder, vector_recipe, outcomes, self.progress)
        return outcomes

    def features(self, outcomes: Mapping[str, Outcome]) -> FeatureSet:
        """What `extract` has stored for a model: the vectors, if there is a slide encoder."""
        patches = folder_features(self.folder, only=outcomes)
        return with_vectors(patches, self.folder, vectors_label(self.settings.slide_encoder))

    def _process(
        self,
        step: Step,
        check: Callable[[Recipe], None] = lambda recipe: None,
        like: Recipe | None = None,
    ) -> dict[str, Outcome]:
        """Plan the slides, record the plan, and run workers on the slides that are pending."""
        is_encoding = step == "encode"
        is_recorded = step != "check"
        recipe = stored_recipe(self.folder, self.settings)
        planned = plan_slides(self.folder, self._own_slides(), self.labels, self.settings)
        turned_away, replaced = guard_predictions(self.folder, planned, self.settings.overwrite)
        planned = [outcome for outcome in planned if outcome.slide not in turned_away]
        jobs = [outcome for outcome in planned if outcome.status == "pending"]
        guard_features(self.folder, [job for job in jobs if job.slide not in replaced])
        outcomes = {outcome.slide: outcome for outcome in planned} | turned_away

        # Another name may mean the same weights, which only loading the encoder can show.
        has_other_name = recipe is not None and recipe.encoder != self.settings.encoder
        with ExitStack() as stack:
            if jobs or (is_encoding and has_other_name):
                workers = self._start_workers(step, recipe, like)
                stack.enter_context(closing(workers))
                recipe = self._common_recipe(recipe, workers.ready.recipe)
            if recipe:
                check(recipe)
            if is_recorded:
                self._record(planned, replaced)
                stack.callback(write_slides_table, self.folder)
            if jobs:
                if is_encoding and is_general_purpose(self.settings.encoder):
                    log.info(_GENERAL_ENCODER, self.settings.encoder)
                tally = Tally(
                    self.folder if is_recorded else None, _STAGES[step], len(jobs), self.progress
                )
                workers.run(jobs, tally)
                outcomes |= tally.outcomes
        if is_recorded:
            for remark in (*quality_cautions(outcomes.values()), *file_notes(outcomes.values())):
                log.warning("%s", remark)
        return outcomes

    def _own_slides(self) -> Mapping[str, Path]:
        if self.share is None:
            return self.slides
        return {name: self.slides[name] for name in self.share}

    def _start_workers(self, step: Step, stored: Recipe | None, like: Recipe | None) -> Workers:
        setup = Setup(
            folder=self.folder.root.absolute(),
            settings=self.settings,
            step=step,
            earlier=stored or like,
            is_for_model=like is not None,
        )
        return self.encoders(setup) if step == "encode" else NodeWorkers(setup)

    def _common_recipe(self, stored: Recipe | None, loaded: Recipe | None) -> Recipe | None:
        """The recipe of the loaded encoder, or with none the stored one. The two must match."""
        if loaded is None:
            return stored
        if stored is not None:
            require_recipe(stored, loaded, str(self.folder.root), _NEW_FOLDER)
        return loaded

    def _record(self, planned: list[Outcome], replaced: list[str]) -> None:
        """Write the settings, the list of slides and the planned outcomes to the folder."""
        withdraw_predictions(self.folder, replaced)
        write_step_config(self.folder, self.settings)
        add_to_manifest(self.folder, self.slides)
        # The manifest already makes a new slide pending, so it needs no outcome yet.
        to_store = [
            outcome
            for outcome in planned
            if outcome.status != "pending" or self.folder.outcome(outcome.slide).exists()
        ]
        write_outcomes(self.folder, to_store)
        done = sum(outcome.status == "done" for outcome in planned)
        if done:
            log.info("Features of %s are already there.", count(done, "slide"))


def stored_recipe(folder: OutputFolder, settings: Settings) -> Recipe | None:
    """The recipe of the folder's features. Settings that conflict with it are refused."""
    for path in folder.features.glob("[!.]*"):
        with suppress(SlideError):
            recipe = FeatureFile.open(path).info.recipe
            if path.suffix != f".{settings.format}":
                raise InputError(
                    f"{folder.root} stores its features as {path.suffix[1:]}, and the format asked "
                    f"for is {settings.format}. {_NEW_FOLDER}"
                )
            asked = recipe.model_copy(update=settings.pixels())
            require_recipe(recipe, asked, str(folder.root), _NEW_FOLDER)
            return recipe
    return None
