"""A slide of another format as a DICOM pyramid, which wsidicomizer writes.

Its pixels come through patchlight's own reader. So every format that was scored can be converted,
the results lie on the very same pixels, and no label, macro image or header text is ever read.
"""

import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, product
from pathlib import Path
from typing import IO

import highdicom  # noqa: F401  Its constants must be made before wsidicomizer changes pydicom.
import numpy as np
import simplejpeg
import tifffile
from numpy.typing import NDArray
from PIL import Image as Pillow
from pydicom import Dataset, config
from pydicom.uid import UID, JPEGBaseline8Bit
from wsidicom.codec import Encoder, JpegSettings, LossyCompressionIsoStandard
from wsidicom.geometry import Point, Size, SizeMm
from wsidicom.metadata import (
    CallableUidGenerator,
    Equipment,
    Image,
    ImageCoordinateSystem,
    ImageType,
    LossyCompression,
    OpticalPath,
    Pyramid,
    Slide as Glass,
)
from wsidicom.metadata.sample import SlideSample
from wsidicomizer import WsiDicomizer
from wsidicomizer.dicomizer_source import DicomizerSource
from wsidicomizer.image_data import BaseDicomizerImageData
from wsidicomizer.metadata import WsiDicomizerMetadata

from patchlight.addons.dicom.names import short, uid
from patchlight.addons.dicom.source import named_study
from patchlight.heatmaps.raster import TILE_PX
from patchlight.tiling.grid import Grid
from patchlight.tiling.openslide_reader import DIRECT_VENDORS
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide, header_of
from patchlight.tiling.stored_tiles import JPEG, complete_jpeg, decodes_directly

QUALITY = 90
LEVEL_STEP = 4
LARGEST_KEPT_TILE_PX = 1024
# The largest mean error in grey levels. Decoders differ a little, and colour spaces by far more.
SAME_PIXELS = 3.0
_BASELINE_FRAME = b"\xff\xc0"
# Older archives know only the basic offset table, which ends at 4 GB.
MOST_BYTES_FOR_BASIC_TABLE = 3_500_000_000

# Importing wsidicomizer makes pydicom refuse every flawed file, in the whole process. Undo that.
config.enforce_valid_values = False
config.future_behavior(False)

_ENCODER = Encoder.create_for_settings(JpegSettings(quality=QUALITY))
_UPRIGHT = ImageCoordinateSystem.default_for(0, ImageType.VOLUME)


@dataclass(frozen=True)
class JpegLevel:
    """The slide downsampled by `step`. `places` has each tile's offset and length in `file`."""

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
    """Return the pyramid's levels, the finest first.

    The scanner's own tiles stay in `original` if DICOM can take them. All other tiles are encoded
    into the temporary file `spool`.
    """

    def encode(step: int, tile_px: int, tiles: Iterable[Pixels]) -> JpegLevel:
        places = []
        for tile in tiles:
            pixels = np.ascontiguousarray(tile)
            encoded = simplejpeg.encode_jpeg(pixels, QUALITY, colorsubsampling="422")
            offset = spool.seek(0, os.SEEK_END)
            spool.write(encoded)
            places.append((offset, len(encoded)))
        shape = _corners(slide, step * tile_px).shape
        return JpegLevel(step, tile_px, np.reshape(places, shape), spool)

    finest = _as_stored(slide, original)
    if finest is None:
        finest = encode(1, TILE_PX, _read(slide, 1, TILE_PX))
    levels = [finest]
    longest_side_px = max(slide.bounds[2:])
    while longest_side_px / levels[-1].step > 2 * TILE_PX:
        finer = levels[-1]
        step = LEVEL_STEP * finer.step
        # Most slides store the second level too. Reading a later one could take gigabytes.
        tiles = _read(slide, step, finer.tile_px) if finer.step == 1 else _shrunk(finer)
        levels.append(encode(step, finer.tile_px, tiles))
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
    """Yield the next level's tiles, each made of a block of `finer` tiles decoded at low size."""
    rows, columns, _ = finer.places.shape
    side = finer.tile_px // LEVEL_STEP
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
        level = JpegLevel(1, page.tilewidth, places, original, is_rgb, complete_jpeg(page))
    return level if _matches_reader(level, slide) else None


def _matches_reader(level: JpegLevel, slide: Slide) -> bool:
    """Whether the fullest tile is baseline JPEG, and decodes to what the slide's reader gives."""
    index = int(level.places[..., 1].argmax())
    row, column = divmod(index, level.places.shape[1])
    encoded = level.tile(column, row)
    (read,) = _read(slide, 1, level.tile_px, slice(index, index + 1))
    width, height = slide.size_px - level.tile_px * np.array([column, row])
    errors = np.abs(simplejpeg.decode_jpeg(encoded).astype(int) - read)[:height, :width]
    return _BASELINE_FRAME in encoded and errors.mean() < SAME_PIXELS


def convert(slide: Slide, name: str, identity: str, folder: Path) -> None:
    """Write the slide's scanned part as level-0.dcm, level-1.dcm and so on."""
    with slide.path.open("rb") as original, tempfile.TemporaryFile(dir=folder) as spool:
        levels = jpeg_pyramid(slide, original, spool)
        table = "bot" if levels[0].size_bytes < MOST_BYTES_FOR_BASIC_TABLE else "eot"
        with WsiDicomizer(_Pyramid(slide, name, identity, levels), True) as pyramid:
            # The levels share their files, so one worker reads them in turn.
            paths = pyramid.save(folder, _Uids(identity), workers=1, offset_table=table)
    for level, path in enumerate(paths):
        Path(path).rename(folder / f"level-{level}.dcm")


class _Uids(CallableUidGenerator):
    """Deterministic UIDs, from the slide's identity and either a counter or the level's width."""

    def __init__(self, identity: str) -> None:
        counter = itertools.count()
        super().__init__(lambda: UID(uid(identity, "turn", next(counter))))
        self._identity = identity

    def sop_uid(self, dataset: Dataset) -> UID:
        return UID(uid(self._identity, "level", dataset.TotalPixelMatrixColumns))


class _Level(BaseDicomizerImageData):
    """A level as wsidicom asks for it. With no transcoder, it only copies the tiles."""

    transcoder = None
    transfer_syntax = JPEGBaseline8Bit
    samples_per_pixel = 3
    thread_safe = False
    image_coordinate_system = _UPRIGHT
    suggested_minimum_chunk_size = 16

    def __init__(self, slide: Slide, level: JpegLevel) -> None:
        super().__init__(_ENCODER)
        self._size = Size(*slide.bounds[2:])
        self._pixel_mm = slide.mpp / 1000
        self._level = level

    @property
    def photometric_interpretation(self) -> str:
        return "RGB" if self._level.is_rgb else "YBR_FULL_422"

    @property
    def tile_size(self) -> Size:
        return Size(self._level.tile_px, self._level.tile_px)

    @property
    def image_size(self) -> Size:
        return self._size.ceil_div(self._level.step)

    @property
    def pixel_spacing(self) -> SizeMm:
        return SizeMm(self._pixel_mm, self._pixel_mm) * self._level.step

    @property
    def imaged_size(self) -> SizeMm:
        return SizeMm(self._pixel_mm, self._pixel_mm) * self._size

    @property
    def lossy_compression(self) -> list[LossyCompression]:
        ratio = 3 * self.image_size.area / self._level.size_bytes
        return [LossyCompression(LossyCompressionIsoStandard.JPEG_LOSSY, round(ratio, 2))]

    def get_encoded_tile(self, tile: Point, z: float, path: str) -> bytes:
        return self._level.tile(tile.x, tile.y)

    def get_decoded_tile(self, tile_point: Point, z: float, path: str) -> Pillow.Image:
        return Pillow.open(io.BytesIO(self.get_encoded_tile(tile_point, z, path)))


class _Pyramid(DicomizerSource):
    """The levels and metadata as a wsidicomizer source, with no label, overview or thumbnail."""

    def __init__(self, slide: Slide, name: str, identity: str, levels: list[JpegLevel]) -> None:
        self._slide = slide
        self._name = short(name)
        self._levels = levels
        patient = named_study(name, identity)
        patient.SeriesDescription = short(name)
        super().__init__(
            slide.path, _ENCODER, metadata_post_processor=patient, uid_generator=_Uids(identity)
        )

    @property
    def base_metadata(self) -> WsiDicomizerMetadata:
        light = OpticalPath("0", icc_profile=header_of(self._slide).icc_profile)
        return WsiDicomizerMetadata(
            equipment=Equipment("patchlight", "Conversion for research"),
            pyramid=Pyramid(Image(image_coordinate_system=_UPRIGHT), [light]),
            slide=Glass(self._name, samples=[SlideSample(self._name)]),
        )

    @property
    def pyramid_levels(self) -> dict[tuple[int, float, str], int]:
        return {(level.step.bit_length() - 1, 0.0, "0"): i for i, level in enumerate(self._levels)}

    def _create_level_image_data(self, level_index: int) -> _Level:
        return _Level(self._slide, self._levels[level_index])

    def _create_label_image_data(self) -> None:
        return None

    _create_overview_image_data = _create_thumbnail_image_data = _create_label_image_data

    @staticmethod
    def is_supported(path: Path) -> bool:
        return True

    def close(self) -> None:
        """Do nothing, since the caller closes the slide."""
