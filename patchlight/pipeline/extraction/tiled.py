"""From a slide file to the patches worth encoding, and a picture of that choice."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchlight.atomic import atomic
from patchlight.cautions import CautionKind
from patchlight.errors import InputError, PatchlightError, SlideError
from patchlight.heatmaps.tissue_picture import write_tissue_picture
from patchlight.models.encoders.encoder import Stains
from patchlight.models.encoders.stain import Restain, random_stain, steady_macenko
from patchlight.pipeline.extraction.slide_notes import (
    DARK_FIELD,
    REFITTED,
    check_decoding,
    check_enlargement,
    mask_cautions,
)
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import DETECTOR_VERSION, Outcome
from patchlight.store.settings import Settings
from patchlight.text import same_text
from patchlight.tiling.annotations import Annotations, is_annotated, unused_notes
from patchlight.tiling.corrections import corrected, read_corrections
from patchlight.tiling.formats import check_whole
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.label_masks import read_regions
from patchlight.tiling.overview import Overview
from patchlight.tiling.quality import Sample
from patchlight.tiling.slide import Slide, canvas_of
from patchlight.tiling.tissue import find_tissue, is_dark_field


@dataclass(frozen=True)
class Tiled:
    """A slide, still open. Its outcome is pending if it has patches."""

    outcome: Outcome
    slide: Slide
    overview: Overview
    grid: Grid
    stains: Stains


def check_slide(job: Outcome, settings: Settings) -> Outcome:
    """From headers alone. A slide that passes stays pending."""
    try:
        with _open(job, settings, threads=1) as slide:
            check_whole(slide.path)
            check_enlargement(slide.mpp, settings.mpp)
            notes = (*slide.notes, *unused_notes(filter(None, _drawn(job, slide, settings))))
            facts = {"mpp": slide.mpp, "has_icc_profile": slide.has_icc_profile}
            return job.with_status("pending", "", notes=notes, **facts)
    except PatchlightError as error:
        return job.with_status("failed", str(error))


def tile_slide(folder: OutputFolder, job: Outcome, settings: Settings, threads: int) -> Tiled:
    slide = _open(job, settings, threads)
    try:
        check_whole(slide.path)
        check_enlargement(slide.mpp, settings.mpp)
        return _tile(folder, job, slide, settings)
    except BaseException as error:
        slide.close()
        if isinstance(error, InputError):  # An annotation file is at fault, and so only its slide.
            raise SlideError(str(error)) from error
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
    if settings.min_tissue and is_dark_field(overview):
        raise SlideError(DARK_FIELD)
    mask = find_tissue(overview, settings.keep_ink)
    roi, corrections = _drawn(job, slide, settings)
    if corrections:
        mask = corrected(mask, overview, corrections)
    grid = grid.select(tissue_share(grid, mask.tissue, overview) >= settings.min_tissue)
    if roi:
        grid = grid.select(is_annotated(roi.regions, grid.coords, grid.footprint_px))
    with atomic(folder.tissue(job.slide)) as private:
        write_tissue_picture(job.slide, overview, mask, grid, private)

    inputs, sample = job.inputs, Sample.of(slide, grid, mask.glass)
    cautions = [*check_decoding(slide, grid, sample), *mask_cautions(mask, overview)]
    notes = [*slide.notes, *unused_notes(filter(None, (roi, corrections)))]
    standard, (density, hue) = None, sample.stain()
    if settings.stain == "macenko" and len(grid):
        standard, is_refitted = steady_macenko(sample.densities_by_square(), sample.glass)
        if is_refitted:
            notes.append(REFITTED)
        if standard is None:
            cautions.append(CautionKind.NOT_NORMALISED)
    stains = _stains(standard, sample, settings.views, inputs.fingerprint)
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
        blurred_share=sample.blurred_share(),
        stain_density=density,
        stain_hue=hue,
        detector=DETECTOR_VERSION,
        notes=tuple(notes),
        caution_codes=tuple(kind.code for kind in cautions),
        inputs=inputs,
    )
    return Tiled(outcome, slide, overview, grid, stains)


def _stains(standard: Restain | None, sample: Sample, views: int, fingerprint: str) -> Stains:
    """How the slide's patches are restained: for its features, and then for each view."""
    rng = np.random.default_rng(int(fingerprint[:16], 16))
    drawn = [
        random_stain(rng, standard.new_glass if standard else sample.glass) for _ in range(views)
    ]
    return [standard, *(standard.then(view) if standard else view for view in drawn)]


def _drawn(
    job: Outcome, slide: Slide, settings: Settings
) -> tuple[Annotations | None, Annotations | None]:
    """The slide's regions of --roi that are to be tiled, and its corrections of --masks."""
    canvas, path, wanted = (
        canvas_of(slide),
        Path(job.roi_path),
        set(map(same_text, settings.roi_class)),
    )

    roi = None
    if job.roi_path:
        roi = read_regions(path, settings.annotation_value, canvas).without_ignored()
        roi = roi.only(lambda name: not wanted or same_text(name) in wanted)
    return roi, read_corrections(Path(job.mask_path), canvas) if job.mask_path else None
