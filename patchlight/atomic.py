"""Writing files so that a reader, or a crash, never meets half of one."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

PARTIAL_SUFFIX = ".partial"
UNFINISHED = ".unfinished-"
Value = TypeVar("Value")


@contextmanager
def atomic(target: Path, hidden: bool = True) -> Iterator[Path]:
    """Give a private path for a file or folder; on success, flush it and rename it to `target`.

    What a killed job must not leave unnoticed, such as slides' pictures, is not to be `hidden`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    private = _private_name(target, hidden)
    try:
        yield private
        for path in [*private.rglob("*"), private]:
            _flush(path)
        if private.is_dir():
            _replace_folder(private, target, _private_name(target, hidden))
        else:
            private.replace(target)
        _flush(target.parent)
    finally:
        _remove(private)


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
