"""Tiling one slide: choose the patches to encode, check their quality, and draw the tissue mask."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from patchlight.atomic import atomic
from patchlight.cautions import CautionKind
from patchlight.encoding.encoder import Stains
from patchlight.encoding.stain import Restain, random_stain, robust_macenko
from patchlight.errors import InputError, PatchlightError, ScaleError, SlideError
from patchlight.heatmaps.tissue_picture import write_tissue_picture
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import DETECTOR_VERSION, Outcome
from patchlight.text import same_text
from patchlight.tiling.annotations import Annotations, is_annotated, unused_notes
from patchlight.tiling.formats import check_complete
from patchlight.tiling.grid import Grid, on_tissue
from patchlight.tiling.label_masks import read_regions
from patchlight.tiling.overview import Overview
from patchlight.tiling.quality import Sample
from patchlight.tiling.reader import UNKNOWN_CAUSE, Pixels
from patchlight.tiling.slide import Slide, canvas_of
from patchlight.tiling.tissue import (
    TissueMask,
    corrected,
    find_tissue,
    is_dark_field,
    read_corrections,
)

LARGEST_ENLARGEMENT = 4.1
NOTABLE_OTHER_STAIN = 0.2
DARK_FIELD = (
    "It is bright on black, like a fluorescence or dark-field scan, so it is not H&E. Leave "
    "it out, or give --min-tissue 0 to encode all of it as it is."
)
REFITTED = (
    "Blood, pigment or similar would have dominated the stain estimate, so the sampled squares "
    "that show it are left out of the estimate."
)
MOST_DAMAGED_SHARE = 0.05
# One bad tile costs up to nine patches, which should not fail a small slide.
ALWAYS_TOLERATED_PATCHES = 9


@dataclass(frozen=True)
class Tiled:
    """A tiled slide, which is still open. Its outcome is pending if it has patches."""

    outcome: Outcome
    slide: Slide
    overview: Overview
    grid: Grid
    stains: Stains


def check_slide(job: Outcome, settings: Settings) -> Outcome:
    """Check a slide's header and annotations, and read no pixels. A good slide stays pending."""
    try:
        with _open(job, settings, threads=1) as slide:
            check_complete(slide.path)
            _check_enlargement(slide.mpp, settings.mpp)
            roi = _read_roi(job, slide, settings)
            corrections = _read_corrections(job, slide)
            return job.with_status(
                "pending",
                "",
                notes=tuple(_notes(slide, roi, corrections)),
                mpp=slide.mpp,
                has_icc_profile=slide.has_icc_profile,
            )
    except PatchlightError as error:
        return job.with_status("failed", str(error))


def tile_slide(
    folder: OutputFolder | None, job: Outcome, settings: Settings, threads: int
) -> Tiled:
    """Open and tile a slide, which the caller closes. Its tissue picture goes to any `folder`."""
    slide = _open(job, settings, threads)
    try:
        check_complete(slide.path)
        _check_enlargement(slide.mpp, settings.mpp)
        return _tile(folder, job, slide, settings)
    except BaseException as error:
        slide.close()
        if isinstance(error, InputError):  # A bad annotation file fails only its own slide.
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


def _tile(folder: OutputFolder | None, job: Outcome, slide: Slide, settings: Settings) -> Tiled:
    assert job.inputs is not None
    grid = slide.grid(settings.mpp, settings.patch_size, settings.overlap)
    overview = slide.overview()
    if settings.min_tissue and is_dark_field(overview):
        raise SlideError(DARK_FIELD)
    mask = find_tissue(overview, settings.keep_ink)
    roi = _read_roi(job, slide, settings)
    corrections = _read_corrections(job, slide)
    if corrections:
        mask = corrected(mask, overview, corrections)
    grid = on_tissue(grid, mask.tissue, overview, settings.min_tissue)
    if roi:
        grid = grid.select(is_annotated(roi.regions, grid.coords, grid.footprint_px))
    if folder:
        with atomic(folder.tissue(job.slide)) as private:
            write_tissue_picture(job.slide, overview, mask, grid, private)

    sample = Sample.of(slide, grid, mask.glass)
    cautions = _check_decoding(slide, grid, sample) + mask_cautions(mask, overview)
    notes = _notes(slide, roi, corrections)
    stain_density, stain_hue = sample.stain()
    normaliser = None
    if settings.stain == "macenko" and len(grid):
        normaliser, is_refitted = robust_macenko(sample.densities_by_square(), sample.glass)
        if is_refitted:
            notes.append(REFITTED)
        if normaliser is None:
            cautions.append(CautionKind.NOT_NORMALISED)
    stains = _stains(normaliser, sample, settings.views, job.inputs.fingerprint)

    inputs = job.inputs
    if slide.mpp_source != "fallback":
        # The fallback scale was not used, so changing it must not make these features stale.
        inputs = inputs.model_copy(update={"fallback_mpp": None})
    outcome = job.with_status(
        "pending" if len(grid) else "no_tissue",
        "" if len(grid) else _no_tissue_reason(job, settings),
        mpp=slide.mpp,
        patches=len(grid),
        tissue_mm2=overview.area_mm2(mask.tissue),
        ink_mm2=overview.area_mm2(mask.ink),
        blurred_share=sample.blurred_share(),
        stain_density=stain_density,
        stain_hue=stain_hue,
        detector=DETECTOR_VERSION,
        notes=tuple(notes),
        caution_codes=tuple(kind.code for kind in cautions),
        inputs=inputs,
    )
    return Tiled(outcome, slide, overview, grid, stains)


def _read_roi(job: Outcome, slide: Slide, settings: Settings) -> Annotations | None:
    """The slide's --roi regions that are to be tiled."""
    if not job.roi_path:
        return None
    wanted = {same_text(name) for name in settings.roi_class}
    roi = read_regions(Path(job.roi_path), settings.annotation_value, canvas_of(slide))
    return roi.without_ignored().only(lambda name: not wanted or same_text(name) in wanted)


def _read_corrections(job: Outcome, slide: Slide) -> Annotations | None:
    """The slide's --masks regions, which correct its tissue mask."""
    if not job.mask_path:
        return None
    return read_corrections(Path(job.mask_path), canvas_of(slide))


def _notes(slide: Slide, roi: Annotations | None, corrections: Annotations | None) -> list[str]:
    files = [file for file in (roi, corrections) if file is not None]
    return [*slide.notes, *unused_notes(files)]


def _no_tissue_reason(job: Outcome, settings: Settings) -> str:
    where = " and half inside --roi" if job.roi_path else ""
    return f"No patch is {settings.min_tissue:.0%} tissue{where}. See tissue/{job.slide}.jpg."


def _stains(normaliser: Restain | None, sample: Sample, views: int, fingerprint: str) -> Stains:
    """The colour transform for the slide's features, followed by a random one for each view."""
    rng = np.random.default_rng(int(fingerprint[:16], 16))
    stains = [normaliser]
    for _ in range(views):
        if normaliser:
            stains.append(normaliser.then(random_stain(rng, normaliser.new_glass)))
        else:
            stains.append(random_stain(rng, sample.glass))
    return stains


def normaliser_of(slide: Slide, grid: Grid, keep_ink: bool) -> Restain | None:
    """The stain normalisation that tiling fits to these patches, for a grid that was stored."""
    sample = Sample.of(slide, grid, find_tissue(slide.overview(), keep_ink).glass)
    normaliser, _ = robust_macenko(sample.densities_by_square(), sample.glass)
    return normaliser


def read_patches(slide: Slide, grid: Grid, damaged: list[int]) -> Generator[Pixels, None, None]:
    """`Slide.patches`, which refuses the slide as soon as too many patches are `damaged`."""
    for batch in slide.patches(grid, damaged):
        check_damage(len(damaged), len(grid))
        yield batch
    check_damage(len(damaged), len(grid))


def check_damage(damaged: int, total: int) -> None:
    """Refuse a slide if too many of its patches lie on tiles that cannot be decoded."""
    always_tolerated = min(ALWAYS_TOLERATED_PATCHES, total // 2)
    if damaged > max(MOST_DAMAGED_SHARE * total, always_tolerated):
        raise SlideError(
            f"At least {damaged:,} of its {total:,} patches lie on tiles that cannot be decoded; "
            f"the limit is {MOST_DAMAGED_SHARE:.0%}. Copy the file again, or scan it again."
        )


def _check_decoding(slide: Slide, grid: Grid, sample: Sample) -> list[CautionKind]:
    """Refuse a slide whose sample shows too much damage. Less damage gives a caution."""
    if len(grid) and not len(sample.squares):
        try:
            next(slide.patches(grid))
        except SlideError as error:
            raise SlideError(
                f"None of its tiles can be decoded ({error.__cause__}). {UNKNOWN_CAUSE}"
            ) from error
    # The sample may miss the end of a truncated file, so the last patch is read too.
    damaged: list[int] = []
    last_patch = grid.select(np.arange(len(grid))[-1:])
    list(slide.patches(last_patch, damaged))
    try:
        check_damage(sample.lost, sample.lost + len(sample.squares))
    except SlideError:
        # On a small slide one tile can spoil much of the sample, so all patches are read to decide.
        damaged.clear()
        for _ in read_patches(slide, grid, damaged):
            pass
    return [CautionKind.DAMAGED_TILES] if damaged or sample.lost else []


def mask_cautions(mask: TissueMask, overview: Overview) -> list[CautionKind]:
    cautions = []
    if mask.other_stain > NOTABLE_OTHER_STAIN:
        cautions.append(CautionKind.OTHER_STAIN)
    if mask.possible_ink.any():
        cautions.append(CautionKind.RED_STROKE)
    if mask.tissue.mean() > 0.97 and overview.area_mm2(mask.tissue) > 10:
        cautions.append(CautionKind.NO_GLASS)
    return cautions


def _check_enlargement(slide_mpp: float, mpp: float) -> None:
    """Refuse patches that are much finer than the scan, since enlarging adds no detail."""
    if slide_mpp / mpp > LARGEST_ENLARGEMENT:
        raise ScaleError(
            f"The slide has {slide_mpp:.4g} µm per pixel, so patches at {mpp:g} are enlarged "
            f"{slide_mpp / mpp:.1f} times. Check its scale, or raise --mpp."
        )
