"""Reading a slide's scale from its header and checking it, and naming its scanner."""

import math
import re
from pathlib import Path

import openslide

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

_MICRONS_PER_UNIT = {
    "nm": 1e-3,
    "nanometer": 1e-3,
    "um": 1.0,
    "micron": 1.0,
    "micrometer": 1.0,
    "mm": 1e3,
    "millimeter": 1e3,
    "cm": 1e4,
    "centimeter": 1e4,
    "in": 25_400.0,
    "inch": 25_400.0,
    "inche": 25_400.0,  # "inches", once the plural s is removed.
    "m": 1.0e6,
    "meter": 1.0e6,
}
_WRITTEN_MPP = re.compile(
    r"""(?<![a-z])(?:mpp(?:[-_]?x)?|microns?[ _]?per[ _]?pixel|pixel[ _]?size[ _]?(?:um|microns))"""
    r"""["']?\s*[=:>]\s*["']?(\d+(?:[.,]\d+)?(?:e-?\d+)?)""",
    re.IGNORECASE,
)

_HOW_TO_GIVE = (
    "Give its microns per pixel with --slide-mpp (about 0.5 for a 20x scan, 0.25 for 40x), "
    "or in an 'mpp' column of the label table, which --labels names."
)

LONGEST_SCANNER_PART = 40
# OpenSlide's properties for the maker, the model and the serial number. The first present is used.
_SCANNER_PROPERTIES = (
    ("dicom.Manufacturer", "philips.DICOM_MANUFACTURER", "tiff.Make", "openslide.vendor"),
    (
        "dicom.ManufacturerModelName",
        "philips.DICOM_MANUFACTURERS_MODEL_NAME",
        "aperio.ScannerType",
        "leica.device-model",
        "ventana.ScannerModel",
        "tiff.Model",
    ),
    (
        "dicom.DeviceSerialNumber",
        "philips.DICOM_DEVICE_SERIAL_NUMBER",
        "aperio.ScanScope ID",
        "hamamatsu.NDP.S/N",
        "mirax.NONHIERLAYER_0_SECTION.SCANNER_HARDWARE_ID",
        "ventana.UnitNumber",
    ),
)


def tiff_scale(x_resolution: float, y_resolution: float, unit: int) -> tuple[StatedScale, ...]:
    """The scale in a TIFF's resolution tags, which count pixels per unit, if they give one."""
    if unit not in MICRONS_PER_TIFF_UNIT or x_resolution <= 0 or y_resolution <= 0:
        return ()
    microns, name = MICRONS_PER_TIFF_UNIT[unit]
    tag = f"resolution {x_resolution:g} pixels per {name}"
    return (StatedScale(microns / x_resolution, microns / y_resolution, tag),)


def tiff_scales(
    description: str, resolution: tuple[float, float], unit: int
) -> tuple[StatedScale, ...]:
    """Every scale in a TIFF's description and tags."""
    scales = []
    if match := _WRITTEN_MPP.search(description):
        mpp = written_number(match[1])
        scales.append(StatedScale(mpp, mpp, f"MPP = {match[1]}"))
    # ImageJ counts pixels per a unit that only its description names.
    match = re.search(r"^unit=(.+)$", description, re.MULTILINE)
    if match and description.startswith("ImageJ") and min(resolution) > 0:
        x, y = (microns_in(match[1]) / per_unit for per_unit in resolution)
        if math.isfinite(x):
            scales.append(StatedScale(x, y, f"ImageJ's unit {match[1][:20]}"))
    return (*scales, *tiff_scale(*resolution, unit))


def written_number(text: str) -> float:
    """Parse a number with a decimal point or comma. NaN if the text is not a number."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def microns_in(unit: str) -> float:
    """The microns in a unit of length, however it is spelt or encoded. NaN for another name."""
    name = re.sub(r"\\+u00b5|â?[µμ]", "u", unit.strip().lower()).replace("metre", "meter")
    return _MICRONS_PER_UNIT.get(name.removesuffix("s"), math.nan)


def resolve_mpp(header: Header, given: float | None, fallback: float | None) -> tuple[float, str]:
    """The slide's microns per pixel, and their source: "given", "header" or "fallback".

    `given` is for this slide alone and always wins. `fallback` is for a whole batch, so it is used
    only if the header has no plausible scale, or contradicts itself.
    """
    if given is not None:
        return _checked_by_size(given, header), "given"
    scales = header.scales
    plausible = [scale for scale in scales if _problem(scale, header) is None]
    if plausible:
        problem = _contradiction(plausible, header)
    elif scales:
        problem = _problem(scales[0], header)
    else:
        problem = "The slide states no scale."
    if problem is None:
        return _square_pixel_mpp(plausible[0]), "header"
    if fallback is None:
        raise ScaleError(f"{problem} {_HOW_TO_GIVE}")
    return _checked_by_size(fallback, header), "fallback"


def _contradiction(plausible: list[StatedScale], header: Header) -> str | None:
    first, *others = plausible
    for other in others:
        if not math.isclose(first.x, other.x, rel_tol=2 * AXIS_TOLERANCE):
            return (
                f"The slide states two scales, {first.x:.4g} µm per pixel ({first.tag}) and "
                f"{other.x:.4g} ({other.tag}), and nothing shows which is right."
            )
    if header.other_scan_mpp:
        return (
            f"The file has scans at two scales, {first.x:.4g} and {header.other_scan_mpp:.4g} µm "
            "per pixel. Export each to a file of its own, or have the largest read alone."
        )
    return None


def _problem(scale: StatedScale, header: Header) -> str | None:
    """Why a stated scale cannot be true, or None if it is plausible."""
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


def scanner_of(path: Path) -> str:
    """A name such as "Hamamatsu C9600-12 950291". Empty if OpenSlide cannot read the header."""
    try:
        with openslide.OpenSlide(path) as slide:
            properties = dict(slide.properties)
    except (openslide.OpenSlideError, UnicodeError):
        return ""
    words = []
    for keys in _SCANNER_PROPERTIES:
        stated = [properties[key] for key in keys if properties.get(key)]
        if stated:
            words += stated[0][:LONGEST_SCANNER_PART].split()
    return "".join(character for character in " ".join(words) if character.isprintable())
