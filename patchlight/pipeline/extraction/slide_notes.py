"""What both `check` and extraction say of slides."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from patchlight.cautions import CautionKind
from patchlight.errors import ScaleError, SlideError
from patchlight.tiling.reader import UNKNOWN_CAUSE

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
