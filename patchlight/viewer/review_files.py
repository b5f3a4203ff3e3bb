"""reviews/<slide>.geojson, which is made from the log of entries."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import shapely

from patchlight.atomic import write_text
from patchlight.pipeline.evaluation.readings import region_colour
from patchlight.store.records import digest
from patchlight.store.review_log import Entry
from patchlight.store.reviews import marked_areas
from patchlight.tasks.base import Task
from patchlight.tiling.drawings import TangledError, valid_area


def area_of(entry: Entry) -> shapely.Geometry:
    """Raises `TangledError` past the limit of crossings."""
    return valid_area(shapely.MultiPolygon([(outer, holes) for outer, *holes in entry.polygons]))


def usable_area(entry: Entry) -> shapely.Geometry:
    """A log of format version 1 may hold an outline that is past the limit. It has no area."""
    with suppress(TangledError):
        return area_of(entry)
    return shapely.Polygon()


def write_regions(path: Path, entries: list[Entry], task: Task, names: Mapping[str, str]) -> None:
    """One slide's marks as QuPath's annotations.

    Metadata goes through QuPath with each. `as_of` tells later which marks the editor had before
    them, and `fingerprint` on which file they were drawn.
    """
    as_of, features = str(max(entry.time for entry in entries)), []
    for key, entry in marked_areas(entries).items():
        metadata = {"reader": names[entry.reader], "as_of": as_of}
        metadata |= {"fingerprint": entry.fingerprint} if entry.fingerprint else {}
        metadata |= {"finding": entry.text} if entry.kind == "finding" else {}
        name = entry.of_class or ("Rejected" if entry.text == "rejected" else "")
        properties: dict[str, Any] = {"objectType": "annotation", "metadata": metadata}
        if name:
            colour = list(bytes.fromhex(region_colour(task, name).removeprefix("#")))
            properties["classification"] = {"name": name, "color": colour}
        if (area := usable_area(entry)).area:
            geometry = shapely.geometry.mapping(area)
            features.append(
                {"type": "Feature", "id": key, "geometry": geometry, "properties": properties}
            )
    document = {"type": "FeatureCollection", "patchlight": digest(features), "features": features}
    write_text(path, json.dumps(document) + "\n")


def is_as_written(path: Path) -> bool:
    """Whether a slide's file is missing or ours, and so holds nothing that the log lacks."""
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(path.read_bytes()) if path.exists() else None
        return document is None or document["patchlight"] == digest(document["features"])
    return False
