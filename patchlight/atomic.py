"""Writing files so that neither a concurrent reader nor a crash can expose a partial file."""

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
    """Yield a private path for a file or folder. On success, flush it and rename it to `target`.

    Args:
        target: The final path.
        hidden: Whether the private name starts with a dot. Pass False for data that a killed job
            must not leave behind unnoticed, such as pictures of slides.
        aside: A folder on the same disk for the private path. By default it lies beside `target`.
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
    """Yield a private folder in which to write files that belong together, under their own names.

    On success they replace `targets`, which lie in one folder. A target that was not written again
    is removed. All old files are moved out before any new file is moved in, so even a kill never
    mixes old and new. The first target is moved out first and moved in last, so its presence means
    that the set is complete. If no content has changed, the files are left untouched.
    """
    private = _private_name(targets[0], hidden=True)
    new = private / "new"
    old = private / "old"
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
    """Write UTF-8 atomically. A file that already has this content is left untouched."""
    if not holds_text(target, text):
        with atomic(target) as private:
            private.write_bytes(_encoded(text))


def holds_text(path: Path, text: str) -> bool:
    """Whether a file is just as `write_text` would write it."""
    try:
        return path.read_bytes() == _encoded(text)
    except FileNotFoundError:
        return False


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def until_settled(read: Callable[[], Value]) -> Iterator[Value]:
    """Yield `read()`, and yield it again for as long as it changed while the caller was working.

    Several processes may rewrite one table at once. If each writes it for every value yielded, the
    last process leaves it complete, without a lock.
    """
    previous = None
    current = read()
    while current != previous:
        yield current
        previous = current
        current = read()


def _private_name(target: Path, hidden: bool) -> Path:
    # Random, because process and job ids repeat across nodes and after a requeue.
    unique = uuid.uuid4().hex
    if hidden:
        return target.with_name(f".{unique}{PARTIAL_SUFFIX}")
    return target.with_name(f"{target.name}{UNFINISHED}{unique[:8]}")


def _replace_folder(private: Path, target: Path, old: Path) -> None:
    """Replace a folder. A rename cannot overwrite it, so it is first renamed to `old`."""
    with suppress(FileNotFoundError):
        target.rename(old)
    try:
        private.rename(target)
    except OSError:
        # Only a complete folder gets the final name, so a folder there now is another job's result.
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
