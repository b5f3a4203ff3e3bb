"""Heatmaps for other programs: QuPath objects, and pyramidal OME-TIFF written a tile at a time."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray

from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.paint import TILE_PX, paint, read_tiles, resampled, tile_windows, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.summary import in_words
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import FINE_ENOUGH, Pixels
from patchlight.tiling.slide import Slide

MOST_TILES, MOST_VALUES = 20_000, 100_000
_TILE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":'
    "[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},"
    '"properties":{"objectType":"tile","isLocked":true,"color":[%d,%d,%d],"measurements":{%s}}}'
)
_RING = ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))
_TILES_AT_ONCE = 2000
_LESION_COLOUR = [0, 135, 70]
# A tile has no opacity of its own, so its colour fades to this as the patch grows cold.
_COLD_COLOUR = 190


def write_geojson(scores: PatchScores, path: Path, *, whole: bool = True) -> None:
    """Write tiles and lesions as streamed text: a tree of 150,000 features takes a gigabyte.

    Unless it is to be `whole`, a large file is cut down to the drawn class and the warmest tiles.
    """
    layer, columns, rows = main_layer(scores), scores.measurements(), np.arange(len(scores.coords))
    is_cut = not whole and (len(rows) > MOST_TILES or len(rows) * len(columns) > MOST_VALUES)
    if is_cut:
        suffixes = ("", scores.drawn_class)
        columns = {name: columns[name] for name in columns if name.partition("_")[2] in suffixes}
        strength = np.abs(layer.raw) if layer.is_signed else layer.raw
        rows = np.sort(np.argsort(-strength, kind="stable")[:MOST_TILES])
    about: dict[str, object] = {"type": "FeatureCollection", "model_id": scores.model_id}
    if findings := scores.findings:
        about |= {"lesions": findings.count, "candidates": findings.candidate_count}
        about |= {"positive_share": round(findings.positive_share, 8)}
        about |= {"positive_mm2": findings.positive_mm2, "cautions": scores.summary.cautions}
    about |= {"is_whole": False} if is_cut else {}
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{json.dumps(about, separators=(",", ":"))[:-1]},"features":[')
        for index, feature in enumerate(
            chain(_tiles(scores, layer, columns, rows), _lesions(scores))
        ):
            file.write(f"{',' if index else ''}\n{feature}")
        file.write("\n]}\n")


def _tiles(
    scores: PatchScores, layer: Layer, columns: dict[str, NDArray], rows: NDArray
) -> Iterator[str]:
    numbers = ",".join(f"{json.dumps(name).replace('%', '%%')}:%.6g" for name in columns)
    # QuPath shows only the slide's bounds, and counts from their corner.
    corners = scores.coords[rows] - scores.overview.qupath_corner
    table = np.column_stack([values[rows] for values in columns.values()])
    rgb, alpha = np.split(layer.colours(layer.values[rows]).astype(int), [3], axis=1)
    colours = _COLD_COLOUR + (rgb - _COLD_COLOUR) * alpha // 255
    rings = corners[:, None] + scores.footprint_px * np.array(_RING)
    whole_numbers, tile = np.hstack([rings.reshape(-1, 10), colours]), _TILE.replace("%s", numbers)
    for start in range(0, len(rows), _TILES_AT_ONCE):
        parts = (array[start : start + _TILES_AT_ONCE].tolist() for array in (whole_numbers, table))
        yield ",\n".join([tile % (*first, *last) for first, last in zip(*parts, strict=True)])


def _lesions(scores: PatchScores) -> Iterator[str]:
    """A class is never the bare one, so that a model's lesion cannot pass for a reader's."""
    if (findings := scores.findings) is None:
        return
    origin = scores.overview.qupath_corner
    for number, lesion in enumerate(findings.lesions + findings.candidates, 1):
        name, description, measurements = f"Lesion {number}", "", lesion.measurements()
        of_class = {"name": f"Predicted {lesion.of_class}", "color": _LESION_COLOUR}
        if number > len(findings.lesions):
            name = f"Faint candidate {number}"
            measurements = {
                key: measurements[key] for key in ("peak_probability", "false_alarm_rate")
            }
            of_class = {"name": f"Predicted {lesion.of_class}, faint", "color": [_COLD_COLOUR] * 3}
        if rate := lesion.false_alarm_rate:
            description = f"Of normal slides, {in_words(rate)} would show one as strong."
        properties: dict[str, object] = {
            "objectType": "annotation",
            "name": name,
            "description": description,
            "isLocked": True,
        }
        properties |= {"classification": of_class, "measurements": measurements}
        shifted = shapely.transform(lesion.outline, lambda points: (points - origin).round(2))
        geometry = shapely.geometry.mapping(shifted)
        yield json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})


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
