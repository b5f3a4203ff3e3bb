"""Which folders of the host an Apptainer container must mount, to see a job's files."""

import csv
import io
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from patchlight.errors import InputError

# With more folders than this, their common parents are mounted.
FEW_MOUNTS = 16
# Apptainer lists all mounts in one variable, and Linux refuses a variable of over 128 KiB.
MOST_BYTES = 100_000
# Mounted as a common parent, these would hide the image's own programs.
_OF_THE_IMAGE = {
    Path(folder)
    for folder in ("/", "/etc", "/opt", "/usr", "/usr/lib", "/usr/local", "/usr/share", "/var")
}


def folders_to_mount(paths: Iterable[Path]) -> list[Path]:
    """A few folders that hold these absolute paths, and everything that their links lead to."""
    folders = set()
    for path in filter(Path.exists, paths):
        for spelling in _spellings(path):
            normalised = Path(os.path.normpath(spelling))
            folders.add(normalised if normalised.is_dir() else normalised.parent)
    folders = _outermost(folders)

    # The deepest parents come first, so that no more of the host is mounted than is needed.
    deepest = max(len(folder.parts) for folder in folders)
    for depth in range(deepest - 1, 0, -1):
        if len(folders) > FEW_MOUNTS:
            folders = _with_common_parents(folders, depth)

    if sum(len(os.fsencode(folder)) + 1 for folder in folders) > MOST_BYTES:
        raise InputError(
            f"The job's files lie in {len(folders):,} folders with no common parent that a "
            "container can mount. Move the slides under one folder, or leave --image out."
        )
    return sorted(folders)


def mount_option(folder: Path) -> str:
    """A --mount value. It is CSV, so unlike --bind it can name a path with a comma or a colon."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(["type=bind", f"src={folder}", f"dst={folder}"])
    return text.getvalue()


def _spellings(path: Path) -> Iterator[Path]:
    """The path, and the path again after each link in it is followed. A container needs all."""
    yield path
    for part in (*reversed(path.parents), path):
        if part.is_symlink():
            yield from _spellings(part.parent / part.readlink() / path.relative_to(part))
            return


def _outermost(folders: set[Path]) -> set[Path]:
    return {folder for folder in folders if folders.isdisjoint(folder.parents)}


def _with_common_parents(folders: Collection[Path], depth: int) -> set[Path]:
    """Replace the folders that share their first `depth` parts by the parent with those parts."""
    by_parent = defaultdict(list)
    for folder in folders:
        by_parent[Path(*folder.parts[:depth])].append(folder)
    merged = set()
    for parent, children in by_parent.items():
        if len(children) > 1 and parent not in _OF_THE_IMAGE:
            merged.add(parent)
        else:
            merged.update(children)
    return merged
