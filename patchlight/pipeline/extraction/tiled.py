"""From a slide file to the patches worth encoding, and a picture of that choice."""

import logging
from dataclasses import dataclass
from pathlib import Path

from patchlight.atomic import atomic
from patchlight.errors import InputError, PatchlightError, SlideError
from patchlight.heatmaps.tissue_picture import write_tissue_picture
from patchlight.pipeline.extraction.slide_notes import check_enlargement
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.settings import Settings
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import is_annotated, read_annotations
from patchlight.tiling.formats import check_whole
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.overview import Overview
from patchlight.tiling.slide import Slide
from patchlight.tiling.tissue import find_tissue

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tiled:
    """A slide, still open. Its outcome is pending if it has patches."""

    outcome: Outcome
    slide: Slide
    overview: Overview
    grid: Grid


def check_slide(job: Outcome, settings: Settings) -> Outcome:
    """From headers alone. A slide that passes stays pending."""
    try:
        with _open(job, settings, threads=1) as slide:
            check_whole(slide.path)
            check_enlargement(slide.mpp, settings.mpp)
            if job.roi_path:
                read_annotations(Path(job.roi_path), slide.bounds)
            return job.with_status("pending", mpp=slide.mpp, has_icc_profile=slide.has_icc_profile)
    except PatchlightError as error:
        return job.with_status("failed", str(error))


def tile_slide(folder: OutputFolder, job: Outcome, settings: Settings, threads: int) -> Tiled:
    slide = _open(job, settings, threads)
    try:
        check_enlargement(slide.mpp, settings.mpp)
        return _tile(folder, job, slide, settings)
    except BaseException:
        slide.close()
        raise


def _open(job: Outcome, settings: Settings, threads: int) -> Slide:
    assert job.inputs is not None
    return Slide(
        job.path,
        mpp=job.inputs.given_mpp,
        fallback_mpp=job.inputs.fallback_mpp,
        threads=threads,
        icc=settings.colour == "icc",
    )


def _tile(folder: OutputFolder, job: Outcome, slide: Slide, settings: Settings) -> Tiled:
    assert job.inputs is not None
    grid = slide.grid(settings.mpp, settings.patch_size, settings.overlap)
    overview = slide.overview()
    mask = find_tissue(overview, settings.keep_ink)
    grid = grid.select(tissue_share(grid, mask.tissue, overview) >= settings.min_tissue)
    if job.roi_path:
        grid = _inside_roi(grid, Path(job.roi_path), slide, settings.roi_class)
    with atomic(folder.tissue(job.slide)) as private:
        write_tissue_picture(job.slide, overview, mask, grid, private)

    inputs = job.inputs
    if slide.mpp_source != "fallback":
        inputs = inputs.model_copy(update={"fallback_mpp": None})
    where = " and half inside --roi" if job.roi_path else ""
    no_tissue = f"No patch is {settings.min_tissue:.0%} tissue{where}. See tissue/{job.slide}.jpg."
    outcome = job.with_status(
        "pending" if len(grid) else "no_tissue",
        "" if len(grid) else no_tissue,
        mpp=slide.mpp,
        patches=len(grid),
        tissue_mm2=overview.area_mm2(mask.tissue),
        ink_mm2=overview.area_mm2(mask.ink),
        inputs=inputs,
    )
    return Tiled(outcome, slide, overview, grid)


def _inside_roi(grid: Grid, path: Path, slide: Slide, name: str | None) -> Grid:
    try:
        regions = read_annotations(path, slide.bounds)
    except InputError as error:
        raise SlideError(str(error)) from error
    chosen = [
        region
        for region in regions
        if name is None or same_text(region.name or "") == same_text(name)
    ]
    if regions and not chosen:
        classes = listing(sorted({region.name or "unclassified" for region in regions}))
        log.warning("%s has no annotation of the class '%s', only of %s.", path, name, classes)
    return grid.select(is_annotated(chosen, grid.coords, grid.footprint_px))
