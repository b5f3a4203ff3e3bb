"""Which files are slides, and which reader opens each."""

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
from patchlight.tiling.czi_reader import CziReader
from patchlight.tiling.image_reader import ImageReader
from patchlight.tiling.openslide_reader import OpenSlideReader
from patchlight.tiling.reader import Reader, UnsupportedError
from patchlight.tiling.tiff_images import is_plain
from patchlight.tiling.tiff_reader import open_tiff

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BIO_FORMATS = (
    "to OME-TIFF with Bio-Formats: bfconvert -noflat -pyramid-resolutions 6 -pyramid-scale 2 IN "
    "OUT.ome.tif"
)
_EXPORT = "to SVS or tiled TIFF with the scanner's own software"
_NOT_READ = {
    ".vsi": ("Olympus VSI", _BIO_FORMATS),
    ".nd2": ("Nikon ND2", _BIO_FORMATS),
    ".lif": ("Leica LIF", _BIO_FORMATS),
    ".jp2": ("bare JPEG 2000", _BIO_FORMATS),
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
        with suppress(
            openslide.OpenSlideError, UnsupportedError
        ):  # A codec that only tifffile has.
            return OpenSlideReader(path)
    return open_tiff(path)


# The first that matches opens the file, and no other is tried: where OpenSlide rejects a vendor's
# TIFF, its stored tiles are not the image.
READERS = (
    Format(lambda file: file.vendor == "generic-tiff", _open_generic_tiff),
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
            except UnsupportedError as error:
                return _by_other_means(path, error)
    if path.suffix.lower() == ".mrxs":
        raise SlideError("A MIRAX slide needs its data folder, of the same name, beside it.")
    raise SlideError(
        "The file is empty, damaged or not a slide: it starts like no format that patchlight "
        f"reads. Copy it again, or if it is whole, convert it {_BIO_FORMATS}."
    )


def _by_other_means(path: Path, error: UnsupportedError) -> Reader:
    remedy = f"Convert it {_BIO_FORMATS}."
    if path.suffix.lower() == ".czi":
        with suppress(ImportError):
            return CziReader(path)
        remedy = f"Install patchlight[czi] to read it, or convert it {_BIO_FORMATS}."
    problem = f"OpenSlide does not read this kind of file ({error})"
    raise SlideError(f"{problem}, which does not mean that it is damaged. {remedy}")


def check_whole(path: Path) -> None:
    """From the header alone, refuse a TIFF whose tiles lie past the end of the file."""
    with suppress(tifffile.TiffFileError, ValueError), tifffile.TiffFile(path) as tiff:
        # NDPI keeps the high bits of its offsets elsewhere.
        pages = [] if tiff.is_ndpi else [page.aspage() for page in tiff.pages]
        ends = (np.add(page.dataoffsets, page.databytecounts).max(initial=0) for page in pages)
        if max(ends, default=0) > tiff.filehandle.size:
            raise SlideError("The file ends in the middle of its pixels. Copy it again.")
