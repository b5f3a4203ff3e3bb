"""Joining stored features to their slide files, and to what the user says of their geometry."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from patchlight.errors import SlideError
from patchlight.pipeline.cohort.discovery import find_slides
from patchlight.pipeline.cohort.labels import LabelRow, Labels
from patchlight.pipeline.extraction.outcomes import Outcome, printable
from patchlight.pipeline.features.cache import FeatureFile
from patchlight.pipeline.features.foreign import ForeignFile, Given
from patchlight.pipeline.features.source import FeatureSet
from patchlight.pipeline.features.stored import StoredFeatures
from patchlight.pipeline.settings import Settings
from patchlight.pipeline.text import count, listing

log = logging.getLogger(__name__)


def place_features(found: FeatureSet, labels: Labels | None, settings: Settings) -> None:
    """Also applies the table's exclusions, and says which slides can have no heatmap."""
    slides = find_slides(Path(settings.slide_folder)) if settings.slide_folder else {}
    rows = labels.rows if labels else {}
    for name, outcome in list(found.outcomes.items()):
        row, file = rows.get(name), found.files.get(name)
        if name in slides:
            outcome = outcome.model_copy(update={"path": printable(slides[name])})
        if row and row.exclude:
            outcome = outcome.as_("excluded", "The label table excludes it.")
            found.files.pop(name, None)
        elif row and _is_outdated_by(row, outcome, file):
            outcome = outcome.as_("pending", "Its 'mpp' or 'exclude' cell has changed.")
            found.files.pop(name, None)
        elif isinstance(file, ForeignFile):
            given = _given(slides.get(name), row.mpp if row else None, settings)
            found.files[name] = replace(file, given=given)
            outcome = outcome.model_copy(update={"mpp": given.mpp})
        found.outcomes[name] = outcome
    if slides and (absent := [name for name in found.files if name not in slides]):
        log.warning("--slide-folder lacks %s: %s.", count(len(absent), "slide"), listing(absent))
    _note_limits(found)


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


def _note_limits(found: FeatureSet) -> None:
    foreign = [file for file in found.files.values() if isinstance(file, ForeignFile)]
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
