"""Reading an annotation file, choosing its classes, and measuring which patches it covers."""

import gzip
import io
import re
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
from patchlight.tiling.drawings import (
    DEEPEST_NESTING,
    Region,
    UnknownOriginError,
    parse_annotations,
)
from patchlight.tiling.reader import Box, Canvas

LARGEST_ANNOTATION_BYTES = 100_000_000
ANNOTATED_SHARE = 0.5
# The class of areas that count as neither positive nor negative.
IGNORED = "ignore"
_UNREADABLE = (OSError, EOFError, zlib.error, zipfile.BadZipFile, SyntaxError, RecursionError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, ShapelyError)


@dataclass(frozen=True)
class Annotations:
    """A file's regions. `unused` has the kind of each object that is not used, such as "line"."""

    regions: list[Region]
    unused: tuple[str, ...] = ()

    def class_names(self) -> set[str]:
        """The regions' classes and their parent classes."""
        names: set[str] = set()
        for region in self.regions:
            names.update(name for name in (region.name, *region.parents) if name)
        return names

    def as_classes(self, is_known: Callable[[str], object]) -> "Annotations":
        """A copy in which a region of an unknown class takes its nearest known parent class."""
        regions = []
        for region in self.regions:
            lineage = (region.name or "", *region.parents)
            name = next((name for name in lineage if is_known(name)), region.name)
            regions.append(replace(region, name=name or None))
        return replace(self, regions=regions)

    def without_ignored(self) -> "Annotations":
        """A copy without the ignored regions, whose area is also cut out of the other regions."""
        regions = self.as_classes(lambda name: name == IGNORED).regions
        ignored = shapely.union_all([region.shape for region in regions if region.name == IGNORED])
        kept = [region for region in regions if region.name != IGNORED]
        if not ignored.is_empty:
            kept = [replace(region, shape=region.shape - ignored) for region in kept]
        return replace(self, regions=kept)

    def only(self, is_known: Callable[[str], object]) -> "Annotations":
        """A copy with the regions of the known classes. The other regions count as unused."""
        kept = []
        unused = list(self.unused)
        for region in self.as_classes(is_known).regions:
            if is_known(region.name or ""):
                kept.append(region)
            elif region.name:
                unused.append(f"region of {region.name!r}")
            else:
                unused.append("region of no class")
        return Annotations(kept, tuple(unused))


def unused_notes(files: Iterable[Annotations]) -> list[str]:
    """A sentence that counts the unused objects in these files. Empty if all are used."""
    totals = Counter(kind for file in files for kind in file.unused)
    if not totals:
        return []
    phrases = []
    for kind, total in sorted(totals.items()):
        noun, _, rest = kind.partition(" ")  # Only the first word becomes plural.
        phrases.append(f"{count(total, noun)} {rest}".strip())
    return [f"Not used of the annotations: {listing(phrases, 20)}."]


def is_predicted(name: str | None) -> bool:
    """Whether a class name is of the kind under which patchlight exports predicted lesions."""
    return (name or "").casefold().startswith("predicted")


def read_annotations(path: Path, canvas: Canvas | None) -> Annotations:
    """A file's regions on a slide's canvas. Without a canvas, they keep the file's coordinates."""
    try:
        text = decode(_read_unpacked(path)).lstrip()
        if canvas and not canvas.glass and "<ndpviewstate" in text:
            raise InputError(
                f"{path} is NDP.view's, and counts from the middle of the glass, which only "
                "Hamamatsu's own slides state. If this is one, extract it again with --retile or, "
                "for another tool's features, give --slide-folder."
            )
        objects = list(parse_annotations(text, canvas or Canvas()))
    except UnknownOriginError as error:
        raise InputError(f"{path} {error}") from error
    except _UNREADABLE + _MALFORMED as error:
        raise InputError(
            f"{path} cannot be read as annotations: {_cause(error)}. Save it again from the "
            "program that drew it; in QuPath, with File > Export objects as GeoJSON."
        ) from error

    bounds = canvas.bounds if canvas else None
    regions = []
    unused = []
    for drawn in objects:
        if isinstance(drawn, str):
            unused.append(drawn)
        elif bounds and not _outline(bounds).intersects(drawn.shape):
            unused.append("region outside the slide")
        else:
            regions.append(_with_ignored_parent(drawn))
    return Annotations(regions, tuple(unused))


def _outline(box: Box) -> shapely.Polygon:
    return shapely.box(box.x, box.y, box.x + box.width, box.y + box.height)


def _cause(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"it is nested more than {DEEPEST_NESTING} deep"
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(error)


def _read_unpacked(path: Path) -> bytes:
    """A file's bytes, decompressed if it is a gzip file or a zip archive of one file."""
    data = _read_limited(path.open("rb"))
    if data.startswith(b"\x1f\x8b"):
        return _read_limited(gzip.open(io.BytesIO(data)))
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(f"it holds {len(names)} files, not one")
        return _read_limited(archive.open(names[0]))
    return data


def _read_limited(file: Any) -> bytes:
    with file:
        data = file.read(LARGEST_ANNOTATION_BYTES + 1)
    if len(data) > LARGEST_ANNOTATION_BYTES:
        limit = f"{LARGEST_ANNOTATION_BYTES // 10**6} MB"
        raise ValueError(f"it is over the limit of {limit}; leave out cells and detections")
    return data


def _with_ignored_parent(region: Region) -> Region:
    """Make `IGNORED` a parent of any spelling of that class, such as QuPath's "Ignore*"."""
    if (region.name or "").casefold().rstrip("*") == IGNORED:
        return replace(region, parents=(*region.parents, IGNORED))
    return region


def is_annotated(
    regions: list[Region],
    coords: NDArray[np.int64],
    footprint_px: float,
    known: NDArray | float = 1,
) -> NDArray[np.bool_]:
    """Whether at least half of each patch, or of its `known` share, lies in the regions."""
    return is_mostly_covered(covered(regions, coords, footprint_px), known)


def is_mostly_covered(shares: NDArray, known: NDArray | float) -> NDArray[np.bool_]:
    """`is_annotated`, from the shares that `covered` gives."""
    return (np.asarray(known) > 0) & (shares >= ANNOTATED_SHARE * known - 1e-9)


def known_shares(regions: list[Region], coords: NDArray[np.int64], footprint_px: float) -> NDArray:
    """The share of each patch outside the ignored regions, rounded so that slivers do not count."""
    ignored = [region for region in regions if region.name == IGNORED]
    return (1 - covered(ignored, coords, footprint_px)).round(2)


def joined(regions: list[Region]) -> shapely.Geometry:
    """The area of all the regions. A mask's one region is slow to join, and needs no joining."""
    if len(regions) == 1:
        return regions[0].shape
    return shapely.union_all([region.shape for region in regions])


def covered(regions: list[Region], coords: NDArray[np.int64], footprint_px: float) -> NDArray:
    """The share of each patch that lies in the regions."""
    patches = shapely.box(*coords.T, *(coords + footprint_px).T)
    areas = shapely.get_parts(joined(regions))
    shapely.prepare(areas)
    # One entry for each pair of an area and a patch that it touches.
    area_index, patch_index = shapely.STRtree(patches).query(areas, predicate="intersects")
    own_shares = shapely.area(areas) / footprint_px**2
    shares = own_shares[area_index].clip(max=1)
    areas = areas[area_index]
    patches = patches[patch_index]
    # Intersections are slow, so they are computed only if neither shape lies inside the other.
    on_edge = ~(shapely.contains(areas, patches) | shapely.contains(patches, areas))
    overlaps = shapely.intersection(areas[on_edge], patches[on_edge])
    shares[on_edge] = shapely.area(overlaps) / footprint_px**2
    return np.bincount(patch_index, shares, minlength=len(coords))


def require_classes(
    option: str, wanted: Collection[str], files: Iterable[Annotations], source: Path
) -> None:
    """Refuse a wanted class that is in no file. Files are read only until all are found.

    Of numbered classes, such as _0 and _1 or Gleason 3 to 5, a part of a cohort may lack some.
    """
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
    unknown = [name for name in missing.values() if not _is_absent_number(name, wanted, present)]
    if has_files and unknown:
        raise InputError(
            f"{option} names {listing(map(repr, unknown))}, which no region in {source} "
            f"has. Its classes are: {listing(map(repr, sorted(present)), 30) or 'none'}. Correct "
            f"the option. To undo one that a folder or model remembers, give {option} ''."
        )


def _is_absent_number(name: str, wanted: Collection[str], present: Collection[str]) -> bool:
    """Whether the files have this class under other numbers, and all of those are wanted too.

    The name is then no misspelling of a class that would be lost.
    """

    def series(text: str) -> str:
        return re.sub(r"\d+", "0", same_text(text))

    siblings = {same_text(other) for other in present if series(other) == series(name)}
    return bool(siblings) and siblings <= {same_text(other) for other in wanted}


def mask_classes(values: Iterable[str]) -> list[str]:
    """The classes in pairs such as 2=cancer, except `IGNORED`, which no mask needs to have."""
    names = (pair.partition("=")[2].strip() for pair in values)
    return [name for name in dict.fromkeys(names) if name != IGNORED]


def contours(field: NDArray, level: float) -> shapely.Geometry:
    """The area in which a finite field is above a level. The origin is its first pixel's centre."""
    places = np.indices(field.shape, np.float64)
    # `contour_generator` would double the time, by copying the grid and searching it for NaN.
    generator = contourpy.SerialContourGenerator(
        x=places[1],
        y=places[0],
        z=field.astype(np.float64),
        mask=None,  # type: ignore[arg-type]
        corner_mask=True,
        line_type=contourpy.LineType.Separate,
        fill_type=contourpy.FillType.ChunkCombinedOffsetOffset,
        quad_as_tri=False,
        z_interp=contourpy.ZInterp.Linear,
    )
    (points,), (rings,), (polygons,) = generator.filled(level, np.inf)  # type: ignore[misc]
    if points is None:
        return shapely.MultiPolygon()
    kind = shapely.GeometryType.POLYGON
    return shapely.multipolygons(shapely.from_ragged_array(kind, points, (rings, polygons)))


def area_of(mask: NDArray[np.bool_]) -> shapely.Geometry:
    """The area of a mask's true pixels. The origin is the mask's top-left corner."""
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return shapely.MultiPolygon()
    occupied = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    corner = (columns[0] - 0.5, rows[0] - 0.5)
    return shapely.transform(contours(np.pad(occupied, 1), 0.5), lambda points: points + corner)
