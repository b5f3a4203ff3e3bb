"""Which exported files are up to date, so that a growing folder's slides are exported once each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from patchlight.file_index import file_stamp
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.records import Record, digest, load_record


class _Exports(Record):
    """For each form and slide, a digest of the options and of the files as they were left."""

    format_version: int = 1
    digests: dict[str, str]


@dataclass(frozen=True)
class Journal:
    """The digests from earlier commands, and those of the files that this one has written."""

    earlier: dict[str, str]
    written: dict[str, str]

    def write_unless_current(
        self,
        name: str,
        write: Callable[[], None],
        options: object,
        sources: Sequence[Path],
        targets: Sequence[Path],
    ) -> None:
        """Call `write`, unless it was called with these options and no file has changed since.

        Args:
            name: Names the form and the slide.
            write: Writes `targets` from `sources`.
            options: JSON values: all else that decides what is written.
            sources: The files that are read.
            targets: The files or folders that are written.
        """
        # Taken first, so that a source which changes during the writing is exported again.
        inputs = VERSION, options, file_stamp(sources)
        found = file_stamp(targets)
        if found is None or self.earlier.get(name) != digest(inputs, found):
            write()
            self.written[name] = digest(inputs, file_stamp(targets))


@contextmanager
def export_journal(folder: OutputFolder) -> Iterator[Journal]:
    """The folder's journal. What is written is recorded even if the command is stopped."""
    journal = Journal(_read(folder), {})
    try:
        yield journal
    finally:
        if journal.written and folder.root.is_dir():
            _Exports(digests=_read(folder) | journal.written).save(folder.export_journal)


def _read(folder: OutputFolder) -> dict[str, str]:
    stored = load_record(_Exports, folder.export_journal)
    return stored.digests if stored else {}
