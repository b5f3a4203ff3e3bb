"""A slide's focus and stain, measured on a sample of its patches."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.tiling.glass import blurred
from patchlight.tiling.grid import Grid
from patchlight.tiling.reader import Colour, Pixels
from patchlight.tiling.slide import Slide

SAMPLED_PATCHES, SAMPLE_PX, SAMPLE_MPP = 48, 128, 0.5
# Fine detail over coarse. It is 6 to 24 in real tiles of any tissue, fat and stroma too, since it
# does not grow with their contrast. A Gaussian blur of 1 µm brings it to about 3.
LEAST_SHARPNESS = 4.0
LEAST_DETAIL = 0.2
STAINED_DENSITY = 0.15


@dataclass(frozen=True)
class Sample:
    """Small squares from all over a slide's patches, and the colour of its glass.

    `lost` more of them lay on tiles that cannot be decoded.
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
        """Of the squares that show anything, the share that are out of focus."""
        details = np.array([_detail(square[..., 1]) for square in self.squares]).reshape(-1, 2)
        fine, coarse = details[details[:, 1] > LEAST_DETAIL].T
        return round(float(np.mean(fine < LEAST_SHARPNESS * coarse)), 3) if len(fine) else None

    def densities(self) -> NDArray[np.float32]:
        """(N, 3) optical densities of the stained pixels."""
        pixels = self.squares[:, ::4, ::4].reshape(-1, 3).astype(np.float32)
        densities = np.log(np.array(self.glass, np.float32) / np.maximum(pixels, 1))
        return densities[densities.mean(axis=1) > STAINED_DENSITY]

    def densities_by_square(self) -> list[NDArray[np.float32]]:
        return [replace(self, squares=square[None]).densities() for square in self.squares]

    def stain(self) -> tuple[float | None, float | None]:
        """How dark the stain is, and its hue, from 0.1 for eosin to 0.9 for haematoxylin."""
        if not len(densities := self.densities()):
            return None, None
        red, green, _ = usual = np.median(densities, axis=0)
        return round(float(usual.mean()), 3), round(float(red / max(green, 0.01)), 3)


def _detail(plane: NDArray) -> list[float]:
    planes = (blurred(plane.astype(np.float32), sigma) for sigma in (1.0, 2.5))
    return [float(np.mean(cv2.Laplacian(plane, -1)[4:-4, 4:-4] ** 2)) for plane in planes]
