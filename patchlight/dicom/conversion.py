"""A slide of another format as a DICOM pyramid, which wsidicomizer writes.

Its pixels come through patchlight's own reader. So every format that was scored can be converted,
the results lie on the very same pixels, and no label, macro image or header text is ever read.
"""

import io
import itertools
import tempfile
from pathlib import Path

import highdicom  # noqa: F401  Its constants must be made before wsidicomizer changes pydicom.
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
from patchlight.dicom.pyramid import QUALITY, JpegLevel, jpeg_pyramid
from patchlight.dicom.source import named_study
from patchlight.tiling.slide import Slide, header_of

# Importing wsidicomizer makes pydicom refuse every flawed file, in the whole process.
config.enforce_valid_values = False
config.future_behavior(False)

_ENCODER = Encoder.create_for_settings(JpegSettings(quality=QUALITY))
_UPRIGHT = ImageCoordinateSystem.default_for(0, ImageType.VOLUME)
# Older archives know only the basic table of frames, which ends at 4 GB.
MOST_BYTES_FOR_BASIC_TABLE = 3_500_000_000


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
    """Each UID follows from the slide, and from its turn or its level."""

    def __init__(self, identity: str) -> None:
        turns = itertools.count()
        super().__init__(lambda: UID(uid(identity, "turn", next(turns))))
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
        self._size, self._mm, self._level = Size(*slide.bounds[2:]), slide.mpp / 1000, level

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
        return SizeMm(self._mm, self._mm) * self._level.step

    @property
    def imaged_size(self) -> SizeMm:
        return SizeMm(self._mm, self._mm) * self._size

    @property
    def lossy_compression(self) -> list[LossyCompression]:
        ratio = 3 * self.image_size.area / self._level.size_bytes
        return [LossyCompression(LossyCompressionIsoStandard.JPEG_LOSSY, round(ratio, 2))]

    def get_encoded_tile(self, tile: Point, z: float, path: str) -> bytes:
        return self._level.tile(tile.x, tile.y)

    def get_decoded_tile(self, tile_point: Point, z: float, path: str) -> Pillow.Image:
        return Pillow.open(io.BytesIO(self.get_encoded_tile(tile_point, z, path)))


class _Pyramid(DicomizerSource):
    def __init__(self, slide: Slide, name: str, identity: str, levels: list[JpegLevel]) -> None:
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
        return _Level(self._slide, self._levels[level_index])

    def _create_label_image_data(self) -> None:
        return None

    _create_overview_image_data = _create_thumbnail_image_data = _create_label_image_data

    @staticmethod
    def is_supported(path: Path) -> bool:
        return True

    def close(self) -> None:
        """The slide is its caller's."""
