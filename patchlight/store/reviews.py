"""What each reader has made of each slide, by their latest entries."""

import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from patchlight.cautions import Caution, CautionKind
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.records import digest, load_record
from patchlight.store.review_log import Entry, read_entries
from patchlight.text import count, listing, same_text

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
