"""Finding H&E tissue in a slide's overview.

Brightness cannot tell tissue from a coverslip edge, and a threshold fitted to each slide loses pale
tissue beside dark. Colour can: both stains absorb green the most, while glass, dust and shadows
are grey. So the thresholds here are fixed, and sizes are in microns.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from skimage import filters, morphology

from patchlight.tiling.absorbance import Absorbance, Mask
from patchlight.tiling.ink import find_ink
from patchlight.tiling.overview import Overview

WORKING_MPP = 10.0
# In optical density. Faint stain (fat, faded tissue) counts where it has grain and touches clear.
CLEAR_STAIN = 0.03
FAINT_STAIN = 0.007
LEAST_GRAIN = 0.004
# Dark grey things, such as a coverslip's edge, take on a slight tint from the optics.
TINT_OF_GREY = 0.12
FAT_CELL_UM = 140.0
SMALLEST_FRAGMENT_MM2 = 0.005
LARGEST_HOLE_MM2 = 0.25


@dataclass(frozen=True)
class TissueMask:
    """Where tissue and ink are, pixel for pixel with the overview. They never overlap."""

    tissue: Mask
    ink: Mask


def find_tissue(overview: Overview, keep_ink: bool = False) -> TissueMask:
    """Mask the stained tissue. With `keep_ink`, nothing is dropped for looking like a pen."""
    step = max(1, round(WORKING_MPP / overview.mpp))
    pixels = np.asarray(Image.fromarray(overview.pixels).reduce(step))
    light = Absorbance.of(pixels, overview.mpp * step)
    ink = np.zeros(pixels.shape[:2], bool) if keep_ink else find_ink(light)
    tissue = _fill_fat(_stained(light, ink), light) & ~ink
    tissue = morphology.remove_small_objects(tissue, max_size=_area(SMALLEST_FRAGMENT_MM2, light))
    height, width = overview.pixels.shape[:2]
    tissue, ink = (mask.repeat(step, 0).repeat(step, 1)[:height, :width] for mask in (tissue, ink))
    if overview.unreadable is not None:
        # It may be tissue. Its patches are tried, so that the damaged ones are counted.
        tissue, ink = tissue | overview.unreadable, ink & ~overview.unreadable
    return TissueMask(tissue, ink)


def _stained(light: Absorbance, ink: Mask) -> Mask:
    grey = np.minimum(light.red, light.blue).clip(0)
    brown_pigment = np.minimum(light.green - light.red, light.blue - light.red) - 0.15
    stain = np.maximum(light.stain - TINT_OF_GREY * grey, brown_pigment)
    # Capped before smoothing, or dark tissue would bleed further onto the glass than pale tissue.
    stain = np.where(ink, 0, stain.clip(max=2 * CLEAR_STAIN))
    smooth = filters.gaussian(stain, sigma=max(0.6, 8 / light.mpp))
    smooth[(smooth < CLEAR_STAIN) & (light.grain < LEAST_GRAIN)] = 0
    return filters.apply_hysteresis_threshold(smooth, FAINT_STAIN, CLEAR_STAIN)


def _fill_fat(stained: Mask, light: Absorbance) -> Mask:
    """Fat is clear inside thin stained walls: bridge the walls and fill what they enclose."""
    radius = light.pixels(FAT_CELL_UM / 2)
    # The margin keeps the glass between the tissue and the picture's edge from counting as a hole.
    margin = radius + 1 + int(np.sqrt(_area(LARGEST_HOLE_MM2, light)))
    footprint = morphology.disk(radius, decomposition="sequence")
    closed = morphology.closing(np.pad(stained, margin), footprint)
    filled = morphology.remove_small_holes(closed, max_size=_area(LARGEST_HOLE_MM2, light))
    return filled[margin:-margin, margin:-margin]


def _area(mm2: float, light: Absorbance) -> int:
    return round(mm2 * 1e6 / light.mpp**2)
