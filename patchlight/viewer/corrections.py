"""What a file from QuPath or ASAP changes of a slide's marks."""

import logging
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import shapely
from pydantic import ValidationError

from patchlight.errors import InputError
from patchlight.heatmaps.page import polygons_of
from patchlight.store.review_log import Entry
from patchlight.store.reviews import ReadersWork, is_other_file, marked_areas, uuid_of
from patchlight.text import count
from patchlight.tiling.annotations import Region, is_predicted, read_annotations, unused_notes
from patchlight.viewer.result import ShownResult
from patchlight.viewer.review_files import usable_area

log = logging.getLogger(__name__)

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
