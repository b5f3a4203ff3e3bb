"""Remembering what was read from files, so that a command opens only those that have changed.

As in git's index, a fact is kept with its file's size, inode and times, and holds for as long as
those stay the same. Each use checks them. So the index decides nothing: without it, or with a
damaged one, a command reads its files and comes to the same result.
"""

import hashlib
import json
import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_type_hints

from pydantic import TypeAdapter

from patchlight.atomic import atomic
from patchlight.release import VERSION

INDEX_FILE = ".file-index"
# A younger file could change and keep its times, because a disk's clock moves in steps.
SETTLED_S = 0.05
# Those steps can be this long on a disk whose times are whole seconds.
SETTLED_IN_WHOLE_SECONDS_S = 2.0
# Reading this many files again costs about as much as writing a large index.
FEWEST_TO_SAVE = 200

Arguments = ParamSpec("Arguments")
Fact = TypeVar("Fact")
# The inode, size and times of each file behind a fact.
_Stamp = tuple[int, ...]
# By a function's name and then by a file's path: the stamp's checksum, and the fact as JSON.
_Saved = dict[str, dict[str, tuple[int, str]]]


@dataclass
class _Index:
    """What one command knows of files.

    Attributes:
        saved: The facts from earlier commands.
        working_folder: Where relative paths start.
        learned: The facts to add to those.
        values: The stamp and the parsed fact, by function and file.
    """

    saved: _Saved
    working_folder: str = field(default_factory=os.getcwd)
    learned: _Saved = field(default_factory=dict)
    values: dict[object, tuple[_Stamp, Any]] = field(default_factory=dict)

    def value(self, key: object, stamp: _Stamp, read: Callable[[], Fact]) -> Fact:
        known = self.values.get(key)
        if known is None or known[0] != stamp:
            known = stamp, read()
            self.values[key] = known
        return known[1]


_current: ContextVar[_Index | None] = ContextVar("file index", default=None)


@contextmanager
def file_index(folder: Path, *, save: bool = True) -> Iterator[None]:
    """Use an output folder's index during a command, and add to it if the command succeeds."""
    path = folder / INDEX_FILE
    index = _Index(_load(path))
    token = _current.set(index)
    try:
        yield
    finally:
        _current.reset(token)
    if save and sum(map(len, index.learned.values())) >= FEWEST_TO_SAVE:
        with suppress(OSError):  # The command's work is done, even if the disk is now full.
            _save(path, index.learned)


def indexed(
    files: Callable[..., Iterable[Path | None]] = lambda *paths: paths,
) -> Callable[[Callable[Arguments, Fact]], Callable[Arguments, Fact]]:
    """Keep a function's result in the index. An error is not kept.

    The function takes paths by position, and its result must depend on nothing but their contents.
    If it reads further files, `files` takes the same paths and lists all that it reads.
    """

    def decorate(read: Callable[..., Fact]) -> Callable[..., Fact]:
        name = f"{read.__module__}.{read.__name__}"

        @cache
        def adapter() -> TypeAdapter[Fact]:
            return TypeAdapter(get_type_hints(read)["return"])

        def saved_or_read(index: _Index, stamp: _Stamp, paths: tuple[Path, ...]) -> Fact:
            place = os.path.join(index.working_folder, paths[0])  # noqa: PTH118
            checksum = hash(stamp)  # For integers it is the same in every process.
            saved_checksum, text = index.saved.get(name, {}).get(place, (None, ""))
            if saved_checksum == checksum:
                with suppress(ValueError):
                    return adapter().validate_json(text)
            fact = read(*paths)
            with suppress(ValueError):  # JSON cannot hold all that another tool may write.
                text = adapter().dump_json(fact).decode()
                if adapter().validate_json(text) == fact:
                    index.learned.setdefault(name, {})[place] = checksum, text
            return fact

        @wraps(read)
        def recall(*paths: Any) -> Fact:
            index = _current.get()
            stamp = _settled_stamp(files(*paths)) if index else None
            if index is None or stamp is None:
                return read(*paths)
            key = name, str(paths[0])
            return index.value(key, stamp, lambda: saved_or_read(index, stamp, paths))

        return recall

    return decorate


def read_once(path: Path | str, kind: object, read: Callable[[], Fact]) -> Fact:
    """`read()`, or what it gave earlier in this command for the same `kind` and unchanged file."""
    index = _current.get()
    stamp = _settled_stamp([path]) if index else None
    if index is None or stamp is None:
        return read()
    return index.value((kind, str(path)), stamp, read)


def _settled_stamp(paths: Iterable[Path | str | None]) -> _Stamp | None:
    return file_stamp(paths, now=time.time())


def file_stamp(paths: Iterable[Path | str | None], now: float = math.inf) -> _Stamp | None:
    """What changes with any of these files. None if one is missing, or is too young at `now`."""
    stamp: list[int] = []
    remaining = [str(path) for path in paths if path is not None]
    try:
        while remaining:
            path = remaining.pop()
            status = os.stat(path)  # noqa: PTH116  A Path costs more than the call.
            has_fractions = status.st_mtime_ns % 10**9 and status.st_ctime_ns % 10**9
            settled_s = SETTLED_S if has_fractions else SETTLED_IN_WHOLE_SECONDS_S
            if max(status.st_mtime, status.st_ctime) > now - settled_s:
                return None
            # The device is left out, because each node of a cluster may number it differently.
            stamp += status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if stat.S_ISDIR(status.st_mode):  # A zarr store changes with any file in it.
                remaining += [path + os.sep + name for name in sorted(os.listdir(path))]  # noqa: PTH208
    except OSError:
        return None
    return tuple(stamp)


def _checksum(data: bytes) -> str:
    """It covers the release too, since another release may read other facts from the same file."""
    return hashlib.sha256(VERSION.encode() + data).hexdigest()[:24]


def _load(path: Path) -> _Saved:
    """The saved facts, or none if the index is missing, damaged or of another release."""
    try:
        checksum, _, data = path.read_bytes().partition(b"\n")
    except OSError:
        return {}
    return json.loads(data) if checksum == _checksum(data).encode() else {}


def _save(path: Path, learned: _Saved) -> None:
    """Add facts to the index, and drop those of files that are gone."""
    saved = _load(path)  # Another shard may have added to it meanwhile.
    for name, facts in learned.items():
        earlier = saved.get(name, {})
        kept = {place: earlier[place] for place in earlier if Path(place).exists()}
        saved[name] = kept | facts
    data = json.dumps(saved).encode()
    with atomic(path) as private:
        private.write_bytes(_checksum(data).encode() + b"\n" + data)
