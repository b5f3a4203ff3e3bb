"""What both `check` and extraction say of slides."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from patchlight.errors import ScaleError, SlideError
from patchlight.store.outcomes import Outcome
from patchlight.text import count, listing
from patchlight.tiling.reader import UNKNOWN_CAUSE

if TYPE_CHECKING:
    from patchlight.tiling.grid import Grid
    from patchlight.tiling.overview import Overview
    from patchlight.tiling.quality import Sample
    from patchlight.tiling.slide import Slide
    from patchlight.tiling.tissue import TissueMask

NOTABLE_ENLARGEMENT = 1.15
LARGEST_ENLARGEMENT = 4.1
NOTABLE_OTHER_STAIN = 0.2
DARK_FIELD = (
    "It glows on black, as a fluorescence or dark-field scan does, and so is no H&E slide. Leave "
    "it out, or give --min-tissue 0 to encode all of it as it is."
)
NOT_NORMALISED = "Two dyes could not be told apart, so the stain is not normalised."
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


def check_decoding(slide: "Slide", grid: "Grid", sample: "Sample") -> list[str]:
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
    return ["Some of its tiles cannot be decoded."] if lost or sample.lost else []


def tissue_notes(mask: "TissueMask", overview: "Overview") -> list[str]:
    """What is doubtful about a mask. Slides with the same doubt get the same sentence."""
    holds = {
        "The stain does not look like H&E.": mask.other_stain > NOTABLE_OTHER_STAIN,
        "A red stroke that may be ink is kept; --masks can remove it.": mask.doubtful.any(),
        "No glass is found on the whole canvas, so all of it counts as tissue.": (
            mask.tissue.mean() > 0.97 and overview.area_mm2(mask.tissue) > 10
        ),
    }
    return [text for text in holds if holds[text]]


def check_enlargement(slide_mpp: float, mpp: float) -> None:
    """Refuse patches that are much finer than the scan, and so hold no detail of their own."""
    if slide_mpp / mpp > LARGEST_ENLARGEMENT:
        raise ScaleError(
            f"The slide has {slide_mpp:.4g} µm per pixel, so patches at {mpp:g} are enlarged "
            f"{slide_mpp / mpp:.1f} times. Check its scale, or raise --mpp."
        )


def enlargement_note(outcomes: Iterable[Outcome], mpp: float) -> str | None:
    coarse = {o.slide: o.mpp for o in outcomes if o.mpp and o.mpp / mpp > NOTABLE_ENLARGEMENT}
    if not coarse:
        return None
    return (
        f"Patches at {mpp:g} µm per pixel are enlarged up to {max(coarse.values()) / mpp:.1f} "
        f"times in {count(len(coarse), 'coarser slide')}: {listing(coarse)}."
    )


def mixed_profiles_note(outcomes: Iterable[Outcome]) -> str | None:
    has_profile = [outcome.has_icc_profile for outcome in outcomes]
    if not (True in has_profile and False in has_profile):
        return None
    return (
        f"{count(has_profile.count(True), 'slide')} with a colour profile and "
        f"{has_profile.count(False):,} without suggest several scanners, which a model can learn. "
        "--colour icc applies the profiles, and --site reports results by scanner."
    )
