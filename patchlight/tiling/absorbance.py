"""An overview as optical density, the form in which stains and inks add up."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from patchlight.tiling.glass import Glass
from patchlight.tiling.planes import Mask, Plane, averaged, grain
from patchlight.tiling.reader import Colour, Pixels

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
