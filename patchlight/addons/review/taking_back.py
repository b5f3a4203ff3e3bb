"""Joining readers' entries to a folder, and bringing the files that show them up to date."""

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
    is_other_file,
    marked_areas,
    read_entries,
    uuid_of,
    write_reviews_table,
)
from patchlight.addons.review.result import ShownResult
from patchlight.atomic import until_settled, write_text
from patchlight.errors import InputError
from patchlight.heatmaps.page import polygons_of
from patchlight.store.records import digest
from patchlight.tasks.base import Task
from patchlight.text import count, listing
from patchlight.tiling.annotations import Region, is_predicted, read_annotations, unused_notes
from patchlight.tiling.drawings import MOST_CROSSINGS, TangledError, valid_area
from patchlight.tiling.reader import Canvas

log = logging.getLogger(__name__)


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


QUPATH_READER = "QuPath"
# Rounding moves an outline by up to half a pixel, which is no correction.
SAME_WITHIN_PX = 1.0


def corrections(result: ShownResult, slide: str, path: Path, reader: str) -> list[Entry]:
    """The entries that make a slide's marks those of a QuPath or ASAP file."""
    canvas = result.canvas(slide)
    annotations = read_annotations(path, canvas)
    regions, corner = annotations.regions, canvas.qupath_corner
    if any(
        is_other_file(r.metadata.get("fingerprint"), result.fingerprints[slide]) for r in regions
    ):
        raise InputError(
            f"Its regions were drawn on another file than the one that {slide} has now. Draw them "
            "again on this one."
        )
    for note in unused_notes([annotations]):
        log.warning("%s: %s", path.name, note)
    if untouched := sum(is_predicted(region.name) for region in regions):
        log.warning(
            "%s: not taken are %s with the model's class. To accept one, give it a class of your "
            "own.",
            path.name,
            count(untouched, "lesion"),
        )
    earlier = [entry for entry in ReadersWork.read(result.folder).entries if entry.slide == slide]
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
            for change in _changes(marked_areas(earlier), drawn, corner, reader)
        ]
    except ValidationError as error:
        raise InputError(f"A name in {path.name}, or the reader's, is too long.") from error


def _changes(
    marked: dict[str, Entry], drawn: list[Region], corner: Iterable[int], reader: str
) -> Iterator[dict[str, Any]]:
    kept, origin = set(), tuple(corner)
    for region in drawn:
        shape, name = shapely.transform(region.shape, lambda xy: xy - origin), region.name or ""
        key = _key(region, reader)
        kept.add(key)
        if key not in marked or not _is_same(marked[key], shape, name):
            yield {"key": key, "of_class": name, "polygons": polygons_of(shape)}
    times = (str(region.metadata.get("as_of")) for region in drawn)
    as_of = max((int(text) for text in times if text.isdecimal()), default=-1)
    for key, entry in marked.items():
        was_in_the_file = entry.time <= as_of or (entry.from_file and entry.reader == reader)
        if key not in kept and was_in_the_file:
            yield {"key": key}


def _key(region: Region, reader: str) -> str:
    """QuPath's own UUID. A file without any must give the same keys each time that it is read."""
    try:
        return str(uuid.UUID(region.id))
    except ValueError:
        return uuid_of(reader, region.name or "", region.shape.wkb_hex)


def _is_same(entry: Entry, shape: shapely.Geometry, name: str) -> bool:
    moved = usable_area(entry).symmetric_difference(shape).area
    is_named_alike = name == entry.of_class or (name == "Rejected" and not entry.of_class)
    return is_named_alike and moved <= SAME_WITHIN_PX * shape.length / 2


TANGLED = f"that crosses or retraces itself more than the limit of {MOST_CROSSINGS:,} times"


class Joined(NamedTuple):
    """The entries that were new, and how many regions were not taken, by their fault and slide."""

    new: list[Entry]
    faults: Counter[tuple[str, str]]


def join_entries(result: ShownResult, entries: Collection[Entry]) -> Joined:
    """Store the entries, and bring their slides' files up to date."""
    slides = {entry.slide for entry in entries} - {""}
    if lacking := sorted(slides - result.fingerprints.keys()):
        raise InputError(
            f"It is about slides that this folder lacks: {listing(lacking)}. Collect it into the "
            "folder from which its copy was made."
        )
    canvas, sound, faults = cache(result.canvas), [], Counter[tuple[str, str]]()
    for entry in entries:
        if entry.polygons and (fault := _fault(entry, canvas(entry.slide))):
            faults[fault, entry.slide] += 1
        else:
            sound.append(_stamped(result, entry))
    new = add_entries(result.folder, sound)
    if any(not entry.slide for entry in new):  # A reader's name is in every file of theirs.
        slides |= {entry.slide for entry in read_entries(result.folder)} - {""}
    update_files(result, slides)
    return Joined(new, faults)


def update_files(result: ShownResult, slides: Collection[str]) -> None:
    """Write these slides' regions and the table. What QuPath has saved over a file is kept."""
    folder = result.folder
    add_entries(folder, _ties(result))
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
    """With the slide's label, and with what a page of format version 1 did not record."""
    if not entry.slide:
        return entry
    prediction = result.predictions.get(entry.slide)
    call = result.calls.get(entry.slide, "") if entry.model_id == result.info.model_id else ""
    return entry.model_copy(
        update={
            "label": prediction and prediction.label,
            "call": entry.call or call,
            "fingerprint": entry.fingerprint or result.fingerprints[entry.slide],
        }
    )


def _ties(result: ShownResult) -> Iterator[Entry]:
    """Entries that tie those in a log of format version 1 to the files that their slides have."""
    untied = {e.slide: e.time for e in read_entries(result.folder) if not e.fingerprint}
    for slide, entered in untied.items():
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
    """Why an outline is no region, if so."""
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
    return (
        ""
        if area.intersects(shapely.box(left, top, left + width, top + height))
        else "off the slide"
    )


def _keep_edits(result: ShownResult, slide: str) -> bool:
    """Take in what was saved over a slide's file. Gives whether it can now be written."""
    if is_as_written(path := result.folder.review(slide)):
        return True
    try:
        edits = corrections(result, slide, path, QUPATH_READER)
    except InputError as error:
        log.warning("%s is left as it is, and lacks the newest marks. %s", path, error)
        return False
    add_entries(result.folder, (_stamped(result, entry) for entry in edits))
    return True
