"""Which files are slides, whether they are complete, and which reader opens each."""

import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openslide
import tifffile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from patchlight.errors import SlideError
from patchlight.tiling.dicom import is_cut_short, is_dicom
from patchlight.tiling.openslide_reader import OpenSlideReader
from patchlight.tiling.other_readers import CziReader, ImageReader
from patchlight.tiling.reader import BIO_FORMATS, UNKNOWN_CAUSE, Reader, UnsupportedError
from patchlight.tiling.tiff_reader import is_plain, open_tiff

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_EXPORT = "to SVS or tiled TIFF with the scanner's own software"
_NOT_READ = {
    ".vsi": ("Olympus VSI", BIO_FORMATS),
    ".nd2": ("Nikon ND2", BIO_FORMATS),
    ".lif": ("Leica LIF", BIO_FORMATS),
    ".jp2": ("bare JPEG 2000", BIO_FORMATS),
    ".isyntax": ("Philips iSyntax", _EXPORT),
    ".i2syntax": ("Philips iSyntax", _EXPORT),
    ".kfb": ("KFBio", _EXPORT),
    ".sdpc": ("Sqray SDPC", _EXPORT),
}


class Signature(NamedTuple):
    """What tells a file's format: its first bytes, and the vendor that OpenSlide takes it for."""

    start: bytes
    vendor: str | None


class Format(NamedTuple):
    """A kind of slide file: how it is recognised, and how it is opened."""

    matches: Callable[[Signature], bool]
    open: Callable[[Path], Reader]


def _open_generic_tiff(path: Path) -> Reader:
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        # OpenSlide sees neither an OME scale nor levels in SubIFDs, and misreads other samples.
        is_ordinary = not (tiff.is_ome or page.subifds) and page.bitspersample == 8
        is_ordinary = is_ordinary and page.samplesperpixel == 3 and page.planarconfig == 1
        is_ordinary = is_ordinary and page.resolutionunit <= tifffile.RESUNIT.CENTIMETER
        is_ordinary = is_ordinary and is_plain(tiff)
    if is_ordinary:
        with suppress(UnsupportedError):  # A codec that only tifffile has.
            return OpenSlideReader(path)
    return open_tiff(path)


def _open_czi(path: Path) -> Reader:
    try:
        return OpenSlideReader(path)
    except UnsupportedError as error:
        problem = f"OpenSlide does not read this Zeiss file ({error})"
    try:
        return CziReader(path)
    except ImportError:
        raise SlideError(
            f"{problem}. Install patchlight[czi] to read it, or convert it {BIO_FORMATS}."
        ) from None
    except RuntimeError as error:
        raise SlideError(
            f"{problem}, nor does Zeiss's library ({error}). {UNKNOWN_CAUSE}"
        ) from error


# The first that matches opens the file, and no other is tried: where OpenSlide rejects a vendor's
# TIFF, its stored tiles are not the image.
READERS = (
    Format(lambda file: file.vendor == "generic-tiff", _open_generic_tiff),
    Format(lambda file: file.start == b"ZISR", _open_czi),
    Format(lambda file: file.vendor is not None, OpenSlideReader),
    Format(lambda file: file.start in _TIFF_STARTS, open_tiff),
    Format(lambda file: file.start[:2] == b"\x89P", partial(ImageReader, PngImageFile)),
    Format(lambda file: file.start[:2] == b"\xff\xd8", partial(ImageReader, JpegImageFile)),
)


def open_reader(path: Path) -> Reader:
    with path.open("rb") as file:
        start = file.read(4)
    if path.suffix.lower() in _NOT_READ:
        name, way = _NOT_READ[path.suffix.lower()]
        raise SlideError(f"patchlight does not read {name} slides. Convert the file {way}.")
    signature = Signature(start, openslide.OpenSlide.detect_format(path))
    for format in READERS:
        if format.matches(signature):
            try:
                return format.open(path)
            except Exception:
                check_complete(path)  # Damage is named only where it can be shown.
                raise
    if path.suffix.lower() == ".mrxs":
        raise SlideError("A MIRAX slide needs its data folder, of the same name, beside it.")
    if not start:
        raise SlideError("The file is empty. Copy it again.")
    raise SlideError(f"The file starts like no slide that patchlight reads. {UNKNOWN_CAUSE}")


def check_complete(path: Path) -> None:
    """From the header alone, refuse a TIFF whose tiles or pages lie past the end of the file."""
    with path.open("rb") as file:
        # NDPI keeps the high bits of its offsets elsewhere.
        is_told = path.suffix.lower() != ".ndpi" or path.stat().st_size < 2**32
        if file.read(4) in _TIFF_STARTS and is_told and _is_cut(path):
            raise SlideError("The file is damaged: it ends before its pixels do. Copy it again.")


def _is_cut(path: Path) -> bool:
    # tifffile takes any file that is called .ndpi for one, whose offsets are wider.
    is_other = openslide.OpenSlide.detect_format(path) not in (None, "hamamatsu")
    try:
        with tifffile.TiffFile(path, is_ndpi=False if is_other else None) as tiff:
            pages = [] if tiff.is_ndpi else [page.aspage() for page in tiff.pages]
            ends = [np.add(page.dataoffsets, page.databytecounts).max(initial=0) for page in pages]
            if len(tiff.pages):
                tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
                ends += struct.unpack(
                    tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize)
                )
            # A copy that was given its whole size at once has zeros where its pages are to come.
            is_blank = not (len(tiff.pages) and all(page.tags for page in pages))
            return is_blank or max(ends, default=0) > tiff.filehandle.size
    except (tifffile.TiffFileError, struct.error):
        return True
    except ValueError:
        return False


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
        check_complete(path)
    except SlideError:
        return True
    return False


def _lacks_data(folder: Path) -> bool:
    """Whether a MIRAX slide lacks any of the files that its index lists."""
    if not (index := folder / "Slidedat.ini").is_file():
        return True
    names = re.findall(r"(?m)^(?:FILE_\d+|INDEXFILE)\s*=\s*(\S+)", index.read_text("latin-1"))
    return not all((folder / name).is_file() for name in names)
