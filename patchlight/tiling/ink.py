"""Finding marker pen, without taking eosin, blood, pigment, nuclei or another stain for it.

A pen can have any colour, so colour only proposes. Ink is smoother than tissue and, where its
colour is also a stain's, it must be drawn as a stroke. What is in doubt stays tissue.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from patchlight.tiling.absorbance import Absorbance
from patchlight.tiling.planes import Mask, averaged, closed, components, grown, opened, shrunk

THINNEST_STROKE_UM = 40.0
SHORTEST_STROKE_UM = 1000.0
STROKE_EDGE_UM = 600.0
# Area over squared half-width: 3.1 for a disc, 12 for a stroke three times as long as wide.
LEAST_ELONGATION = 10.0
# Median roughness, under which a thing is even, smooth, or still too smooth for most tissue.
EVEN, SMOOTH, DOUBTFUL, ROUGH = 0.015, 0.04, 0.06, 0.085
PALEST_INK = 0.06


class Ink(NamedTuple):
    """Pen that is left out, and what may be pen but is kept."""

    certain: Mask
    doubtful: Mask


@dataclass(frozen=True)
class _Blot:
    """One connected candidate. `mask` lies at `place` in the overview."""

    place: tuple[slice, slice]
    mask: Mask
    light: Absorbance

    def roughness(self) -> float:
        """Of its inside, since any edge is rough. NaN if it is too thin to have one."""
        inside = shrunk(np.pad(self.mask, 1), 2)[1:-1, 1:-1]
        return _median(self.light.roughness[self.place][inside])

    def is_stroke(self) -> bool:
        if math.hypot(*self.mask.shape) < self.light.pixels(SHORTEST_STROKE_UM):
            return False
        half_width = cv2.distanceTransform(
            np.pad(self.mask, 1).view(np.uint8), cv2.DIST_L2, 5
        ).max()
        return bool(self.mask.sum() > LEAST_ELONGATION * half_width**2)

    def share(self, of: Mask) -> float:
        return float(of[self.place][self.mask].mean())


def find_ink(light: Absorbance) -> Ink:
    red, doubtful = _red(light)
    ink = _green_or_blue(light) | _black(light) | red
    ink = grown(ink | _smooth_strokes(light, ink), light.pixels(20))
    return Ink(ink, doubtful & ~ink)


def _green_or_blue(light: Absorbance) -> Mask:
    """On H&E these are ink. Where much of the blue is rough, as in a trichrome, it is a stain."""
    cold = _solid(light.is_cold, light)
    is_much = cold.sum() > 0.05 * np.sum(light.density > 0.15)
    is_stain = is_much and _median(light.roughness[shrunk(cold, 2)]) > DOUBTFUL
    ink = np.zeros_like(cold)
    for blot in _blots(cold, light):
        is_tissue = blot.roughness() > ROUGH and not blot.is_stroke()
        if blot.roughness() < SMOOTH if is_stain else not is_tissue:
            ink[blot.place] |= blot.mask
    return ink


def _black(light: Absorbance) -> Mask:
    """Dark, and greyer than the slide's own tissue.

    Dense nuclei are as dark, but they lower the share of blue light absorbed, and ink raises it.
    """
    red_share, blue_share = (
        channel / np.maximum(light.green, 0.1) for channel in (light.red, light.blue)
    )
    dark = (light.red > 0.6) & (blue_share < 1.2)
    ink = _solid(dark & (red_share > 0.85) & (blue_share > 0.85), light)
    stained = light.stain > 0.1
    if not stained.any():
        return ink
    dark &= light.red > 1.7 * _median(light.red[stained])
    more_red, more_blue = (np.subtract(s, _median(s[stained]), s) for s in (red_share, blue_share))
    core = _solid(dark & (more_red > 0.15) & (more_blue > 0.07), light)
    for blot in _blots(_spread(core, dark & (more_red > 0.08) & (more_blue > 0.02), light), light):
        if blot.is_stroke() and blot.roughness() < DOUBTFUL:
            ink[blot.place] |= blot.mask
    return ink


def _red(light: Absorbance) -> tuple[Mask, Mask]:
    """Red pen, and strokes that may be. Blood and eosin have its very colour, but are rougher."""
    reddish = (light.green > 0.3) & (light.red < 0.33 * light.green)
    reddish &= light.blue > 0.55 * light.green
    pure = reddish & (light.green > 0.7) & (light.red < 0.2 * light.green)
    core = _solid(pure & (light.roughness < SMOOTH), light)
    ink, doubtful = np.zeros_like(core), np.zeros_like(core)
    for blot in _blots(_spread(core, reddish, light), light):
        if blot.is_stroke() and (roughness := blot.roughness()) < DOUBTFUL:
            (ink if roughness < SMOOTH else doubtful)[blot.place] |= blot.mask
    return ink, doubtful


def _smooth_strokes(light: Absorbance, known: Mask) -> Mask:
    """Pens of any other colour, where they lie on glass or hide what is under them."""
    shows = (light.density > PALEST_INK) & ~light.is_glass
    # A pale stroke is rough by the noise of its few grey levels alone.
    is_smooth = averaged(light.roughness) < np.maximum(
        0.03, 0.004 / np.maximum(light.density, 0.05)
    )
    cores = _solid(shows & is_smooth & (light.chroma > 0.15 * light.density) & ~known, light)
    ink = np.zeros_like(cores)
    if not cores.any():
        return ink
    tissue = _median(light.roughness[shrunk(shows & ~cores & ~known, 4)])
    beside_glass = grown(light.density < PALEST_INK / 2, 6)
    for blot in _blots(closed(cores, 2), light):
        roughness, is_foreign = blot.roughness(), blot.share(light.is_cold | light.is_warm) > 0.5
        rim = _Blot(blot.place, blot.mask & ~shrunk(np.pad(blot.mask, 1), 1)[1:-1, 1:-1], light)
        # With no rough tissue to set it against, a smooth pink stroke may be a blurred core.
        stands_out = roughness < tissue / 2.5 and (
            roughness < EVEN or rim.share(beside_glass) > 0.6
        )
        if (is_foreign and roughness < 2 * EVEN and blot.mask.sum() * light.mpp**2 > 1e5) or (
            stands_out and blot.is_stroke()
        ):
            ink[blot.place] |= blot.mask
    return ink | (grown(ink, 4) & shows)


def _blots(mask: Mask, light: Absorbance) -> Iterator[_Blot]:
    labels, _, boxes = components(mask)
    for number, (x, y, width, height) in enumerate(boxes.tolist(), 1):
        place = np.s_[y : y + height, x : x + width]
        yield _Blot(place, labels[place] == number, light)


def _solid(mask: Mask, light: Absorbance) -> Mask:
    return opened(mask, light.pixels(THINNEST_STROKE_UM / 2))


def _spread(core: Mask, allowed: Mask, light: Absorbance) -> Mask:
    """Grow a stroke's core into its paler edges."""
    if not core.any():
        return core
    near = cv2.distanceTransform((~core).view(np.uint8), cv2.DIST_L2, 3) <= light.pixels(
        STROKE_EDGE_UM
    )
    labels = components((allowed & near) | core)[0]
    return np.isin(labels, np.unique(labels[core]))


def _median(values: np.ndarray) -> float:
    return float(np.median(values[:: max(1, len(values) // 20_000)])) if len(values) else math.nan
