"""Estimating a slide's bare glass, and converting its overview to optical density against it.

The tissue and ink detectors in `tissue.py` work on this density, with the image operations here.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.tiling.reader import Colour, Pixels

Mask = NDArray[np.bool_]
Plane = NDArray[np.float32]

# Colours, and differences between them, are in grey levels.
USUAL_GLASS = 245.0
DARKEST_GLASS = 150
MOST_TINT = 45
# Glass has no texture, and its brightness changes slowly, whereas a pale section has an edge.
MOST_GRAIN = 1.2
STEEPEST_PER_MM = 100.0
# How far another stretch of glass may differ from the largest.
SAME_GLASS = 6.0
# Glass must cover this share of the overview for its colour to be measured.
LEAST_SHARE = 0.03
# The glass's colour is estimated in this many cells along the overview's long side.
FIELD_CELLS = 24

# Grey levels added before the logarithm, so that noise near black is not blown up.
_STRAY_LIGHT = 8


def blurred(plane: Any, sigma: float) -> Any:
    return cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)


def averaged(plane: Any, side: int = 3) -> Any:
    return cv2.blur(plane, (side, side), borderType=cv2.BORDER_REFLECT)


def grain(plane: Plane) -> Plane:
    """Fine texture, which tissue has and glass, glue and pen strokes lack."""
    return averaged(np.abs(plane - averaged(plane)))


def opened(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_OPEN, radius)


def closed(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_CLOSE, radius)


def grown(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_DILATE, radius)


def shrunk(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_ERODE, radius)


class Components(NamedTuple):
    """A mask's connected components.

    Attributes:
        labels: Each pixel's component, counted from 1. The background is 0.
        sizes: Each component's area in pixels.
        boxes: Each component's x, y, width and height.
    """

    labels: NDArray
    sizes: NDArray
    boxes: NDArray

    def select(self, chosen: Mask) -> Mask:
        """The pixels of the components for which `chosen` is true."""
        return np.append(False, chosen)[self.labels]


def components(mask: Mask) -> Components:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return Components(labels, sizes=stats[1:, cv2.CC_STAT_AREA], boxes=stats[1:, :4])


def _morphed(mask: Mask, operation: int, radius: int) -> Mask:
    disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc.view(np.uint8)) > 0


@dataclass(frozen=True)
class Glass:
    """A slide's background.

    Attributes:
        colour: (3, height, width): the colour that each pixel would have with no tissue on it.
        is_bare: The pixels that show only glass, or the white fill of unscanned areas.
    """

    colour: Plane
    is_bare: Mask

    @classmethod
    def of(cls, planes: Plane, mpp: float) -> "Glass":
        is_even = _is_even(planes, mpp)
        # Scanners fill unscanned areas with pure white, so any other glass is the better reference.
        is_white = is_even & (planes.min(axis=0) >= 253)
        is_bare = _surrounding(planes, is_even & ~is_white, is_white)
        reference = is_bare if is_bare.mean() > LEAST_SHARE else is_white
        if reference.mean() <= LEAST_SHARE:
            return cls(np.full((3, 1, 1), USUAL_GLASS, np.float32), is_white)
        return cls(_colour_field(planes, reference), reference | is_white)


def _is_even(planes: Plane, mpp: float) -> Mask:
    """The pixels that are light, nearly grey, flat and without texture, as glass is."""
    darkest = planes.min(axis=0)
    lightest = planes.max(axis=0)
    is_light = (darkest > DARKEST_GLASS) & (lightest - darkest < MOST_TINT)
    green = planes[1]
    smooth = blurred(green, max(1.0, 20 / mpp))
    slope_x = cv2.Sobel(smooth, -1, 1, 0, scale=1 / 8)
    slope_y = cv2.Sobel(smooth, -1, 0, 1, scale=1 / 8)
    is_flat = cv2.magnitude(slope_x, slope_y) < np.clip(STEEPEST_PER_MM * mpp / 1000, 0.5, 1.0)
    return opened(is_light & is_flat & (grain(green) < MOST_GRAIN), 1)


def _surrounding(planes: Plane, is_even: Mask, is_white: Mask) -> Mask:
    """The largest even stretch that surrounds the tissue, and all other stretches of its colour."""
    stretches = components(is_even)
    sizes = stretches.sizes
    if not len(sizes):
        return is_even
    sums = [np.bincount(stretches.labels.ravel(), plane.ravel())[1:] for plane in planes]
    colours = np.stack(sums, 1) / sizes[:, None]

    height, width = is_even.shape
    corners = stretches.boxes[:, :2]
    extents = stretches.boxes[:, 2:]
    reaches_edge = ((corners == 0) | (corners + extents == (width, height))).any(axis=1)
    # A scanned area inside a white fill reaches no edge, but it has the section as a hole.
    has_white_fill = is_white.mean() > LEAST_SHARE
    has_hole = sizes < 0.99 * extents.prod(axis=1)
    is_light = colours.min(axis=1) > 195
    is_candidate = reaches_edge | (has_white_fill & has_hole & is_light)
    if not is_candidate.any():
        return np.zeros_like(is_even)
    largest = np.where(is_candidate, sizes, 0).argmax()
    return stretches.select(np.abs(colours - colours[largest]).max(axis=1) < SAME_GLASS)


def _colour_field(planes: Plane, is_glass: Mask) -> Plane:
    """The glass's colour at every pixel. Under a section, it is that of the nearest glass."""
    height, width = is_glass.shape
    cell = max(8, max(height, width) / FIELD_CELLS)
    size = (max(1, round(width / cell)), max(1, round(height / cell)))

    def coarse(plane: NDArray) -> Plane:
        small = cv2.resize(plane.astype(np.float32, copy=False), size, interpolation=cv2.INTER_AREA)
        # The wider terms have little weight, and so matter only in cells that are far from glass.
        return blurred(small, 0.6) + 1e-2 * blurred(small, 2) + 1e-4 * small.mean()

    weight = coarse(is_glass)
    return np.stack(
        [cv2.resize(coarse(plane * is_glass) / weight, (width, height)) for plane in planes]
    )


@dataclass(frozen=True)
class Absorbance:
    """The optical density of each colour against the slide's own glass, at `mpp`.

    Attributes:
        is_glass: The pixels that show bare glass.
        glass: The median colour of the glass.
    """

    red: Plane
    green: Plane
    blue: Plane
    is_glass: Mask
    glass: Colour
    mpp: float

    @classmethod
    def of(cls, pixels: Pixels, mpp: float) -> "Absorbance":
        planes = np.moveaxis(pixels, 2, 0).astype(np.float32, order="C")
        glass = Glass.of(planes, mpp)
        # The density is log(glass / pixel), computed in place to save memory.
        planes += _STRAY_LIGHT
        np.divide(glass.colour + _STRAY_LIGHT, planes, out=planes)
        np.log(planes, out=planes)
        # A white fill is lighter than tinted glass, which must not count as the opposite colour.
        red, green, blue = planes.clip(-0.02, None, out=planes)
        median_glass = np.median(glass.colour[:, ::16, ::16], axis=(1, 2))
        r, g, b = median_glass.round().astype(int).tolist()
        return cls(red, green, blue, glass.is_bare, (r, g, b), mpp)

    @cached_property
    def stain(self) -> Plane:
        """Green above red and blue. Haematoxylin and eosin both raise it; grey leaves it at 0."""
        return self.green - (self.red + self.blue) / 2

    @cached_property
    def density(self) -> Plane:
        return np.divide(self.red + self.green + self.blue, 3, dtype=np.float32)

    @property
    def chroma(self) -> Plane:
        """How much more of one colour is absorbed than of another. Grey leaves it at 0."""
        most = np.maximum(np.maximum(self.red, self.green), self.blue)
        return most - np.minimum(np.minimum(self.red, self.green), self.blue)

    @property
    def grain(self) -> Plane:
        return grain(self.green)

    @cached_property
    def roughness(self) -> Plane:
        """Grain over density. A section's median is 0.05 to 0.3, and a pen stroke's 0 to 0.04."""
        return grain(self.density) / np.maximum(averaged(self.density), 0.05)

    @cached_property
    def is_cold(self) -> Mask:
        """Blue or green: more red than green is absorbed, which neither H nor E does."""
        return self.red > 1.15 * self.green + 0.08

    @cached_property
    def is_warm(self) -> Mask:
        """Yellow, orange or brown: more blue than green is absorbed."""
        return self.blue > 1.15 * self.green + 0.05

    def pixels(self, length_um: float) -> int:
        """A length in whole pixels, at least one."""
        return max(1, round(length_um / self.mpp))
