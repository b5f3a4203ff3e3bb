"""Grouping DICOM files: a slide is a series, with a file for each level."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from patchlight.concurrency import map_files

_TAGS = ["SeriesInstanceUID", "TotalPixelMatrixColumns", "ImageType"]
_END_OF_FRAMES = b"\xfe\xff\xdd\xe0" + bytes(4)


def is_dicom(path: Path) -> bool:
    """Whether a file is a DICOM object, whatever it is called. A file-set's index is none."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"
    return False


def dicom_slides(paths: Sequence[Path]) -> list[tuple[str, Path]]:
    """A name and the finest level's file for each series.

    A series of several files that has a folder to itself takes the folder's name, because such
    files tend to be called by their UIDs. Any other takes the name of its finest file.
    Every file-set has the same names inside, such as SE000000, so its own name comes first.
    """
    by_series = defaultdict(list)
    for path, (series, width) in zip(paths, map_files(_series_and_width, paths), strict=True):
        by_series[path.parent, series or path].append((-width, path))
    in_folder = Counter(folder for (folder, series) in by_series if isinstance(series, str))
    named = []
    for (folder, _), files in by_series.items():
        _, finest = min(files)
        is_own_folder = len(files) > 1 and in_folder[folder] == 1
        name = folder.name if is_own_folder else finest.name
        root = next((home for home in finest.parents if (home / "DICOMDIR").is_file()), None)
        if root and finest.suffix.lower() != ".dcm":
            is_alone = sum(root in (home, *home.parents) for home, _ in by_series) == 1
            parts = (folder if is_own_folder else finest).relative_to(root).parts
            name = root.name if is_alone else "-".join((root.name, *parts))
        named.append((name, finest))
    return named


def series_files(path: Path, others: Iterable[Path]) -> list[Path]:
    """A file and those of the others that are of its series, the finest level first."""
    paths = list({path, *others})
    headers = dict(zip(paths, map_files(_series_and_width, paths), strict=True))
    series = headers[path][0]
    own = (other for other in paths if other == path or (series and headers[other][0] == series))
    return sorted(own, key=lambda other: (-headers[other][1], other))


def is_cut_short(path: Path) -> bool:
    """Whether a DICOM file ends before its pixels do."""
    import pydicom

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["Rows"])
            pixels_at, pixels = file.tell(), file.read(12)
            file.seek((size := file.seek(0, os.SEEK_END)) - len(_END_OF_FRAMES))
            if pixels.endswith(b"\xff" * 4):
                return file.read() != _END_OF_FRAMES
            is_explicit = pixels[4:6].isalpha()
            start = 12 if is_explicit else 8
            return pixels_at + start + int.from_bytes(pixels[start - 4 : start], "little") > size
    except Exception:  # noqa: BLE001  A header that is cut raises whatever its last element leads to.
        return True


def _series_and_width(path: Path) -> tuple[str | None, int]:
    import pydicom

    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_TAGS)
        is_level = "VOLUME" in header.get("ImageType", ())
        return str(header.SeriesInstanceUID), int(header.TotalPixelMatrixColumns) * is_level
    except Exception:  # noqa: BLE001  It stands alone then, and fails with the reader's reason.
        return None, 0
