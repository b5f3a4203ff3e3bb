"""Joining readers' work to a folder: a page's entries, a returned file, or one from QuPath."""

import logging
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import shapely
from pydantic import ValidationError

from patchlight.atomic import until_settled
from patchlight.errors import InputError
from patchlight.heatmaps.page import polygons_of
from patchlight.store.outcomes import read_outcomes
from patchlight.store.records import load_record, parse_record
from patchlight.store.review_log import Batch, Entry, add_entries, read_entries
from patchlight.store.reviews import marked_areas, read_reviews, uuid_of
from patchlight.text import count, listing, read_text
from patchlight.tiling.annotations import (
    LARGEST_ANNOTATION_BYTES,
    Region,
    is_predicted,
    read_annotations,
    unused_notes,
)
from patchlight.viewer.pseudonyms import ShareKey
from patchlight.viewer.result import ShownResult
from patchlight.viewer.review_files import (
    area_of,
    is_as_written,
    write_regions,
    write_reviews_table,
)

log = logging.getLogger(__name__)

QUPATH_READER = "QuPath"
# Rounding moves an outline by up to half a pixel, which is no correction.
SAME_WITHIN_PX = 1.0


def join_entries(result: ShownResult, entries: Collection[Entry]) -> list[Entry]:
    """Store the entries, and bring their slides' files up to date. Gives those that were new."""
    folder, slides = result.folder, {entry.slide for entry in entries} - {""}
    unknown = slides - result.predictions.keys()
    if unknown and (lacking := sorted(unknown - read_outcomes(folder).keys())):
        raise InputError(f"It is about slides that this folder lacks: {listing(lacking)}.")
    labels = {slide: prediction.label for slide, prediction in result.predictions.items()}
    new = add_entries(
        folder, (e.model_copy(update={"label": labels.get(e.slide)}) for e in entries)
    )
    if any(entry.kind == "name" for entry in new):
        slides |= {entry.slide for entry in read_entries(folder)} - {""}
    update_files(result, slides)
    return new


def update_files(result: ShownResult, slides: Collection[str]) -> None:
    """Write these slides' regions and the table. What QuPath has saved over a file is kept."""
    folder = result.folder
    writable = [slide for slide in slides if _keep_edits(result, slide)]
    for entries in until_settled(lambda: read_entries(folder)):
        for slide in writable:
            if areas := [
                e for e in entries if e.slide == slide and e.kind in ("region", "finding")
            ]:
                write_regions(folder.review(slide), areas, result.task.background)
        if entries:
            write_reviews_table(folder.reviews_table, read_reviews(folder), result.predictions)


def returned_entries(result: ShownResult, path: Path) -> list[Entry]:
    """The entries in a file from a shared copy, under the slides' own names."""
    try:
        batch = parse_record(Batch, read_text(path, LARGEST_ANNOTATION_BYTES), path)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            "It is neither a review from a shared copy, nor named after a slide as a file from "
            "QuPath must be. If it was cut short, ask for it again."
        ) from error
    if not batch.pseudonyms:
        return list(batch.entries)
    key = load_record(ShareKey, path := result.folder.share_key(batch.pseudonyms))
    if key is None:
        raise InputError(
            f"It is from a blind copy whose key, {path}, is not there. Collect it into the folder "
            "from which that copy was made."
        )
    return [e.model_copy(update={"slide": key.slides.get(e.slide, e.slide)}) for e in batch.entries]


def corrections(result: ShownResult, slide: str, path: Path, reader: str) -> list[Entry]:
    """The entries that make a slide's marks those of a QuPath or ASAP file."""
    canvas = result.scores(slide).overview.canvas
    annotations = read_annotations(path, canvas)
    regions, corner = annotations.regions, canvas.qupath_corner
    for note in unused_notes([annotations]):
        log.warning("%s: %s", path.name, note)
    if untouched := sum(is_predicted(region.name) for region in regions):
        log.warning(
            "%s: not taken are %s with the model's class. To accept one, give it a class of your "
            "own.",
            path.name,
            count(untouched, "lesion"),
        )
    earlier = [entry for entry in read_entries(result.folder) if entry.slide == slide]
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
    moved = area_of(entry).symmetric_difference(shape).area
    is_named_alike = name == entry.of_class or (name == "Rejected" and not entry.of_class)
    return is_named_alike and moved <= SAME_WITHIN_PX * shape.length / 2


def _keep_edits(result: ShownResult, slide: str) -> bool:
    """Take in what was saved over a slide's file. Gives whether it can now be written."""
    if is_as_written(path := result.folder.review(slide)):
        return True
    try:
        add_entries(result.folder, corrections(result, slide, path, QUPATH_READER))
    except (InputError, KeyError) as error:
        log.warning("%s is left as it is, and lacks the newest marks. %s", path, error)
        return False
    return True
