"""All that readers have done, as entries that are only ever added.

Each batch is a file of its own, named by its content. So two tabs, readers or servers need no lock,
and a batch that arrives twice changes nothing.
"""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.records import Record, digest, load_record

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
