"""Writing and removing a slide's scores file and the heatmaps that are made from it."""

from collections.abc import Collection
from dataclasses import asdict

from patchlight.atomic import atomic
from patchlight.concurrency import available_cpus
from patchlight.features.foreign import ForeignFile
from patchlight.features.slide_files import opened_slide
from patchlight.features.stored import StoredFeatures
from patchlight.heatmaps.exports import write_geojson
from patchlight.heatmaps.overlay import write_overlay
from patchlight.heatmaps.page import shows_reviews, write_page
from patchlight.heatmaps.raster import Backdrop, slide_backdrop
from patchlight.heatmaps.scores import PatchScores, stored_ids
from patchlight.heatmaps.style import OverlayStyle
from patchlight.store.folder import DRAWN, OutputFolder, is_intact
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.records import digest
from patchlight.tiling.slide import Slide

MOST_DRAWING_THREADS = 4


def heatmap_digest(file: StoredFeatures, positive: str | None) -> str:
    """Identifies all that a slide's heatmaps depend on, besides the model."""
    geometry = asdict(file.given) if isinstance(file, ForeignFile) else {}
    if "slide" in geometry:
        # It matters whether the slide's file was given, but not where the file is.
        geometry["slide"] = bool(geometry["slide"])
    return digest(file.content_id, positive, list(geometry.values()))


def lacks_heatmaps(
    folder: OutputFolder,
    slide: str,
    file: StoredFeatures,
    info: ModelInfo,
    positive: str | None,
    *,
    drawn: bool,
) -> bool:
    """Whether this model's patch scores of the slide are missing or, with `drawn`, a picture."""
    if file.why_no_layout or not info.has_maps:
        return False
    if stored_ids(folder.scores(slide)) != (info.model_id, heatmap_digest(file, positive)):
        return True
    return drawn and not all(is_intact(folder.heatmap(slide, suffix)) for suffix in DRAWN)


def drawing_threads(workers: int | None) -> int:
    return min(workers or available_cpus(), MOST_DRAWING_THREADS)


def write_heatmaps(
    folder: OutputFolder, scores: PatchScores, outcome: Outcome, *, drawn: bool
) -> None:
    """Write the scores file. With `drawn`, it comes after the pictures and marks them complete."""
    if stored_ids(folder.scores(scores.slide)) != (scores.model_id, scores.inputs_digest):
        remove_heatmaps(folder, scores.slide)
    if drawn:
        draw_heatmaps(folder, scores, outcome)
    with atomic(folder.scores(scores.slide)) as private:
        scores.save(private)


def draw_heatmaps(folder: OutputFolder, scores: PatchScores, outcome: Outcome) -> None:
    """Write the slide's PNG, page and GeoJSON."""
    with opened_slide(outcome) as slide:
        style = OverlayStyle()
        backdrop = slide_backdrop(scores.overview, slide, style.size_px)
        with atomic(folder.heatmap(scores.slide, ".png")) as private:
            write_overlay(scores, backdrop, private, style)
        _write_page(folder, scores, slide, backdrop)
    with atomic(folder.heatmap(scores.slide, ".geojson")) as private:
        write_geojson(scores, private, whole=False)


def draw_page(folder: OutputFolder, scores: PatchScores, outcome: Outcome) -> None:
    """Write the slide's page alone. Without the slide's file, it has no sharp pictures."""
    with opened_slide(outcome) as slide:
        backdrop = slide_backdrop(scores.overview, slide, OverlayStyle.size_px)
        _write_page(folder, scores, slide, backdrop)


def renew_page(folder: OutputFolder, outcome: Outcome) -> None:
    """Write a slide's page again if it is from a release whose pages cannot show reviews."""
    path = folder.heatmap(outcome.slide, ".html")
    if not path.exists() or shows_reviews(path):
        return
    with opened_slide(outcome) as slide:
        if slide:  # Without it, the page would lose its sharp pictures.
            scores = PatchScores.load(folder.scores(outcome.slide))
            backdrop = slide_backdrop(scores.overview, slide, OverlayStyle.size_px)
            _write_page(folder, scores, slide, backdrop)


def _write_page(
    folder: OutputFolder, scores: PatchScores, slide: Slide | None, backdrop: Backdrop
) -> None:
    with atomic(folder.heatmap(scores.slide, ".html")) as private:
        write_page(scores, slide, backdrop, private)


def remove_heatmaps(folder: OutputFolder, slide: str) -> None:
    for path in (folder.scores(slide), *folder.made_from_scores(slide)):
        path.unlink(missing_ok=True)


def remove_stale_heatmaps(folder: OutputFolder, model_id: str, spare: Collection[str]) -> None:
    """Remove other models' heatmaps, except in `spare`, which another shard may be drawing now."""
    for slide in folder.scored_slides():
        if slide in spare:
            continue
        ids = stored_ids(folder.scores(slide))
        if ids is None:
            continue
        stored_model_id, _ = ids
        if stored_model_id != model_id:
            remove_heatmaps(folder, slide)
