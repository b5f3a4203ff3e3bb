"""A slide's pixels for a shared copy: a pyramid of square cells, many of them to one JPEG file.

Level 0 is full resolution, and each further level halves it, down to the page's own overview. A
cell is the unit that is kept or left out, and a file of 8 by 8 cells keeps the files few.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from patchlight.concurrency import available_cpus, threaded_map
from patchlight.heatmaps.close_ups import strongest
from patchlight.heatmaps.html import jpeg_bytes
from patchlight.heatmaps.page import polygons_of
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide

CELL_PX, BLOCK_CELLS = 512, 8
QUALITY = 80
SAMPLED_CELLS = 8
# In a copy of limited size, the coarser levels of all tissue may take this share.
SURROUNDINGS_SHARE = 1 / 3
# What an empty cell in a file takes, as a share of a usual one.
EMPTY_SHARE = 0.08

Cells = NDArray[np.int64]
"""(N, 2) columns and rows, counted from the corner of the whole canvas."""


@dataclass(frozen=True)
class Pyramid:
    """The cells of level 0 that hold tissue, the most wanted first, and a cell's usual size."""

    wanted: Cells
    levels: int
    cell_bytes: float

    @classmethod
    def of(cls, scores: PatchScores, slide: Slide, is_blind: bool) -> "Pyramid":
        """For a blind reader the middle comes first, or what is sharp would give the call away."""
        levels = math.ceil(math.log2(max(scores.overview.downsample, 1)))
        cells = _tissue_cells(scores)
        sample = cells[np.unique(np.linspace(0, len(cells) - 1, SAMPLED_CELLS).astype(int))]
        sizes = [
            len(jpeg_bytes(Image.fromarray(pixels), QUALITY))
            for level in range(min(levels, 2))
            for pixels in _read(slide, sample // 2**level, level).values()
        ]
        usual = float(np.mean(sizes)) if sizes else 1.0
        if is_blind or not scores.has_map:
            distances = np.abs(cells - np.median(cells, axis=0)).max(axis=1)
        else:
            distances = _distances(scores, cells)
        return cls(cells[np.argsort(distances, kind="stable")], levels, usual)

    def whole(self) -> list[Cells]:
        return self._levels(len(self.wanted), whole_from=0)

    def within(self, size_bytes: float) -> list[Cells]:
        """Each level's cells for about this size: coarse all over, and fine where wanted."""
        if self.size(self.whole()) <= size_bytes:
            return self.whole()
        whole_from = next(
            level
            for level in range(1, self.levels + 2)
            if self.size(self._levels(0, level)) <= max(SURROUNDINGS_SHARE * size_bytes, 0)
        )
        low, high = 0, len(self.wanted)
        while low < high:
            middle = (low + high + 1) // 2
            fits = self.size(self._levels(middle, whole_from)) <= size_bytes
            low, high = (middle, high) if fits else (low, middle - 1)
        return self._levels(low, whole_from)

    def size(self, levels: list[Cells]) -> float:
        return self.cell_bytes * (1 + EMPTY_SHARE) * sum(map(len, levels))

    def _levels(self, finest_cells: int, whole_from: int) -> list[Cells]:
        return [
            np.unique(
                self.wanted[: None if level >= whole_from else finest_cells] // 2**level, axis=0
            )
            for level in range(self.levels)
        ]


def write_blocks(slide: Slide, levels: list[Cells], folder: Path) -> list[dict[str, Any]]:
    """Write the cells, and give each file's description for copied_tiles.js."""
    by_block = defaultdict(list)
    for level, cells in enumerate(levels):
        for cell in cells:
            by_block[level, *(cell // BLOCK_CELLS).tolist()].append(cell)

    def write(job: tuple[tuple[int, ...], dict[tuple[int, int], NDArray]]) -> dict[str, Any]:
        block, pictures = job
        corner = np.min(list(pictures), axis=0)
        places = np.array(list(pictures)) - corner
        canvas = Image.new("RGB", tuple(((places.max(axis=0) + 1) * CELL_PX).tolist()), "white")
        for place, pixels in zip(places, pictures.values(), strict=True):
            canvas.paste(Image.fromarray(pixels), tuple((place * CELL_PX).tolist()))
        name = "{}-{}-{}.jpg".format(*block)
        (folder / name).write_bytes(jpeg_bytes(canvas, QUALITY))
        left, top = corner.tolist()
        return {
            "file": name,
            "level": block[0],
            "left": left,
            "top": top,
            "places": places.tolist(),
        }

    read = ((block, _read(slide, np.array(cells), block[0])) for block, cells in by_block.items())
    threads = min(available_cpus(), 4)
    return list(threaded_map(write, (job for job in read if job[1]), threads, ahead=threads))


def edge_of(cells: Cells) -> list[list[list[int]]]:
    """The rings around some cells of level 0."""
    area = shapely.union_all(_boxes(cells)).simplify(0)
    return [ring for polygon in polygons_of(area) for ring in polygon]


def _read(slide: Slide, cells: Cells, level: int) -> dict[tuple[int, int], NDArray]:
    """The pixels of each cell that can be read."""
    cells, side_px = cells[np.lexsort(cells.T)], CELL_PX * 2**level
    damaged: list[int] = []
    batches = list(
        slide.patches(Grid(cells * side_px, side_px, CELL_PX, slide.mpp * 2**level), damaged)
    )
    whole = map(tuple, np.delete(cells, damaged, axis=0).tolist())
    return dict(zip(whole, (pixels for batch in batches for pixels in batch), strict=True))


def _boxes(cells: Cells) -> NDArray:
    return shapely.box(*(cells * CELL_PX).T, *((cells + 1) * CELL_PX).T)


def _tissue_cells(scores: PatchScores) -> Cells:
    """Those with a patch on them, or with tissue too scant to have been given one."""
    x, y, width, height = scores.overview.bounds
    columns, rows = (
        np.arange(at // CELL_PX, -(-(at + size) // CELL_PX))
        for at, size in ((x, width), (y, height))
    )
    cells = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
    patches = shapely.box(*(scores.coords + 1).T, *(scores.coords + scores.footprint_px - 1).T)
    is_tissue = np.zeros(len(cells), bool)
    if not scores.tissue.mask.all():  # A full mask only says that the tissue is not known.
        is_tissue = scores.tissue.shares(cells * CELL_PX, CELL_PX) > 0
    is_tissue[shapely.STRtree(_boxes(cells)).query(patches)[1]] = True
    return cells[is_tissue] if is_tissue.any() else cells


def _distances(scores: PatchScores, cells: Cells) -> NDArray:
    """How far each cell is from what a reader must see: every lesion's peak, and then its rest."""
    lesions = scores.findings.lesions if scores.findings else []
    top = strongest(scores, scores.drawn_class, 4)
    peaks = [found.peak_patch for found in scores.findings.candidates] if scores.findings else []
    patches = scores.coords[[*peaks, *(patch for side in top.values() for patch in side)] or [0]]
    centres = (cells + 0.5) * CELL_PX
    distances = KDTree(patches + scores.footprint_px / 2).query(centres)[0]
    if not lesions:
        return distances
    outlines = shapely.STRtree([lesion.outline for lesion in lesions])
    apart = outlines.query_nearest(_boxes(cells), return_distance=True, all_matches=False)[1]
    from_peak = KDTree([lesion.peak_px for lesion in lesions]).query(centres)[0]
    return np.where(apart > 0, np.minimum(apart, distances), -1 / (1 + from_peak))
