"""All that readers have done: the log of entries, each reader's latest review, and reviews.csv.

Each batch is a file of its own, named by its content. So two tabs, readers or servers need no lock,
and a batch that arrives twice changes nothing.
"""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from patchlight.cautions import Caution, CautionKind
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import SlidePrediction
from patchlight.store.records import Record, digest, load_record, write_table
from patchlight.text import count, listing, same_text

Name = Annotated[str, Field(max_length=1000)]
Pixel = Annotated[float, Field(gt=-(2**31), lt=2**31)]
Ring = Annotated[tuple[tuple[Pixel, Pixel], ...], Field(min_length=3)]


class Entry(Record):
    """One thing that a reader did. It replaces the earlier entries about the same `subject`.

    Attributes:
        time: Milliseconds since 1970.
        reader: The reader's id. In format version 1 their name was their id.
        kind: A "choice" is a blind diagnosis that is not yet recorded, and "reader" gives a reader
            a name. The last two are for entries of format version 1: "name" gives a reader's to the
            reader `text`, and "file" gives a slide's their `fingerprint`.
        key: Which comment, region or finding.
        text: The verdict, diagnosis, comment or name, or "accepted" or "rejected". Empty
            withdraws it.
        polygons: Of a region or finding, in level-0 pixels from the corner of the slide's bounds.
        call: What the model `model_id` said of the slide.
        had_seen_call: Whether that had been shown to the reader.
        fingerprint: Of the slide's file that the reader saw.
        label: The slide's label when the entry joined the folder.
    """

    id: Name
    time: Annotated[int, Field(ge=0, lt=10**14)]
    reader: Annotated[Name, Field(min_length=1)]
    slide: Name = ""
    kind: Literal[
        "verdict", "diagnosis", "choice", "comment", "region", "finding", "reader", "name", "file"
    ]
    key: Name = ""
    text: Annotated[str, Field(max_length=20_000)] = ""
    of_class: Name = ""
    polygons: tuple[Annotated[tuple[Ring, ...], Field(min_length=1)], ...] = ()
    model_id: Name = ""
    call: Name = ""
    had_seen_call: bool = True
    fingerprint: Name = ""
    from_file: bool = False
    label: str | None = None

    @property
    def subject(self) -> tuple[str, ...]:
        """A region is the same region whoever corrects it. All else is each reader's own."""
        return self.slide, self.kind, self.key, "" if self.kind == "region" else self.reader


class Batch(Record):
    """Entries as they are stored and sent back.

    Attributes:
        pseudonyms: Names the key to a copy's pseudonyms.
        study: What the copy's model predicts.
    """

    format_version: int = 3
    pseudonyms: Annotated[str, Field(pattern=r"^[0-9a-f]{0,32}$")] = ""
    study: str = ""
    entries: tuple[Entry, ...]


def add_entries(folder: OutputFolder, entries: Iterable[Entry]) -> list[Entry]:
    """Store those that are new, and give them."""
    known = {entry.id for entry in read_entries(folder)}
    if new := [entry for entry in entries if entry.id not in known]:
        Batch(entries=tuple(new)).save(folder.review_log / f"{digest([e.id for e in new])}.json")
    return new


def read_entries(folder: OutputFolder) -> list[Entry]:
    """The entries in order of time, with those of format version 1 upgraded."""
    batches = map(_batch, sorted(folder.review_log.glob("[!.]*.json")))
    entries = {entry.id: entry for batch in batches for entry in batch.entries}.values()
    ordered = sorted(entries, key=lambda entry: (entry.time, entry.id))
    readers = {entry.reader: entry.text for entry in ordered if entry.kind == "name" and entry.text}
    files = {entry.slide: entry.fingerprint for entry in ordered if entry.kind == "file"}

    def upgraded(entry: Entry) -> Entry:
        reader = readers.get(entry.reader, entry.reader)
        fingerprint = entry.fingerprint or files.get(entry.slide, "")
        if (reader, fingerprint) == (entry.reader, entry.fingerprint):
            return entry
        return entry.model_copy(update={"reader": reader, "fingerprint": fingerprint})

    return list(map(upgraded, ordered))


@lru_cache(100_000)
def _batch(path: Path) -> Batch:
    if (batch := load_record(Batch, path)) is None:
        raise InputError(
            f"{path} is damaged, and held a reader's work. Restore it, or move it out of "
            f"{path.parent.name}/ to go on without it."
        )
    return batch


# Any other id is a name: one given to `collect`, or one from a log of format version 1.
_MADE_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Review:
    """One reader's view of one slide.

    Attributes:
        reader: Their name, made unlike any other reader's.
        verdict: "agree", "disagree" or nothing, about the `call` of the model `model_id`.
        blind_diagnosis: Their diagnosis before they were first shown a call.
        changed_after_call: Whether the diagnosis was given with the call in sight, and differs from
            the blind one or, if there is none, from the slide's label.
        findings: "accepted" or "rejected", by each judged finding's key.
    """

    slide: str
    reader: str
    reader_id: str
    time: int
    model_id: str
    call: str
    verdict: str
    diagnosis: str
    blind_diagnosis: str
    changed_after_call: bool
    label: str | None
    comments: list[str]
    findings: dict[str, str]
    regions: list[Entry]

    @property
    def accepted(self) -> int:
        return list(self.findings.values()).count("accepted")

    @property
    def rejected(self) -> int:
        return list(self.findings.values()).count("rejected")

    @property
    def is_empty(self) -> bool:
        said = (self.verdict, self.diagnosis, self.blind_diagnosis)
        return not any((*said, self.comments, self.findings, self.regions))


@dataclass(frozen=True)
class ReadersWork:
    """A folder's entries, apart from those made on a file that its slide no longer has."""

    entries: list[Entry]
    outdated: list[Entry]
    names: dict[str, str]

    @classmethod
    def read(cls, folder: OutputFolder) -> "ReadersWork":
        logged, entries, outdated = read_entries(folder), [], []
        now = {
            slide: slide_fingerprint(load_record(Outcome, folder.outcome(slide)))
            for slide in {entry.slide for entry in logged if entry.fingerprint}
        }
        for entry in logged:
            if is_other_file(entry.fingerprint, now.get(entry.slide, "")):
                outdated.append(entry)
            else:
                entries.append(entry)
        return cls(entries, outdated, _names(logged))

    def reviews(self) -> list[Review]:
        return _reviews(self.entries, self.names)

    def left_out(self, only: str | None = None) -> list[Caution]:
        """A caution that names the reviews of replaced slides, or of one, if there are any."""
        readers = defaultdict(list)
        for review in _reviews(self.outdated, self.names):
            if only in (None, review.slide):
                readers[review.slide].append(review.reader)
        named = (f"{slide} by {' and '.join(names)}" for slide, names in readers.items())
        if not readers:
            return []
        slides = count(len(readers), "slide")
        return [CautionKind.OUTDATED_REVIEWS(slides=slides, reviews=listing(named, 20))]


def read_reviews(folder: OutputFolder) -> list[Review]:
    return ReadersWork.read(folder).reviews()


def slide_fingerprint(outcome: Outcome | None) -> str:
    """What ties a review to a slide's file. Another tool's features tell nothing of that."""
    return digest(outcome.inputs.fingerprint) if outcome and outcome.inputs else ""


def is_other_file(then: object, now: str) -> bool:
    """Whether two fingerprints are both known, and differ."""
    return bool(then and now and then != now)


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


def _names(entries: list[Entry]) -> dict[str, str]:
    """Each reader's name by their id. Those who share one are told apart by the id's start."""
    given = {e.reader: e.text.strip() for e in entries if e.kind == "reader"}
    names = {
        reader: given.get(reader)
        or (f"Reader {reader[:4]}" if _MADE_ID.fullmatch(reader) else reader)
        for reader in dict.fromkeys(e.reader for e in entries if e.slide and e.kind != "file")
    }
    uses = Counter(map(same_text, names.values()))
    return {
        reader: name if name == reader or uses[same_text(name)] == 1 else f"{name} ({reader[:4]})"
        for reader, name in names.items()
    }


def _reviews(entries: list[Entry], names: dict[str, str]) -> list[Review]:
    histories, standing = defaultdict(list), {entry.id for entry in latest(entries)}
    for entry in entries:
        if entry.slide and entry.kind != "file":
            histories[entry.slide, names[entry.reader], entry.reader].append(entry)
    reviews = (_review(histories[key], standing, key[1]) for key in sorted(histories))
    return [review for review in reviews if not review.is_empty]


def _review(history: list[Entry], standing: set[str], name: str) -> Review:
    def now(kind: str) -> list[Entry]:
        return [
            e for e in history if e.kind == kind and e.id in standing and (e.text or e.polygons)
        ]

    verdict, blind = next(iter(now("verdict")), None), _blind_diagnosis(history)
    given = [entry for entry in history if entry.kind == "diagnosis"] or now("choice")
    diagnosis = given[-1].text if given and not _withdraws(verdict, given[-1]) else ""
    before = blind or history[0].label
    denies_blind = bool(verdict and verdict.text == "disagree" and blind and blind == verdict.call)
    return Review(
        slide=history[0].slide,
        reader=name,
        reader_id=history[0].reader,
        time=history[-1].time,
        model_id=(verdict or history[-1]).model_id,
        call=(verdict or history[-1]).call,
        verdict=verdict.text if verdict else "",
        diagnosis=diagnosis,
        blind_diagnosis=blind,
        changed_after_call=before not in (None, diagnosis) if diagnosis else denies_blind,
        label=history[0].label,
        comments=[entry.text for entry in now("comment")],
        findings={entry.key: entry.text for entry in now("finding")},
        regions=now("region"),
    )


def _withdraws(verdict: Entry | None, diagnosis: Entry) -> bool:
    """Whether a later Disagree rejects the very diagnosis that the reader had given.

    A page clears such a diagnosis itself, but not one that was given in another copy or browser.
    """
    if verdict is None or verdict.text != "disagree":
        return False
    return verdict.time >= diagnosis.time and verdict.call == diagnosis.text


def _blind_diagnosis(history: list[Entry]) -> str:
    """Recording one shows the call, so only the first is blind. Until then, it is the choice."""
    unseen = list(takewhile(lambda entry: not entry.had_seen_call, history))
    recorded = [entry.text for entry in unseen if entry.kind == "diagnosis" and entry.text]
    chosen = [entry.text for entry in unseen if entry.kind == "choice"]
    return next(iter(recorded or chosen[::-1]), "")


def write_reviews_table(
    path: Path, reviews: Iterable[Review], predictions: Mapping[str, SlidePrediction]
) -> None:
    rows = [_row(review, predictions.get(review.slide)) for review in reviews]
    columns = dict.fromkeys(column for row in rows for column in row) or ("slide", "reader")
    write_table(path, list(columns), rows)


def _row(review: Review, now: SlidePrediction | None) -> dict[str, object]:
    """`prediction` is the call that the reader was given. A later model's stands beside it."""
    call = now.of_slide.prediction if now else ""
    is_same_model = now is not None and review.model_id in ("", now.model_id)
    return {
        "slide": review.slide,
        "patient": now and now.patient,
        "reader": review.reader,
        "verdict": review.verdict,
        "diagnosis": review.diagnosis,
        "blind_diagnosis": review.blind_diagnosis,
        "changed_after_call": review.changed_after_call,
        "label_before": review.label,
        "prediction": review.call or (call if is_same_model else ""),
        "comment": "\n".join(review.comments),
        "findings_accepted": review.accepted,
        "findings_rejected": review.rejected,
        "regions": len(review.regions),
        "reviewed_model": review.model_id,
        "time": datetime.fromtimestamp(review.time // 1000, UTC).isoformat(),
    } | ({} if is_same_model else {"prediction_now": call})
