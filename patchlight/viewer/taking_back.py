"""Joining readers' entries to a folder, and bringing the files that show them up to date."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

import shapely

from patchlight.atomic import until_settled
from patchlight.errors import InputError
from patchlight.store.review_log import Entry, add_entries, read_entries
from patchlight.store.review_table import write_reviews_table
from patchlight.store.reviews import ReadersWork, uuid_of
from patchlight.text import listing
from patchlight.tiling.drawings import MOST_CROSSINGS, TangledError
from patchlight.tiling.reader import Canvas
from patchlight.viewer.corrections import QUPATH_READER, corrections
from patchlight.viewer.result import ShownResult
from patchlight.viewer.review_files import area_of, is_as_written, write_regions

log = logging.getLogger(__name__)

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
    for slide, time in untied.items():
        if fingerprint := result.fingerprints.get(slide):
            yield Entry(
                id=uuid_of("file", slide),
                time=time,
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
