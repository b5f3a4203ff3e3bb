"""A slide's pixels for a shared copy: a pyramid of square cells, many of them to one JPEG file.

Level 0 is full resolution, and each further level halves it, down to the page's own overview. A
cell is the unit that is kept or left out, and a file of 8 by 8 cells keeps the files few.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from scipy.spatial import KDTree

from patchlight.addons.review.copy_contents import Block, CopiedFile, EarlierCopy
from patchlight.concurrency import available_cpus, threaded_map
from patchlight.heatmaps.close_ups import strongest
from patchlight.heatmaps.html import jpeg_bytes
from patchlight.heatmaps.page import polygons_of
from patchlight.heatmaps.scores import PatchScores
from patchlight.store.records import digest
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
        """Rank a slide's tissue cells, and estimate a cell's size from a sample.

        Cells near the findings come first. For a blind reader the middle of the tissue comes first,
        since sharp findings would reveal the prediction.
        """
        levels = math.ceil(math.log2(max(scores.overview.downsample, 1)))
        cells = _tissue_cells(scores)
        sample = cells[np.unique(np.linspace(0, len(cells) - 1, SAMPLED_CELLS).astype(int))]
        sizes = [
            len(jpeg_bytes(pixels, QUALITY))
            for level in range(min(levels, 2))
            for pixels in _read(slide, sample // 2**level, level).values()
        ]
        usual = float(np.mean(sizes)) if sizes else 1.0
        if is_blind or not scores.has_map:
            distances = np.abs(cells - np.median(cells, axis=0)).max(axis=1)
        else:
            distances = _distances(scores, cells)
        return cls(cells[np.argsort(distances, kind="stable")], levels, usual)

    def complete(self) -> list[Cells]:
        return self._levels(len(self.wanted), complete_from=0)

    def within(self, size_bytes: float) -> list[Cells]:
        """Choose each level's cells for about this size: coarse everywhere, fine where wanted."""
        if self.size(self.complete()) <= size_bytes:
            return self.complete()
        coarse_bytes = max(SURROUNDINGS_SHARE * size_bytes, 0)
        complete_from = 1
        while self.size(self._levels(0, complete_from)) > coarse_bytes:
            complete_from += 1
        # Bisect for the largest number of full-resolution cells that fits.
        low, high = 0, len(self.wanted)
        while low < high:
            middle = (low + high + 1) // 2
            if self.size(self._levels(middle, complete_from)) <= size_bytes:
                low = middle
            else:
                high = middle - 1
        return self._levels(low, complete_from)

    def size(self, levels: list[Cells]) -> float:
        return self.cell_bytes * (1 + EMPTY_SHARE) * sum(map(len, levels))

    def _levels(self, finest_cells: int, complete_from: int) -> list[Cells]:
        """Levels from `complete_from` on cover all tissue, finer ones only the first cells."""
        levels = []
        for level in range(self.levels):
            cells = self.wanted if level >= complete_from else self.wanted[:finest_cells]
            levels.append(np.unique(cells // 2**level, axis=0))
        return levels


class WantedBlock(NamedTuple):
    """The cells of one level that belong in one file."""

    name: str
    level: int
    cells: Cells


def wanted_blocks(levels: list[Cells], pixels_id: str) -> dict[str, WantedBlock]:
    """Group the cells into files, each under an id of the pixels that it will hold."""
    by_block = defaultdict(list)
    for level, cells in enumerate(levels):
        for column, row in cells.tolist():
            by_block[level, column // BLOCK_CELLS, row // BLOCK_CELLS].append((column, row))
    blocks = {}
    for (level, column, row), block_cells in by_block.items():
        block = WantedBlock(f"{level}-{column}-{row}.jpg", level, np.array(block_cells))
        blocks[digest(pixels_id, level, block_cells)] = block
    return blocks


def arrange_blocks(
    slide: Slide,
    wanted: Mapping[str, WantedBlock],
    folder: Path,
    present: list[Block],
    earlier: EarlierCopy,
) -> list[Block]:
    """Make `folder` hold the wanted files in place of the `present` ones, and encode the fewest."""
    blocks = {}
    for block in present:
        if block.file.source_id in wanted:
            blocks[block.file.source_id] = block
        else:
            (folder / block.file.name).unlink()
    for source_id in wanted:
        if source_id in blocks or not earlier.has(source_id):
            continue
        before = earlier.blocks[source_id]
        if len(before.places) == len(wanted[source_id].cells):  # Damaged cells are tried again.
            earlier.keep(source_id, folder)
            blocks[source_id] = before
    lacking = {source_id: block for source_id, block in wanted.items() if source_id not in blocks}
    for block in _write_blocks(slide, lacking, folder):
        blocks[block.file.source_id] = block
    return [blocks[source_id] for source_id in wanted if source_id in blocks]


def _write_blocks(slide: Slide, wanted: Mapping[str, WantedBlock], folder: Path) -> list[Block]:
    """Write the files. Damaged cells are left out, and so is a file that would have no cell."""

    def write(job: tuple[str, dict[tuple[int, int], NDArray]]) -> Block:
        source_id, pictures = job
        corner = np.min(list(pictures), axis=0)
        places = np.array(list(pictures)) - corner
        canvas = Image.new("RGB", tuple(((places.max(axis=0) + 1) * CELL_PX).tolist()), "white")
        for place, pixels in zip(places, pictures.values(), strict=True):
            canvas.paste(Image.fromarray(pixels), tuple((place * CELL_PX).tolist()))
        block = wanted[source_id]
        file = CopiedFile.write(folder / block.name, jpeg_bytes(canvas, QUALITY), source_id)
        left, top = corner.tolist()
        return Block(file=file, level=block.level, left=left, top=top, places=places.tolist())

    read = ((key, _read(slide, block.cells, block.level)) for key, block in wanted.items())
    threads = min(available_cpus(), 4)
    return list(threaded_map(write, (job for job in read if job[1]), threads, ahead=threads))


def edge_of(cells: Cells) -> list[list[list[int]]]:
    """The rings around some cells of level 0."""
    area = shapely.union_all(_boxes(cells)).simplify(0)
    return [ring for polygon in polygons_of(area) for ring in polygon]


def _read(slide: Slide, cells: Cells, level: int) -> dict[tuple[int, int], NDArray]:
    """Return the pixels of each cell that can be read, by its column and row."""
    cells = cells[np.lexsort(cells.T)]
    side_px = CELL_PX * 2**level
    grid = Grid(cells * side_px, side_px, CELL_PX, slide.mpp * 2**level)
    damaged: list[int] = []
    pictures = [pixels for batch in slide.patches(grid, damaged) for pixels in batch]
    readable = [(column, row) for column, row in np.delete(cells, damaged, axis=0).tolist()]
    return dict(zip(readable, pictures, strict=True))


def _boxes(cells: Cells) -> NDArray:
    return shapely.box(*(cells * CELL_PX).T, *((cells + 1) * CELL_PX).T)


def _tissue_cells(scores: PatchScores) -> Cells:
    """Return the cells that hold a patch, or tissue too scant to have been given one."""
    x, y, width, height = scores.overview.bounds
    columns = np.arange(x // CELL_PX, math.ceil((x + width) / CELL_PX))
    rows = np.arange(y // CELL_PX, math.ceil((y + height) / CELL_PX))
    cells = np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
    patches = shapely.box(*(scores.coords + 1).T, *(scores.coords + scores.footprint_px - 1).T)
    is_tissue = np.zeros(len(cells), bool)
    if not scores.tissue.mask.all():  # A full mask only says that the tissue is not known.
        is_tissue = scores.tissue.shares(cells * CELL_PX, CELL_PX) > 0
    is_tissue[shapely.STRtree(_boxes(cells)).query(patches)[1]] = True
    return cells[is_tissue] if is_tissue.any() else cells


def _distances(scores: PatchScores, cells: Cells) -> NDArray:
    """Return each cell's distance from the findings and the strongest patches.

    Cells on a lesion get negative values, which are lowest at the lesion's peak.
    """
    lesions = scores.findings.lesions if scores.findings else []
    top = strongest(scores, scores.drawn_class, 4)
    peaks = [found.peak_patch for found in scores.findings.candidates] if scores.findings else []
    for side in top.values():
        peaks.extend(side)
    patches = scores.coords[peaks or [0]]
    centres = (cells + 0.5) * CELL_PX
    distances = KDTree(patches + scores.footprint_px / 2).query(centres)[0]
    if not lesions:
        return distances
    outlines = shapely.STRtree([lesion.outline for lesion in lesions])
    apart = outlines.query_nearest(_boxes(cells), return_distance=True, all_matches=False)[1]
    from_peak = KDTree([lesion.peak_px for lesion in lesions]).query(centres)[0]
    return np.where(apart > 0, np.minimum(apart, distances), -1 / (1 + from_peak))
