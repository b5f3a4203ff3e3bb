"""All that readers have done: the log of entries, each reader's latest review, and reviews.csv.

Each batch is a file of its own, named by its content. So two tabs, readers or servers need no lock,
and a batch that arrives twice changes nothing.
"""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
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
from patchlight.store.outcomes import Outcome, is_other_file, slide_fingerprint
from patchlight.store.predictions import SlidePrediction
from patchlight.store.records import Record, digest, load_record, write_table
from patchlight.text import count, listing, same_text

Name = Annotated[str, Field(max_length=1000)]
Pixel = Annotated[float, Field(gt=-(2**31), lt=2**31)]
Ring = Annotated[tuple[tuple[Pixel, Pixel], ...], Field(min_length=3)]
# A reader id that a page generated. Any other id is a name, which was given to `collect` or comes
# from a log of format version 1.
_GENERATED_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Entry(Record):
    """One thing that a reader did. It replaces the earlier entries about the same `subject`.

    Attributes:
        time: Milliseconds since 1970.
        reader: The reader's id. In format version 1 their name was their id.
        kind: A "choice" is a blind diagnosis that is not yet recorded, and "reader" gives a reader
            a name. "name" and "file" upgrade entries of format version 1: "name" moves a reader's
            entries to the reader `text`, and "file" gives a slide's entries their `fingerprint`.
        key: Which comment, region or finding.
        text: The verdict, diagnosis, comment or name, or "accepted" or "rejected". Empty
            withdraws it.
        polygons: Of a region or finding, in level-0 pixels from the corner of the slide's bounds.
        is_candidate: Whether the finding was shown as a candidate, and not as a lesion.
        call: The prediction of the model `model_id` for the slide.
        had_seen_call: Whether that prediction had been shown to the reader.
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
    is_candidate: bool = False
    model_id: Name = ""
    call: Name = ""
    had_seen_call: bool = True
    fingerprint: Name = ""
    from_file: bool = False
    label: str | None = None

    @property
    def subject(self) -> tuple[str, ...]:
        """What the entry is about. Readers share regions, but have their own other entries."""
        return self.slide, self.kind, self.key, "" if self.kind == "region" else self.reader


class Batch(Record):
    """Entries as they are stored and sent back.

    Attributes:
        pseudonyms: Names the key to a copy's pseudonyms.
        study: What the copy's model predicts.
    """

    format_version: int = 4
    pseudonyms: Annotated[str, Field(pattern=r"^[0-9a-f]{0,32}$")] = ""
    study: str = ""
    entries: tuple[Entry, ...]


def add_entries(folder: OutputFolder, entries: Iterable[Entry]) -> list[Entry]:
    """Store the entries that are not yet in the log, and return them."""
    known = {entry.id for entry in read_entries(folder)}
    new = [entry for entry in entries if entry.id not in known]
    if new:
        Batch(entries=tuple(new)).save(folder.review_log / f"{digest([e.id for e in new])}.json")
    return new


def read_entries(folder: OutputFolder) -> list[Entry]:
    """The entries in order of time, with those of format version 1 upgraded."""
    batches = map(_load_batch, sorted(folder.review_log.glob("[!.]*.json"), key=str))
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
def _load_batch(path: Path) -> Batch:
    batch = load_record(Batch, path)
    if batch is None:
        raise InputError(
            f"{path} is damaged, and held a reader's work. Restore it, or move it out of "
            f"{path.parent.name}/ to go on without it."
        )
    return batch


@dataclass(frozen=True)
class Review:
    """One reader's view of one slide.

    Attributes:
        reader: Their name, made unique among the readers.
        verdict: "agree", "disagree" or nothing, about the prediction.
        call: The prediction that the reader was shown, by the model `model_id`.
        blind_diagnosis: Their diagnosis before they were first shown a prediction.
        changed_after_call: Whether the diagnosis was given after seeing the prediction, and differs
            from the blind one or, if there is none, from the slide's label.
        findings: "accepted" or "rejected", by each judged finding's key.
        candidates: The keys of the judged findings that were shown as candidates.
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
    candidates: set[str]
    regions: list[Entry]

    @property
    def accepted(self) -> int:
        return list(self.findings.values()).count("accepted")

    @property
    def rejected(self) -> int:
        return list(self.findings.values()).count("rejected")

    def answers(self, model_id: str) -> bool:
        """Whether it has a diagnosis, or a verdict on this model. Less is only a begun review."""
        return bool(self.diagnosis or (self.verdict and self.model_id in ("", model_id)))

    @property
    def is_empty(self) -> bool:
        answers = (self.verdict, self.diagnosis, self.blind_diagnosis)
        return not any((*answers, self.comments, self.findings, self.regions))


@dataclass(frozen=True)
class ReadersWork:
    """A folder's entries. The `outdated` ones were made on a slide file that has been replaced."""

    entries: list[Entry]
    outdated: list[Entry]
    names: dict[str, str]

    @classmethod
    def read(cls, folder: OutputFolder, only: Collection[str] | None = None) -> "ReadersWork":
        """All readers' names, with the entries of every slide or `only` of some."""
        logged = read_entries(folder)
        names = _names(logged)
        if only is not None:
            logged = [entry for entry in logged if entry.slide in only]
        slides = {entry.slide for entry in logged if entry.fingerprint}
        fingerprints = {
            slide: slide_fingerprint(load_record(Outcome, folder.outcome(slide)))
            for slide in slides
        }
        entries = []
        outdated = []
        for entry in logged:
            if is_other_file(entry.fingerprint, fingerprints.get(entry.slide, "")):
                outdated.append(entry)
            else:
                entries.append(entry)
        return cls(entries, outdated, names)

    def reviews(self) -> list[Review]:
        return _reviews(self.entries, self.names)

    def left_out(self, only: str | None = None) -> list[Caution]:
        """Return a caution about reviews of replaced files: of all slides, or `only` of one."""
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


def latest(entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries that no later one has replaced. They must come in order of time."""
    return list({entry.subject: entry for entry in entries}.values())


def annotated_areas(entries: Iterable[Entry]) -> dict[str, Entry]:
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
    """Map each reader's id to their name. A name that is shared gets the start of the id added."""
    given = {entry.reader: entry.text.strip() for entry in entries if entry.kind == "reader"}
    names = {}
    for reader in dict.fromkeys(e.reader for e in entries if e.slide and e.kind != "file"):
        if given.get(reader):
            names[reader] = given[reader]
        elif _GENERATED_ID.fullmatch(reader):
            names[reader] = f"Reader {reader[:4]}"
        else:
            names[reader] = reader
    uses = Counter(same_text(name) for name in names.values())
    for reader, name in names.items():
        if name != reader and uses[same_text(name)] > 1:
            names[reader] = f"{name} ({reader[:4]})"
    return names


def _reviews(entries: list[Entry], names: dict[str, str]) -> list[Review]:
    current_ids = {entry.id for entry in latest(entries)}
    histories = defaultdict(list)
    for entry in entries:
        if entry.slide and entry.kind != "file":
            histories[entry.slide, names[entry.reader], entry.reader].append(entry)
    reviews = []
    for slide, name, reader_id in sorted(histories):
        review = _review(histories[slide, name, reader_id], current_ids, name)
        if not review.is_empty:
            reviews.append(review)
    return reviews


def _review(history: list[Entry], current_ids: set[str], name: str) -> Review:
    """Summarise one reader's entries on one slide. `current_ids` have not been replaced."""
    current: dict[str, list[Entry]] = defaultdict(list)
    for entry in history:
        if entry.id in current_ids and (entry.text or entry.polygons):
            current[entry.kind].append(entry)
    verdict = current["verdict"][0] if current["verdict"] else None
    blind = _blind_diagnosis(history)
    given = [entry for entry in history if entry.kind == "diagnosis"] or current["choice"]
    diagnosis = given[-1].text if given and not _withdraws(verdict, given[-1]) else ""
    if diagnosis:
        before = blind or history[0].label
        has_changed = before not in (None, diagnosis)
    elif verdict and verdict.text == "disagree" and blind:
        has_changed = blind == verdict.call
    else:
        has_changed = False
    about_model = verdict or history[-1]
    return Review(
        slide=history[0].slide,
        reader=name,
        reader_id=history[0].reader,
        time=history[-1].time,
        model_id=about_model.model_id,
        call=about_model.call,
        verdict=verdict.text if verdict else "",
        diagnosis=diagnosis,
        blind_diagnosis=blind,
        changed_after_call=has_changed,
        label=history[0].label,
        comments=[entry.text for entry in current["comment"]],
        findings={entry.key: entry.text for entry in current["finding"]},
        candidates={entry.key for entry in current["finding"] if entry.is_candidate},
        regions=current["region"],
    )


def _withdraws(verdict: Entry | None, diagnosis: Entry) -> bool:
    """Whether a later Disagree rejects the very diagnosis that the reader had given.

    A page clears such a diagnosis itself, but not one that was given in another copy or browser.
    """
    if verdict is None or verdict.text != "disagree":
        return False
    return verdict.time >= diagnosis.time and verdict.call == diagnosis.text


def _blind_diagnosis(history: list[Entry]) -> str:
    """Return the diagnosis that the reader gave before seeing the prediction.

    Recording a diagnosis reveals the prediction, so only the first is blind. If none has been
    recorded yet, the latest choice counts.
    """
    unseen = list(takewhile(lambda entry: not entry.had_seen_call, history))
    recorded = [entry.text for entry in unseen if entry.kind == "diagnosis" and entry.text]
    chosen = [entry.text for entry in unseen if entry.kind == "choice"]
    if recorded:
        return recorded[0]
    return chosen[-1] if chosen else ""


def write_reviews_table(
    path: Path, reviews: Iterable[Review], predictions: Mapping[str, SlidePrediction]
) -> None:
    rows = [_row(review, predictions.get(review.slide)) for review in reviews]
    columns = dict.fromkeys(column for row in rows for column in row) or ("slide", "reader")
    write_table(path, list(columns), rows)


def _row(review: Review, now: SlidePrediction | None) -> dict[str, object]:
    """Return a row of reviews.csv. Its `prediction` is the one that the reader was shown."""
    prediction_now = now.of_slide.prediction if now else ""
    is_same_model = now is not None and review.model_id in ("", now.model_id)
    row: dict[str, object] = {
        "slide": review.slide,
        "patient": now.patient if now else None,
        "reader": review.reader,
        "verdict": review.verdict,
        "diagnosis": review.diagnosis,
        "blind_diagnosis": review.blind_diagnosis,
        "changed_after_call": review.changed_after_call,
        "label_before": review.label,
        "prediction": review.call or (prediction_now if is_same_model else ""),
        "comment": "\n".join(review.comments),
        "findings_accepted": review.accepted,
        "findings_rejected": review.rejected,
        "regions": len(review.regions),
        "reviewed_model": review.model_id,
        "time": datetime.fromtimestamp(review.time // 1000, UTC).isoformat(),
    }
    if not is_same_model:
        row["prediction_now"] = prediction_now
    return row
