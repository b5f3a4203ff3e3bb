"""Writing a slide's scores file and the heatmaps that are made from it."""

from patchlight.atomic import atomic
from patchlight.concurrency import keep_freed_memory
from patchlight.features.slide_files import opened_slide
from patchlight.heatmaps.exports import write_geojson
from patchlight.heatmaps.overlay import write_overlay
from patchlight.heatmaps.page import shows_reviews, write_page
from patchlight.heatmaps.raster import Backdrop, slide_backdrop
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import OverlayStyle
from patchlight.pipeline.prediction.heatmap_files import remove_heatmaps
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.scores import stored_ids
from patchlight.tiling.slide import Slide


def write_heatmaps(
    folder: OutputFolder, scores: PatchScores, outcome: Outcome, *, drawn: bool
) -> None:
    """Write the scores file. With `drawn`, it comes after the pictures and marks them complete."""
    keep_freed_memory()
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
