"""A slide's scores file and the heatmaps made from it."""

from collections.abc import Collection
from dataclasses import asdict
from typing import NamedTuple

from patchlight.atomic import atomic
from patchlight.concurrency import available_cpus
from patchlight.heatmaps.backdrop import whole_slide
from patchlight.heatmaps.geojson import write_geojson
from patchlight.heatmaps.overlay import OverlayStyle, write_overlay
from patchlight.heatmaps.page import write_page
from patchlight.heatmaps.scores import PatchScores, stored_ids
from patchlight.pipeline.extraction.outcomes import Outcome
from patchlight.pipeline.features.foreign import ForeignFile
from patchlight.pipeline.features.stored import StoredFeatures
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.results.slide_files import opened_slide
from patchlight.pipeline.training.model_info import digest

MOST_DRAWING_THREADS = 4
DRAWN = (".png", ".geojson", ".html")
EXPORTED = (".ome.tif", ".csv")


class MapId(NamedTuple):
    model_id: str
    basis: str


def map_id(model_id: str, file: StoredFeatures, positive: str | None) -> MapId:
    given = asdict(file.given) if isinstance(file, ForeignFile) else {}
    geometry = [bool(value) if name == "slide" else value for name, value in given.items()]
    return MapId(model_id, digest(file.content_id, positive, geometry))


def needs_drawing(
    folder: OutputFolder, slide: str, file: StoredFeatures, model_id: str, positive: str | None
) -> bool:
    """Whether the slide can have heatmaps, and this model's are not all there."""
    if file.why_no_layout:
        return False
    is_whole = all(folder.heatmap(slide, suffix).is_file() for suffix in DRAWN)
    return not (is_whole and stored_ids(folder.scores(slide)) == map_id(model_id, file, positive))


def drawing_threads(workers: int | None) -> int:
    return min(workers or available_cpus(), MOST_DRAWING_THREADS)


def write_maps(folder: OutputFolder, scores: PatchScores, outcome: Outcome) -> None:
    """The scores file comes last, so that its presence vouches for the heatmaps."""
    if stored_ids(folder.scores(scores.slide)) != (scores.model_id, scores.basis):
        remove_maps(folder, scores.slide)
    with opened_slide(outcome, direct=True) as slide:
        style = OverlayStyle()
        backdrop = whole_slide(scores.overview, slide, style.size_px)
        with atomic(folder.heatmap(scores.slide, ".png")) as private:
            write_overlay(scores, backdrop, private, style)
        with atomic(folder.heatmap(scores.slide, ".html")) as private:
            write_page(scores, slide, backdrop, private)
    with atomic(folder.heatmap(scores.slide, ".geojson")) as private:
        write_geojson(scores, private)
    with atomic(folder.scores(scores.slide)) as private:
        scores.save(private)


def remove_maps(folder: OutputFolder, slide: str) -> None:
    folder.scores(slide).unlink(missing_ok=True)
    for path in (
        *(folder.heatmap(slide, suffix) for suffix in (*DRAWN, *EXPORTED)),
        folder.raw_scores(slide),
        *folder.top_patches(slide).glob("*.png"),
    ):
        path.unlink(missing_ok=True)


def remove_other_models_maps(folder: OutputFolder, model_id: str, spare: Collection[str]) -> None:
    """Slides in `spare` are about to be drawn again, perhaps by another shard."""
    for slide in folder.scored_slides():
        ids = None if slide in spare else stored_ids(folder.scores(slide))
        if ids and ids[0] != model_id:
            remove_maps(folder, slide)
