"""Writing files so that a reader, or a crash, never meets half of one."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

PARTIAL_SUFFIX = ".partial"
UNFINISHED = ".unfinished-"
Value = TypeVar("Value")


@contextmanager
def atomic(target: Path, hidden: bool = True, aside: Path | None = None) -> Iterator[Path]:
    """Give a private path for a file or folder; on success, flush it and rename it to `target`.

    What a killed job must not leave unnoticed, such as slides' pictures, is not to be `hidden`.
    The private path lies beside the target, or in the folder `aside` on the same disk.
    """
    beside = aside / target.name if aside else target
    for folder in {target.parent, beside.parent}:
        folder.mkdir(parents=True, exist_ok=True)
    private = _private_name(beside, hidden)
    try:
        yield private
        for path in [*private.rglob("*"), private]:
            _flush(path)
        if private.is_dir():
            _replace_folder(private, target, _private_name(beside, hidden))
        else:
            private.replace(target)
        _flush(target.parent)
    finally:
        _remove(private)


@contextmanager
def atomic_files(targets: Sequence[Path]) -> Iterator[Path]:
    """Give a private folder in which to write files that belong together, under their own names.

    On success they replace `targets`, which lie in one folder. A target that was not written again
    is removed. All old files leave before any new one comes, so even a kill never mixes the two.
    The first target leaves first and comes last: where it is, the others are too.
    If nothing has changed, the files are left untouched.
    """
    private = _private_name(targets[0], hidden=True)
    new, old = private / "new", private / "old"
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        if all(_content(target) == _content(new / target.name) for target in targets):
            return
        for path in new.iterdir():
            _flush(path)
        moves = [(target, old / target.name) for target in targets]
        moves += [(new / target.name, target) for target in reversed(targets)]
        _move_all([(source, place) for source, place in moves if source.exists()])
        _flush(private.parent)
    finally:
        _remove(private)


def discard(folder: Path) -> None:
    """Remove a private folder. A job that still writes there fails, and publishes no part of it."""
    with suppress(FileNotFoundError):
        _remove(folder.rename(_private_name(folder, hidden=True)))


def write_text(target: Path, text: str) -> None:
    """Write UTF-8 atomically. A file that already says the same is left untouched."""
    data = text.encode("utf-8", "backslashreplace")
    with suppress(FileNotFoundError):
        if target.read_bytes() == data:
            return
    with atomic(target) as private:
        private.write_bytes(data)


def until_settled(read: Callable[[], Value]) -> Iterator[Value]:
    """What `read` gives, and again whenever that has changed in the meantime.

    A table that is written from each is left complete by the last of several processes.
    """
    written, current = None, read()
    while current != written:
        yield current
        written, current = current, read()


def _private_name(target: Path, hidden: bool) -> Path:
    # Random, because process and job ids repeat across nodes and after a requeue.
    unique = uuid.uuid4().hex
    shown = f"{target.name}{UNFINISHED}{unique[:8]}"
    return target.with_name(f".{unique}{PARTIAL_SUFFIX}" if hidden else shown)


def _replace_folder(private: Path, target: Path, old: Path) -> None:
    """Put a folder in another's place. It cannot be renamed over it, so the old one steps aside."""
    with suppress(FileNotFoundError):
        target.rename(old)
    try:
        private.rename(target)
    except OSError:
        # Only whole folders get the final name, so one that is there now is a twin's result.
        if not target.is_dir():
            with suppress(FileNotFoundError):
                old.rename(target)
            raise
    _remove(old)


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename each file in turn. An error or Ctrl-C puts all of them back."""
    begun = []
    try:
        for source, place in moves:
            begun.append((source, place))
            source.replace(place)
    except BaseException:
        for source, place in reversed(begun):
            if not source.exists():
                place.replace(source)
        raise


def _flush(path: Path) -> None:
    if not path.is_dir():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    # Windows and some network file systems cannot flush a folder.
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
