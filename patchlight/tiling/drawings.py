"""Parsers for the annotation files of QuPath, ASAP, ImageScope, HALO and NDP.view.

Each object in a file gives either a `Region` or, if it has no usable area, the name of its kind,
such as "line left open".
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import shapely
from defusedxml import ElementTree
from numpy.typing import NDArray

from patchlight.text import listing, same_text
from patchlight.tiling.reader import Box, Canvas

# The class of a rectangle that covers all that QuPath showed. Its size identifies that view.
FULL_IMAGE = "Full image"
_SAME_SIZE_PX = 2

DEEPEST_NESTING = 32
# The time to repair an outline grows much faster than its number of self-crossings, and the repair
# cannot be interrupted.
MOST_CROSSINGS = 1000
_SIDES_AT_ONCE = 16
_NEIGHBOURS_PER_SIDE = 5
# A line is an outline if its ends are no further apart than this share of its length.
WIDEST_GAP = 0.05
# Reviews and heatmaps that patchlight wrote have one of these keys, which QuPath does not keep.
_OWN_KEYS = {"patchlight", "model_id"}
_RULER = "line drawn as a ruler or arrow"
# ImageScope numbers its kinds of region, and HALO names them.
_TOOLS = {
    "0": "polygon",
    "1": "rectangle",
    "2": "ellipse",
    "3": _RULER,
    "4": _RULER,
    "5": "point",
    "polygon": "polygon",
    "spline": "polygon",
    "rectangle": "rectangle",
    "ellipse": "ellipse",
    "ruler": _RULER,
    "measurement": _RULER,
    "linearmeasure": _RULER,
    "pointer": _RULER,
    "pin": "point",
    "dot": "point",
    "pointset": "point",
}
_NDP_VIEW_TOOLS = {"freehand": "polygon", "circle": "ellipse"}
_OLD_QUPATH_KINDS = {
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
    "TMACoreObject": "tmacore",
}
# The class of a microarray's core that has none. With no class, it could be taken for a lesion.
TMA_CORE = "TMA core"


class UnknownOriginError(Exception):
    """The origin of a file's coordinates is ambiguous. The message goes after the file's name."""


class TangledError(ValueError):
    """An outline crosses itself too often."""


@dataclass(frozen=True)
class Region:
    """An area in level-0 pixels of the whole canvas, and its class if it has one.

    `id` and `metadata` are what QuPath keeps of an object through an edit.
    `parents` are the classes from which its own is derived, the nearest first.
    """

    shape: shapely.Geometry
    name: str | None
    id: str = ""
    metadata: dict[str, Any] = field(default_factory=dict)
    parents: tuple[str, ...] = ()


Drawn = Region | str


class _XmlObject(NamedTuple):
    """An object of an XML file. XML regions have no holes: a hole is a separate cut-out object."""

    drawn: Drawn
    is_cut_out: bool = False
    layer: int = 0


def parse_annotations(text: str, canvas: Canvas) -> Iterable[Drawn]:
    """Parse the text of an annotation file, in any of the formats."""
    if not text.startswith("<"):
        return _read_qupath(text, canvas)
    root = ElementTree.fromstring(text)
    if root.tag == "ASAP_Annotations":
        objects = _read_asap(root)
    elif root.tag == "Annotations":
        objects = _read_layers(root)
    elif root.tag == "annotations":
        objects = _read_ndp_view(root, canvas)
    else:
        raise ValueError(
            f"it is XML of <{root.tag}>, and not ASAP's, ImageScope's, HALO's or NDP.view's"
        )
    return _subtract_cut_outs(list(objects))


def valid_area(shape: shapely.Geometry) -> shapely.Geometry:
    """Repair a hand-drawn outline, which may cross itself, into a valid area."""
    if not (np.abs(shapely.get_coordinates(shape)) < 2**31).all():
        raise ValueError("it has coordinates that are no place on a slide")
    if not shape.is_valid and _is_tangled(shape):
        raise TangledError(
            f"an outline crosses or retraces itself more than the limit of {MOST_CROSSINGS:,} times"
        )
    # "structure" fills a loop that a freehand outline makes, where the default would cut a hole.
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def _is_tangled(shape: shapely.Geometry) -> bool:
    """Whether an outline's sides cross more often than the limit. Counting stops at the limit."""
    rings = shapely.get_rings(shapely.get_parts(shape))
    points, ring_index = shapely.get_coordinates(rings, return_index=True)
    is_within_ring = ring_index[:-1] == ring_index[1:]
    sides = np.stack([points[:-1], points[1:]], axis=1)[is_within_ring]
    tree = shapely.STRtree(shapely.linestrings(sides))

    # Retracing one line many times crosses nothing but is as slow to repair, so the number of
    # neighbouring sides is limited too.
    neighbours_left = _NEIGHBOURS_PER_SIDE * len(sides) + 500 * MOST_CROSSINGS
    crossings = 0  # Each crossing is counted twice, once for each of its sides.
    for start in range(0, len(sides), _SIDES_AT_ONCE):
        queried, near = tree.query(tree.geometries[start : start + _SIDES_AT_ONCE])
        first = sides[start + queried]
        second = sides[near]
        crossings += int(np.sum(_straddles(first, second) & _straddles(second, first)))
        neighbours_left -= len(near)
        if crossings > 2 * MOST_CROSSINGS or neighbours_left < 0:
            return True
    return False


def _straddles(lines: NDArray, segments: NDArray) -> NDArray[np.bool_]:
    """Whether each segment's ends are on opposite sides of its line. Both are (N, 2 ends, xy)."""
    direction = lines[:, 1:] - lines[:, :1]
    ends = segments - lines[:, :1]
    cross_products = direction[..., 0] * ends[..., 1] - direction[..., 1] * ends[..., 0]
    return cross_products.prod(axis=1) < 0


def _region(shape: shapely.Geometry, name: str | None, **fields: Any) -> Drawn:
    """The region that a shape and its closed lines enclose. `fields` are set on the `Region`."""
    parts = shapely.get_parts(shape)
    lines = parts[shapely.get_dimensions(parts) == 1]
    if len(lines):
        rings = [shapely.Polygon(line.coords) for line in lines if _is_closed(line)]
        shape = shapely.union_all([valid_area(part) for part in (*parts, *rings) if part.area])
    area = valid_area(shape)
    if area.area:
        region = Region(area, name or None, parents=_parent_classes(name or ""))
        return replace(region, **fields)
    if len(lines):
        return "line left open"
    if shapely.get_dimensions(shape) == 0:
        return "point"
    return "shape with no area"


def _parent_classes(name: str) -> tuple[str, ...]:
    """QuPath derives classes with colons: "a: b: c" has the parents "a: b" and "a"."""
    parents = []
    while ":" in name:
        name, _, _ = name.rpartition(":")
        parents.append(name.strip())
    return tuple(parents)


def _is_closed(line: shapely.LineString) -> bool:
    ends = shapely.get_point(line, [0, -1])
    return len(line.coords) > 3 and shapely.distance(*ends) <= WIDEST_GAP * line.length


def _read_qupath(text: str, canvas: Canvas) -> Iterator[Drawn]:
    document = json.loads(text)
    features = list(_features(document, depth=0))
    annotations = []
    unused = []
    for feature in features:
        kind = _object_type(feature)
        if kind == "tmacore" and _properties(feature).get("isMissing"):
            unused.append("core marked as missing")
        elif kind in ("annotation", "tmacore"):
            annotations.append(feature)
        else:
            unused.append("detection")
    if set(unused) == {"detection"} and not annotations:
        raise ValueError("it holds only detections or tiles, and no annotation")
    yield from unused

    drawn = []
    shapes = []
    full_images = []
    for feature in annotations:
        shape = shapely.geometry.shape(feature["geometry"])
        if same_text(_class_name(feature)) == same_text(FULL_IMAGE):
            full_images.append(shape)
        else:
            drawn.append(feature)
            shapes.append(shape)
    is_ours = isinstance(document, dict) and not _OWN_KEYS.isdisjoint(document)
    origin = canvas.qupath_corner if is_ours else _qupath_origin(canvas, shapes, full_images)
    for feature, shape in zip(drawn, shapes, strict=True):
        yield _region(
            shapely.transform(shape, lambda points: points + origin),
            _class_name(feature),
            id=str(feature.get("id", "")),
            metadata=dict(_properties(feature).get("metadata") or {}),
        )


def _qupath_origin(
    canvas: Canvas, shapes: Sequence[shapely.Geometry], full_images: Sequence[shapely.Geometry]
) -> tuple[int, int]:
    """The level-0 point from which the shapes of a QuPath file are counted.

    QuPath counts from the corner of the view that it shows. Some slides have several possible
    views, and the GeoJSON does not say which one was shown.
    """
    views = canvas.qupath_views
    if not views or not shapes:
        return canvas.qupath_corner
    if full_images:
        return _origin_by_size(views, shapely.union_all(full_images))
    possible = [view for view in views if _could_hold(view, shapes)]
    if len(possible) == 1:
        return possible[0].corner
    raise UnknownOriginError(
        "does not say where its coordinates start. QuPath can show this slide whole, or cropped to "
        "a scene or to its scanned part, and regions are off by the offset between those. In "
        "QuPath, add Objects > Annotations > Create full image annotation, give that the class "
        f"'{FULL_IMAGE}', and export it with the regions."
    )


def _could_hold(view: Box, shapes: Sequence[shapely.Geometry]) -> bool:
    """Whether the shapes could have been drawn in a view: none lies wholly beyond its edge."""
    return bool(shapely.intersects(shapely.box(0, 0, view.width, view.height), shapes).all())


def _origin_by_size(views: Sequence[Box], full_image: shapely.Geometry) -> tuple[int, int]:
    """The corner of the view that has the size of the full-image annotation."""
    _, _, width, height = full_image.bounds
    origins = {
        view.corner
        for view in views
        if max(abs(view.width - width), abs(view.height - height)) <= _SAME_SIZE_PX
    }
    if len(origins) == 1:
        return origins.pop()
    sizes = listing(f"{view.width:,} × {view.height:,}" for view in views)
    raise UnknownOriginError(
        f"has a '{FULL_IMAGE}' of {width:,.0f} × {height:,.0f} pixels, which does not single out "
        f"the slide or one of its scenes ({sizes}). Export the scene to a file of its own, and use "
        "that as the slide."
    )


def _class_name(feature: dict) -> str:
    name = _properties(feature).get("classification")
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(name.get("names", []))
    if not name and _object_type(feature) == "tmacore":
        return TMA_CORE
    return str(name or "")


def _properties(feature: dict) -> dict:
    return feature.get("properties") or {}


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
    yield from _features(_properties(feature).get("childObjects", []), depth + 1)


def _object_type(feature: dict) -> str:
    """Whether a QuPath object is an "annotation", a "tmacore", a "detection" or the like."""
    properties = _properties(feature)
    # Before QuPath 0.4 the type was in `object_type`, and before that in `id`.
    for key in ("objectType", "object_type"):
        if properties.get(key):
            return str(properties[key]).lower().replace("_", "")
    return _OLD_QUPATH_KINDS.get(str(feature.get("id")), "annotation")


def _read_asap(root: Any) -> Iterator[_XmlObject]:
    """A spline is taken as the polygon through its points, as in ASAP's own masks."""
    annotations = root.findall("Annotations/Annotation")
    groups = {annotation.get("PartOfGroup", "None").casefold() for annotation in annotations}
    cut_out_groups = {"exclusion", "exclusions", "exclude", "excluded"}
    if groups <= {"_0", "_1", "_2", "none"}:  # Of numbered groups, _2 is what is taken back.
        cut_out_groups.add("_2")
    if groups == {"metastases", "normal"}:  # Normal tissue inside the metastases.
        cut_out_groups.add("normal")
    parent_of = {group.get("Name"): group.get("PartOfGroup") for group in root.iterfind("*/Group")}
    for annotation in annotations:
        coordinates = annotation.findall("*/Coordinate")
        coordinates.sort(key=lambda coordinate: int(coordinate.get("Order", 0)))
        group = annotation.get("PartOfGroup", "None")
        drawn = _from_tool(
            annotation.attrib["Type"],
            _points(coordinates),
            None if group == "None" else group,
            parents=_parent_groups(group, parent_of),
        )
        yield _XmlObject(drawn, is_cut_out=group.casefold() in cut_out_groups)


def _parent_groups(group: str, parent_of: dict[str, str | None]) -> tuple[str, ...]:
    """An ASAP group's ancestors, the nearest first. A cycle ends the list."""
    parents: list[str] = []
    parent = parent_of.get(group)
    while parent is not None and parent not in ("None", group, *parents):
        parents.append(parent)
        parent = parent_of.get(parent)
    return tuple(parents)


def _read_layers(root: Any) -> Iterator[_XmlObject]:
    """Read ImageScope's or HALO's XML. A region's class is its layer's name, or else its text."""
    for number, layer in enumerate(root.iterfind("Annotation")):
        for region in layer.iterfind("Regions/Region"):
            drawn = _from_tool(
                region.get("Type", "0"),
                _points(region.findall("Vertices/*")),
                layer.get("Name") or region.get("Text"),
                is_open=region.get("HasEndcaps") == "1",
            )
            yield _XmlObject(drawn, is_cut_out=region.get("NegativeROA") == "1", layer=number)


def _read_ndp_view(root: Any, canvas: Canvas) -> Iterator[_XmlObject]:
    """NDP.view counts nanometres from the centre of the glass. An object's title is its class."""
    if len(root) and root.find("ndpviewstate") is None:
        raise ValueError("its <annotations> are not NDP.view's")
    centre_px, nm_per_px = np.reshape(canvas.glass or (0, 0, 1, 1), (2, 2))
    for state in root.iterfind("ndpviewstate[annotation]"):
        unit = state.findtext("coordformat", "nanometers")
        if unit != "nanometers":
            raise ValueError(f"it counts in {unit}, and not in nanometers")
        annotation = state.find("annotation")
        tool = annotation.get("type", "freehand")
        if tool == "circle":
            radius = float(annotation.findtext("radius"))
            points_nm = np.add(_ndp_point(annotation), [[-radius], [radius]])
        else:
            elements = annotation.findall("pointlist/point")
            points_nm = np.reshape([_ndp_point(element) for element in elements], (-1, 2))
        drawn = _from_tool(
            _NDP_VIEW_TOOLS.get(tool, tool),
            (centre_px + points_nm / nm_per_px).tolist(),
            state.findtext("title", "").strip(),
            is_open=annotation.findtext("closed") == "0",
        )
        yield _XmlObject(drawn)


def _ndp_point(element: Any) -> list[float]:
    return [float(element.findtext("x")), float(element.findtext("y"))]


def _from_tool(
    tool: str, points: list[list[float]], name: str | None, is_open: bool = False, **fields: Any
) -> Drawn:
    """The object that a drawing tool made. An ellipse, or HALO's rectangle, is two corners."""
    kind = _TOOLS.get(tool.lower(), "object of an unknown kind")
    if kind not in ("polygon", "rectangle", "ellipse"):
        return kind
    if len(points) < 2:
        return "point"
    low, high = np.min(points, axis=0), np.max(points, axis=0)
    if kind == "ellipse":
        circle = shapely.get_coordinates(shapely.Point(0, 0).buffer(1))
        shape = shapely.Polygon((low + high + circle * (high - low)) / 2)
    elif kind == "rectangle" and len(points) == 2:
        shape = shapely.box(*low, *high)
    elif is_open or len(points) == 2:
        shape = shapely.LineString(points)
    else:
        shape = shapely.Polygon(points)
    return _region(shape, name, **fields)


def _points(elements: list[Any]) -> list[list[float]]:
    """The X and Y of each element. A program may write decimal commas, depending on its locale."""
    points = []
    for element in elements:
        points.append([float(element.attrib[axis].replace(",", ".")) for axis in "XY"])
    return points


def _subtract_cut_outs(objects: list[_XmlObject]) -> Iterator[Drawn]:
    """Subtract each cut-out from the larger regions of its layer.

    If its layer has only cut-outs, it is subtracted from the larger regions of every layer.
    """
    regions = []
    holes = []
    hole_layers = []
    for drawn, is_cut_out, layer in objects:
        if isinstance(drawn, str):
            yield drawn
        elif is_cut_out:
            holes.append(drawn.shape)
            hole_layers.append(layer)
        else:
            regions.append((drawn, layer))
    layers_with_regions = {layer for _, layer in regions}
    tree = shapely.STRtree(holes)
    unused_holes = set(range(len(holes)))
    for region, layer in regions:
        own_holes = []
        for index in tree.query(region.shape, predicate="intersects"):
            applies = hole_layers[index] == layer or hole_layers[index] not in layers_with_regions
            # An island of tumour inside a cut-out is smaller than the cut-out, and is kept.
            if applies and holes[index].area < region.shape.area:
                own_holes.append(index)
        unused_holes.difference_update(own_holes)
        shape = region.shape
        if own_holes:
            shape = shape - shapely.union_all(tree.geometries[own_holes])
        yield replace(region, shape=shape) if shape.area else "shape with no area"
    for _ in unused_holes:
        yield "cut-out in no region"
