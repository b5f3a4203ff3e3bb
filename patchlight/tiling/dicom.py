"""Grouping DICOM files: a slide is a series, with a file for each level."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from patchlight.concurrency import map_files

_TAGS = ["SeriesInstanceUID", "TotalPixelMatrixColumns", "ImageType"]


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


def _series_and_width(path: Path) -> tuple[str | None, int]:
    import pydicom

    try:
        header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_TAGS)
        is_level = "VOLUME" in header.get("ImageType", ())
        return str(header.SeriesInstanceUID), int(header.TotalPixelMatrixColumns) * is_level
    except Exception:  # noqa: BLE001  It stands alone then, and fails with the reader's reason.
        return None, 0
