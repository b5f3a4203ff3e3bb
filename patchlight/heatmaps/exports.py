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
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.raster import (
    TILE_PX,
    hatched,
    rasterise,
    read_tiles,
    resampled,
    tile_windows,
    tint,
)
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Overview, Window
from patchlight.tiling.reader import FINE_ENOUGH, Pixels
from patchlight.tiling.slide import Slide

# Limits of the GeoJSON that is written with every prediction.
MOST_TILES = 20_000
MOST_VALUES = 100_000
# In the OME-TIFF of raw values, a patch is at least this wide.
LEAST_PATCH_PX = 8
# The end of a candidate's class in QuPath.
CANDIDATE_SUFFIX = ", candidate"

_TILE_FEATURE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":'
    "[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},"
    '"properties":{"objectType":"tile","isLocked":true,"color":[%d,%d,%d],"measurements":{%s}}}'
)
_UNIT_SQUARE = ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))
_TILES_AT_ONCE = 2000
_LESION_COLOUR = (0, 135, 70)
# A QuPath tile has no opacity of its own, so a cold patch's colour fades to this grey.
_COLD_GREY = 190
_CANDIDATE_COLOUR = (_COLD_GREY, _COLD_GREY, _COLD_GREY)
_CANDIDATE_MEASUREMENTS = ("peak_probability", "false_alarm_rate")


def write_geojson(scores: PatchScores, path: Path, *, whole: bool = True) -> None:
    """Write the patches as QuPath tiles, and the findings as annotations.

    Unless `whole` is set, a large file keeps only the drawn class and the strongest patches.
    The text is streamed, because a JSON tree of 150,000 features takes a gigabyte.
    """
    layer = main_layer(scores)
    columns = scores.measurements()
    patches = np.arange(len(scores.coords))
    header = _geojson_header(scores)
    is_large = len(patches) > MOST_TILES or len(patches) * len(columns) > MOST_VALUES
    if is_large and not whole:
        columns = _columns_of_class(columns, scores.drawn_class)
        strength = np.abs(layer.raw) if layer.is_signed else layer.raw
        patches = np.sort(np.argsort(-strength, kind="stable")[:MOST_TILES])
        header["is_whole"] = False
    features = chain(_tile_features(scores, layer, columns, patches), _finding_features(scores))
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(header, separators=(",", ":")).removesuffix("}"))
        file.write(',"features":[')
        separator = "\n"
        for feature in features:
            file.write(separator + feature)
            separator = ",\n"
        file.write("\n]}\n")


def _geojson_header(scores: PatchScores) -> dict[str, object]:
    header: dict[str, object] = {"type": "FeatureCollection", "model_id": scores.model_id}
    if scores.findings:
        record = scores.findings.record
        header.update(record.totals())
        header["positive_share"] = round(record.positive_share, 8)
        header["findings_text"] = record.describe_all()
    header["cautions"] = scores.summary.cautions
    return header


def _columns_of_class(columns: dict[str, NDArray], name: str) -> dict[str, NDArray]:
    """The columns of one class, such as p_tumor, and those of no class, such as weight."""
    kept = {}
    for column, values in columns.items():
        _, _, of_class = column.partition("_")
        if of_class in ("", name) or column == "attention_logit":
            kept[column] = values
    return kept


def _tile_features(
    scores: PatchScores, layer: Layer, columns: dict[str, NDArray], patches: NDArray
) -> Iterator[str]:
    """The patches as GeoJSON text, many features at a time."""
    keys = [json.dumps(name).replace("%", "%%") for name in columns]
    template = _TILE_FEATURE.replace("%s", ",".join(f"{key}:%.6g" for key in keys))
    # QuPath shows only the slide's bounds, and counts from their corner.
    corners = scores.coords[patches] - scores.overview.qupath_corner
    rings = corners[:, None] + scores.footprint_px * np.array(_UNIT_SQUARE)
    rgb, alpha = np.split(layer.colours(layer.values[patches]).astype(int), [3], axis=1)
    colours = _COLD_GREY + (rgb - _COLD_GREY) * alpha // 255
    shapes = np.hstack([rings.reshape(-1, 10), colours])
    measurements = np.column_stack([values[patches] for values in columns.values()])
    for start in range(0, len(patches), _TILES_AT_ONCE):
        batch = slice(start, start + _TILES_AT_ONCE)
        rows = zip(shapes[batch].tolist(), measurements[batch].tolist(), strict=True)
        yield ",\n".join([template % (*shape, *values) for shape, values in rows])


def _finding_features(scores: PatchScores) -> Iterator[str]:
    findings = scores.findings
    if findings is None:
        return
    origin = scores.overview.qupath_corner
    for number, finding in enumerate(findings.listed, 1):
        outline = shapely.transform(finding.outline, lambda points: (points - origin).round(2))
        is_candidate = number > len(findings.lesions)
        description = findings.record.describe_one(finding)
        feature = {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(outline),
            "properties": _finding_properties(finding, number, is_candidate, description),
        }
        yield json.dumps(feature)


def _finding_properties(
    finding: Lesion, number: int, is_candidate: bool, description: str
) -> dict[str, object]:
    # The class starts with "Predicted", so that a finding cannot pass for a reader's annotation.
    class_name = f"Predicted {finding.of_class}"
    measurements = finding.measurements()
    if is_candidate:
        name = f"Candidate {number}"
        classification = {"name": class_name + CANDIDATE_SUFFIX, "color": _CANDIDATE_COLOUR}
        measurements = {
            key: value for key, value in measurements.items() if key in _CANDIDATE_MEASUREMENTS
        }
    else:
        name = f"Lesion {number}"
        classification = {"name": class_name, "color": _LESION_COLOUR}
    return {
        "objectType": "annotation",
        "name": name,
        # QuPath keeps an annotation's description under this key of its metadata.
        "metadata": {"ANNOTATION_DESCRIPTION": description},
        "isLocked": True,
        "classification": classification,
        "measurements": measurements,
    }


def write_blended(
    scores: PatchScores, slide: Slide | None, mpp: float, opacity: float, path: Path
) -> None:
    """Write the tissue under its heatmap. With no slide, the tissue is the stored overview."""
    layer = main_layer(scores)
    overview = scores.overview

    def tiles(level: Window) -> Iterator[Pixels]:
        windows = tile_windows(level)
        if slide:
            tissue_tiles = read_tiles(slide, windows)
        else:
            tissue_tiles = (resampled(overview.pixels, overview, window) for window in windows)
        nearby = _patches_near(scores, windows)
        for window, pixels, patches in zip(windows, tissue_tiles, nearby, strict=True):
            colours = layer.rendered(scores.coords, scores.footprint_px, window, patches)
            tinted = tint(pixels, colours, scores.tissue.within(window), opacity)
            yield hatched(tinted, scores.unscored_within(window), window)

    _write_pyramid(
        path,
        scores,
        downsample=mpp / slide.mpp if slide else overview.downsample,
        tiles=tiles,
        shape=lambda height, width: (height, width, 3),
        metadata={"axes": "YXS"},
        options={"dtype": np.uint8, "photometric": "rgb", "compression": "jpeg"},
    )


def write_raw(scores: PatchScores, path: Path) -> None:
    """Write a float32 channel for each measurement, with NaN where there is no patch."""
    channels = scores.measurements()

    def tiles(level: Window) -> Iterator[NDArray]:
        windows = tile_windows(level)
        for values in channels.values():
            for window, patches in zip(windows, _patches_near(scores, windows), strict=True):
                tile = rasterise(
                    values[patches], scores.coords[patches], scores.footprint_px, window
                )
                yield tile.astype(np.float32)

    _write_pyramid(
        path,
        scores,
        downsample=scores.footprint_px / LEAST_PATCH_PX,
        tiles=tiles,
        shape=lambda height, width: (len(channels), height, width),
        metadata={"axes": "CYX", "Channel": {"Name": list(channels)}},
        options={"dtype": np.float32, "photometric": "minisblack", "compression": "zlib"},
    )


def _write_pyramid(
    path: Path,
    scores: PatchScores,
    *,
    downsample: float,
    tiles: Callable[[Window], Iterator[NDArray]],
    shape: Callable[[int, int], tuple[int, ...]],
    metadata: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Write an OME-TIFF. `tiles` and `shape` give each level's tiles and the shape of its array."""
    levels = _levels(scores.overview, downsample)
    metadata = metadata | {"Description": f"patchlight model {scores.model_id}"}
    if scores.overview.slide_mpp:
        mpp = scores.overview.slide_mpp * levels[0].downsample
        metadata.update(
            PhysicalSizeX=mpp, PhysicalSizeY=mpp, PhysicalSizeXUnit="µm", PhysicalSizeYUnit="µm"
        )
    first_level: dict[str, Any] = {"subifds": len(levels) - 1, "metadata": metadata}
    reduced_level: dict[str, Any] = {"subfiletype": 1, "metadata": None}
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for level in levels:
            width, height = level.size_px
            tags = first_level if level is levels[0] else reduced_level
            tiff.write(
                tiles(level),
                shape=shape(height, width),
                tile=(TILE_PX, TILE_PX),
                maxworkers=1,  # With more, tifffile gathers hundreds of megabytes of tiles.
                **tags,
                **options,
            )


def _levels(overview: Overview, downsample: float) -> list[Window]:
    """The pyramid's levels: powers of two, from the nearest that is no coarser than asked."""
    x, y, width, height = overview.bounds
    step = 2 ** max(0, math.floor(math.log2(downsample * FINE_ENOUGH)))
    levels: list[Window] = []
    while not levels or max(levels[-1].size_px) > 2 * TILE_PX:
        levels.append(Window((x, y), step, (math.ceil(width / step), math.ceil(height / step))))
        step *= 2
    return levels


def _patches_near(scores: PatchScores, windows: list[Window]) -> Iterator[NDArray]:
    """For each tile, the indices of the patches that lie within one patch of it.

    The patches of a row of tiles are found once, and each tile searches only those.
    """
    grown_corners = scores.coords - scores.footprint_px
    grown_side_px = 3 * scores.footprint_px
    row_top = None
    in_row = np.arange(0)
    for window in windows:
        _, top = window.origin_px
        if top != row_top:
            row_top = top
            row = Window(window.origin_px, window.downsample, (2**31, TILE_PX))
            in_row = np.flatnonzero(row.touches(grown_corners, grown_side_px))
        yield in_row[window.touches(grown_corners[in_row], grown_side_px)]
