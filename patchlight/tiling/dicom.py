"""The headers of DICOM files: a slide is a series, with a file for each level."""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from patchlight.concurrency import map_files
from patchlight.file_index import indexed, read_once
from patchlight.tiling.levels import Size, StoredLevel

_TAGS = [
    "ImageType",
    "SOPClassUID",
    "Modality",
    "PatientID",
    "SeriesInstanceUID",
    "Rows",
    "Columns",
    "ContainerIdentifier",
    "TotalPixelMatrixColumns",
    "TotalPixelMatrixRows",
    "SharedFunctionalGroupsSequence",
]
_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
# Compressed pixel data has an undefined length, and ends with a sequence delimiter.
_UNDEFINED_LENGTH = b"\xff\xff\xff\xff"
_END_OF_FRAMES = b"\xfe\xff\xdd\xe0" + bytes(4)


class Identifiers(NamedTuple):
    """What a header calls its series, its glass slide and its patient. Any may be empty."""

    series: str = ""
    container: str = ""
    patient: str = ""


class _Header(NamedTuple):
    """What is used of a file's header. A header that cannot be read has the defaults.

    Attributes:
        level: None unless the file is a level of a slide, as a label or a thumbnail is not.
        is_other_object: Whether it is known to be no slide, but a CT slice, a report or the like.
    """

    identifiers: Identifiers = Identifiers()
    level: StoredLevel | None = None
    spacing_mm: float | None = None
    is_other_object: bool = False

    @property
    def series(self) -> str:
        return self.identifiers.series


def is_dicom(path: Path) -> bool:
    """Whether a file is a DICOM object, whatever its name. A DICOMDIR index does not count."""
    with suppress(OSError):
        return _has_dicom_mark(path) and path.name.upper() != "DICOMDIR"
    return False


@indexed()
def _has_dicom_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def dicom_slides(paths: Sequence[Path]) -> tuple[list[tuple[str, Path]], list[Path]]:
    """A name and the finest level's file for each series, and the files that are of no slide.

    A series of several files that has a folder to itself takes the folder's name, because such
    files are often named by their UIDs. Any other series takes the name of its finest file.
    All file-sets (folders with a DICOMDIR) use the same names inside, such as SE000000, so the
    file-set's own name is put first.
    """
    headers = _read_headers(paths)
    by_series = defaultdict(list)
    other_objects = []
    for path in paths:
        if headers[path].is_other_object:
            other_objects.append(path)
        else:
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
    return named, other_objects


def series_files(path: Path, others: Iterable[Path]) -> list[Path]:
    """A file, and the files among `others` that are of its series, the finest level first."""
    headers = _read_headers(list({path, *others}))
    series = headers[path].series
    if not series:
        return [path]
    files = [file for file, header in headers.items() if header.series == series]
    return _finest_first(files, headers)


def series_levels(path: Path) -> tuple[list[StoredLevel], dict[Size, float]]:
    """The levels of a file's series, the finest first, and their pixel spacings by their sizes."""
    series = _read_header(path).series
    headers = _folder_headers(path.parent, path.parent.stat().st_mtime_ns)
    levels = []
    spacings = {}
    for header in headers:
        if header.level and header.series == series:
            levels.append(header.level)
            if header.spacing_mm:
                spacings[header.level.size_px] = header.spacing_mm
    return sorted(levels, reverse=True), spacings


@lru_cache(maxsize=4)
def _folder_headers(folder: Path, modified_ns: int) -> list[_Header]:
    """One folder may hold a thousand series. `modified_ns` is only a part of the cache's key."""
    return map_files(_read_header, [path for path in folder.iterdir() if is_dicom(path)])


def read_identifiers(path: Path) -> Identifiers:
    """A slide's identifiers, which are empty unless it is a DICOM file that can be read."""
    return _read_header(path).identifiers if is_dicom(path) else Identifiers()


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
    def order(file: Path) -> tuple[int, Path]:
        level = headers[file].level
        return -level.size_px[0] if level else 0, file

    return sorted(files, key=order)


def _read_headers(paths: Sequence[Path]) -> dict[Path, _Header]:
    return dict(zip(paths, map_files(_read_header, paths), strict=True))


def _read_header(path: Path) -> _Header:
    # A header names the patient, so it is not kept in the index on the disk.
    return read_once(path, _Header, partial(_parse_header, path))


def _parse_header(path: Path) -> _Header:
    import pydicom

    try:
        dataset = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=_TAGS)
        # The modality comes after the class, so a header that has it has its class in full.
        if "Modality" in dataset and dataset.SOPClassUID != _WHOLE_SLIDE_CLASS:
            return _Header(is_other_object=True)
        identifiers = Identifiers(
            series=str(dataset.SeriesInstanceUID),
            container=str(dataset.get("ContainerIdentifier") or "").strip(),
            patient=str(dataset.get("PatientID") or "").strip(),
        )
        size_px = int(dataset.TotalPixelMatrixColumns), int(dataset.TotalPixelMatrixRows)
        if "VOLUME" not in dataset.get("ImageType", ()):
            return _Header(identifiers)
        level = StoredLevel(size_px, (int(dataset.Columns), int(dataset.Rows)))
        return _Header(identifiers, level, _spacing_mm(dataset))
    except Exception:  # noqa: BLE001  The file fails later, with the slide reader's reason.
        return _Header()


def _spacing_mm(dataset: Any) -> float | None:
    try:
        measures = dataset.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        return float(measures.PixelSpacing[0])
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
