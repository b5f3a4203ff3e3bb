"""Microns per pixel: reading it from headers, and refusing values that cannot be true."""

import math
import re

from patchlight.errors import ScaleError
from patchlight.tiling.reader import Header, StatedScale

PLAUSIBLE_MPP = (0.1, 4.0)
LARGEST_GLASS_MM = 210  # Whole-mount slides reach 8 by 6 inches.
AXIS_TOLERANCE = 0.01
# mpp times objective power is near 10 on every scanner, and 5 with a doubler in the light path.
PLAUSIBLE_MPP_TIMES_POWER = (3.5, 25.0)

MICRONS_PER_TIFF_UNIT = {
    2: (25_400.0, "inch"),
    3: (10_000.0, "cm"),
    4: (1_000.0, "mm"),
    5: (1.0, "µm"),
}

_HOW_TO_GIVE = (
    "Give its microns per pixel with --slide-mpp (about 0.5 for a 20x scan, 0.25 for 40x), "
    "or in an 'mpp' column of the label table."
)


def tiff_scale(x_resolution: float, y_resolution: float, unit: int) -> StatedScale | None:
    """The scale in a TIFF's resolution tags, which count pixels per unit."""
    if unit not in MICRONS_PER_TIFF_UNIT or x_resolution <= 0 or y_resolution <= 0:
        return None
    microns, name = MICRONS_PER_TIFF_UNIT[unit]
    tag = f"resolution {x_resolution:g} pixels per {name}"
    return StatedScale(microns / x_resolution, microns / y_resolution, tag)


def aperio_scale(description: str) -> StatedScale | None:
    """The scale in an Aperio description, which some locales write with a decimal comma."""
    match = re.search(r"\|\s*MPP\s*=\s*(\d+(?:[.,]\d+)?)", description)
    if not match:
        return None
    mpp = float(match[1].replace(",", "."))
    return StatedScale(mpp, mpp, f"MPP = {match[1]}")


def resolve_mpp(header: Header, given: float | None, fallback: float | None) -> tuple[float, str]:
    """The slide's scale and where it came from.

    `given` is for this slide alone and always wins. `fallback` is for a whole batch, so it stands
    in only where the header has nothing believable.
    """
    if given is not None:
        return _checked_by_size(given, header), "given"
    problem = _problem_with_stated(header)
    if problem is None:
        assert header.scale is not None
        return _square_pixel_mpp(header.scale), "header"
    if fallback is None:
        raise ScaleError(f"{problem} {_HOW_TO_GIVE}")
    return _checked_by_size(fallback, header), "fallback"


def _problem_with_stated(header: Header) -> str | None:
    scale = header.scale
    if scale is None:
        return "The slide states no scale."
    claim = f"The slide states {scale.x:.4g} µm per pixel ({scale.tag})"
    low, high = PLAUSIBLE_MPP
    if not low <= scale.x <= high:
        return f"{claim}, outside the plausible {low:g} to {high:g}."
    low, high = PLAUSIBLE_MPP_TIMES_POWER
    if header.objective_power and not low <= scale.x * header.objective_power <= high:
        return f"{claim}, which does not fit its {header.objective_power:g}x objective."
    if _long_side_mm(header, scale.x) > LARGEST_GLASS_MM:
        return f"{claim}, which would make it larger than any glass slide."
    return None


def _square_pixel_mpp(scale: StatedScale) -> float:
    if not math.isclose(scale.x, scale.y, rel_tol=AXIS_TOLERANCE):
        raise ScaleError(
            f"The slide's pixels are not square ({scale.x:.4g} by {scale.y:.4g} µm). Resample it, "
            "or, if the header is wrong, give its scale in an 'mpp' column of the label table."
        )
    return round((scale.x + scale.y) / 2, 8)


def _checked_by_size(mpp: float, header: Header) -> float:
    if not (math.isfinite(mpp) and mpp > 0):
        raise ScaleError(f"{mpp:g} µm per pixel is not a scale. {_HOW_TO_GIVE}")
    side_mm = _long_side_mm(header, mpp)
    if side_mm > LARGEST_GLASS_MM:
        raise ScaleError(
            f"At {mpp:g} µm per pixel the slide would be {side_mm:.0f} mm long. {_HOW_TO_GIVE}"
        )
    return mpp


def _long_side_mm(header: Header, mpp: float) -> float:
    return max(header.bounds.width, header.bounds.height) * mpp / 1000
