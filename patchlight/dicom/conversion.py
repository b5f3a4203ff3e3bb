"""A slide of another format as a DICOM pyramid, which wsidicomizer writes.

Its pixels come through patchlight's own reader. So every format that was scored can be converted,
the results lie on the very same pixels, and no label, macro image or header text is ever read.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

import highdicom  # noqa: F401  Its constants must be made before wsidicomizer changes pydicom.
import numpy as np
import simplejpeg
import tifffile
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

from patchlight.dicom.names import short, uid
from patchlight.dicom.source import named_study
from patchlight.heatmaps.backdrop import TILE_PX
from patchlight.tiling.grid import Grid
from patchlight.tiling.openslide_reader import DIRECT_VENDORS
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide, header_of
from patchlight.tiling.stored_tiles import JPEG, SharedFile, decodes_directly, whole_jpeg

# Importing wsidicomizer makes pydicom refuse every flawed file, in the whole process.
config.enforce_valid_values = False
config.future_behavior(False)

QUALITY, LEVEL_STEP = 90, 4
_ENCODER = Encoder.create_for_settings(JpegSettings(quality=QUALITY))
_UPRIGHT = ImageCoordinateSystem.default_for(180, ImageType.VOLUME)
_BASELINE_FRAME = b"\xff\xc0"
SAME_PIXELS = 3.0
# Older archives know only the basic table of frames, which ends at 4 GB: about a byte a pixel.
MOST_PIXELS_FOR_BASIC_TABLE = 2**32


def convert(slide: Slide, name: str, identity: str, folder: Path) -> None:
    """Write the slide's scanned part as level-0.dcm, level-1.dcm and so on."""
    with ExitStack() as stack:
        levels: list[_Level] = [_stored_level(slide, stack) or _Level(slide, 1, TILE_PX)]
        while max(levels[-1].image_size.to_tuple()) > 2 * TILE_PX:
            levels.append(_Level(slide, LEVEL_STEP ** len(levels), levels[0].tile_px))
        table = "bot" if levels[0].image_size.area < MOST_PIXELS_FOR_BASIC_TABLE else "eot"
        with WsiDicomizer(_Pyramid(slide, name, identity, levels), True) as pyramid:
            paths = pyramid.save(folder, _Uids(identity), workers=1, offset_table=table)
    for level, path in enumerate(paths):
        Path(path).rename(folder / f"level-{level}.dcm")


class _Uids(CallableUidGenerator):
    """Each UID follows from the slide, and from its turn or its level."""

    def __init__(self, identity: str) -> None:
        turns = itertools.count()
        super().__init__(lambda: UID(uid(identity, "turn", next(turns))))
        self._identity = identity

    def sop_uid(self, dataset: Dataset) -> UID:
        return UID(uid(self._identity, "level", dataset.TotalPixelMatrixColumns))


class _Level(BaseDicomizerImageData):
    """The slide's bounds, `step` times smaller, as JPEG tiles that are encoded here."""

    # To wsidicom the tiles are finished, so it only copies them.
    transcoder = None
    transfer_syntax = JPEGBaseline8Bit
    photometric_interpretation = "YBR_FULL_422"
    samples_per_pixel = 3
    thread_safe = False
    image_coordinate_system = _UPRIGHT

    def __init__(self, slide: Slide, step: int, tile_px: int) -> None:
        super().__init__(_ENCODER)
        self.slide, self.step, self.tile_px = slide, step, tile_px

    @property
    def tile_size(self) -> Size:
        return Size(self.tile_px, self.tile_px)

    @property
    def image_size(self) -> Size:
        return Size(*self.slide.bounds[2:]).ceil_div(self.step)

    @property
    def pixel_spacing(self) -> SizeMm:
        return SizeMm(*[self.slide.mpp * self.step / 1000] * 2)

    @property
    def imaged_size(self) -> SizeMm:
        return SizeMm(*(side * self.slide.mpp / 1000 for side in self.slide.bounds[2:]))

    @property
    def suggested_minimum_chunk_size(self) -> int:
        return self.tiled_size.width

    @property
    def middle(self) -> Point:
        return Point(self.tiled_size.width // 2, self.tiled_size.height // 2)

    @cached_property
    def lossy_compression(self) -> list[LossyCompression]:
        """The ratio is needed before the tiles are written, so it is that of one."""
        ratio = 3 * self.tile_size.area / len(self.get_encoded_tile(self.middle, 0, "0"))
        return [LossyCompression(LossyCompressionIsoStandard.JPEG_LOSSY, round(ratio, 1))]

    def pixels(self, tiles: Iterable[Point]) -> Iterator[Pixels]:
        side_px = self.step * self.tile_px
        corners = side_px * np.array([tile.to_tuple() for tile in tiles]) + self.slide.bounds[:2]
        grid = Grid(corners, side_px, self.tile_px, self.slide.mpp * self.step)
        return map(np.ascontiguousarray, itertools.chain.from_iterable(self.slide.patches(grid)))

    def get_encoded_tiles(self, tiles: Iterable[Point], z: float, path: str) -> Iterator[bytes]:
        for pixels in self.pixels(tiles):
            yield simplejpeg.encode_jpeg(pixels, QUALITY, colorsubsampling="422")

    def get_encoded_tile(self, tile: Point, z: float, path: str) -> bytes:
        (encoded,) = self.get_encoded_tiles([tile], z, path)
        return encoded

    def get_decoded_tile(self, tile_point: Point, z: float, path: str) -> Pillow.Image:
        return Pillow.fromarray(simplejpeg.decode_jpeg(self.get_encoded_tile(tile_point, z, path)))


class _StoredLevel(_Level):
    """The finest level as the scanner compressed it, which loses nothing more and is quick."""

    def __init__(self, slide: Slide, page: tifffile.TiffPage, file: SharedFile) -> None:
        super().__init__(slide, 1, page.tilewidth)
        if page.photometric == tifffile.PHOTOMETRIC.RGB:
            self.photometric_interpretation = "RGB"
        self._places = np.column_stack([page.dataoffsets, page.databytecounts])
        self._file, self._whole = file, whole_jpeg(page)

    def get_encoded_tiles(self, tiles: Iterable[Point], z: float, path: str) -> Iterator[bytes]:
        for tile in tiles:
            place = self._places[tile.y * self.tiled_size.width + tile.x]
            yield self._whole(self._file.read(*place.tolist()))

    def is_faithful(self) -> bool:
        """Whether a tile is baseline JPEG, and decodes to what the slide's reader gives."""
        encoded, (read,) = self.get_encoded_tile(self.middle, 0, "0"), self.pixels([self.middle])
        width, height = np.subtract(self.slide.size_px, (self.middle * self.tile_px).to_tuple())
        inside = np.s_[:height, :width]
        errors = np.abs(simplejpeg.decode_jpeg(encoded)[inside].astype(int) - read[inside])
        return _BASELINE_FRAME in encoded and errors.mean() < SAME_PIXELS


def _stored_level(slide: Slide, stack: ExitStack) -> _StoredLevel | None:
    if header_of(slide).format not in DIRECT_VENDORS or slide.bounds[2:] != slide.size_px:
        return None
    with tifffile.TiffFile(slide.path) as tiff:
        page = tiff.pages.first
        is_jpeg = decodes_directly(page) and page.compression == JPEG and all(page.databytecounts)
        if (
            not is_jpeg
            or page.shape[:2] != slide.size_px[::-1]
            or page.tilewidth != page.tilelength
        ):
            return None
        level = _StoredLevel(slide, page, stack.enter_context(closing(SharedFile(slide.path))))
    return level if level.is_faithful() else None


class _Pyramid(DicomizerSource):
    def __init__(self, slide: Slide, name: str, identity: str, levels: list[_Level]) -> None:
        self._slide, self._name, self._levels = slide, short(name), levels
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
        return self._levels[level_index]

    def _create_label_image_data(self) -> None:
        return None

    _create_overview_image_data = _create_thumbnail_image_data = _create_label_image_data

    @staticmethod
    def is_supported(path: Path) -> bool:
        return True

    def close(self) -> None:
        """The slide is its caller's."""
