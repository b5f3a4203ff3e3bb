"""The tissue under a slide's patches, to which paint and lesions are clipped."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray
from skimage.morphology import remove_small_holes

from patchlight.heatmaps.backdrop import resampled
from patchlight.heatmaps.paint import unshared
from patchlight.tiling.absorbance import Absorbance
from patchlight.tiling.contours import area_of
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.planes import Mask
from patchlight.tiling.reader import Pixels
from patchlight.tiling.tissue import FAT_CELL_UM, LEAST_GRAIN, find_tissue

# Another tool, or `--min-tissue 0`, may have kept a patch in which we find no tissue. Such a patch
# is painted whole, so that a fault of the mask can never hide a score.
LEAST_SHARE = 0.1
# In optical density: about ten grey levels below the glass.
LEAST_ABSORBANCE = 0.04
# In a coarser overview, fat is as pale as glass and shows only by its grain.
FAT_WALL_UM = 4.0


@dataclass(frozen=True)
class ScoredTissue:
    """The tissue of a scored slide, as masks that lie pixel for pixel on its overview.

    Paint and outlines keep to `mask`. `counted`, where it is given, is the part of it that is
    neither glass nor ink, and only that has an area.
    """

    mask: Mask
    overview: Overview
    counted: Mask | None = None

    @classmethod
    def find(cls, overview: Overview, coords: NDArray, footprint_px: int) -> "ScoredTissue":
        if overview.slide_mpp is None or overview.is_blank:
            return cls(np.ones(overview.pixels.shape[:2], bool), overview)
        found = find_tissue(overview)
        is_bare = cls(found.tissue, overview).shares(coords, footprint_px) < LEAST_SHARE
        bare = np.zeros_like(found.tissue)
        for left, top, right, bottom in overview.boxes(coords[is_bare], footprint_px).tolist():
            bare[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        counted = _without_glass(found.tissue | bare, overview) & ~found.ink
        return cls(counted | bare, overview, counted if bare.any() else None)

    def areas(self, coords: NDArray, footprint_px: int) -> NDArray[np.float64]:
        """Each patch's tissue in square level-0 pixels. Patches share what they have in common."""
        counted = self if self.counted is None else ScoredTissue(self.counted, self.overview)
        gaps = (np.diff(np.unique(axis)).min(initial=footprint_px) for axis in coords.T)
        alone = unshared(coords, footprint_px) if min(gaps) < footprint_px - 1 else 1
        return footprint_px**2 * alone * counted.shares(coords, footprint_px)

    def shares(self, coords: NDArray, footprint_px: int) -> NDArray[np.float64]:
        """How much of each patch is tissue, from 0 to 1."""
        grid = Grid(coords, footprint_px, footprint_px, self.overview.mpp)
        return tissue_share(grid, self.mask, self.overview)

    def within(self, window: Window) -> Mask:
        return resampled(self._grey, self.overview, window) > 127

    def clip(self, shape: shapely.Geometry) -> shapely.Geometry:
        """The part of an area, in level-0 pixels, that is tissue."""
        x0, y0, x1, y1 = shape.bounds
        ((left, top, right, bottom),) = self.overview.boxes([x0, y0], max(x1 - x0, y1 - y0) + 1)
        left, top = max(left - 1, 0), max(top - 1, 0)
        if (near := self.mask[top : bottom + 1, left : right + 1]).all():
            return shape
        origin, step = self.overview.origin_px, self.overview.downsample
        tissue = shapely.transform(
            area_of(near), lambda xy: (xy + np.array([left, top])) * step + origin
        )
        # A buffer of 0 drops the lines and points that are left where the two only touch.
        clipped = shape.intersection(tissue).buffer(0)
        return shape if clipped.is_empty else clipped

    @cached_property
    def _grey(self) -> Pixels:
        return self.mask * np.uint8(255)


def _without_glass(mask: Mask, overview: Overview) -> Mask:
    """The mask for tiling is generous: it takes in a rim of glass, and bridges tears and bays."""
    light = Absorbance.of(overview.pixels, overview.mpp)
    shows = light.green > LEAST_ABSORBANCE
    if overview.mpp > FAT_WALL_UM:
        shows |= light.grain > LEAST_GRAIN
    return remove_small_holes(mask & shows, max_size=light.pixels(FAT_CELL_UM) ** 2) & mask
