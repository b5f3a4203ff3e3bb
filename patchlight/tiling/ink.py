"""Finding marker pen, without taking blood, pigment or dense nuclei for it."""

import numpy as np
from scipy import ndimage
from skimage import measure, morphology

from patchlight.tiling.absorbance import Absorbance, Mask

THINNEST_STROKE_UM = 40.0
SHORTEST_STROKE_UM = 1500.0
STROKE_EDGE_UM = 600.0
# Area over squared half-width: 3.1 for a disc, 12 for a stroke three times as long as wide.
LEAST_ELONGATION = 10.0


def find_ink(light: Absorbance) -> Mask:
    ink = _green_or_blue(light) | _black(light) | _red(light)
    return ndimage.binary_dilation(ink, iterations=light.pixels(20))


def _green_or_blue(light: Absorbance) -> Mask:
    """These absorb more red than green, which neither stain does."""
    return _solid(light.red > 1.15 * light.green + 0.08, light)


def _black(light: Absorbance) -> Mask:
    """Dark, and greyer than the slide's own tissue.

    Dense nuclei are as dark, but they lower the share of blue light absorbed, and ink raises it.
    """
    green = np.maximum(light.green, 0.1)
    red_share, blue_share = light.red / green, light.blue / green
    dark = (light.red > 0.6) & (blue_share < 1.2)
    grey = _solid(dark & (red_share > 0.85) & (blue_share > 0.85), light)
    stained = light.stain > 0.1
    if not stained.any():
        return grey
    dark &= light.red > 1.7 * np.median(light.red[stained])
    more_red = red_share - np.median(red_share[stained])
    more_blue = blue_share - np.median(blue_share[stained])
    core = _solid(dark & (more_red > 0.15) & (more_blue > 0.07), light)
    edge = dark & (more_red > 0.08) & (more_blue > 0.02)
    return grey | _strokes(_spread(core, edge, light), light)


def _red(light: Absorbance) -> Mask:
    """Red pen. Blood and eosin share its colour, so it must also be smooth and a stroke."""
    reddish = (light.green > 0.3) & (light.red < 0.33 * light.green)
    reddish &= light.blue > 0.55 * light.green
    pure = reddish & (light.green > 0.7) & (light.red < 0.2 * light.green)
    core = _solid(pure & (light.grain < 0.08 * light.green), light)
    return _strokes(_spread(core, reddish, light), light)


def _solid(mask: Mask, light: Absorbance) -> Mask:
    return morphology.opening(mask, morphology.disk(light.pixels(THINNEST_STROKE_UM / 2)))


def _spread(core: Mask, allowed: Mask, light: Absorbance) -> Mask:
    """Grow a stroke's core into its paler edges."""
    return ndimage.binary_dilation(core, iterations=light.pixels(STROKE_EDGE_UM), mask=allowed)


def _strokes(mask: Mask, light: Absorbance) -> Mask:
    strokes = np.zeros_like(mask)
    for region in measure.regionprops(measure.label(mask)):
        if np.hypot(*region.image.shape) < light.pixels(SHORTEST_STROKE_UM):
            continue
        half_width = ndimage.distance_transform_edt(np.pad(region.image, 1)).max()
        if region.area > LEAST_ELONGATION * half_width**2:
            strokes[region.slice] |= region.image
    return strokes
