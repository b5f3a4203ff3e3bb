"""The tissue under a slide's heatmap: where colours may lie, and what no patch has scored."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from isal import isal_zlib
from numpy.typing import NDArray

from patchlight.heatmaps.raster import mask_within, rasterise, unshared_fractions
from patchlight.tiling.annotations import area_of
from patchlight.tiling.glass import Absorbance, Mask, components, opened
from patchlight.tiling.grid import Grid, tissue_share
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.tissue import FAT_CELL_UM, LEAST_GRAIN, find_tissue

# Another tool, or `--min-tissue 0`, may have kept a patch in which we find less tissue than this.
# All of such a patch is coloured, so that a fault of the mask can never hide a score.
LEAST_SHARE = 0.1
# In optical density: about ten grey levels below the glass.
LEAST_ABSORBANCE = 0.04
# In an overview that is coarser than this, fat is as pale as glass and shows only by its grain.
FAT_WALL_UM = 4.0


@dataclass(frozen=True)
class ScoredTissue:
    """The tissue of a scored slide, as masks of the same shape as its overview.

    Attributes:
        mask: The area to which colours and outlines are clipped.
        counted: The part of `mask` that is neither glass nor ink, and so counts towards areas.
            None if all of `mask` counts.
        ink: What was taken for ink. None if that has not been looked for.
    """

    mask: Mask
    overview: Overview
    counted: Mask | None = None
    ink: Mask | None = None

    @classmethod
    def find(cls, overview: Overview, coords: NDArray, footprint_px: int) -> "ScoredTissue":
        if not _shows_tissue(overview):
            return cls(np.ones(overview.pixels.shape[:2], bool), overview)
        found = find_tissue(overview)
        is_empty = cls(found.tissue, overview).shares(coords, footprint_px) < LEAST_SHARE
        empty_patches = np.zeros_like(found.tissue)
        for left, top, right, bottom in overview.boxes(coords[is_empty], footprint_px).tolist():
            empty_patches[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1] = True
        counted = _without_glass(found.tissue | empty_patches, overview) & ~found.ink
        if not empty_patches.any():
            return cls(counted, overview, ink=found.ink)
        return cls(counted | empty_patches, overview, counted, found.ink)

    def pack(self) -> NDArray[np.uint8]:
        """The three masks as compressed bytes."""
        counted = self.mask if self.counted is None else self.counted
        ink = np.zeros_like(self.mask) if self.ink is None else self.ink
        bits = np.packbits([self.mask, counted, ink])
        return np.frombuffer(isal_zlib.compress(bits.tobytes()), np.uint8)

    @classmethod
    def unpack(cls, packed: NDArray[np.uint8], overview: Overview) -> "ScoredTissue | None":
        """The inverse of `pack`, or None if the bytes are damaged."""
        shape = (3, *overview.pixels.shape[:2])
        try:
            bits = np.frombuffer(isal_zlib.decompress(packed.tobytes()), np.uint8)
        except isal_zlib.error:  # type: ignore[misc]
            return None
        mask, counted, ink = np.unpackbits(bits, count=math.prod(shape)).reshape(shape).view(bool)
        return cls(
            mask,
            overview,
            counted=None if np.array_equal(counted, mask) else counted,
            ink=ink if _shows_tissue(overview) else None,
        )

    def areas(self, coords: NDArray, footprint_px: float) -> NDArray[np.float64]:
        """Each patch's tissue in square level-0 pixels. Overlaps are divided among the patches."""
        counted = self if self.counted is None else ScoredTissue(self.counted, self.overview)
        stride_px = min(np.diff(np.unique(axis)).min(initial=footprint_px) for axis in coords.T)
        may_overlap = stride_px < footprint_px - 1
        own_fractions = unshared_fractions(coords, footprint_px) if may_overlap else 1
        return footprint_px**2 * own_fractions * counted.shares(coords, footprint_px)

    def shares(self, coords: NDArray, footprint_px: float) -> NDArray[np.float64]:
        """How much of each patch is tissue, from 0 to 1."""
        grid = Grid(coords, round(footprint_px), 1, self.overview.mpp)
        return tissue_share(grid, self.mask, self.overview)

    def within(self, window: Window) -> Mask:
        """The mask, resampled to the window's pixels."""
        return mask_within(self.mask, self.overview, window)

    def unscored(self, coords: NDArray, footprint_px: int) -> Mask:
        """The tissue that lies under none of these patches, and the ink that hides tissue."""
        overview = self.overview
        if overview.is_blank:
            return np.zeros_like(self.mask)
        # Rounding can leave a pixel between neighbouring patches.
        is_bare = rasterise(
            np.ones(len(coords)), coords - 1, footprint_px + 2, Window.of(overview), np.isnan
        )
        ink = self.ink
        if ink is None and _shows_tissue(overview):
            ink = find_tissue(overview).ink
        left_out = self.mask & is_bare
        if ink is not None:
            left_out |= ink & ~self.mask
        # A rim that is thinner than this is the mask's own error.
        return opened(left_out, 1)

    def clip(self, shape: shapely.Geometry) -> shapely.Geometry:
        """The part of an area, in level-0 pixels, that is tissue. With no tissue, all of it."""
        x, y, width, height = self.overview.bounds
        on_slide = _overlap(shape, shapely.box(x, y, x + width, y + height))
        x0, y0, x1, y1 = on_slide.bounds
        side_px = max(x1 - x0, y1 - y0) + 1
        left, top, right, bottom = self.overview.boxes([x0, y0], side_px)[0]
        left = max(left - 1, 0)
        top = max(top - 1, 0)
        nearby = self.mask[top : bottom + 1, left : right + 1]
        if nearby.all():
            return on_slide

        def to_level_0(points: NDArray) -> NDArray:
            in_overview = points + np.array([left, top])
            return in_overview * self.overview.downsample + self.overview.origin_px

        return _overlap(on_slide, shapely.transform(area_of(nearby), to_level_0))


def _overlap(shape: shapely.Geometry, other: shapely.Geometry) -> shapely.Geometry:
    """The part of `shape` that lies in `other`, or all of it if no part does."""
    if other.contains(shape):
        return shape
    # A buffer of 0 drops the lines and points that are left where the two only touch.
    common = shape.intersection(other).buffer(0)
    return shape if common.is_empty else common


def _shows_tissue(overview: Overview) -> bool:
    """Whether tissue can be found in the overview, which takes its pixels and its scale."""
    return overview.slide_mpp is not None and not overview.is_blank


def _without_glass(mask: Mask, overview: Overview) -> Mask:
    """Tighten the mask for tiling, which takes in a rim of glass and bridges tears and bays."""
    absorbance = Absorbance.of(overview.pixels, overview.mpp)
    is_visible = absorbance.green > LEAST_ABSORBANCE
    if overview.mpp > FAT_WALL_UM:
        is_visible |= absorbance.grain > LEAST_GRAIN
    fat_cell_px = absorbance.pixels(FAT_CELL_UM)
    gaps = components(~(mask & is_visible))
    return mask & ~gaps.select(gaps.sizes > fat_cell_px**2)
