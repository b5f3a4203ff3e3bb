"""Finding tissue in a slide's overview.

Brightness cannot tell tissue from a coverslip edge, and a threshold fitted to each slide loses pale
tissue beside dark. So tissue is what has the colour of H&E against the slide's own glass or, in any
other stain, what is both coloured and rough. Glass, dust and shadows are grey or smooth.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from patchlight.tiling.absorbance import Absorbance
from patchlight.tiling.ink import SMOOTH, Ink, find_ink
from patchlight.tiling.overview import Overview
from patchlight.tiling.planes import Mask, averaged, blurred, closed, components, grown, opened
from patchlight.tiling.reader import Colour

WORKING_MPP = 10.0
# In optical density. Faint stain (fat, faded tissue) counts where it has grain and touches clear.
CLEAR_STAIN = 0.03
FAINT_STAIN = 0.007
LEAST_GRAIN = 0.004
PALE_DENSITY = 0.3
# Dark grey things, such as a coverslip's edge, take on a slight tint from the optics.
TINT_OF_GREY = 0.12
FAT_CELL_UM = 140.0
SMALLEST_FRAGMENT_MM2 = 0.005
LARGEST_HOLE_MM2 = 0.25


@dataclass(frozen=True)
class TissueMask:
    """Where tissue and ink are, pixel for pixel with the overview. They never overlap.

    Attributes:
        doubtful: Tissue that may be ink.
        other_stain: The share of the stained tissue whose colour H&E does not have.
        glass: The usual colour of the slide's glass.
    """

    tissue: Mask
    ink: Mask
    doubtful: Mask
    other_stain: float
    glass: Colour


def find_tissue(overview: Overview, keep_ink: bool = False) -> TissueMask:
    """Mask the stained tissue. With `keep_ink`, nothing is dropped for looking like a pen."""
    step = max(1, round(WORKING_MPP / overview.mpp))
    pixels = np.asarray(Image.fromarray(overview.pixels).reduce(step))
    light, nothing = Absorbance.of(pixels, overview.mpp * step), np.zeros(pixels.shape[:2], bool)
    ink, doubtful = Ink(nothing, nothing) if keep_ink else find_ink(light)
    tissue = _fill_fat(_stained(light, ink), light) & ~ink
    labels, sizes, _ = components(tissue)
    tissue = np.append(False, sizes > _area(SMALLEST_FRAGMENT_MM2, light))[labels]
    other_stain = _other_stain(light, tissue)
    height, width = overview.pixels.shape[:2]
    tissue, ink, doubtful = (
        mask.repeat(step, 0).repeat(step, 1)[:height, :width] for mask in (tissue, ink, doubtful)
    )
    if overview.unreadable is not None:
        # It may be tissue. Its patches are tried, so that the damaged ones are counted.
        tissue, ink = tissue | overview.unreadable, ink & ~overview.unreadable
    return TissueMask(tissue, ink, doubtful & tissue, other_stain, light.glass)


def is_dark_field(overview: Overview) -> bool:
    """Whether the slide glows on black, as in fluorescence, and so has no glass to be seen."""
    pixels = overview.pixels[::4, ::4]
    return bool(np.mean(pixels.min(axis=2) > 150) < 0.005 and np.median(pixels.mean(axis=2)) < 40)


def _stained(light: Absorbance, ink: Mask) -> Mask:
    grey = np.minimum(light.red, light.blue).clip(0)
    brown_pigment = np.minimum(light.green - light.red, light.blue - light.red) - 0.15
    stain = np.maximum(light.stain - TINT_OF_GREY * grey, brown_pigment)
    # Capped before smoothing, or dark tissue would bleed further onto the glass than pale tissue.
    stain = np.where(ink | light.is_glass, 0, stain.clip(max=2 * CLEAR_STAIN))
    smooth = blurred(stain, max(0.6, 8 / light.mpp))
    is_clear = (smooth > CLEAR_STAIN) | (_rough_in_any_colour(light) & ~grown(ink, 3))
    labels = components(is_clear | ((smooth > FAINT_STAIN) & (light.grain >= LEAST_GRAIN)))[0]
    has_clear = np.bincount(labels[is_clear], minlength=labels.max() + 1) > 0
    return has_clear[labels]


def _rough_in_any_colour(light: Absorbance) -> Mask:
    """Tissue in another stain, or with a counterstain alone. Dust and edges are thin, or grey."""
    has_grain = light.grain > 2 * LEAST_GRAIN
    is_coloured = averaged(light.chroma, 5) > 0.01 + TINT_OF_GREY / 2 * averaged(light.density, 5)
    is_dense = closed((light.density > 0.05) & (light.roughness > SMOOTH) & has_grain, 2)
    radius = max(5, light.pixels(50))
    labels, sizes, _ = components(opened(is_coloured & is_dense, radius))
    return np.append(False, sizes > 10 * radius**2)[labels]


def _other_stain(light: Absorbance, tissue: Mask) -> float:
    dense = tissue & (light.density > 0.1)
    # Haematoxylin absorbs as much red as green. Where it is dense, as in crowded nuclei, it hides
    # the eosin. Only where it is pale does that colour show that there is none.
    lacks_eosin = (light.green < light.red) & (light.density < PALE_DENSITY)
    is_grey = light.stain < 0.08 * light.density
    is_other = light.is_warm | light.is_cold | is_grey | lacks_eosin
    return float(is_other[dense].mean()) if dense.any() else 0.0


def _fill_fat(stained: Mask, light: Absorbance) -> Mask:
    """Fat is clear inside thin stained walls: bridge the walls and fill what they enclose."""
    radius = light.pixels(FAT_CELL_UM / 2)
    # The margin keeps the glass between the tissue and the picture's edge from counting as a hole.
    margin = radius + 1 + int(np.sqrt(_area(LARGEST_HOLE_MM2, light)))
    labels, sizes, _ = components(~closed(np.pad(stained, margin), radius))
    filled = np.append(True, sizes <= _area(LARGEST_HOLE_MM2, light))[labels]
    return filled[margin:-margin, margin:-margin]


def _area(mm2: float, light: Absorbance) -> int:
    return round(mm2 * 1e6 / light.mpp**2)
