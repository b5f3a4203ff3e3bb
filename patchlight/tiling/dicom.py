"""Grouping DICOM files: a slide is a series, with a file for each level."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from patchlight.concurrency import map_files

_TAGS = ["SeriesInstanceUID", "TotalPixelMatrixColumns", "ImageType"]
# Compressed pixel data has an undefined length, and ends with a sequence delimiter.
_UNDEFINED_LENGTH = b"\xff\xff\xff\xff"
_END_OF_FRAMES = b"\xfe\xff\xdd\xe0" + bytes(4)


class _Header(NamedTuple):
    """`series` is None if the header cannot be read. `width` is 0 unless the file is a level."""

    series: str | None
    width: int


def is_dicom(path: Path) -> bool:
    """Whether a file is a DICOM object, whatever its name. A DICOMDIR index does not count."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"
    return False


def dicom_slides(paths: Sequence[Path]) -> list[tuple[str, Path]]:
    """A name and the finest level's file for each series.

    A series of several files that has a folder to itself takes the folder's name, because such
    files are often named by their UIDs. Any other series takes the name of its finest file.
    All file-sets (folders with a DICOMDIR) use the same names inside, such as SE000000, so the
    file-set's own name is put first.
    """
    headers = _read_headers(paths)
    by_series = defaultdict(list)
    for path in paths:
        # A file with an unreadable header is a slide of its own.
        by_series[path.parent, headers[path].series or path].append(path)
    series_in_folder = Counter(folder for folder, series in by_series if isinstance(series, str))

    named = []
    for (folder, _), files in by_series.items():
        finest = _finest_first(files, headers)[0]
        has_own_folder = len(files) > 1 and series_in_folder[folder] == 1
        named_after = folder if has_own_folder else finest
        file_set = _file_set_of(finest)
        if file_set is None or finest.suffix.lower() == ".dcm":
            name = named_after.name
        elif sum(file_set in (other, *other.parents) for other, _ in by_series) == 1:
            name = file_set.name
        else:
            name = "-".join((file_set.name, *named_after.relative_to(file_set).parts))
        named.append((name, finest))
    return named


def series_files(path: Path, others: Iterable[Path]) -> list[Path]:
    """A file, and the files among `others` that are of its series, the finest level first."""
    headers = _read_headers(list({path, *others}))
    series = headers[path].series
    if not series:
        return [path]
    files = [file for file, header in headers.items() if header.series == series]
    return _finest_first(files, headers)


def is_cut_short(path: Path) -> bool:
    """Whether a DICOM file ends before its pixels do."""
    import pydicom

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            pydicom.dcmread(file, stop_before_pixels=True, specific_tags=["Rows"])
            element_at = file.tell()
            element = file.read(12)
            file_size = file.seek(0, os.SEEK_END)
            file.seek(file_size - len(_END_OF_FRAMES))
            if element.endswith(_UNDEFINED_LENGTH):
                return file.read() != _END_OF_FRAMES
            # The element's header ends with its length. An explicit VR makes the header longer.
            has_explicit_vr = element[4:6].isalpha()
            header_size = 12 if has_explicit_vr else 8
            length = int.from_bytes(element[header_size - 4 : header_size], "little")
            return element_at + header_size + length > file_size
    except Exception:  # noqa: BLE001  pydicom may raise anything on a truncated header.
        return True


def _file_set_of(path: Path) -> Path | None:
    """The nearest folder above a file that has a DICOMDIR."""
    for folder in path.parents:
        if (folder / "DICOMDIR").is_file():
            return folder
    return None


def _finest_first(files: Iterable[Path], headers: dict[Path, _Header]) -> list[Path]:
    return sorted(files, key=lambda file: (-headers[file].width, file))


def _read_headers(paths: Sequence[Path]) -> dict[Path, _Header]:
    return dict(zip(paths, map_files(_read_header, paths), strict=True))


def _read_header(path: Path) -> _Header:
    import pydicom

    try:
        dataset = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_TAGS)
        width = int(dataset.TotalPixelMatrixColumns)
        is_level = "VOLUME" in dataset.get("ImageType", ())  # Not a label or a thumbnail.
        return _Header(str(dataset.SeriesInstanceUID), width if is_level else 0)
    except Exception:  # noqa: BLE001  The file fails later, with the slide reader's reason.
        return _Header(None, 0)
