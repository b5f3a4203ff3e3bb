"""Whether a slide's files show, without being decoded, that a part of them is still to come."""

import os
import re
import struct
from pathlib import Path

from patchlight.errors import SlideError
from patchlight.tiling.dicom import is_cut_short, is_dicom
from patchlight.tiling.formats import check_whole

# Windows gives a copy its whole size at once, and fills it in from the start.
_ZEROS = bytes(4096)
_PICTURE_ENDS = {b"\x89P": b"IEND", b"\xff\xd8": b"\xff\xd9"}
_CZI_DIRECTORY = struct.Struct("<84xq")


def is_unfinished(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
        file.seek(max(0, (size := file.seek(0, os.SEEK_END)) - len(_ZEROS)))
        end = file.read()
    if not size or end == _ZEROS:
        return True
    if path.suffix.lower() == ".mrxs":
        return _lacks_data(path.with_suffix(""))
    if is_dicom(path):
        return is_cut_short(path)
    if start[:2] in _PICTURE_ENDS:
        return _PICTURE_ENDS[start[:2]] not in end
    if start.startswith(b"ZISR"):
        return len(start) < _CZI_DIRECTORY.size or _CZI_DIRECTORY.unpack_from(start)[0] >= size
    try:
        check_whole(path)
    except SlideError:
        return True
    return False


def _lacks_data(folder: Path) -> bool:
    """Whether a MIRAX slide lacks any of the files that its index lists."""
    if not (index := folder / "Slidedat.ini").is_file():
        return True
    names = re.findall(r"(?m)^(?:FILE_\d+|INDEXFILE)\s*=\s*(\S+)", index.read_text("latin-1"))
    return not all((folder / name).is_file() for name in names)
