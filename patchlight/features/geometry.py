"""Joining stored features to their slide files, and to what the user says of their geometry."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from patchlight.cohort.discovery import find_again, slides_by_name
from patchlight.cohort.labels import Labels
from patchlight.cohort.rows import LabelRow
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, finished
from patchlight.features.feature_set import FeatureSet
from patchlight.features.foreign import ForeignFile, Given
from patchlight.features.patch_sizes import with_one_size
from patchlight.features.stored import StoredFeatures
from patchlight.store.outcomes import Outcome, printable
from patchlight.store.recipe import Origin
from patchlight.store.settings import Settings
from patchlight.text import count, listing

log = logging.getLogger(__name__)


def with_geometry(
    features: FeatureSet, labels: Labels | None, settings: Settings, model: Origin | None = None
) -> FeatureSet:
    """As `located_features`, to train on or for a `model`. Patches of another size are refused."""
    located = located_features(features, labels, settings)
    used = labels.labelled(located.files) if labels and model is None else located.files
    located = with_one_size(located, used, model)
    _note_limits(located)
    return located


def located_features(features: FeatureSet, labels: Labels | None, settings: Settings) -> FeatureSet:
    """The features with their slides' files and scales, and without those that a table excludes."""
    slides = moved_slides(features.outcomes, settings.slide_folder) if settings.slide_folder else {}
    rows = labels.rows if labels else {}

    def locate(name: str) -> tuple[Outcome, StoredFeatures | None]:
        outcome, row, file = features.outcomes[name], rows.get(name), features.files.get(name)
        if name in slides:
            outcome = outcome.model_copy(update={"path": printable(slides[name])})
        if row and row.exclude:
            return outcome.with_status("excluded", "The label table excludes it."), None
        if row and isinstance(aside := features.set_aside.get(name), FeatureFile):
            outcome, file = finished(outcome, aside), aside
        if row and _is_outdated_by(row, outcome, file):
            return outcome.with_status("pending", "Its 'mpp' or 'exclude' cell has changed."), None
        if isinstance(file, ForeignFile):
            given = _given(slides.get(name), row.mpp if row else None, settings)
            return outcome.model_copy(update={"mpp": given.mpp}), replace(file, given=given)
        return outcome, file

    located = FeatureSet.of(map(locate, features.outcomes))
    if settings.slide_folder and (absent := [name for name in located.files if name not in slides]):
        log.warning("--slide-folder lacks %s: %s.", count(len(absent), "slide"), listing(absent))
    return located


def moved_slides(outcomes: Mapping[str, Outcome], slide_folder: Path) -> dict[str, Path]:
    """The files of those of these slides that lie in a folder. Its other files do not matter."""
    candidates = slides_by_name(slide_folder)
    return {
        name: find_again(
            name, candidates[name], outcome.inputs.fingerprint if outcome.inputs else None
        )
        for name, outcome in outcomes.items()
        if name in candidates
    }


def _is_outdated_by(row: LabelRow, outcome: Outcome, file: StoredFeatures | None) -> bool:
    has_other_scale = isinstance(file, FeatureFile) and row.mpp not in (None, file.info.slide_mpp)
    return has_other_scale or outcome.status == "excluded"


def _given(path: Path | None, mpp: float | None, settings: Settings) -> Given:
    if path is not None:
        from patchlight.tiling.slide import Slide

        try:
            with Slide(path, mpp=mpp, fallback_mpp=settings.slide_mpp) as slide:
                return Given(path, slide.mpp, settings.footprint_px)
        except SlideError as error:
            log.warning("%s is not used: %s", path, error)
    return Given(None, mpp or settings.slide_mpp, settings.footprint_px)


def _note_limits(features: FeatureSet) -> None:
    foreign = [file for file in features.files.values() if isinstance(file, ForeignFile)]
    if foreign:
        log.info("These features have no patchlight recipe, so their encoder cannot be verified.")
    for cause, slides in Counter(file.why_no_layout for file in foreign).items():
        if cause:
            log.warning("There are no heatmaps for %s: %s.", count(slides, "slide"), cause)
    if bare := sum(not (file.why_no_layout or file.given.slide) for file in foreign):
        log.info(
            "The heatmaps of %s show no tissue and are not shifted by a slide's bounds. Give the "
            "slides with --slide-folder.",
            count(bare, "slide"),
        )
