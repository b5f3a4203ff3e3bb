"""Adding readers' entries to a folder, and updating its GeoJSON files and reviews.csv."""

import json
import logging
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import shapely
from pydantic import ValidationError

from patchlight.addons.review.agreement import region_colour
from patchlight.addons.review.log import (
    Entry,
    ReadersWork,
    add_entries,
    annotated_areas,
    read_entries,
    uuid_of,
    write_reviews_table,
)
from patchlight.addons.review.result import ShownResult
from patchlight.atomic import until_settled, write_text
from patchlight.errors import InputError
from patchlight.heatmaps.exports import CANDIDATE_SUFFIX
from patchlight.heatmaps.page import polygons_of
from patchlight.store.outcomes import is_other_file
from patchlight.store.records import digest
from patchlight.tasks.base import Task
from patchlight.text import count, listing
from patchlight.tiling.annotations import Region, is_predicted, read_annotations, unused_notes
from patchlight.tiling.drawings import MOST_CROSSINGS, TangledError, valid_area
from patchlight.tiling.reader import Canvas

log = logging.getLogger(__name__)

QUPATH_READER = "QuPath"
# Rounding moves an outline by up to half a pixel, which is no correction.
SAME_WITHIN_PX = 1.0
TANGLED = f"that crosses or retraces itself more than the limit of {MOST_CROSSINGS:,} times"


def area_of(entry: Entry) -> shapely.Geometry:
    """Return an entry's polygons as one valid area. Too many crossings raise `TangledError`."""
    return valid_area(shapely.MultiPolygon([(outer, holes) for outer, *holes in entry.polygons]))


def usable_area(entry: Entry) -> shapely.Geometry:
    """Like `area_of`, but a tangled outline, which format version 1 allowed, has no area."""
    with suppress(TangledError):
        return area_of(entry)
    return shapely.Polygon()


def write_regions(path: Path, entries: list[Entry], task: Task, names: Mapping[str, str]) -> None:
    """Write one slide's annotations as GeoJSON for QuPath.

    QuPath keeps each annotation's metadata. When the file comes back, `as_of` shows which
    annotations its editor had seen, and `fingerprint` on which slide file they were drawn.
    """
    as_of = str(max(entry.time for entry in entries))
    features = []
    for key, entry in annotated_areas(entries).items():
        metadata = {"reader": names[entry.reader], "as_of": as_of}
        if entry.fingerprint:
            metadata["fingerprint"] = entry.fingerprint
        if entry.kind == "finding":
            metadata["finding"] = entry.text
        name = entry.of_class or ("Rejected" if entry.text == "rejected" else "")
        properties: dict[str, Any] = {"objectType": "annotation", "metadata": metadata}
        if name:
            colour = list(bytes.fromhex(region_colour(task, name).removeprefix("#")))
            properties["classification"] = {"name": name, "color": colour}
        area = usable_area(entry)
        if area.area:
            geometry = shapely.geometry.mapping(area)
            features.append(
                {"type": "Feature", "id": key, "geometry": geometry, "properties": properties}
            )
    document = {"type": "FeatureCollection", "patchlight": digest(features), "features": features}
    write_text(path, json.dumps(document) + "\n")


def is_as_written(path: Path) -> bool:
    """Whether a slide's GeoJSON is missing or unedited, and so holds nothing that the log lacks."""
    with suppress(ValueError, KeyError, TypeError):
        document = json.loads(path.read_bytes()) if path.exists() else None
        return document is None or document["patchlight"] == digest(document["features"])
    return False


def corrections(result: ShownResult, slide: str, path: Path, reader: str) -> list[Entry]:
    """Return the entries that make a slide's annotations match a QuPath or ASAP file."""
    canvas = result.canvas(slide)
    annotations = read_annotations(path, canvas)
    regions = annotations.regions
    if any(
        is_other_file(r.metadata.get("fingerprint"), result.fingerprints[slide]) for r in regions
    ):
        raise InputError(
            f"Its regions were drawn on another file than the one that {slide} has now. Draw them "
            "again on this one."
        )
    for note in unused_notes([annotations]):
        log.warning("%s: %s", path.name, note)
    untouched = Counter(
        "candidate" if str(region.name).endswith(CANDIDATE_SUFFIX) else "lesion"
        for region in regions
        if is_predicted(region.name)
    )
    if untouched:
        log.warning(
            "%s: not taken: %s with the model's class. To accept one, give it a class of your own.",
            path.name,
            " and ".join(count(number, kind) for kind, number in untouched.items()),
        )
    earlier = ReadersWork.read(result.folder, only={slide}).entries
    now = max([time.time_ns() // 10**6, *(entry.time + 1 for entry in earlier)])
    about: dict[str, Any] = {
        "time": now,
        "reader": reader,
        "slide": slide,
        "model_id": result.info.model_id,
    }
    drawn = [region for region in regions if not is_predicted(region.name)]
    try:
        return [
            Entry(id=str(uuid.uuid4()), kind="region", from_file=True, **about, **change)
            for change in _changes(annotated_areas(earlier), drawn, canvas.qupath_corner, reader)
        ]
    except ValidationError as error:
        raise InputError(f"A name in {path.name}, or the reader's, is too long.") from error


def _changes(
    annotated: dict[str, Entry], drawn: list[Region], corner: Iterable[int], reader: str
) -> Iterator[dict[str, Any]]:
    """Yield an entry's fields for each region that was added, changed or deleted in the file."""
    kept = set()
    origin = tuple(corner)
    for region in drawn:
        shape = shapely.transform(region.shape, lambda xy: xy - origin)
        name = region.name or ""
        key = _key(region, reader)
        kept.add(key)
        if key not in annotated or not _is_same(annotated[key], shape, name):
            yield {"key": key, "of_class": name, "polygons": polygons_of(shape)}
    times = (str(region.metadata.get("as_of")) for region in drawn)
    as_of = max((int(text) for text in times if text.isdecimal()), default=-1)
    for key, entry in annotated.items():
        was_in_the_file = entry.time <= as_of or (entry.from_file and entry.reader == reader)
        if key not in kept and was_in_the_file:
            yield {"key": key}


def _key(region: Region, reader: str) -> str:
    """Return the region's UUID from QuPath or, without one, a UUID derived from its content."""
    try:
        return str(uuid.UUID(region.id))
    except ValueError:
        return uuid_of(reader, region.name or "", region.shape.wkb_hex)


def _is_same(entry: Entry, shape: shapely.Geometry, name: str) -> bool:
    moved = usable_area(entry).symmetric_difference(shape).area
    is_named_alike = name == entry.of_class or (name == "Rejected" and not entry.of_class)
    return is_named_alike and moved <= SAME_WITHIN_PX * shape.length / 2


class Joined(NamedTuple):
    """The entries that were new, and how many regions were not taken, by their fault and slide."""

    new: list[Entry]
    faults: Counter[tuple[str, str]]


def join_entries(result: ShownResult, entries: Collection[Entry]) -> Joined:
    """Store the entries, and bring their slides' files up to date."""
    joined = store_entries(result, entries)
    slides = {entry.slide for entry in entries}
    if any(not entry.slide for entry in joined.new):  # A reader's name is in every file of theirs.
        slides |= {entry.slide for entry in read_entries(result.folder)}
    update_files(result, slides - {""})
    return joined


def store_entries(result: ShownResult, entries: Collection[Entry]) -> Joined:
    """Add the entries to the log, except for outlines that cannot be regions."""
    slides = {entry.slide for entry in entries} - {""}
    lacking = sorted(slides - result.fingerprints.keys())
    if lacking:
        raise InputError(
            f"It is about slides that this folder lacks: {listing(lacking)}. Collect it into the "
            "folder from which its copy was made."
        )
    canvas = cache(result.canvas)
    valid = []
    faults: Counter[tuple[str, str]] = Counter()
    for entry in entries:
        fault = _fault(entry, canvas(entry.slide)) if entry.polygons else ""
        if fault:
            faults[fault, entry.slide] += 1
        else:
            valid.append(_stamped(result, entry))
    return Joined(add_entries(result.folder, valid), faults)


def update_files(result: ShownResult, slides: Collection[str]) -> None:
    """Write these slides' regions and the table. What QuPath has saved over a file is kept."""
    folder = result.folder
    add_entries(folder, _fingerprint_entries(result))
    writable = {slide for slide in slides if _keep_edits(result, slide)}
    for work in until_settled(lambda: ReadersWork.read(folder)):
        areas = defaultdict(list)
        for entry in work.entries:
            if entry.slide in writable and entry.kind in ("region", "finding"):
                areas[entry.slide].append(entry)
        for slide, entries in areas.items():
            write_regions(folder.review(slide), entries, result.task, work.names)
        if work.names:
            write_reviews_table(folder.reviews_table, work.reviews(), result.predictions)


def _stamped(result: ShownResult, entry: Entry) -> Entry:
    """Add the slide's label to an entry, and what a page of format version 1 did not record."""
    if not entry.slide:
        return entry
    prediction = result.predictions.get(entry.slide)
    shown = result.calls.get(entry.slide, "") if entry.model_id == result.info.model_id else ""
    return entry.model_copy(
        update={
            "label": prediction.label if prediction else None,
            "call": entry.call or shown,
            "fingerprint": entry.fingerprint or result.fingerprints[entry.slide],
        }
    )


def _fingerprint_entries(result: ShownResult) -> Iterator[Entry]:
    """Yield entries that tie a log of format version 1 to its slides' current files."""
    without_fingerprint = {
        e.slide: e.time for e in read_entries(result.folder) if not e.fingerprint
    }
    for slide, entered in without_fingerprint.items():
        if fingerprint := result.fingerprints.get(slide):
            yield Entry(
                id=uuid_of("file", slide),
                time=entered,
                reader="-",
                kind="file",
                slide=slide,
                fingerprint=fingerprint,
            )


def _fault(entry: Entry, canvas: Canvas) -> str:
    """Return why an outline cannot be a region, or "" if it can."""
    try:
        area = area_of(entry)
    except TangledError:
        return TANGLED
    if not area.area:
        return "with no area"
    if canvas.bounds is None:
        return ""
    x, y, width, height = canvas.bounds
    left, top = x - canvas.qupath_corner[0], y - canvas.qupath_corner[1]
    slide_box = shapely.box(left, top, left + width, top + height)
    return "" if area.intersects(slide_box) else "off the slide"


def _keep_edits(result: ShownResult, slide: str) -> bool:
    """Log edits that were saved over a slide's GeoJSON, and return whether it can be written."""
    path = result.folder.review(slide)
    if is_as_written(path):
        return True
    try:
        edits = corrections(result, slide, path, QUPATH_READER)
    except InputError as error:
        log.warning("%s is left as it is, and lacks the newest annotations. %s", path, error)
        return False
    add_entries(result.folder, (_stamped(result, entry) for entry in edits))
    return True
