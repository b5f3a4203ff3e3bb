"""Patch scores as QuPath objects: a tile for each patch, and an annotation for each lesion."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.heatmaps.false_alarms import in_words
from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.scores import PatchScores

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
