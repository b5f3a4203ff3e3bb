"""Heatmaps as pyramidal OME-TIFF, written a tile at a time."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from patchlight.heatmaps.backdrop import TILE_PX, read_tiles, resampled, tile_windows
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.paint import paint, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import Pixels
from patchlight.tiling.sampling import FINE_ENOUGH
from patchlight.tiling.slide import Slide

LEAST_PATCH_PX = 8


def write_blended(
    scores: PatchScores, slide: Slide | None, mpp: float, opacity: float, path: Path
) -> None:
    """The tissue under its heatmap. With no slide, the tissue is the stored overview."""
    layer, overview = main_layer(scores), scores.overview

    def tiles(level: Window) -> Iterator[Pixels]:
        windows = tile_windows(level)
        stored = (resampled(overview.pixels, overview, window) for window in windows)
        bare = read_tiles(slide, windows) if slide else stored
        for window, pixels, rows in zip(windows, bare, _near(scores, windows), strict=True):
            colours = layer.painted(scores.coords, scores.footprint_px, window, rows)
            yield tint(pixels, colours, scores.tissue.within(window), opacity)

    downsample = mpp / slide.mpp if slide else overview.downsample
    options = {"dtype": np.uint8, "photometric": "rgb", "compression": "jpeg"}
    _write(path, scores, downsample, tiles, lambda h, w: (h, w, 3), {"axes": "YXS"}, options)


def write_raw(scores: PatchScores, path: Path) -> None:
    """A float32 channel for each measurement, with NaN where there is no patch."""
    channels = scores.measurements()

    def tiles(level: Window) -> Iterator[NDArray]:
        windows = tile_windows(level)
        for values in channels.values():
            for window, rows in zip(windows, _near(scores, windows), strict=True):
                yield paint(values[rows], scores.coords[rows], scores.footprint_px, window).astype(
                    "f4"
                )

    metadata = {"axes": "CYX", "Channel": {"Name": list(channels)}}
    options = {"dtype": np.float32, "photometric": "minisblack", "compression": "zlib"}
    downsample = scores.footprint_px / LEAST_PATCH_PX
    _write(path, scores, downsample, tiles, lambda h, w: (len(channels), h, w), metadata, options)


def _write(
    path: Path,
    scores: PatchScores,
    downsample: float,
    tiles: Callable[[Window], Iterator[NDArray]],
    shape: Callable[[int, int], tuple[int, ...]],
    metadata: dict[str, Any],
    options: dict[str, Any],
) -> None:
    levels = _levels(scores.overview, downsample)
    metadata = metadata | {"Description": f"patchlight model {scores.model_id}"}
    if mpp := scores.overview.slide_mpp:
        metadata |= {f"PhysicalSize{axis}": mpp * levels[0].downsample for axis in "XY"}
        metadata |= {f"PhysicalSize{axis}Unit": "µm" for axis in "XY"}
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level in levels:
            place: dict[str, Any] = {"subfiletype": 1, "metadata": None}
            if level is levels[0]:
                place = {"subifds": len(levels) - 1, "metadata": metadata}
            tiff.write(
                tiles(level),
                shape=shape(*level.size_px[::-1]),
                tile=(TILE_PX, TILE_PX),
                maxworkers=1,  # With more, tifffile gathers hundreds of megabytes of tiles.
                **place | options,
            )


def _levels(overview: Overview, downsample: float) -> list[Window]:
    """Powers of two, from the nearest that is no coarser than asked. They cover the bounds."""
    x, y, width, height = overview.bounds
    step = 2 ** max(0, math.floor(math.log2(downsample * FINE_ENOUGH)))
    levels: list[Window] = []
    while not levels or max(levels[-1].size_px) > 2 * TILE_PX:
        levels.append(Window((x, y), step, (-(-width // step), -(-height // step))))
        step *= 2
    return levels


def _near(scores: PatchScores, windows: list[Window]) -> Iterator[NDArray]:
    """The patches within a patch of each window. A tile looks only through those of its own row."""
    row_top, in_row = math.nan, np.arange(0)
    grown, side_px = scores.coords - scores.footprint_px, 3 * scores.footprint_px
    for window in windows:
        if window.origin_px[1] != row_top:
            row_top = window.origin_px[1]
            row = Window(window.origin_px, window.downsample, (2**31, TILE_PX))
            in_row = np.flatnonzero(row.touches(grown, side_px))
        yield in_row[window.touches(grown[in_row], side_px)]
