"""Files that lie among slides and are none, or are not yet."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from patchlight.text import count, listing

_COMPANION = re.compile(
    r"(.+?)[\s._-]+(?:(?:evaluation|tissue|tumou?r|label|annotation)[_-]?)?"
    r"(?:mask|thumb(?:nail)?|preview|label|macro)",
    re.IGNORECASE,
)
_PICTURES = (".png", ".jpg", ".jpeg")
_UNFINISHED = (".partial", ".part", ".crdownload", ".download", ".tmp", ".filepart", ".aria2")
_OTHER_PICTURES = (
    ".bmp",
    ".webp",
    ".gif",
    ".jxl",
    ".avif",
    ".heic",
    ".zarr",
    ".sis",
    ".rts",
    ".tmap",
)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Tables, annotations, checksums, and the parts of slides that have an index file.
_KNOWN = re.compile(
    r"\.(csv|tsv|txt|xlsx?|(geo)?json|xml|annotations|ndpa|md5|ini|dat|ets|opt|h5|hdf5|zarr|pt|npy|log|md|ya?ml)"
)


def companion_pictures(names: Mapping[Path, str]) -> set[Path]:
    """The masks and thumbnails among these files: those that are called after another of them."""
    known = {name.casefold() for name in names.values()}
    scans = {
        name.casefold() for path, name in names.items() if path.suffix.lower() not in _PICTURES
    }
    return {
        path
        for path, name in names.items()
        if ((match := _COMPANION.fullmatch(name)) and match[1].casefold() in known)
        or (path.suffix.lower() in _PICTURES and name.casefold() in scans)
    }


def passed_over_notes(companions: Collection[Path], unknown: Collection[Path]) -> list[str]:
    """`unknown` are the files that have no slide's extension."""
    unfinished = {path for path in unknown if path.suffix.lower() in _UNFINISHED}
    kinds = {
        "taken for masks or thumbnails. If one is a slide, list the slides in a table": companions,
        "not fully downloaded. Finish that, and run the command again": unfinished,
        "perhaps a slide, under an extension that is not read. Rename or convert it": [
            path for path in unknown if path not in unfinished and _may_be_a_slide(path)
        ],
    }
    return [
        f"Passed over: {count(len(paths), 'file')} ({listing(sorted(p.name for p in paths))}), "
        f"{why}."
        for why, paths in kinds.items()
        if paths
    ]


def is_no_slide(path: Path) -> bool:
    """Whether its extension says that it is something else, or not yet a whole slide."""
    return bool(_KNOWN.fullmatch(suffix := path.suffix.lower())) or suffix in _UNFINISHED


def _may_be_a_slide(path: Path) -> bool:
    if path.suffix.lower() in _OTHER_PICTURES:
        return True
    with suppress(OSError):
        if not is_no_slide(path) and path.is_file():
            with path.open("rb") as file:
                return file.read(4) in _TIFF_STARTS or path.stat().st_size > 20_000_000
    return False
