"""An overview as optical density, the form in which stains and inks add up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from patchlight.tiling.reader import Pixels

Mask = NDArray[np.bool_]
Plane = NDArray[np.float32]

# Grey levels added before the logarithm, so that noise near black is not blown up.
_STRAY_LIGHT = 8


@dataclass(frozen=True)
class Absorbance:
    """How much of each colour is absorbed, against the slide's own glass, at `mpp`."""

    red: Plane
    green: Plane
    blue: Plane
    mpp: float

    @classmethod
    def of(cls, pixels: Pixels, mpp: float) -> "Absorbance":
        planes = np.moveaxis(pixels, 2, 0).astype(np.float32, order="C")
        glass = _glass_colour(planes)[:, None, None]
        red, green, blue = np.log((glass + _STRAY_LIGHT) / (planes + _STRAY_LIGHT))
        return cls(red, green, blue, mpp)

    @cached_property
    def stain(self) -> Plane:
        """Green above red and blue. Haematoxylin and eosin both raise it; grey leaves it at 0."""
        return self.green - (self.red + self.blue) / 2

    @cached_property
    def grain(self) -> Plane:
        """Fine texture, which tissue has and glass, glue and pen strokes lack."""
        return _grain(self.green)

    def pixels(self, length_um: float) -> int:
        """A length in whole pixels, at least one."""
        return max(1, round(length_um / self.mpp))


def _grain(plane: Plane) -> Plane:
    return ndimage.uniform_filter(np.abs(plane - ndimage.uniform_filter(plane, 3)), 3)


def _glass_colour(planes: Plane) -> Plane:
    darkest, lightest = planes.min(axis=0), planes.max(axis=0)
    glassy = (darkest > 180) & (lightest - darkest < 16) & (_grain(planes[1]) < 1)
    # Pure white is what fills unscanned areas, so any other glass is the better witness.
    for candidates in (glassy & (darkest < 253), glassy):
        if candidates.mean() > 0.03:
            return np.median(planes[:, candidates], axis=1)
    return np.full(3, 245, np.float32)
