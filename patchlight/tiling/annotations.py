"""Regions drawn in QuPath or ASAP, and which patches they cover."""

import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from defusedxml import ElementTree
from numpy.typing import NDArray
from shapely.errors import ShapelyError

from patchlight.errors import InputError
from patchlight.text import decode
from patchlight.tiling.reader import Box

LARGEST_ANNOTATION_BYTES = 100_000_000
DEEPEST_NESTING = 32
ANNOTATED_SHARE = 0.5
_ASAP_AREAS = ("polygon", "spline", "rectangle")
_UNREADABLE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, SyntaxError, RecursionError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, ShapelyError)


@dataclass(frozen=True)
class Region:
    """An area in level-0 pixels of the whole canvas, and its class if it has one.

    `id` and `metadata` are what QuPath keeps of an object through an edit.
    """

    shape: shapely.Geometry
    name: str | None
    id: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)


def is_predicted(name: str | None) -> bool:
    """Whether a class is one with which a model's own lesions are exported."""
    return (name or "").casefold().startswith("predicted")


def read_annotations(path: Path, bounds: Box) -> list[Region]:
    """The areas in a QuPath GeoJSON or ASAP XML file. Points and lines have none."""
    try:
        text = decode(_unpacked(path), path).lstrip()
        regions = _from_asap(text) if text.startswith("<") else _from_qupath(text, bounds)
        return [region for region in regions if region.shape.area > 0]
    except _UNREADABLE + _MALFORMED as error:
        cause = str(error)
        if isinstance(error, RecursionError):
            cause = f"it is nested more than {DEEPEST_NESTING} deep"
        elif isinstance(error, KeyError):
            cause = f"it lacks {error}"
        raise InputError(
            f"{path} cannot be read as annotations: {cause}. Save it again from ASAP, or from "
            "QuPath with File > Export objects as GeoJSON."
        ) from error


def is_annotated(
    regions: list[Region], coords: NDArray[np.int64], footprint_px: float
) -> NDArray[np.bool_]:
    """Whether at least half of each patch lies in the regions."""
    patches = shapely.box(*coords.T, *(coords + footprint_px).T)
    areas = shapely.get_parts(shapely.union_all([region.shape for region in regions]))
    shapely.prepare(areas)
    area, patch = shapely.STRtree(patches).query(areas, predicate="intersects")
    shares = np.ones(len(patch))
    on_edge = ~shapely.contains(areas[area], patches[patch])
    overlaps = shapely.intersection(areas[area[on_edge]], patches[patch[on_edge]])
    shares[on_edge] = shapely.area(overlaps) / footprint_px**2
    return np.bincount(patch, shares, minlength=len(coords)) >= ANNOTATED_SHARE - 1e-9


def _unpacked(path: Path) -> bytes:
    def limited(file: Any) -> bytes:
        with file:
            data = file.read(LARGEST_ANNOTATION_BYTES + 1)
        if len(data) > LARGEST_ANNOTATION_BYTES:
            limit = f"{LARGEST_ANNOTATION_BYTES // 10**6} MB"
            raise ValueError(f"it is over the limit of {limit}; leave out cells and detections")
        return data

    data = limited(path.open("rb"))
    if data.startswith(b"\x1f\x8b"):
        return limited(gzip.open(io.BytesIO(data)))
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, not one")
        return limited(archive.open(names[0]))
    return data


def _from_qupath(text: str, bounds: Box) -> Iterator[Region]:
    """QuPath counts from the corner of the slide's bounds."""
    features = list(_features(json.loads(text), depth=0))
    drawn = [feature for feature in features if _kind(feature) == "annotation"]
    if features and not drawn:
        raise ValueError("it holds only detections or tiles, and no annotation")
    for feature in drawn:
        shape = valid_area(shapely.geometry.shape(feature["geometry"]))
        properties = feature.get("properties") or {}
        name, metadata = properties.get("classification"), dict(properties.get("metadata") or {})
        if isinstance(name, dict):
            name = name.get("name") or ": ".join(name.get("names", []))
        shifted = shapely.transform(shape, lambda points: points + bounds[:2])
        yield Region(shifted, str(name) if name else None, str(feature.get("id", "")), metadata)


def _features(document: Any, depth: int) -> Iterator[dict]:
    """QuPath writes a collection, a list or one feature, and may nest objects in their parents."""
    if depth > DEEPEST_NESTING:
        raise RecursionError
    if isinstance(document, dict) and document["type"].lower() == "featurecollection":
        document = document["features"]
    elif isinstance(document, dict) and document["type"].lower() == "geometrycollection":
        document = document["geometries"]
    if isinstance(document, list):
        for item in document:
            yield from _features(item, depth + 1)
        return
    feature = document if document["type"].lower() == "feature" else {"geometry": document}
    if feature.get("geometry"):
        yield feature
    yield from _features((feature.get("properties") or {}).get("childObjects", []), depth + 1)


def _kind(feature: dict) -> str:
    properties = feature.get("properties") or {}
    # Before QuPath 0.4 the kind was in `object_type`, and before that in `id`.
    old = {"PathDetectionObject": "detection", "PathCellObject": "cell", "PathTileObject": "tile"}
    kind = properties.get("objectType") or properties.get("object_type")
    return str(kind or old.get(str(feature.get("id")), "annotation")).lower()


def _from_asap(text: str) -> Iterator[Region]:
    """A spline is taken as the polygon through its points, as in ASAP's own masks."""
    root = ElementTree.fromstring(text)
    if root.tag != "ASAP_Annotations":
        raise ValueError(f"it is XML of <{root.tag}>, not ASAP's")
    for annotation in root.iterfind("Annotations/Annotation"):
        ordered = sorted(annotation.iterfind("*/Coordinate"), key=lambda c: int(c.get("Order", 0)))
        # ASAP writes the decimal mark of the computer's language.
        points = [
            [float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in ordered
        ]
        if annotation.attrib["Type"].lower() in _ASAP_AREAS and len(points) >= 3:
            group = annotation.get("PartOfGroup", "None")
            yield Region(valid_area(shapely.Polygon(points)), None if group == "None" else group)


def valid_area(shape: shapely.Geometry) -> shapely.Geometry:
    """The area of an outline as a hand draws it."""
    if not (np.abs(shapely.get_coordinates(shape)) < 2**31).all():
        raise ValueError("it has coordinates that are no place on a slide")
    # "structure" fills a loop that a freehand outline makes, where the default would cut a hole.
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)
