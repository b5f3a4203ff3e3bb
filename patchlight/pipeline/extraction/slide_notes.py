"""What both `check` and extraction say of slides."""

from collections.abc import Iterable

from patchlight.errors import ScaleError
from patchlight.store.outcomes import Outcome
from patchlight.text import count

NOTABLE_ENLARGEMENT = 1.15
LARGEST_ENLARGEMENT = 4.1


def enlargement_note(slide_mpp: float, mpp: float) -> str | None:
    """A note on patches that are finer than the scan. Much finer ones are refused."""
    enlargement = slide_mpp / mpp
    fact = f"The slide has {slide_mpp:.4g} µm per pixel, so patches at {mpp:g} are enlarged"
    if enlargement > LARGEST_ENLARGEMENT:
        raise ScaleError(f"{fact} {enlargement:.1f} times. Check its scale, or raise --mpp.")
    return f"{fact} {enlargement:.1f} times." if enlargement > NOTABLE_ENLARGEMENT else None


def mixed_profiles_note(outcomes: Iterable[Outcome]) -> str | None:
    has_profile = [outcome.has_icc_profile for outcome in outcomes]
    if not (True in has_profile and False in has_profile):
        return None
    return (
        f"{count(has_profile.count(True), 'slide')} with a colour profile and "
        f"{has_profile.count(False):,} without suggest several scanners, which a model can learn. "
        "--colour icc applies the profiles, and --site reports results by scanner."
    )
