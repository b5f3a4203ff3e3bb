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
from patchlight.text import listing
from patchlight.tiling.dicom import is_cut_short, is_dicom, series_levels
from patchlight.tiling.levels import size_ratio, true_levels
from patchlight.tiling.openslide_reader import OpenSlideReader
from patchlight.tiling.other_readers import CziReader, ImageReader
from patchlight.tiling.reader import BIO_FORMATS, UNKNOWN_CAUSE, Reader, UnsupportedError
from patchlight.tiling.tiff_reader import is_plain, open_tiff

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_EXPORT = "to SVS or tiled TIFF with the scanner's own software"
NOT_READ = {
    ".vsi": ("Olympus VSI", BIO_FORMATS),
    ".nd2": ("Nikon ND2", BIO_FORMATS),
    ".lif": ("Leica LIF", BIO_FORMATS),
    ".jp2": ("bare JPEG 2000", BIO_FORMATS),
    ".isyntax": ("Philips iSyntax", _EXPORT),
    ".i2syntax": ("Philips iSyntax", _EXPORT),
    ".kfb": ("KFBio", _EXPORT),
    ".sdpc": ("Sqray SDPC", _EXPORT),
}
# No scan of these kinds is a single PNG or JPEG, so a picture under such a name is a preview.
_NEVER_PICTURES = (".svs", ".ndpi", ".scn", ".bif", ".czi", ".vms", ".vmu", ".svslide", ".dcm")

# Windows gives a copy its full size at once, so an unfinished copy ends in zeros.
_ZEROS = bytes(4096)
_PNG_START = b"\x89P"
_JPEG_START = b"\xff\xd8"
_PICTURE_ENDS = {_PNG_START: b"IEND", _JPEG_START: b"\xff\xd9"}
_CZI_START = b"ZISR"
# The place in a CZI header that gives the offset of the file's directory.
_CZI_DIRECTORY = struct.Struct("<84xq")


class Signature(NamedTuple):
    """What identifies a file's format: its first bytes, and the vendor that OpenSlide detects."""

    start: bytes
    vendor: str | None


class Format(NamedTuple):
    """A kind of slide file: how it is recognised, and how it is opened."""

    matches: Callable[[Signature], bool]
    open: Callable[[Path], Reader]


def _open_generic_tiff(path: Path) -> Reader:
    with tifffile.TiffFile(path) as tiff:
        suits_openslide = _suits_openslide(tiff)
    if suits_openslide:
        with suppress(UnsupportedError):  # A codec that only tifffile has.
            return OpenSlideReader(path)
    return open_tiff(path)


def _suits_openslide(tiff: tifffile.TiffFile) -> bool:
    page = tiff.pages.first
    if tiff.is_ome or page.subifds:  # OpenSlide sees neither an OME scale nor levels in SubIFDs.
        return False
    if page.bitspersample != 8 or page.samplesperpixel != 3:
        return False
    if page.planarconfig != tifffile.PLANARCONFIG.CONTIG:
        return False
    return page.resolutionunit <= tifffile.RESUNIT.CENTIMETER and is_plain(tiff)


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


# The first format that matches opens the file, and there is no fallback. If OpenSlide rejects a
# vendor's TIFF, reading its stored tiles as a plain TIFF would give a wrong image.
READERS = (
    Format(lambda file: file.vendor == "generic-tiff", _open_generic_tiff),
    Format(lambda file: file.start == _CZI_START, _open_czi),
    Format(lambda file: file.vendor is not None, OpenSlideReader),
    Format(lambda file: file.start in _TIFF_STARTS, open_tiff),
    Format(lambda file: file.start[:2] == _PNG_START, partial(ImageReader, PngImageFile)),
    Format(lambda file: file.start[:2] == _JPEG_START, partial(ImageReader, JpegImageFile)),
)


def open_reader(path: Path) -> Reader:
    """Open a slide with the reader for its format, or say why no reader fits."""
    with path.open("rb") as file:
        start = file.read(4)
    if path.suffix.lower() in NOT_READ:
        name, way = NOT_READ[path.suffix.lower()]
        raise SlideError(f"patchlight does not read {name} slides. Convert the file {way}.")
    if path.suffix.lower() == ".mrxs":
        _require_mirax_data(path)
    if path.suffix.lower() in _NEVER_PICTURES and start[:2] in _PICTURE_ENDS:
        raise SlideError(
            f"It is a plain picture, such as a preview, and not a {path.suffix} scan. Copy the "
            "scan again or, if this picture is the slide, give it the extension .png or .jpg."
        )
    signature = Signature(start, openslide.OpenSlide.detect_format(path))
    for format in READERS:
        if format.matches(signature):
            try:
                return format.open(path)
            except Exception:
                check_complete(path)  # If the file is truncated, that is the better message.
                raise
    if not start:
        raise SlideError("The file is empty. Copy it again.")
    raise SlideError(f"The file starts like no slide that patchlight reads. {UNKNOWN_CAUSE}")


def check_complete(path: Path) -> None:
    """From the header alone, refuse a TIFF whose tiles or pages lie past the end of the file."""
    with path.open("rb") as file:
        is_tiff = file.read(4) in _TIFF_STARTS
    # An NDPI file of over 4 GB keeps the high bits of its offsets elsewhere, so it is not checked.
    is_large_ndpi = path.suffix.lower() == ".ndpi" and path.stat().st_size >= 2**32
    if is_tiff and not is_large_ndpi and _is_truncated_tiff(path):
        raise SlideError("The file is damaged: it ends before its pixels do. Copy it again.")


def _is_truncated_tiff(path: Path) -> bool:
    # tifffile takes any file that is called .ndpi for NDPI, which has wider offsets.
    is_other_vendor = openslide.OpenSlide.detect_format(path) not in (None, "hamamatsu")
    try:
        with tifffile.TiffFile(path, is_ndpi=False if is_other_vendor else None) as tiff:
            if not len(tiff.pages):
                return True
            pages = [] if tiff.is_ndpi else [page.aspage() for page in tiff.pages]
            ends = [np.add(page.dataoffsets, page.databytecounts).max(initial=0) for page in pages]
            ends.append(_offset_after_last_page(tiff))
            # A copy that was given its full size at once has zeros in place of its later pages.
            has_blank_page = not all(page.tags for page in pages)
            return has_blank_page or max(ends) > tiff.filehandle.size
    except (tifffile.TiffFileError, struct.error):
        return True
    except ValueError:
        return False


def _offset_after_last_page(tiff: tifffile.TiffFile) -> int:
    """Where the last readable page says that the next page is. A complete file has 0 here."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    (offset,) = struct.unpack(tiff.tiff.offsetformat, tiff.filehandle.read(tiff.tiff.offsetsize))
    return offset


def is_unfinished(path: Path) -> bool:
    """Whether a slide file is incomplete, as it is while it is being copied."""
    with path.open("rb") as file:
        start = file.read(132)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - len(_ZEROS)))
        end = file.read()
    if not size or end == _ZEROS:
        return True
    if path.suffix.lower() == ".mrxs":
        return bool(_missing_mirax_files(path))
    if is_dicom(path):
        return is_cut_short(path)
    if start[:2] in _PICTURE_ENDS:
        return _PICTURE_ENDS[start[:2]] not in end
    if start.startswith(_CZI_START):
        if len(start) < _CZI_DIRECTORY.size:
            return True
        (directory_offset,) = _CZI_DIRECTORY.unpack_from(start)
        return directory_offset >= size
    try:
        check_complete(path)
    except SlideError:
        return True
    return False


def was_misread(path: Path) -> bool:
    """Whether earlier releases took the wrong pixels from this file.

    They read a MIRAX slide's preview if its data was missing, and took the downsamples of padded
    DICOM levels from their sizes. No native library is called, so this cannot crash.
    """
    if path.suffix.lower() == ".mrxs":
        return bool(_missing_mirax_files(path))
    stored, spacings = series_levels(path) if is_dicom(path) else ([], {})
    if not stored:
        return False
    levels = true_levels(stored, spacings).values()
    base_px = stored[0].size_px
    return any(level.downsample != size_ratio(level.size_px, base_px) for level in levels)


def _require_mirax_data(path: Path) -> None:
    """The .mrxs file is only a preview in JPEG, which must never be taken for the slide."""
    missing = _missing_mirax_files(path)
    if missing:
        raise SlideError(
            "A MIRAX slide needs its data folder, of the same name, beside it, since the .mrxs "
            f"file is only a preview. Missing: {listing(missing, 3)}. Copy the whole folder, or "
            "give it the file's name."
        )
    if path.suffix != ".mrxs":
        raise SlideError("OpenSlide knows MIRAX slides only as .mrxs, in lower case. Rename it.")


def _missing_mirax_files(path: Path) -> list[str]:
    """A MIRAX slide's index if that is missing, or else the missing files that it lists."""
    folder = path.with_suffix("")
    names = ["Slidedat.ini"]
    if (folder / "Slidedat.ini").is_file():
        index = (folder / "Slidedat.ini").read_text("latin-1")
        names = re.findall(r"(?m)^(?:FILE_\d+|INDEXFILE)\s*=\s*(\S+)", index)
    return [f"{folder.name}/{name}" for name in names if not (folder / name).is_file()]
