"""Patch scores as QuPath objects: a tile for each patch, and an annotation for each hot region."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import shapely

from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.regions import hot_regions
from patchlight.heatmaps.scores import PatchScores

_TILE = (
    '{"type":"Feature","geometry":{"type":"Polygon","coordinates":'
    "[[[%d,%d],[%d,%d],[%d,%d],[%d,%d],[%d,%d]]]},"
    '"properties":{"objectType":"tile","isLocked":true,"color":[%d,%d,%d],"measurements":{%s}}}'
)
_REGION_COLOUR = [0, 200, 255]


def write_geojson(scores: PatchScores, path: Path) -> None:
    """Streams the text: a tree of 150,000 features would take a gigabyte."""
    with path.open("w", encoding="utf-8") as file:
        file.write(f'{{"type":"FeatureCollection","model_id":"{scores.model_id}","features":[')
        for index, feature in enumerate(chain(_tiles(scores), _regions(scores))):
            file.write(f"{',' if index else ''}\n{feature}")
        file.write("\n]}\n")


def _tiles(scores: PatchScores) -> Iterator[str]:
    layer, columns = main_layer(scores), scores.measurements()
    numbers = ",".join(f"{json.dumps(name).replace('%', '%%')}:%.6g" for name in columns)
    # QuPath shows only the slide's bounds, and counts from their corner.
    corners = scores.coords - scores.overview.bounds[:2]
    table = np.column_stack([*columns.values()])
    for corner, colour, values in zip(corners, layer.colours(layer.values), table, strict=True):
        x, y = corner.tolist()
        right, bottom = x + scores.footprint_px, y + scores.footprint_px
        ring = (x, y, right, y, right, bottom, x, bottom, x, y)
        yield _TILE % (*ring, *colour.tolist(), numbers % tuple(values.tolist()))


def _regions(scores: PatchScores) -> Iterator[str]:
    mpp = scores.overview.slide_mpp
    for number, region in enumerate(hot_regions(scores), 1):
        shifted = shapely.transform(region, lambda points: points - scores.overview.bounds[:2])
        properties = {
            "objectType": "annotation",
            "name": f"Hot region {number}",
            "isLocked": True,
            # Not the bare class, so that a model's region never passes for a pathologist's.
            "classification": {"name": f"Predicted {scores.drawn_class}", "color": _REGION_COLOUR},
            "measurements": {"area_mm2": round(region.area * mpp**2 / 1e6, 6)} if mpp else {},
        }
        geometry = shapely.geometry.mapping(shifted)
        yield json.dumps({"type": "Feature", "geometry": geometry, "properties": properties})
