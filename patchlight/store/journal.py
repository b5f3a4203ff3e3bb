"""Which exports and summaries are up to date, so that a growing folder's are not all made again.

As with `make`, work is skipped while nothing that it reads or writes has changed. Without the
journal, or with a damaged one, the work is done again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from patchlight.file_index import file_stamp
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.records import Record, digest, load_record


class _Entries(Record):
    """For each piece of work, a digest of its options and of its files as they were left."""

    format_version: int = 1
    digests: dict[str, str]


@dataclass(frozen=True)
class Journal:
    """The digests from earlier commands, and those of the work that this one has done."""

    earlier: dict[str, str]
    written: dict[str, str]

    def write_unless_current(
        self,
        name: str,
        write: Callable[[], None],
        options: object,
        sources: Sequence[Path],
        targets: Sequence[Path],
    ) -> bool:
        """Call `write`, unless it was called with these options and no file has changed since.

        Returns whether it was called.

        Args:
            name: Names the work, such as a form and a slide.
            write: Writes `targets` from `sources`.
            options: JSON values: all else that decides what is written.
            sources: The files or folders that are read if they exist.
            targets: The files or folders that may be written.
        """
        # Taken first, so that a source which changes during the writing is read again next time.
        source_stamp = _stamp(sources)

        def state() -> str | None:
            target_stamp = _stamp(targets)
            if not source_stamp or not target_stamp:
                return None
            return digest(VERSION, options, source_stamp, target_stamp)

        if name in self.earlier and self.earlier[name] == state():
            return False
        write()
        self.written[name] = state() or ""
        return True


@contextmanager
def open_journal(folder: OutputFolder, *, save: bool = True) -> Iterator[Journal]:
    """The folder's journal. What is written is recorded even if the command is stopped."""
    journal = Journal(_read(folder), {})
    try:
        yield journal
    finally:
        if save and journal.written and folder.root.is_dir():
            _Entries(digests=_read(folder) | journal.written).save(folder.journal)


def _stamp(paths: Sequence[Path]) -> tuple[int, ...] | None:
    return file_stamp(path for path in paths if path.exists())


def _read(folder: OutputFolder) -> dict[str, str]:
    stored = load_record(_Entries, folder.journal)
    return stored.digests if stored else {}
