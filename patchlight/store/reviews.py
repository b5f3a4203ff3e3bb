"""What each reader has made of each slide, by their latest entries."""

import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from patchlight.store.folder import OutputFolder
from patchlight.store.review_log import Entry, read_entries


@dataclass(frozen=True)
class Review:
    """One reader's view of one slide.

    Attributes:
        verdict: "agree", "disagree" or nothing, about the call of the model `model_id`.
        blind_diagnosis: Their last diagnosis before they were shown the call.
        changed_after_call: Whether the diagnosis was given with the call in sight, and differs from
            the blind one or, if there is none, from the slide's label.
    """

    slide: str
    reader: str
    time: int
    model_id: str
    verdict: str
    diagnosis: str
    blind_diagnosis: str
    changed_after_call: bool
    label: str | None
    comments: list[str]
    accepted: int
    rejected: int
    regions: int


def read_reviews(folder: OutputFolder) -> list[Review]:
    entries, histories = read_entries(folder), defaultdict(list)
    for entry in entries:
        if entry.slide:
            histories[entry.slide, entry.reader].append(entry)
    standing = {entry.id for entry in latest(entries)}
    return [_review(history, standing) for _, history in sorted(histories.items())]


def latest(entries: Iterable[Entry]) -> list[Entry]:
    """Of entries in order of time, those that no later one has replaced."""
    return list({entry.subject: entry for entry in entries}.values())


def marked_areas(entries: Iterable[Entry]) -> dict[str, Entry]:
    """A slide's regions and judged findings, by the UUID under which QuPath knows each.

    A finding that was corrected in QuPath is a region with that finding's UUID.
    """
    areas = {}
    for entry in sorted(latest(entries), key=lambda entry: entry.time):
        if entry.kind == "region":
            areas[entry.key] = entry
        elif entry.kind == "finding":
            areas[uuid_of(entry.reader, entry.key)] = entry
    return {key: entry for key, entry in areas.items() if entry.polygons}


def uuid_of(*parts: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, repr(parts)))


def _review(history: list[Entry], standing: set[str]) -> Review:
    def now(kind: str) -> list[Entry]:
        return [
            e for e in history if e.kind == kind and e.id in standing and (e.text or e.polygons)
        ]

    verdict, diagnosis = (next(iter(now(kind)), None) for kind in ("verdict", "diagnosis"))
    blind = [e.text for e in history if e.kind == "diagnosis" and e.text and not e.had_seen_call]
    before = blind[-1] if blind else history[0].label
    judged = [entry.text for entry in now("finding")]
    return Review(
        slide=history[0].slide,
        reader=history[0].reader,
        time=history[-1].time,
        model_id=(verdict or history[-1]).model_id,
        verdict=verdict.text if verdict else "",
        diagnosis=diagnosis.text if diagnosis else "",
        blind_diagnosis=blind[-1] if blind else "",
        changed_after_call=bool(
            diagnosis and diagnosis.had_seen_call and before not in (None, diagnosis.text)
        ),
        label=history[0].label,
        comments=[entry.text for entry in now("comment")],
        accepted=judged.count("accepted"),
        rejected=judged.count("rejected"),
        regions=len(now("region")),
    )
