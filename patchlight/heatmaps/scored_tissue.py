"""The tissue under a slide's patches, to which paint and lesions are clipped."""

from dataclasses import dataclass
from functools import cached_property

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray
from skimage.morphology import remove_small_holes

from patchlight.heatmaps.backdrop import resampled
from patchlight.tiling.absorbance import Absorbance
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.planes import Mask
from patchlight.tiling.reader import Pixels
from patchlight.tiling.tissue import FAT_CELL_UM, LEAST_GRAIN, find_tissue

# Another tool, or `--min-tissue 0`, may have kept a patch in which we find no tissue. Such a patch
# counts whole, so that a fault of the mask can never hide a score.
LEAST_SHARE = 0.1
# In optical density: about ten grey levels below the glass.
LEAST_ABSORBANCE = 0.04
# In a coarser overview, fat is as pale as glass and shows only by its grain.
FAT_WALL_UM = 4.0


@dataclass(frozen=True)
class ScoredTissue:
    """The tissue of a scored slide, as a mask that lies pixel for pixel on its overview."""

    mask: Mask
    overview: Overview

    @classmethod
    def find(cls, overview: Overview, coords: NDArray, footprint_px: int) -> "ScoredTissue":
        is_grey = np.array_equal(overview.pixels[..., 0], overview.pixels[..., 1])
        if overview.slide_mpp is None or is_grey:  # As is the stand-in for a slide not at hand.
            return cls(np.ones(overview.pixels.shape[:2], bool), overview)
        # What the detector takes for ink may be tissue, and its patches have been scored.
        tissue = find_tissue(overview, keep_ink=True).tissue
        is_bare = cls(tissue, overview).shares(coords, footprint_px) < LEAST_SHARE
        mask = _without_glass(tissue, overview)
        for left, top, right, bottom in overview.boxes(coords[is_bare], footprint_px).tolist():
            mask[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        return cls(mask, overview)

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
        near = np.pad(self.mask[top : bottom + 1, left : right + 1], 1)
        contours = contourpy.contour_generator(z=near, fill_type="ChunkCombinedOffsetOffset")
        (points,), (rings,), (polygons,) = contours.filled(0.5, np.inf)  # type: ignore[misc]
        if points is None:
            return shape
        # Contours count from the centre of the padding's first pixel.
        points = (points + np.array([left, top]) - 0.5) * self.overview.downsample
        tissue = shapely.from_ragged_array(
            shapely.GeometryType.POLYGON, points + self.overview.origin_px, (rings, polygons)
        )
        # A buffer of 0 drops the lines and points that are left where the two only touch.
        clipped = shape.intersection(shapely.multipolygons(tissue)).buffer(0)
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
