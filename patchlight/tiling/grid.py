"""The grid of patches on a slide, and the share of tissue in each patch."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.errors import ScaleError
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import Header, choose_sampling, grid_points

MOST_GRID_CELLS = 20_000_000


@dataclass(frozen=True)
class Grid:
    """Patches that cover `footprint_px` level-0 pixels each and are delivered at `size_px`.

    `coords` holds their top-left corners, (N, 2), as (x, y) in level-0 pixels, row by row.
    """

    coords: NDArray[np.int64]
    footprint_px: int
    size_px: int
    mpp: float

    def __len__(self) -> int:
        return len(self.coords)

    def select(self, chosen: NDArray) -> "Grid":
        """A grid of only these patches, given as indices or as a boolean mask."""
        return replace(self, coords=self.coords[chosen])


def lay_grid(header: Header, slide_mpp: float, mpp: float, size_px: int, overlap: float) -> Grid:
    """Cover the slide's bounds with patches of `size_px` pixels at `mpp`."""
    sampling = choose_sampling(header.levels, mpp / slide_mpp)
    side = max(1, int(sampling.from_level0(size_px * mpp / slide_mpp)))
    stride = max(1, round(side * (1 - overlap)))
    left, top, width, height = sampling.from_level0(header.bounds).tolist()
    xs = _starts(left, width, side, stride)
    ys = _starts(top, height, side, stride)
    if len(xs) * len(ys) > MOST_GRID_CELLS:
        raise ScaleError(
            f"At {slide_mpp:g} µm per pixel the slide holds {len(xs) * len(ys):,} patches; the "
            f"limit is {MOST_GRID_CELLS:,}. Check its scale, or raise --mpp or lower --overlap."
        )
    coords = sampling.to_level0(grid_points(xs, ys))
    return Grid(coords, int(sampling.to_level0(side)), size_px, mpp)


def tissue_share(grid: Grid, tissue: NDArray[np.bool_], overview: Overview) -> NDArray[np.float64]:
    """How much of each patch is tissue, from 0 to 1. What overhangs the slide is not tissue."""
    left, top, right, bottom = overview.boxes(grid.coords, grid.footprint_px).T
    sums = cv2.integral(np.ascontiguousarray(tissue).view(np.uint8))
    tissue_px = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    area_px = (right - left) * (bottom - top)
    # The boxes are clipped to the overview, so their shares are scaled to the whole patch.
    bounds = overview.bounds
    far_corner = np.array([bounds.x + bounds.width, bounds.y + bounds.height])
    on_slide = ((far_corner - grid.coords) / grid.footprint_px).clip(0, 1)
    return tissue_px / area_px * on_slide.prod(axis=1)


def on_tissue(grid: Grid, tissue: NDArray[np.bool_], overview: Overview, least: float) -> Grid:
    """The patches of which at least the share `least` is tissue."""
    return grid.select(tissue_share(grid, tissue, overview) >= least)


def _starts(origin: int, length: int, side: int, stride: int) -> NDArray[np.int64]:
    """Where patches start along one axis, up to the first patch that reaches the far edge."""
    steps = max(0, math.ceil((length - side) / stride))
    return origin + stride * np.arange(steps + 1)
