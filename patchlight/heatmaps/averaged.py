"""The one map that gives a slide's colours, outlines and areas, also if its patches overlap."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
import scipy.spatial
from numpy.typing import NDArray

from patchlight.heatmaps.raster import rasterise
from patchlight.tiling.overview import Window

# A patch's side is cut into at most this many cells.
MOST_CUTS = 4
# Patches that share less of their side than this differ from a plain grid only by rounding.
LEAST_OVERLAP = 0.02
# The stride is measured around at most this many patches.
_SAMPLED_PATCHES = 1000


@dataclass(frozen=True)
class Cells:
    """Squares that cover a slide's patches and do not overlap. Without overlap, the patches.

    Attributes:
        patch_coords: The patches' top-left corners.
        cuts: The number of cells along a patch's side.
    """

    patch_coords: NDArray[np.int64]
    footprint_px: int
    cuts: int = 1

    @classmethod
    def of(cls, coords: NDArray[np.int64], footprint_px: int) -> "Cells":
        stride = _stride_px(coords) / footprint_px
        if stride > 1 - LEAST_OVERLAP:
            return cls(coords, footprint_px)
        # The cells' edges are those of the patches, if so few cuts allow that.
        cuts = Fraction(stride).limit_denominator(MOST_CUTS).denominator
        return cls(coords, footprint_px, cuts if cuts > 1 else MOST_CUTS)

    @property
    def side_px(self) -> float:
        return self.footprint_px / self.cuts

    @cached_property
    def coords(self) -> NDArray:
        """The cells' top-left corners, in level-0 pixels."""
        if self.cuts == 1:
            return self.patch_coords
        columns_and_rows = np.argwhere(self._is_covered)[:, ::-1]
        return columns_and_rows * self.side_px + self._window.origin_px

    @property
    def size(self) -> float:
        """The scored area, in patches that would not overlap."""
        return len(self.coords) / self.cuts**2

    def averaged(self, values: NDArray) -> NDArray:
        """For each cell, the mean value of the patches over it."""
        if self.cuts == 1:
            return values
        return self._rasterised(values)[self._is_covered]

    def patches_of(self, cells: NDArray) -> NDArray[np.int64]:
        """The indices of the patches whose centres are nearest to these cells, each once."""
        if self.cuts == 1:
            return cells
        # A patch's centre can be the corner of four cells. Leaning to one side settles the tie.
        inner_points = self.coords[cells] + 0.4 * self.side_px
        return np.unique(self._centres.query(inner_points)[1])

    def within(self, window: Window) -> NDArray[np.int64]:
        """The indices of the cells that touch the window. Only the window's rows are searched."""
        order, tops = self._from_the_top
        _, top = window.origin_px
        _, height = window.size_px
        bottom = top + height * window.downsample
        first, last = tops.searchsorted([top - self.side_px, bottom + self.side_px])
        in_rows = order[first:last]
        return in_rows[window.touches(self.coords[in_rows], self.side_px)]

    @cached_property
    def _from_the_top(self) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """The cells' indices in the order of their y, and that y."""
        order = np.argsort(self.coords[:, 1], kind="stable")
        return order, self.coords[order, 1].astype(np.float64)

    @cached_property
    def _centres(self) -> scipy.spatial.KDTree:
        return scipy.spatial.KDTree(self.patch_coords + self.footprint_px / 2)

    @cached_property
    def _window(self) -> Window:
        """A window with one pixel for each cell."""
        left, top = self.patch_coords.min(axis=0).tolist()
        extent_px = np.ptp(self.patch_coords, axis=0) + self.footprint_px
        width, height = np.ceil(extent_px / self.side_px).astype(int).tolist()
        return Window((left, top), self.side_px, (width, height))

    @cached_property
    def _is_covered(self) -> NDArray[np.bool_]:
        return ~np.isnan(self._rasterised(np.ones(len(self.patch_coords))))

    def _rasterised(self, values: NDArray) -> NDArray:
        return rasterise(values, self.patch_coords, self.footprint_px, self._window)


def _stride_px(coords: NDArray) -> float:
    """The usual distance to the next patch. Another tool may lay a grid on each piece of tissue."""
    if len(coords) < 2:
        return np.inf
    sample = coords[:: len(coords) // _SAMPLED_PATCHES + 1]
    tree = scipy.spatial.KDTree(coords, balanced_tree=False)
    distances, _ = tree.query(sample, k=2, p=np.inf)
    return float(np.median(distances[:, 1]))
