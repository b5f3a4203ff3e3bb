"""Encoding each slide's stored patch features into one vector, with a slide encoder."""

import logging
from collections.abc import Mapping

from patchlight.concurrency import Progress
from patchlight.devices import resolve_devices
from patchlight.encoding.catalog import SlideEncoderName
from patchlight.encoding.slide_encoder import SlideEncoder
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, checksum, current_vector, write_vector
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import Recipe, SlideRecipe
from patchlight.text import count
from patchlight.threads import use_cpus

log = logging.getLogger(__name__)


class VectorJob:
    """Loads the slide encoder at once, so that a bad one is refused before hours of encoding.

    `is_temporary` means that the vectors' folder is about to be removed, and so is not announced.
    """

    def __init__(self, settings: Settings, is_temporary: bool = False) -> None:
        assert settings.slide_encoder is not None
        self._settings = settings
        self._is_temporary = is_temporary
        self._encoder = SlideEncoder(settings.slide_encoder, settings.trust_remote_code)
        self._label = SlideEncoderName.parse(settings.slide_encoder).label

    def recipe_after(self, patches: Recipe) -> Recipe:
        """The recipe of the vectors that this encoder makes from patch features of a recipe."""
        encoder = self._encoder
        slide_encoder = SlideRecipe(
            name=encoder.name,
            revision=encoder.revision,
            weights_sha256=encoder.weights_sha256,
            code_sha256=encoder.code_sha256,
            dimensions=encoder.dimensions(patches.dimensions),
        )
        return patches.model_copy(update={"slide_encoder": slide_encoder})

    def run(
        self,
        folder: OutputFolder,
        recipe: Recipe,
        outcomes: Mapping[str, Outcome],
        progress: Progress,
    ) -> dict[str, Outcome]:
        """Store the vectors that are missing or stale, and return the failed slides' outcomes."""
        done = [outcome for outcome in outcomes.values() if outcome.status == "done"]
        self._encoder.move_to(resolve_devices(self._settings.local_device)[0])
        failed = {}
        new_vectors = 0
        with use_cpus(self._settings.workers):
            for number, outcome in enumerate(done, 1):
                failure_path = folder.vector_failure(self._label, outcome.slide)
                try:
                    if self._store(folder, recipe, outcome.slide):
                        new_vectors += 1
                    failure_path.unlink(missing_ok=True)
                except SlideError as error:
                    failed[outcome.slide] = outcome.with_status("failed", str(error))
                    failed[outcome.slide].save(failure_path)
                progress("Encoding slide vectors", number, len(done))
        if len(done) > len(failed) and not self._is_temporary:
            log.info(
                "Vectors of %s, %d of them new, are in %s. Give that folder to train or explore.",
                count(len(done) - len(failed), "slide"),
                new_vectors,
                folder.vectors / self._label,
            )
        return failed

    def _store(self, folder: OutputFolder, recipe: Recipe, slide: str) -> bool:
        """Store a slide's vector unless it is up to date. Return whether it was written."""
        slide_recipe = recipe.slide_encoder
        assert slide_recipe is not None
        file = FeatureFile.open(folder.feature_file(slide, self._settings.format))
        path = folder.vector(self._label, slide)
        earlier = current_vector(path, file)
        if earlier and earlier.info.recipe.slide_encoder == slide_recipe:
            return False
        path.unlink(missing_ok=True)
        features = file[:]
        layout = file.layout()
        if checksum(features) != file.crc32:
            raise SlideError(
                f"{file.path} has changed since it was written. Delete it, and extract."
            )
        vector = self._encoder.encode(features, layout.coords, layout.footprint_px)
        if len(vector) != slide_recipe.dimensions:
            raise SlideError(
                f"The slide encoder gave {len(vector):,} values, and {slide_recipe.dimensions:,} "
                "in its trial run. It must give the same number for every slide."
            )
        write_vector(path, vector, recipe, file)
        return True
