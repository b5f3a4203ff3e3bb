"""A slide's focus and stain, measured on a sample of its patches."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.tiling.glass import blurred
from patchlight.tiling.grid import Grid
from patchlight.tiling.reader import Colour, Pixels
from patchlight.tiling.slide import Slide

SAMPLED_PATCHES = 48
SAMPLE_PX = 128
SAMPLE_MPP = 0.5
# Sharpness is the ratio of fine to coarse detail, which does not depend on contrast. It is 6 to 24
# in real tiles of any tissue, including fat and stroma. A Gaussian blur of 1 µm gives about 3.
LEAST_SHARPNESS = 4.0
# A square with less coarse detail than this is empty, and its focus is not judged.
LEAST_DETAIL = 0.2
STAINED_DENSITY = 0.15


@dataclass(frozen=True)
class Sample:
    """Small squares from the centres of randomly chosen patches.

    Attributes:
        glass: The colour of the slide's glass.
        lost: How many more squares were chosen, but lie on tiles that cannot be decoded.
    """

    squares: Pixels
    glass: Colour
    lost: int = 0

    @classmethod
    def of(cls, slide: Slide, grid: Grid, glass: Colour) -> "Sample":
        mpp = max(SAMPLE_MPP, slide.mpp)
        rows = np.sort(np.random.default_rng(0).permutation(len(grid))[:SAMPLED_PATCHES])
        side_px = round(SAMPLE_PX * mpp / slide.mpp)
        corners = grid.coords[rows] + max(0, grid.footprint_px - side_px) // 2
        squares = replace(grid, coords=corners, footprint_px=side_px, size_px=SAMPLE_PX, mpp=mpp)
        nothing = np.empty((0, SAMPLE_PX, SAMPLE_PX, 3), np.uint8)
        pixels = np.concatenate([nothing, *slide.patches(squares, damaged=[])])
        return cls(pixels, glass, len(rows) - len(pixels))

    def blurred_share(self) -> float | None:
        """The share of the non-empty squares that are out of focus."""
        is_blurred = []
        for square in self.squares:
            green = square[..., 1]
            coarse = _detail(green, sigma=2.5)
            if coarse > LEAST_DETAIL:
                is_blurred.append(_detail(green, sigma=1.0) < LEAST_SHARPNESS * coarse)
        return round(float(np.mean(is_blurred)), 3) if is_blurred else None

    def densities(self) -> NDArray[np.float32]:
        """(N, 3) optical densities of the stained pixels."""
        pixels = self.squares[:, ::4, ::4].reshape(-1, 3).astype(np.float32)
        densities = np.log(np.array(self.glass, np.float32) / np.maximum(pixels, 1))
        return densities[densities.mean(axis=1) > STAINED_DENSITY]

    def densities_by_square(self) -> list[NDArray[np.float32]]:
        return [replace(self, squares=square[None]).densities() for square in self.squares]

    def stain(self) -> tuple[float | None, float | None]:
        """How dark the stain is, and its hue, from 0.1 for eosin to 0.9 for haematoxylin."""
        densities = self.densities()
        if not len(densities):
            return None, None
        median = np.median(densities, axis=0)
        red, green, _ = median
        hue = red / max(green, 0.01)
        return round(float(median.mean()), 3), round(float(hue), 3)


def _detail(plane: NDArray, sigma: float) -> float:
    """The mean square of the Laplacian of a Gaussian, away from the border."""
    laplacian = cv2.Laplacian(blurred(plane.astype(np.float32), sigma), -1)
    return float(np.mean(laplacian[4:-4, 4:-4] ** 2))
