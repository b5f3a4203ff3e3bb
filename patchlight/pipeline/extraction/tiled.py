"""From a slide file to the patches worth encoding, and a picture of that choice."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from patchlight.atomic import atomic
from patchlight.cautions import CautionKind
from patchlight.encoders.encoder import Stains
from patchlight.encoders.stain import Restain, random_stain, steady_macenko
from patchlight.errors import InputError, PatchlightError, ScaleError, SlideError
from patchlight.heatmaps.tissue_picture import write_tissue_picture
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import DETECTOR_VERSION, Outcome
from patchlight.text import same_text
from patchlight.tiling.annotations import Annotations, is_annotated, unused_notes
from patchlight.tiling.formats import check_complete
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.label_masks import read_regions
from patchlight.tiling.overview import Overview
from patchlight.tiling.quality import Sample
from patchlight.tiling.reader import UNKNOWN_CAUSE
from patchlight.tiling.slide import Slide, canvas_of
from patchlight.tiling.tissue import corrected, find_tissue, is_dark_field, read_corrections

if TYPE_CHECKING:
    from patchlight.tiling.grid import Grid
    from patchlight.tiling.overview import Overview
    from patchlight.tiling.quality import Sample
    from patchlight.tiling.slide import Slide
    from patchlight.tiling.tissue import TissueMask

LARGEST_ENLARGEMENT = 4.1
NOTABLE_OTHER_STAIN = 0.2
DARK_FIELD = (
    "It glows on black, as a fluorescence or dark-field scan does, and so is no H&E slide. Leave "
    "it out, or give --min-tissue 0 to encode all of it as it is."
)
REFITTED = (
    "Blood, pigment or the like would have led the fit of the stain, so its squares are left out "
    "of it."
)
MOST_DAMAGED_SHARE = 0.05
# One bad tile costs up to nine patches, which should not fail a small slide.
ALWAYS_TOLERATED_PATCHES = 9


def check_damage(damaged: int, total: int) -> None:
    if damaged > max(MOST_DAMAGED_SHARE * total, min(ALWAYS_TOLERATED_PATCHES, total // 2)):
        raise SlideError(
            f"At least {damaged:,} of its {total:,} patches lie on tiles that cannot be decoded; "
            f"the limit is {MOST_DAMAGED_SHARE:.0%}. Copy the file again, or scan it again."
        )


def check_decoding(slide: "Slide", grid: "Grid", sample: "Sample") -> list[CautionKind]:
    """Refuse a slide that is plainly too damaged. A cut file lacks its last patch."""
    if len(grid) and not len(sample.squares):
        try:
            next(slide.patches(grid))
        except SlideError as error:
            raise SlideError(
                f"None of its tiles can be decoded ({error.__cause__}). {UNKNOWN_CAUSE}"
            ) from error
    lost: list[int] = []
    list(slide.patches(grid.select(np.arange(len(grid))[-1:]), lost))
    try:
        check_damage(sample.lost, sample.lost + len(sample.squares))
    except SlideError:  # On a small slide one tile can spoil many squares, so the patches decide.
        lost.clear()
        for _ in slide.patches(grid, lost):
            check_damage(len(lost), len(grid))
        check_damage(len(lost), len(grid))
    return [CautionKind.DAMAGED_TILES] if lost or sample.lost else []


def mask_cautions(mask: "TissueMask", overview: "Overview") -> Iterator[CautionKind]:
    if mask.other_stain > NOTABLE_OTHER_STAIN:
        yield CautionKind.OTHER_STAIN
    if mask.doubtful.any():
        yield CautionKind.RED_STROKE
    if mask.tissue.mean() > 0.97 and overview.area_mm2(mask.tissue) > 10:
        yield CautionKind.NO_GLASS


def check_enlargement(slide_mpp: float, mpp: float) -> None:
    """Refuse patches that are much finer than the scan, and so hold no detail of their own."""
    if slide_mpp / mpp > LARGEST_ENLARGEMENT:
        raise ScaleError(
            f"The slide has {slide_mpp:.4g} µm per pixel, so patches at {mpp:g} are enlarged "
            f"{slide_mpp / mpp:.1f} times. Check its scale, or raise --mpp."
        )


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
            check_complete(slide.path)
            check_enlargement(slide.mpp, settings.mpp)
            notes = (*slide.notes, *unused_notes(filter(None, _drawn(job, slide, settings))))
            facts = {"mpp": slide.mpp, "has_icc_profile": slide.has_icc_profile}
            return job.with_status("pending", "", notes=notes, **facts)
    except PatchlightError as error:
        return job.with_status("failed", str(error))


def tile_slide(folder: OutputFolder, job: Outcome, settings: Settings, threads: int) -> Tiled:
    slide = _open(job, settings, threads)
    try:
        check_complete(slide.path)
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
