"""A slide's stored prediction and patch scores as records, pictures and tables."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import tifffile

from patchlight.atomic import atomic
from patchlight.concurrency import available_cpus
from patchlight.errors import SlideError
from patchlight.features.slide_files import is_as_scored, opened_slide, why_no_pixels
from patchlight.heatmaps.close_ups import patch_pictures, strongest
from patchlight.heatmaps.exports import write_blended, write_geojson, write_raw
from patchlight.heatmaps.html import page_address
from patchlight.heatmaps.overlay import write_overlay
from patchlight.heatmaps.raster import slide_backdrop
from patchlight.pipeline.export import SlideExport
from patchlight.pipeline.prediction.drawing import draw_page
from patchlight.report.page import write_report
from patchlight.report.records import write_record
from patchlight.store.folder import OutputFolder, is_intact
from patchlight.store.records import write_table
from patchlight.tiling.slide import Slide

log = logging.getLogger(__name__)

# The names of the pictures that `write_top_patches` saves.
_PATCH_PICTURES = "*-x*-y*[0-9].png"


def write_json(job: SlideExport) -> None:
    write_record(job.folder, job.record)


def write_png(job: SlideExport) -> None:
    style = job.options.style
    with _slide_if_found(job) as slide, atomic(job.heatmap_path(".png")) as private:
        backdrop = slide_backdrop(job.scores.overview, slide, style.size_px)
        write_overlay(job.scores, backdrop, private, style)


def write_page(job: SlideExport) -> None:
    path = job.heatmap_path(".html")
    if not is_as_scored(job.outcome):
        why = why_no_pixels(job.outcome)
        if job.outcome.path and is_intact(path):
            raise SlideError(f"{why} Without it, {path.name} would lose its sharp pictures.")
        log.warning("%s: %s The page shows its overview.", job.scores.slide, why)
    draw_page(job.folder, job.scores, job.outcome)


def link_pages(folder: OutputFolder) -> None:
    """Write the report again if it was written before some slide had a page to link to."""
    report = folder.report.read_text("utf-8") if is_intact(folder.report) else ""
    drawn = [slide for slide in folder.scored_slides() if folder.heatmap(slide, ".html").exists()]
    # A slide with no page has its address in the report too, but as a data-href.
    linked = set(re.findall(r'<a href="([^"#?]*)', report))
    if any(page_address(slide) not in linked for slide in drawn):
        write_report(folder)


def write_pdf(job: SlideExport) -> None:
    assert job.options.figures is not None
    job.options.figures.write(job.heatmap_path(".pdf"), job.scores, job.outcome)


def write_svg(job: SlideExport) -> None:
    assert job.options.figures is not None
    job.options.figures.write(job.heatmap_path(".svg"), job.scores, job.outcome)


def write_ome_tiff(job: SlideExport) -> None:
    path = job.heatmap_path(".ome.tif")
    with _slide_if_found(job) as slide, atomic(path) as private:
        write_blended(job.scores, slide, job.options.mpp, job.options.style.opacity, private)
        if slide is None and _tiff_pixels(path) > _tiff_pixels(private):
            raise SlideError(
                f"{why_no_pixels(job.outcome)} Without it, {path.name} would be replaced by a "
                "coarser picture."
            )


def write_scores_tiff(job: SlideExport) -> None:
    with atomic(job.folder.raw_scores(job.scores.slide)) as private:
        write_raw(job.scores, private)


def write_all_geojson(job: SlideExport) -> None:
    with atomic(job.heatmap_path(".geojson")) as private:
        write_geojson(job.scores, private)


def write_patch_table(job: SlideExport) -> None:
    columns = {name: values.tolist() for name, values in job.scores.table().items()}
    cells_by_patch = zip(*columns.values(), strict=True)
    rows = (dict(zip(columns, cells, strict=True)) for cells in cells_by_patch)
    write_table(job.heatmap_path(".csv"), list(columns), rows)


def write_top_patches(job: SlideExport) -> None:
    scores = job.scores
    home = job.folder.top_patches(scores.slide)
    with opened_slide(job.outcome) as slide, atomic(home) as private:
        if slide is None:
            raise SlideError(why_no_pixels(job.outcome))
        if home.is_dir():  # What people have saved beside the pictures stays.
            shutil.copytree(home, private, ignore=shutil.ignore_patterns(_PATCH_PICTURES))
        private.mkdir(exist_ok=True)
        for side, patches in strongest(scores, scores.drawn_class, job.options.top).items():
            for patch, picture in patch_pictures(scores, slide, patches):
                rank = patches.index(patch) + 1
                x, y = scores.coords[patch]
                picture.save(private / f"{side}-{rank:02d}-x{x}-y{y}.png")


@contextmanager
def _slide_if_found(job: SlideExport) -> Iterator[Slide | None]:
    """Open the slide, or warn that its picture must do without it."""
    with opened_slide(job.outcome, available_cpus()) as slide:
        if slide is None:
            why = why_no_pixels(job.outcome)
            log.warning("%s: %s The picture shows its overview.", job.scores.slide, why)
        yield slide


def _tiff_pixels(path: Path) -> int:
    """The size of a TIFF's finest level, or 0 if the file is missing or damaged."""
    with suppress(OSError, ValueError, IndexError), tifffile.TiffFile(path) as file:
        return file.pages.first.size
    return 0
