"""Bringing an output folder up to date with a set of slides."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress, map_files
from patchlight.encoders.catalog import is_general_purpose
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
from patchlight.store.config import write_stage_config
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import (
    Outcome,
    add_to_manifest,
    file_notes,
    quality_cautions,
    write_slides_table,
)
from patchlight.store.recipe import Recipe, require_recipe
from patchlight.store.result import migrate_predictions
from patchlight.text import count

log = logging.getLogger(__name__)

_GENERAL_ENCODER = "%s learned from ImageNet-like photos; a pathology encoder does better."
_STAGES = {"check": "Reading headers", "tile": "Finding tissue", "encode": "Encoding slides"}
_NEW_FOLDER = "Choose another folder with --out."


@dataclass(frozen=True)
class SlideBatch:
    """A cohort's slides, of which this job does its `share`, on the workers of `encoders`."""

    folder: OutputFolder
    slides: Mapping[str, Path]
    labels: Labels | None
    settings: Settings
    progress: Progress
    share: Collection[str] | None = None
    encoders: Callable[[Setup], Workers] = NodeWorkers

    def tile(self) -> dict[str, Outcome]:
        return self._process("tile")

    def read_headers(self) -> dict[str, Outcome]:
        """Open each slide, in a worker, because even that can crash a native library."""
        return self._process("check")

    def extract(
        self, check: Callable[[Recipe], None] = lambda recipe: None, like: Recipe | None = None
    ) -> dict[str, Outcome]:
        """Store each slide's features, perhaps for a model that was trained on ones `like` these.

        `check` may refuse the recipe before anything is written. With a slide encoder, each
        slide's vector is stored too.
        """
        if self.settings.slide_encoder is None:
            return self._process("encode", check, like)
        from patchlight.pipeline.extraction.vectors import VectorJob

        vectors, recipes = VectorJob(self.settings), []

        def check_both(of_patches: Recipe) -> None:
            recipes.append(vectors.recipe_after(of_patches))
            check(recipes[0])

        outcomes = self._process("encode", check_both, like)
        if recipes:
            outcomes |= vectors.run(self.folder, recipes[0], outcomes, self.progress)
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
        encode = step == "encode"
        recipe = stored_recipe(self.folder, self.settings)
        to_do = self.slides if self.share is None else {s: self.slides[s] for s in self.share}
        planned = plan_slides(self.folder, to_do, self.labels, self.settings)
        turned_away, replaced = guard_predictions(self.folder, planned, self.settings.overwrite)
        planned = [outcome for outcome in planned if outcome.slide not in turned_away]
        guard_features(self.folder, [o for o in planned if o.slide not in replaced])
        jobs = [outcome for outcome in planned if outcome.status == "pending"]
        outcomes = {outcome.slide: outcome for outcome in planned} | turned_away
        # Only loading an encoder tells whether another name means the same one.
        is_renamed = encode and recipe is not None and recipe.encoder != self.settings.encoder
        with ExitStack() as stack:
            if jobs or is_renamed:
                workers = stack.enter_context(closing(self._start_workers(step, recipe, like)))
                recipe = self._agreed(recipe, workers.ready.recipe)
            if recipe:
                check(recipe)
            self._record(planned, replaced)
            stack.callback(write_slides_table, self.folder)
            if jobs and encode and is_general_purpose(self.settings.encoder):
                log.info(_GENERAL_ENCODER, self.settings.encoder)
            if jobs:
                tally = Tally(self.folder, _STAGES[step], len(jobs), self.progress)
                workers.run(jobs, tally)
                outcomes |= tally.outcomes
        if step != "check":
            for remark in (*quality_cautions(outcomes.values()), *file_notes(outcomes.values())):
                log.warning("%s", remark)
        return outcomes

    def _start_workers(self, step: Step, stored: Recipe | None, like: Recipe | None) -> Workers:
        setup = Setup(
            folder=self.folder.root.absolute(),
            settings=self.settings,
            step=step,
            earlier=stored or like,
            is_for_model=like is not None,
        )
        return self.encoders(setup) if step == "encode" else NodeWorkers(setup)

    def _agreed(self, stored: Recipe | None, loaded: Recipe | None) -> Recipe | None:
        if stored and loaded:
            require_recipe(stored, loaded, str(self.folder.root), _NEW_FOLDER)
        return loaded or stored

    def _record(self, planned: list[Outcome], replaced: list[str]) -> None:
        def store(outcome: Outcome) -> None:
            path = self.folder.outcome(outcome.slide)
            if outcome.status != "pending" or path.exists():
                outcome.save(path)

        migrate_predictions(self.folder)
        withdraw_predictions(self.folder, replaced)
        write_stage_config(self.folder, self.settings)
        add_to_manifest(self.folder, self.slides)
        map_files(store, planned)
        if done := sum(outcome.status == "done" for outcome in planned):
            log.info("Features of %s are already there.", count(done, "slide"))


def stored_recipe(folder: OutputFolder, settings: Settings) -> Recipe | None:
    """The recipe of the folder's features. Settings that plainly ask for another are refused."""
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
