"""What QuPath, ASAP, ImageScope, HALO and NDP.view save of what is drawn in them.

Each object of a file gives a `Region`, or else the kind of thing that it is, such as "line".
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

# Where the coordinates of a QuPath file start, on a slide that QuPath can show in several ways.
# QuPath counts from the corner of what it shows, and its GeoJSON does not say what that was.

# The class of a rectangle that covers all that QuPath showed. Its size tells which view that was.
FULL_IMAGE = "Full image"
_SAME_SIZE_PX = 2


class UnknownOriginError(Exception):
    """The regions could lie in several places. The message follows the file's name."""


def qupath_origin(
    canvas: Canvas, shapes: Sequence[shapely.Geometry], full_images: Sequence[shapely.Geometry]
) -> tuple[int, int]:
    """The level-0 point from which these shapes are counted."""
    views = canvas.qupath_views
    if not views or not shapes:
        return canvas.qupath_corner
    if full_images:
        return _origin_by_size(views, shapely.union_all(full_images))
    possible = [view for view in views if _reaches_all(view, shapes)]
    if len(possible) == 1:
        return possible[0].x, possible[0].y
    raise UnknownOriginError(
        "does not say where its coordinates start. QuPath can show this slide whole, or cropped to "
        "a scene or to its scanned part, and regions are off by the offset between those. In "
        "QuPath, add Objects > Annotations > Create full image annotation, give that the class "
        f"'{FULL_IMAGE}', and export it with the regions."
    )


def _reaches_all(view: Box, shapes: Sequence[shapely.Geometry]) -> bool:
    """Nothing can have been drawn beyond the edge of the view."""
    return bool(shapely.intersects(shapely.box(0, 0, view.width, view.height), shapes).all())


def _origin_by_size(views: Sequence[Box], full_image: shapely.Geometry) -> tuple[int, int]:
    _, _, width, height = full_image.bounds
    origins = {
        (view.x, view.y)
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


DEEPEST_NESTING = 32
# Untangling an outline takes far longer than its crossings grow, and cannot be interrupted.
MOST_CROSSINGS = 1000
_SIDES_AT_ONCE, _MEETINGS_A_SIDE = 16, 5
# A line is an outline if its ends are no further apart than this share of its length.
WIDEST_GAP = 0.05
# Reviews and heatmaps that patchlight wrote have one of these keys, which QuPath does not keep.
_OWN_KEYS = {"patchlight", "model_id"}
_RULER = "line drawn as a ruler or arrow"
# ImageScope numbers its kinds of region, and HALO names them.
_TOOLS = {
    **dict.fromkeys(("0", "polygon", "spline"), "polygon"),
    **dict.fromkeys(("1", "rectangle"), "rectangle"),
    **dict.fromkeys(("2", "ellipse"), "ellipse"),
    **dict.fromkeys(("3", "4", "ruler", "measurement", "linearmeasure", "pointer"), _RULER),
    **dict.fromkeys(("5", "pin", "dot", "pointset"), "point"),
}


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


class _Stroke(NamedTuple):
    """An object of an XML file. Those have no holes, so a cut-out is an area of its own."""

    drawn: Drawn
    is_cut_out: bool = False
    layer: int = 0


def drawn_objects(text: str, canvas: Canvas) -> Iterable[Drawn]:
    if not text.startswith("<"):
        return _qupath(text, canvas)
    root = ElementTree.fromstring(text)
    readers = {"ASAP_Annotations": _asap, "Annotations": _layers, "annotations": _ndp_view}
    if root.tag not in readers:
        raise ValueError(
            f"it is XML of <{root.tag}>, and not ASAP's, ImageScope's, HALO's or NDP.view's"
        )
    strokes = list(readers[root.tag](root, canvas))
    if (
        not strokes
        and root.tag == "annotations"
        and len(root)
        and root.find("ndpviewstate") is None
    ):
        raise ValueError("its <annotations> are not NDP.view's")
    return _with_holes(strokes)


def valid_area(shape: shapely.Geometry) -> shapely.Geometry:
    """The area of an outline as a hand draws it."""
    if not (np.abs(shapely.get_coordinates(shape)) < 2**31).all():
        raise ValueError("it has coordinates that are no place on a slide")
    if not shape.is_valid and _is_tangled(shape):
        raise TangledError(
            f"an outline crosses or retraces itself more than the limit of {MOST_CROSSINGS:,} times"
        )
    # "structure" fills a loop that a freehand outline makes, where the default would cut a hole.
    return shapely.make_valid(shape, method="structure", keep_collapsed=False)


def _is_tangled(shape: shapely.Geometry) -> bool:
    """Whether its sides cross more often than the limit. Counting stops there."""
    points, ring = shapely.get_coordinates(
        shapely.get_rings(shapely.get_parts(shape)), return_index=True
    )
    sides = np.stack([points[:-1], points[1:]], axis=1)[ring[:-1] == ring[1:]]
    tree, crossings = shapely.STRtree(shapely.linestrings(sides)), 0

    def straddle(first: NDArray, second: NDArray) -> NDArray[np.bool_]:
        along, ends = first[:, 1:] - first[:, :1], second - first[:, :1]
        return (along[..., 0] * ends[..., 1] - along[..., 1] * ends[..., 0]).prod(axis=1) < 0

    # Going over one line again and again crosses nothing, but takes as long to untangle.
    meetings_left = _MEETINGS_A_SIDE * len(sides) + 500 * MOST_CROSSINGS
    for start in range(0, len(sides), _SIDES_AT_ONCE):
        some, near = tree.query(tree.geometries[start : start + _SIDES_AT_ONCE])
        first, second = sides[start + some], sides[near]
        crossings += int(np.sum(straddle(first, second) & straddle(second, first)))
        meetings_left -= len(near)
        if crossings > 2 * MOST_CROSSINGS or meetings_left < 0:  # Each is met from both its sides.
            return True
    return False


def _region(shape: shapely.Geometry, name: str | None, **more: Any) -> Drawn:
    """The area of a shape and of the closed lines in it. QuPath parts a derived class by colons."""
    parts = shapely.get_parts(shape)
    if len(lines := parts[shapely.get_dimensions(parts) == 1]):
        rings = [shapely.Polygon(line.coords) for line in lines if _is_closed(line)]
        shape = shapely.union_all([valid_area(part) for part in (*parts, *rings) if part.area])
    if not (area := valid_area(shape)).area:
        return (
            "line left open"
            if len(lines)
            else "point"
            if shapely.get_dimensions(shape) == 0
            else "shape with no area"
        )
    words = (name or "").split(":")
    parents = (":".join(words[:end]).strip() for end in range(len(words) - 1, 0, -1))
    return replace(Region(area, name or None, parents=tuple(parents)), **more)


def _is_closed(line: shapely.LineString) -> bool:
    ends = shapely.get_point(line, [0, -1])
    return len(line.coords) > 3 and shapely.distance(*ends) <= WIDEST_GAP * line.length


def _qupath(text: str, canvas: Canvas) -> Iterator[Drawn]:
    document = json.loads(text)
    features = list(_features(document, depth=0))
    annotations = [feature for feature in features if _kind(feature) == "annotation"]
    if features and not annotations:
        raise ValueError("it holds only detections or tiles, and no annotation")
    yield from ("detection" for feature in features if _kind(feature) != "annotation")
    drawn = [feature for feature in annotations if not _is_full_image(feature)]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in drawn]
    full_images = [shapely.geometry.shape(f["geometry"]) for f in annotations if _is_full_image(f)]
    is_ours = isinstance(document, dict) and not _OWN_KEYS.isdisjoint(document)
    origin = canvas.qupath_corner if is_ours else qupath_origin(canvas, shapes, full_images)
    for feature, shape in zip(drawn, shapes, strict=True):
        metadata = dict((feature.get("properties") or {}).get("metadata") or {})
        shifted = shapely.transform(shape, lambda points: points + origin)
        yield _region(shifted, _class(feature), id=str(feature.get("id", "")), metadata=metadata)


def _class(feature: dict) -> str:
    name = (feature.get("properties") or {}).get("classification")
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(name.get("names", []))
    return str(name or "")


def _is_full_image(feature: dict) -> bool:
    return same_text(_class(feature)) == same_text(FULL_IMAGE)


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


def _asap(root: Any, _: Canvas) -> Iterator[_Stroke]:
    """A spline is taken as the polygon through its points, as in ASAP's own masks."""
    annotations = root.findall("Annotations/Annotation")
    groups = {annotation.get("PartOfGroup", "None").casefold() for annotation in annotations}
    parent_of = {group.get("Name"): group.get("PartOfGroup") for group in root.iterfind("*/Group")}
    # CAMELYON16 cuts _2 out of _0 and _1, and CAMELYON17 cuts normal out of metastases.
    cut_out = {"exclusion", "exclusions", "exclude", "excluded"}
    cut_out |= {"_2"} if groups <= {"_0", "_1", "_2", "none"} else set()
    cut_out |= {"normal"} if groups == {"metastases", "normal"} else set()
    for annotation in annotations:
        ordered = sorted(annotation.iterfind("*/Coordinate"), key=lambda c: int(c.get("Order", 0)))
        lineage = [group := annotation.get("PartOfGroup", "None")]
        while (parent := parent_of.get(lineage[-1])) not in (None, "None", *lineage):
            lineage.append(parent)
        name = None if group == "None" else group
        drawn = _by_tool(
            annotation.attrib["Type"], _points(ordered), name, parents=tuple(lineage[1:])
        )
        yield _Stroke(drawn, group.casefold() in cut_out)


def _layers(root: Any, _: Canvas) -> Iterator[_Stroke]:
    """ImageScope's and HALO's. A region's class is its layer's name or, without that, its text."""
    for number, layer in enumerate(root.iterfind("Annotation")):
        for region in layer.iterfind("Regions/Region"):
            points, name = (
                _points(region.findall("Vertices/*")),
                layer.get("Name") or region.get("Text"),
            )
            drawn = _by_tool(
                region.get("Type", "0"), points, name, is_open=region.get("HasEndcaps") == "1"
            )
            yield _Stroke(drawn, region.get("NegativeROA") == "1", number)


def _ndp_view(root: Any, canvas: Canvas) -> Iterator[_Stroke]:
    """Its coordinates are nanometres from the middle of the glass, and its title is the class."""
    middle, nanometres = np.reshape(canvas.glass or (0, 0, 1, 1), (2, 2))
    for state in root.iterfind("ndpviewstate[annotation]"):
        if (unit := state.findtext("coordformat", "nanometers")) != "nanometers":
            raise ValueError(f"it counts in {unit}, and not in nanometers")
        mark = state.find("annotation")
        tool, places = mark.get("type", "freehand"), mark.findall("pointlist/point")
        points = np.reshape(
            [[float(place.findtext(axis)) for axis in "xy"] for place in places], (-1, 2)
        )
        if tool == "circle":
            centre, radius = (
                [float(mark.findtext(axis)) for axis in "xy"],
                float(mark.findtext("radius")),
            )
            points = np.add(centre, [[-radius], [radius]])
        tool = {"freehand": "polygon", "circle": "ellipse"}.get(tool, tool)
        title, is_open = state.findtext("title", "").strip(), mark.findtext("closed") == "0"
        yield _Stroke(
            _by_tool(tool, (middle + points / nanometres).tolist(), title, is_open=is_open)
        )


def _by_tool(
    tool: str, points: list[list[float]], name: str | None, is_open: bool = False, **more: Any
) -> Drawn:
    """What a tool has drawn. An ellipse, and in HALO a rectangle, is given by two corners."""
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
    else:
        shape = (shapely.LineString if is_open or len(points) == 2 else shapely.Polygon)(points)
    return _region(shape, name, **more)


def _points(elements: list[Any]) -> list[list[float]]:
    """These programs write the decimal mark of the computer's language."""
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in elements]


def _with_holes(strokes: list[_Stroke]) -> Iterator[Drawn]:
    """A cut-out is taken from the larger areas of its layer or, if that has none, of any."""
    yield from (stroke.drawn for stroke in strokes if isinstance(stroke.drawn, str))
    areas = [
        (drawn, is_cut, layer) for drawn, is_cut, layer in strokes if isinstance(drawn, Region)
    ]
    filled = {layer for _, is_cut, layer in areas if not is_cut}
    holes = [(region.shape, layer) for region, is_cut, layer in areas if is_cut]
    tree, idle = shapely.STRtree([shape for shape, _ in holes]), set(range(len(holes)))
    for region, _, layer in (area for area in areas if not area[1]):
        # An island of tumour inside a cut-out is smaller than that, and stays.
        near = [
            k for k in tree.query(region.shape, predicate="intersects")
            if holes[k][0].area < region.shape.area and holes[k][1] not in filled - {layer}
        ]  # fmt: skip
        idle -= set(near)
        rest = region.shape - shapely.union_all(tree.geometries[near]) if near else region.shape
        yield replace(region, shape=rest) if rest.area else "shape with no area"
    yield from ["cut-out in no region"] * len(idle)
