"""Bringing an output folder up to date with a set of slides."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from patchlight.concurrency import map_files
from patchlight.errors import InputError, SlideError
from patchlight.models.encoders.catalog import is_general_purpose
from patchlight.pipeline.cluster.shards import shard_of
from patchlight.pipeline.cohort.discovery import size_bytes
from patchlight.pipeline.cohort.labels import Labels
from patchlight.pipeline.config import write_config
from patchlight.pipeline.extraction.node import NodeWorkers, Workers
from patchlight.pipeline.extraction.outcomes import Outcome, add_to_manifest, write_slides_table
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.extraction.slide_notes import mixed_profiles_note
from patchlight.pipeline.extraction.supervisor import Setup, Task
from patchlight.pipeline.extraction.tally import Tally
from patchlight.pipeline.features.cache import FeatureFile
from patchlight.pipeline.features.recipe import Recipe, require_recipe
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress
from patchlight.pipeline.settings import Settings
from patchlight.pipeline.text import count

log = logging.getLogger(__name__)

_GENERAL_ENCODER = "%s learned from ImageNet-like photos; a pathology encoder does better."
_STAGES = {"check": "Reading headers", "tile": "Finding tissue", "encode": "Encoding slides"}
_NEW_FOLDER = "Choose another folder with --out."


@dataclass(frozen=True)
class SlideBatch:
    folder: OutputFolder
    slides: Mapping[str, Path]
    labels: Labels | None
    settings: Settings
    progress: Progress

    def tile(self) -> dict[str, Outcome]:
        return self._process("tile")

    def read_headers(self) -> dict[str, Outcome]:
        """In workers like the rest, because even opening a file can crash a native library."""
        return self._process("check")

    def extract(self, check: Callable[[Recipe], None] = lambda recipe: None) -> dict[str, Outcome]:
        """`check` may refuse the recipe, before anything is written."""
        return self._process("encode", check)

    def _process(
        self, task: Task, check: Callable[[Recipe], None] = lambda recipe: None
    ) -> dict[str, Outcome]:
        encode = task == "encode"
        recipe = stored_recipe(self.folder, self.settings)
        planned = plan_slides(self.folder, self._own_slides(), self.labels, self.settings)
        jobs = [one for one in planned if one.status == "pending"]
        outcomes = {one.slide: one for one in planned}
        # Only loading an encoder tells whether another name means the same one.
        is_renamed = encode and recipe is not None and recipe.encoder != self.settings.encoder
        with ExitStack() as stack:
            if jobs or is_renamed:
                workers = stack.enter_context(closing(self._start_workers(task)))
                recipe = self._agreed(recipe, workers.ready.recipe)
            if recipe:
                check(recipe)
            self._record(planned)
            stack.callback(write_slides_table, self.folder)
            if jobs and encode and is_general_purpose(self.settings.encoder):
                log.info(_GENERAL_ENCODER, self.settings.encoder)
            if jobs:
                tally = Tally(self.folder, _STAGES[task], len(jobs), self.progress)
                workers.run(jobs, tally)
                outcomes |= tally.outcomes
        if encode and (note := mixed_profiles_note(outcomes.values())):
            log.warning("%s", note)
        return outcomes

    def _own_slides(self) -> Mapping[str, Path]:
        """Shards are cut from the whole cohort, so they stay the same however much is done."""
        if self.settings.shard is None:
            return self.slides
        sizes = dict(zip(self.slides, map_files(size_bytes, self.slides.values()), strict=True))
        return {
            name: self.slides[name] for name in shard_of(sizes, self.labels, self.settings.shard)
        }

    def _start_workers(self, task: Task) -> Workers:
        setup = Setup(folder=self.folder.root.absolute(), settings=self.settings, task=task)
        if self.settings.engine == "local" or task != "encode":
            return NodeWorkers(setup)
        from patchlight.pipeline.cluster.ray_engine import RayWorkers

        return RayWorkers(setup)

    def _agreed(self, stored: Recipe | None, loaded: Recipe | None) -> Recipe | None:
        if stored and loaded:
            require_recipe(stored, loaded, str(self.folder.root), _NEW_FOLDER)
        return loaded or stored

    def _record(self, planned: list[Outcome]) -> None:
        def store(outcome: Outcome) -> None:
            path = self.folder.outcome(outcome.slide)
            if outcome.status != "pending" or path.exists():
                outcome.save(path)

        write_config(self.folder, self.settings)
        add_to_manifest(self.folder, self.slides)
        map_files(store, planned)
        if done := sum(one.status == "done" for one in planned):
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
