"""A slide's scanned part as a pyramid of JPEG tiles, ready to be copied into DICOM files."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from typing import IO

import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray

from patchlight.heatmaps.backdrop import TILE_PX
from patchlight.tiling.grid import Grid
from patchlight.tiling.openslide_reader import DIRECT_VENDORS
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide, header_of
from patchlight.tiling.stored_tiles import JPEG, decodes_directly, whole_jpeg

QUALITY, LEVEL_STEP = 90, 4
LARGEST_KEPT_TILE_PX = 1024
# In grey levels: decoders differ a little, and a wrong colour space by far more.
SAME_PIXELS = 3.0
_BASELINE_FRAME = b"\xff\xc0"


@dataclass(frozen=True)
class JpegLevel:
    """The slide, `step` times smaller. `places` has each tile's offset and length in `file`."""

    step: int
    tile_px: int
    places: NDArray[np.int64]
    file: IO[bytes]
    is_rgb: bool = False
    completed: Callable[[bytes], bytes] = bytes

    def tile(self, column: int, row: int) -> bytes:
        offset, length = self.places[row, column].tolist()
        self.file.seek(offset)
        return self.completed(self.file.read(length))

    @property
    def size_bytes(self) -> int:
        return int(self.places[..., 1].sum())


def jpeg_pyramid(slide: Slide, original: IO[bytes], spool: IO[bytes]) -> list[JpegLevel]:
    """The levels, the finest first. Tiles that cannot stay in the `original` go to the `spool`."""

    def spooled(step: int, tile_px: int, tiles: Iterable[Pixels]) -> JpegLevel:
        places = []
        for pixels in map(np.ascontiguousarray, tiles):
            encoded = simplejpeg.encode_jpeg(pixels, QUALITY, colorsubsampling="422")
            places.append((spool.seek(0, os.SEEK_END), spool.write(encoded)))
        shape = _corners(slide, step * tile_px).shape
        return JpegLevel(step, tile_px, np.reshape(places, shape), spool)

    levels = [_as_stored(slide, original) or spooled(1, TILE_PX, _read(slide, 1, TILE_PX))]
    while max(slide.bounds[2:]) / (finer := levels[-1]).step > 2 * TILE_PX:
        step = LEVEL_STEP * finer.step
        # The second level is mostly stored too. Reading a later one could take gigabytes.
        tiles = _read(slide, step, finer.tile_px) if finer.step == 1 else _shrunk(finer)
        levels.append(spooled(step, finer.tile_px, tiles))
    return levels


def _corners(slide: Slide, side_px: int) -> NDArray[np.int64]:
    """(rows, columns, 2) level-0 corners of the squares that cover the slide's bounds."""
    x, y, width, height = slide.bounds
    return np.dstack(np.meshgrid(range(x, x + width, side_px), range(y, y + height, side_px)))


def _read(slide: Slide, step: int, tile_px: int, chosen: slice = np.s_[:]) -> Iterator[Pixels]:
    corners = _corners(slide, step * tile_px).reshape(-1, 2)[chosen]
    grid = Grid(corners, step * tile_px, tile_px, slide.mpp * step)
    return chain.from_iterable(slide.patches(grid))


def _shrunk(finer: JpegLevel) -> Iterator[Pixels]:
    """The next level's tiles, each from a block of this one's, which the decoder reduces."""
    (rows, columns, _), side = finer.places.shape, finer.tile_px // LEVEL_STEP
    for top, left in product(range(0, rows, LEVEL_STEP), range(0, columns, LEVEL_STEP)):
        tile = np.full((finer.tile_px, finer.tile_px, 3), 255, np.uint8)
        for y, x in np.ndindex(min(LEVEL_STEP, rows - top), min(LEVEL_STEP, columns - left)):
            small = simplejpeg.decode_jpeg(
                finer.tile(left + x, top + y), min_width=side, min_height=side
            )
            tile[y * side : (y + 1) * side, x * side : (x + 1) * side] = small
        yield tile


def _as_stored(slide: Slide, original: IO[bytes]) -> JpegLevel | None:
    """The finest level as the scanner compressed it, if DICOM can take its tiles as they are."""
    if header_of(slide).format not in DIRECT_VENDORS or slide.bounds[2:] != slide.size_px:
        return None
    with tifffile.TiffFile(slide.path) as tiff:
        page = tiff.pages.first
        is_jpeg = decodes_directly(page) and page.compression == JPEG and all(page.databytecounts)
        is_square = page.tilewidth == page.tilelength <= LARGEST_KEPT_TILE_PX
        if not (is_jpeg and is_square and page.shape[:2] == slide.size_px[::-1]):
            return None
        places = np.dstack([page.dataoffsets, page.databytecounts])
        places = places.reshape(_corners(slide, page.tilewidth).shape)
        is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
        level = JpegLevel(1, page.tilewidth, places, original, is_rgb, whole_jpeg(page))
    return level if _is_faithful(level, slide) else None


def _is_faithful(level: JpegLevel, slide: Slide) -> bool:
    """Whether the fullest tile is baseline JPEG, and decodes to what the slide's reader gives."""
    index = int(level.places[..., 1].argmax())
    row, column = divmod(index, level.places.shape[1])
    encoded, (read,) = (
        level.tile(column, row),
        _read(slide, 1, level.tile_px, np.s_[index : index + 1]),
    )
    width, height = slide.size_px - level.tile_px * np.array([column, row])
    errors = np.abs(simplejpeg.decode_jpeg(encoded).astype(int) - read)[:height, :width]
    return _BASELINE_FRAME in encoded and errors.mean() < SAME_PIXELS
