"""A slide's glass, and its overview as optical density, in which stains and ink are told apart."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.tiling.reader import Colour, Pixels

Mask = NDArray[np.bool_]
Plane = NDArray[np.float32]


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


def components(mask: Mask) -> tuple[NDArray, NDArray, NDArray]:
    """Each pixel's component, counted from 1; their sizes; and their x, y, width and height."""
    _, labels, facts, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return labels, facts[1:, 4], facts[1:, :4]


def _morphed(mask: Mask, operation: int, radius: int) -> Mask:
    disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc.view(np.uint8)) > 0


USUAL_GLASS = 245.0
DARKEST_GLASS, MOST_TINT = 150, 45
# In grey levels. Glass has no grain, and its light changes slowly: a pale section has an edge.
MOST_GRAIN, STEEPEST_PER_MM = 1.2, 100.0
LEAST_SHARE = 0.03
# How far another stretch of glass may differ from the largest, in grey levels.
SAME_GLASS = 6.0
FIELD_CELLS = 24


@dataclass(frozen=True)
class Glass:
    """`colour` is (3, height, width): the light that would come through if nothing were there."""

    colour: Plane
    is_bare: Mask

    @classmethod
    def of(cls, planes: Plane, mpp: float) -> "Glass":
        is_even = _is_even(planes, mpp)
        # Pure white is what fills unscanned areas, so any other glass is the better witness.
        is_white = is_even & (planes.min(axis=0) >= 253)
        is_bare = _surrounding(planes, is_even & ~is_white, is_white)
        witness = is_bare if is_bare.mean() > LEAST_SHARE else is_white
        if witness.mean() <= LEAST_SHARE:
            return cls(np.full((3, 1, 1), USUAL_GLASS, np.float32), is_white)
        return cls(_field(planes, witness), witness | is_white)


def _is_even(planes: Plane, mpp: float) -> Mask:
    darkest, lightest, green = planes.min(axis=0), planes.max(axis=0), planes[1]
    smooth = blurred(green, max(1.0, 20 / mpp))
    slope = cv2.magnitude(*(cv2.Sobel(smooth, -1, *axis, scale=1 / 8) for axis in ((1, 0), (0, 1))))
    is_light = (darkest > DARKEST_GLASS) & (lightest - darkest < MOST_TINT)
    is_level = slope < np.clip(STEEPEST_PER_MM * mpp / 1000, 0.5, 1.0)
    return opened(is_light & is_level & (grain(green) < MOST_GRAIN), 1)


def _surrounding(planes: Plane, is_even: Mask, is_white: Mask) -> Mask:
    """The largest even stretch that lies around things, and all others of its colour."""
    labels, sizes, boxes = components(is_even)
    if not len(sizes):
        return is_even
    height, width = is_even.shape
    reaches = (boxes[:, :2] == 0).any(axis=1) | (
        boxes[:, :2] + boxes[:, 2:] == (width, height)
    ).any(axis=1)
    # A scanned area inside a white fill reaches no edge, but it has the section as a hole.
    encloses = (sizes < 0.99 * boxes[:, 2:].prod(axis=1)) & (is_white.mean() > LEAST_SHARE)
    sums = [np.bincount(labels.ravel(), plane.ravel())[1:] for plane in planes]
    means = np.stack(sums, 1) / sizes[:, None]
    merit = sizes * (reaches | (encloses & (means.min(axis=1) > 195)))
    if not merit.any():
        return np.zeros_like(is_even)
    is_alike = np.abs(means - means[merit.argmax()]).max(axis=1) < SAME_GLASS
    return np.append(False, is_alike)[labels]


def _field(planes: Plane, witness: Mask) -> Plane:
    """The witnesses' colour, cell by cell. Under a section it is that of the nearest glass."""
    height, width = witness.shape
    cell = max(8, max(height, width) / FIELD_CELLS)
    size = (max(1, round(width / cell)), max(1, round(height / cell)))

    def coarse(plane: NDArray) -> Plane:
        small = cv2.resize(plane.astype(np.float32, copy=False), size, interpolation=cv2.INTER_AREA)
        return blurred(small, 0.6) + 1e-2 * blurred(small, 2) + 1e-4 * small.mean()

    weight = coarse(witness)
    return np.stack(
        [cv2.resize(coarse(plane * witness) / weight, (width, height)) for plane in planes]
    )


# Grey levels added before the logarithm, so that noise near black is not blown up.
_STRAY_LIGHT = 8


@dataclass(frozen=True)
class Absorbance:
    """How much of each colour is absorbed, against the slide's own glass, at `mpp`."""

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
        planes += _STRAY_LIGHT
        np.log(np.divide(glass.colour + _STRAY_LIGHT, planes, planes), planes)
        # A white fill is lighter than tinted glass, which must not count as the opposite colour.
        red, green, blue = planes.clip(-0.02, None, planes)
        r, g, b = np.median(glass.colour[:, ::16, ::16], axis=(1, 2)).round().astype(int).tolist()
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
