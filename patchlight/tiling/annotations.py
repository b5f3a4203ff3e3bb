"""A file of regions that someone has drawn, and which patches they cover."""

import gzip
import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import contourpy
import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.errors import ShapelyError

from patchlight.errors import InputError
from patchlight.text import count, decode, listing, same_text
from patchlight.tiling.drawings import DEEPEST_NESTING, Region, UnknownOriginError, drawn_objects
from patchlight.tiling.reader import Canvas

LARGEST_ANNOTATION_BYTES = 100_000_000
ANNOTATED_SHARE = 0.5
# The class of areas that count neither for nor against.
IGNORED = "ignore"
_UNREADABLE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, SyntaxError, RecursionError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, ShapelyError)


@dataclass(frozen=True)
class Annotations:
    """A file's regions, and the kind of each thing in it that is not used, such as "line"."""

    regions: list[Region]
    unused: tuple[str, ...] = ()

    def class_names(self) -> set[str]:
        """The regions' classes, and those from which they are derived."""
        return {name for r in self.regions for name in (r.name, *r.parents) if name}

    def as_classes(self, is_known: Callable[[str], object]) -> "Annotations":
        """The same, with each region of a derived class under its nearest parent that is known."""
        names = (
            (r, next(filter(is_known, (r.name or "", *r.parents)), r.name)) for r in self.regions
        )
        return replace(self, regions=[replace(region, name=name or None) for region, name in names])

    def without_ignored(self) -> "Annotations":
        """The other regions, less the areas that are to be ignored."""
        regions = self.as_classes(IGNORED.__eq__).regions
        holes = shapely.union_all([r.shape for r in regions if r.name == IGNORED])
        rest = [r for r in regions if r.name != IGNORED]
        return replace(
            self, regions=[replace(r, shape=r.shape - holes) for r in rest] if holes else rest
        )

    def only(self, is_known: Callable[[str], object]) -> "Annotations":
        """The regions of the known classes. The others count as unused."""
        regions = self.as_classes(is_known).regions
        others = (r.name for r in regions if not is_known(r.name or ""))
        kinds = (f"region of {repr(name) if name else 'no class'}" for name in others)
        return Annotations([r for r in regions if is_known(r.name or "")], (*self.unused, *kinds))


def unused_notes(files: Iterable[Annotations]) -> list[str]:
    """A sentence that counts what is not used in these files, if there is any such thing."""
    sizes = Counter(kind for file in files for kind in file.unused)
    parts = ((kind.partition(" "), size) for kind, size in sorted(sizes.items()))
    counted = listing(
        (f"{count(size, noun)} {rest}".strip() for (noun, _, rest), size in parts), 20
    )
    return [f"Not used of the annotations: {counted}."] if sizes else []


def is_predicted(name: str | None) -> bool:
    """Whether a class is one with which a model's own lesions are exported."""
    return (name or "").casefold().startswith("predicted")


def read_annotations(path: Path, canvas: Canvas | None) -> Annotations:
    """The areas in a file, on a slide's canvas. With none, they keep the file's own coordinates."""
    try:
        text = decode(_unpacked(path), path).lstrip()
        if canvas and not canvas.glass and "<ndpviewstate" in text:
            raise InputError(
                f"{path} is NDP.view's, and counts from the middle of the glass, which only "
                "Hamamatsu's own slides state. If this is one, extract it again with --retile or, "
                "for another tool's features, give --slide-folder."
            )
        objects = list(drawn_objects(text, canvas or Canvas()))
    except UnknownOriginError as error:
        raise InputError(f"{path} {error}") from error
    except _UNREADABLE + _MALFORMED as error:
        cause = str(error)
        if isinstance(error, RecursionError):
            cause = f"it is nested more than {DEEPEST_NESTING} deep"
        elif isinstance(error, KeyError):
            cause = f"it lacks {error}"
        raise InputError(
            f"{path} cannot be read as annotations: {cause}. Save it again from the program that "
            "drew it; in QuPath, with File > Export objects as GeoJSON."
        ) from error
    x, y, width, height = canvas.bounds if canvas and canvas.bounds else (-1e10, -1e10, 2e10, 2e10)
    slide = shapely.box(x, y, x + width, y + height)
    objects = [
        "region outside the slide" if isinstance(o, Region) and not slide.intersects(o.shape) else o
        for o in objects
    ]
    return Annotations(
        [_if_ignored(o) for o in objects if isinstance(o, Region)],
        tuple(o for o in objects if isinstance(o, str)),
    )


def _if_ignored(region: Region) -> Region:
    """QuPath's own class for such areas is Ignore*."""
    is_ignored = (region.name or "").casefold().rstrip("*") == IGNORED
    return replace(region, parents=(*region.parents, IGNORED)) if is_ignored else region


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


def require_classes(
    option: str, wanted: Collection[str], files: Iterable[Annotations], source: Path
) -> None:
    """Each wanted class must be in at least one file. Files are read only until all are found."""
    missing = {same_text(name): name for name in wanted}
    present: set[str] = set()
    has_files = False
    for file in files:
        has_files = True
        present |= file.class_names()
        for name in present:
            missing.pop(same_text(name), None)
        if not missing:
            return
    if has_files:
        raise InputError(
            f"{option} names {listing(map(repr, missing.values()))}, which no region in {source} "
            f"has. Its classes are: {listing(map(repr, sorted(present)), 30) or 'none'}. Correct "
            f"the option. To undo one that a folder or model remembers, give {option} ''."
        )


def mask_classes(values: Iterable[str]) -> list[str]:
    """The classes of pairs such as 2=cancer. Masks that have nothing to ignore are ordinary."""
    names = (pair.partition("=")[2].strip() for pair in values)
    return [name for name in dict.fromkeys(names) if name != IGNORED]


def contours(field: NDArray, level: float) -> shapely.Geometry:
    """The area above a level, in pixels from the centre of the field's first."""
    generator = contourpy.contour_generator(z=field, fill_type="ChunkCombinedOffsetOffset")
    (points,), (rings,), (polygons,) = generator.filled(level, np.inf)  # type: ignore[misc]
    if points is None:
        return shapely.MultiPolygon()
    kind = shapely.GeometryType.POLYGON
    return shapely.multipolygons(shapely.from_ragged_array(kind, points, (rings, polygons)))


def area_of(mask: NDArray[np.bool_]) -> shapely.Geometry:
    """A mask's true pixels, in pixels from its corner."""
    return shapely.transform(contours(np.pad(mask, 1), 0.5), lambda points: points - 0.5)
