"""Regions drawn in QuPath, ASAP or ImageScope, and which patches they cover."""

import gzip
import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from defusedxml import ElementTree
from numpy.typing import NDArray
from shapely.errors import ShapelyError

from patchlight.errors import InputError
from patchlight.text import decode

LARGEST_ANNOTATION_BYTES = 100_000_000
DEEPEST_NESTING = 32
ANNOTATED_SHARE = 0.5
# The class of areas that count neither for nor against.
IGNORED = "ignore"
Corner = Sequence[int]
"""The level-0 point from which QuPath counts."""
_ASAP_AREAS = ("polygon", "spline", "rectangle")
_IMAGESCOPE_ELLIPSE, _IMAGESCOPE_LINES = "2", ("3", "4")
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


def read_annotations(path: Path, corner: Corner) -> list[Region]:
    """The areas in QuPath's GeoJSON, or ASAP's or ImageScope's XML. Points and lines have none."""
    try:
        text = decode(_unpacked(path), path).lstrip()
        regions = _from_xml(text) if text.startswith("<") else _from_qupath(text, corner)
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
    regions: list[Region],
    coords: NDArray[np.int64],
    footprint_px: float,
    known: NDArray | float = 1,
) -> NDArray[np.bool_]:
    """Whether at least half of each patch, or of its `known` share, lies in the regions."""
    shares = covered(regions, coords, footprint_px)
    return (np.asarray(known) > 0) & (shares >= ANNOTATED_SHARE * known - 1e-9)


def known_shares(regions: list[Region], coords: NDArray[np.int64], footprint_px: float) -> NDArray:
    """How much of each patch is not to be ignored. A sliver along an outline is nothing."""
    ignored = [region for region in regions if region.name == IGNORED]
    return (1 - covered(ignored, coords, footprint_px)).round(2)


def covered(regions: list[Region], coords: NDArray[np.int64], footprint_px: float) -> NDArray:
    """How much of each patch lies in the regions."""
    patches = shapely.box(*coords.T, *(coords + footprint_px).T)
    areas = shapely.get_parts(shapely.union_all([region.shape for region in regions]))
    shapely.prepare(areas)
    area, patch = shapely.STRtree(patches).query(areas, predicate="intersects")
    shares = np.ones(len(patch))
    on_edge = ~shapely.contains(areas[area], patches[patch])
    overlaps = shapely.intersection(areas[area[on_edge]], patches[patch[on_edge]])
    shares[on_edge] = shapely.area(overlaps) / footprint_px**2
    return np.bincount(patch, shares, minlength=len(coords))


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


def _from_qupath(text: str, corner: Corner) -> Iterator[Region]:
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
        shifted = shapely.transform(shape, lambda points: points + corner[:2])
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


def _from_xml(text: str) -> list[Region]:
    """These formats have no holes. A cut-out is an area of its own, inside a larger one."""
    root = ElementTree.fromstring(text)
    readers = {"ASAP_Annotations": _asap, "Annotations": _imagescope}
    if root.tag not in readers:
        raise ValueError(f"it is XML of <{root.tag}>, and neither ASAP's nor ImageScope's")
    areas = list(readers[root.tag](root))
    holes = shapely.STRtree([region.shape for region, is_hole in areas if is_hole])

    def without_holes(shape: shapely.Geometry) -> shapely.Geometry:
        near = holes.geometries[holes.query(shape, predicate="intersects")]
        # An island of tumour inside a cut-out is smaller than that, and stays.
        return (
            shape - shapely.union_all(near[shapely.area(near) < shape.area]) if len(near) else shape
        )

    return [
        replace(area, shape=without_holes(area.shape)) for area, is_hole in areas if not is_hole
    ]


def _asap(root: Any) -> Iterator[tuple[Region, bool]]:
    """A spline is taken as the polygon through its points, as in ASAP's own masks."""
    annotations = root.findall("Annotations/Annotation")
    groups = {annotation.get("PartOfGroup", "None").casefold() for annotation in annotations}
    # CAMELYON16 cuts _2 out of _0 and _1, and CAMELYON17 cuts normal out of metastases.
    cut_out = {"exclusion", "exclusions", "exclude", "excluded"}
    cut_out |= {"_2"} if groups <= {"_0", "_1", "_2", "none"} else set()
    cut_out |= {"normal"} if groups == {"metastases", "normal"} else set()
    for annotation in annotations:
        ordered = sorted(annotation.iterfind("*/Coordinate"), key=lambda c: int(c.get("Order", 0)))
        if annotation.attrib["Type"].lower() in _ASAP_AREAS and len(ordered) >= 3:
            group, shape = annotation.get("PartOfGroup", "None"), shapely.Polygon(_points(ordered))
            yield (
                Region(valid_area(shape), None if group == "None" else group),
                group.casefold() in cut_out,
            )


def _imagescope(root: Any) -> Iterator[tuple[Region, bool]]:
    """A region's class is its layer's name or, without that, its own text. Rulers have no area."""
    for layer in root.iterfind("Annotation"):
        for region in layer.iterfind("Regions/Region"):
            points, kind = _points(region.findall("Vertices/Vertex")), region.get("Type", "0")
            if kind == _IMAGESCOPE_ELLIPSE and len(points) >= 2:
                low, high = np.min(points, axis=0), np.max(points, axis=0)
                circle = shapely.get_coordinates(shapely.Point(0, 0).buffer(1))
                points = ((low + high + circle * (high - low)) / 2).tolist()
            if kind not in _IMAGESCOPE_LINES and len(points) >= 3:
                name = layer.get("Name") or region.get("Text") or None
                yield (
                    Region(valid_area(shapely.Polygon(points)), name),
                    region.get("NegativeROA") == "1",
                )


def _points(elements: list[Any]) -> list[list[float]]:
    """Both programs write the decimal mark of the computer's language."""
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in elements]


def valid_area(shape: shapely.Geometry) -> shapely.Geometry:
    """The area of an outline as a hand draws it."""
    if not (np.abs(shapely.get_coordinates(shape)) < 2**31).all():
        raise ValueError("it has coordinates that are no place on a slide")
    # "structure" fills a loop that a freehand outline makes, where the default would cut a hole.
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)
