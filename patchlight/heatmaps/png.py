"""Writing a picture of a slide as an RGB PNG, quickly and at half the usual size."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import cv2
import numpy as np
from isal import isal_zlib
from PIL import PngImagePlugin

from patchlight.tiling.reader import Pixels

# Half of a slide's PNG is noise that no eye sees, so its colours are rounded to steps of so many
# levels. Texture hides a coarse step, which on glass or in an even colour would show as bands.
FINE_STEP = 3
COARSE_STEP = 12
# A pixel has texture if the green of its surroundings spans more levels than this.
_LEAST_TEXTURE = 24
_SURROUNDINGS = np.ones((5, 5), np.uint8)
# Bands of this many rows stay in the processor's cache.
_BAND_ROWS = 64
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The end of the header: 8 bits, RGB, deflate, the standard filters, and no interlacing.
_RGB = bytes([8, 2, 0, 0, 0])
# The filter that stores each row as its difference from the row above.
_FILTER_UP = 2


def write_png(picture: Pixels, footer: Pixels, texts: Mapping[str, str], path: Path) -> None:
    """Write the picture, rounded, above its footer, which stays exact and may be wider."""
    # No imaging library compresses with ISA-L, which is why this is written out. On a TCGA slide of
    # 2000 x 1606 pixels it took 19 ms of CPU time for 5.4 MB. At fast settings, imagecodecs took
    # 84 ms for 5.4 MB, OpenCV 95 ms for 5.5 MB, and Pillow 172 ms for 5.1 MB.
    width = footer.shape[1]
    height = len(picture) + len(footer)
    with path.open("wb") as file:
        file.write(_SIGNATURE)
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">II", width, height) + _RGB)
        for key, text in texts.items():
            PngImagePlugin.putchunk(file, b"tEXt", f"{key}\0{text}".encode("latin-1"))
        for data in _compressed(_bands(picture, footer), width):
            PngImagePlugin.putchunk(file, b"IDAT", data)
        PngImagePlugin.putchunk(file, b"IEND", b"")


def _bands(picture: Pixels, footer: Pixels) -> Iterator[Pixels]:
    missing_columns = footer.shape[1] - picture.shape[1]
    for top in range(0, len(picture), _BAND_ROWS):
        band = _rounded(picture[top : top + _BAND_ROWS])
        if missing_columns:
            band = np.pad(band, ((0, 0), (0, missing_columns), (0, 0)), constant_values=255)
        yield band
    yield footer


def _rounded(pixels: Pixels) -> Pixels:
    """Round green, and the other channels' differences from it, so that grey stays grey."""
    red, green, blue = cv2.split(pixels)
    has_texture = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, _SURROUNDINGS) > _LEAST_TEXTURE
    steps = FINE_STEP + (COARSE_STEP - FINE_STEP) * has_texture.view(np.uint8)
    # OpenCV's division rounds to the nearest whole number, and its products stop at 255.
    new_green = cv2.multiply(cv2.divide(green, steps), steps)
    signed_steps = steps.astype(np.int16)

    def beside_green(channel: cv2.typing.MatLike) -> cv2.typing.MatLike:
        difference = cv2.subtract(channel, green, dtype=cv2.CV_16S)
        rounded = cv2.multiply(cv2.divide(difference, signed_steps), signed_steps)
        return cv2.add(rounded, new_green, dtype=cv2.CV_8U)

    return np.asarray(cv2.merge([beside_green(red), new_green, beside_green(blue)]), np.uint8)


def _compressed(bands: Iterable[Pixels], width: int) -> Iterator[bytes]:
    compressor = isal_zlib.compressobj(1)
    row_above = np.zeros(3 * width, np.uint8)
    for band in bands:
        rows = band.reshape(len(band), -1)
        filtered = np.empty((len(rows), 1 + 3 * width), np.uint8)
        filtered[:, 0] = _FILTER_UP
        filtered[0, 1:] = rows[0] - row_above
        np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
        row_above = rows[-1]
        yield compressor.compress(filtered.data)
    yield compressor.flush()
