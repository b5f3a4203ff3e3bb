"""Decoding the tiles or strips of one TIFF page straight from the file."""

import math
import threading
from collections.abc import Callable
from pathlib import Path

import imagecodecs
import numpy as np
import simplejpeg
import tifffile
from PIL import Image

from patchlight.tiling.reader import Level, Pixels, Tiles

JPEG = 7  # The values of TIFF's Compression tag.
APERIO_JPEG2000_YCBCR = 33003
JPEG2000 = (APERIO_JPEG2000_YCBCR, 33005, 34712)
_LARGEST_JPEG_REDUCTION = 8
# What each pair of Cb and Cr adds to red, green and blue.
_CHROMA = np.indices((256, 256)).reshape(2, -1).T - 128
_CHROMA_SHIFTS = np.rint(_CHROMA @ [[0, -0.34414, 1.772], [1.402, -0.71414, 0]]).astype(np.int16)


class SharedFile:
    """A file of which many threads read byte ranges."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()

    def read(self, offset: int, count: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            data = self._file.read(count)
        if len(data) != count:
            raise EOFError("the file ends in the middle of its pixels")
        return data

    def close(self) -> None:
        with self._lock:
            self._file.close()


def decodes_directly(page: tifffile.TiffPage) -> bool:
    """Whether the page is tiled 8-bit colour in one of the codecs that this module decodes."""
    return (
        page.is_tiled
        and page.compression in (JPEG, *JPEG2000)
        and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        and (page.samplesperpixel, page.bitspersample) == (3, 8)
    )


def direct_tiles(
    file: SharedFile,
    page: tifffile.TiffPage,
    level: Level,
    reduction: int,
    absent: Callable[[Level, int, int, int, int], Pixels],
) -> Tiles:
    """The page's tiles, reduced inside the decoder where the codec can do that.

    `absent(level, x, y, width, height)` gives the pixels of a tile that the scanner did not store.
    """
    width, height = page.tilewidth, page.tilelength
    columns = math.ceil(page.imagewidth / width)
    offsets, counts = page.dataoffsets, page.databytecounts
    if page.compression == JPEG:
        reduction = int(np.gcd.reduce([reduction, _LARGEST_JPEG_REDUCTION, width, height]))
        decode = _jpeg_decoder(page, reduction)
    else:
        reduction = 1
        decode = _jpeg2000_decoder(page)
    reduced_width = width // reduction
    reduced_height = height // reduction
    shape = (reduced_height, reduced_width, 3)

    def read(column: int, row: int) -> Pixels:
        index = row * columns + column
        if counts[index] == 0:
            substitute = absent(level, column * width, row * height, width, height)
            return np.asarray(Image.fromarray(substitute).reduce(reduction))
        data = file.read(offsets[index], counts[index])
        check_end(data)
        pixels = decode(data)
        if pixels.shape != shape:
            raise ValueError(f"a stored tile has shape {pixels.shape}, not {shape}")
        return pixels

    return Tiles(level, reduced_width, reduced_height, read, reduction)


def check_end(data: bytes) -> None:
    """Refuse a JPEG or JPEG 2000 tile that ends in zeros, which decoders take for a flat colour."""
    if data.endswith(bytes(16)) and not data.rstrip(b"\0").endswith(b"\xff\xd9"):
        raise ValueError("a stored tile ends in zeros, as after a download that was cut short")


def complete_jpeg(page: tifffile.TiffPage) -> Callable[[bytes], bytes]:
    """A function that turns one of the page's stored tiles into a complete JPEG file."""
    # A tile does not declare its colour space reliably, so the TIFF's tag decides. The tile's own
    # application markers are replaced by an Adobe marker, whose last byte names the colour space.
    colour_space = b"\x01" if page.photometric == tifffile.PHOTOMETRIC.YCBCR else b"\x00"
    head = b"\xff\xd8\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00" + colour_space
    if page.jpegtables:
        head += _without_application_markers(page.jpegtables)[:-2]
    return lambda data: head + _without_application_markers(data)


def _jpeg_decoder(page: tifffile.TiffPage, reduction: int) -> Callable[[bytes], Pixels]:
    as_file = complete_jpeg(page)
    width, height = page.tilewidth // reduction, page.tilelength // reduction

    def decode(data: bytes) -> Pixels:
        return simplejpeg.decode_jpeg(
            as_file(data), min_width=width, min_height=height, strict=True
        )

    return decode


def _without_application_markers(stream: bytes) -> bytes:
    """A JPEG stream after its start marker and the APPn segments that follow that."""
    position = 2
    while b"\xff\xe0" <= stream[position : position + 2] <= b"\xff\xef":
        position += 2 + int.from_bytes(stream[position + 2 : position + 4], "big")
    return stream[position:]


def _jpeg2000_decoder(page: tifffile.TiffPage) -> Callable[[bytes], Pixels]:
    def decode(data: bytes) -> Pixels:
        pixels = imagecodecs.jpeg2k_decode(data)
        return _from_ycbcr(pixels) if page.compression == APERIO_JPEG2000_YCBCR else pixels

    return decode


def _from_ycbcr(pixels: Pixels) -> Pixels:
    """JPEG's conversion, rounded as OpenSlide rounds it. Pillow's is a grey level darker."""
    shifts = _CHROMA_SHIFTS.take(pixels[..., 1].astype(np.intp) * 256 + pixels[..., 2], axis=0)
    return (shifts + pixels[..., :1]).clip(0, 255).astype(np.uint8)
