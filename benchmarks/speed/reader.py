"""Patches per CPU second, against reading one patch at a time."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from benchmarks.common import print_table
from benchmarks.speed.slides import MARGIN_PX, TISSUE_PX, benchmark_slide
from patchlight.tiling import Grid, Slide
from patchlight.tiling.formats import open_reader

REPEATS = 2


def ours(path: Path, grid: Grid) -> None:
    with Slide(path) as slide:
        for _ in slide.patches(grid):
            pass


def with_openslide(path: Path, grid: Grid) -> None:
    """As the usual tools do it, but with the cheapest resampling that Pillow does properly."""
    with openslide.OpenSlide(path) as slide:
        for corner in grid.coords.tolist():
            patch = slide.read_region(corner, 0, (grid.footprint_px,) * 2).convert("RGB")
            np.asarray(patch.resize((grid.size_px,) * 2, Image.Resampling.BOX))


def with_fastslide(path: Path, grid: Grid) -> None:
    import fastslide

    with fastslide.FastSlide.from_file_path(str(path)) as slide:
        slide.set_cache(32 * 2**20)  # OpenSlide's own cache has this size.
        for x, y in grid.coords.tolist():
            patch = slide.read_region((x, y), 0, (grid.footprint_px,) * 2).numpy()
            cv2.resize(patch, (grid.size_px,) * 2, interpolation=cv2.INTER_AREA)


def decoder_alone(path: Path, grid: Grid) -> None:
    """Decodes each tile under the patches, and does nothing else: the most that can be had."""
    reader = open_reader(path)
    tiles = reader.fast_tiles(0, round(grid.footprint_px / grid.size_px))
    assert tiles is not None
    side = tiles.tile_width_px * tiles.reduction
    span = range(grid.coords.min() // side, (grid.coords.max() + grid.footprint_px - 1) // side + 1)
    for row, column in product(span, span):
        tiles.read(column, row)
    reader.close()


def rates(readers: list[Callable[[Path, Grid], None]], path: Path, grid: Grid) -> list[float]:
    """Each one's best, taking turns so that a slow spell of the machine falls on all."""
    seconds = np.zeros((REPEATS, len(readers)))
    for repeat, index in np.ndindex(seconds.shape):
        start = time.process_time()
        readers[index](path, grid)
        seconds[repeat, index] = time.process_time() - start
    return (len(grid) / seconds.min(axis=0)).tolist()


def difference(path: Path, grid: Grid) -> str:
    """Grey levels from the reference path: the mean, and the mean of the worst patch."""
    some = grid.select(np.arange(0, len(grid), 7))
    with Slide(path) as fast, Slide(path, direct=False) as reference:
        found, expected = (
            np.concatenate([*reader.patches(some)], dtype=np.int16) for reader in (fast, reference)
        )
    each = np.abs(found - expected).mean(axis=(1, 2, 3))
    return f"{each.mean():.2f} ({each.max():.2f})"


def tissue_grid(path: Path) -> Grid:
    with Slide(path) as slide:
        grid = slide.grid()
        centres = (grid.coords + grid.footprint_px / 2) * slide.mpp / 0.5 - MARGIN_PX
    return grid.select(((centres > 0) & (centres < TISSUE_PX)).all(axis=1))


def main() -> None:
    cv2.setNumThreads(1)
    rows = []
    for mpp in (0.5, 0.25, 0.2527):
        for colours in ("rgb", "ycbcr"):
            path = benchmark_slide(colours, mpp)
            grid = tissue_grid(path)
            rivals = [with_fastslide] if find_spec("fastslide") else []
            usual, achieved, most, *others = rates(
                [with_openslide, ours, decoder_alone, *rivals], path, grid
            )
            other = "".join(f"{rate / usual:.1f}" for rate in others)
            rows.append(
                [
                    colours,
                    mpp,
                    f"{usual:.0f}",
                    f"{achieved:.0f}",
                    f"{achieved / usual:.1f}",
                    f"{most / usual:.1f}",
                    other,
                    difference(path, grid),
                ]
            )
    print_table(
        [
            "JPEG",
            "µm",
            "OpenSlide",
            "patchlight",
            "Ratio",
            "Decoder alone",
            "fastslide",
            "Difference",
        ],
        rows,
    )
