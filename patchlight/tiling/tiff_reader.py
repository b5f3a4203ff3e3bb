"""TIFFs that OpenSlide cannot read, or reads without their pyramid: OME-TIFF and flat TIFF."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image

from patchlight.errors import SlideError
from patchlight.tiling.image_reader import check_fits_in_memory
from patchlight.tiling.reader import (
    WHITE,
    Box,
    Header,
    Level,
    Pixels,
    Reader,
    StatedScale,
    Tiles,
    flatten,
)
from patchlight.tiling.scale import aperio_scale, tiff_scale
from patchlight.tiling.stored_tiles import JPEG, SharedFile, decodes_directly, direct_tiles

_MICRONS_PER_OME_UNIT = {
    "nm": 1e-3,
    "µm": 1.0,
    "μm": 1.0,
    "um": 1.0,
    "mm": 1e3,
    "cm": 1e4,
    "m": 1e6,
}


class TiffReader(Reader):
    def __init__(self, path: Path) -> None:
        with tifffile.TiffFile(path) as tiff:
            # A slide's label and macro photographs are series too, but never the largest.
            series = max(tiff.series, key=lambda image: image.keyframe.size)
            self._planes = [_colour_planes(level) for level in series.levels]
            scale = _ome_scale(tiff, series) if tiff.is_ome else _plain_scale(series.keyframe)
            self.header = Header(
                format="ome-tiff" if tiff.is_ome else "tiff",
                levels=tuple(_level(planes[0], series.keyframe) for planes in self._planes),
                bounds=Box(0, 0, series.keyframe.imagewidth, series.keyframe.imagelength),
                scale=scale,
                icc_profile=series.keyframe.iccprofile,
            )
        self._file = SharedFile(path)

    def tiles(self, level: int, reduction: int) -> Tiles:
        planes, chosen = self._planes[level], self.header.levels[level]
        page = planes[0]
        if decodes_directly(page) and page.compression == JPEG:
            return direct_tiles(self._file, page, chosen, reduction, absent=_blank)
        width = page.tilewidth or page.imagewidth
        height = page.tilelength or page.rowsperstrip
        columns = -(-page.imagewidth // width)
        per_sample = columns * -(-page.imagelength // height)

        def read(column: int, row: int) -> Pixels:
            samples = [
                self._decode(plane, index)
                for plane in planes
                for index in range(row * columns + column, len(plane.dataoffsets), per_sample)
            ]
            present = [sample for sample in samples if sample is not None]
            if len(present) < len(samples):
                return _blank(chosen, 0, 0, width, height)
            pixels = np.concatenate(present, axis=2)
            return pixels if pixels.shape[2] == 3 else flatten(Image.fromarray(pixels), WHITE)

        return Tiles(chosen, width, height, read)

    def close(self) -> None:
        self._file.close()

    def _decode(self, page: tifffile.TiffPage, index: int) -> Pixels | None:
        if page.databytecounts[index] == 0:
            return None
        data = self._file.read(page.dataoffsets[index], page.databytecounts[index])
        segment, _, _ = page.decode(data, index, jpegtables=page.jpegtables)
        return None if segment is None else segment[0]


def _blank(level: Level, x: int, y: int, width: int, height: int) -> Pixels:
    return np.full((height, width, 3), WHITE, np.uint8)


def _colour_planes(series: tifffile.TiffPageSeries) -> list[tifffile.TiffPage]:
    """The page that holds a level's colours, or the three pages that hold one colour each."""
    page = series.keyframe
    is_colour = page.samplesperpixel in (3, 4) and (
        page.photometric == tifffile.PHOTOMETRIC.RGB
        or (page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression == JPEG)
    )
    has_channel_pages = series.axes == "CYX" and series.shape[0] == 3 == len(series.pages)
    if page.bitspersample != 8 or not (is_colour or has_channel_pages):
        raise SlideError(
            f"The image is not 8-bit RGB (it is {series.dtype} with axes {series.axes}). "
            "Export it as an 8-bit RGB brightfield image."
        )
    check_fits_in_memory(page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip)
    planes = (
        [page] if is_colour else [plane.aspage() for plane in series.pages if plane is not None]
    )
    for plane in planes:
        plane.decode  # noqa: B018  Builds the cached decoder while the file is open.
    return planes


def _level(page: tifffile.TiffPage, base: tifffile.TiffPage) -> Level:
    downsample = (base.imagewidth / page.imagewidth + base.imagelength / page.imagelength) / 2
    return Level(page.imagewidth, page.imagelength, downsample)


def _plain_scale(page: tifffile.TiffPage) -> StatedScale | None:
    if "XResolution" not in page.tags:
        return aperio_scale(page.description)
    return aperio_scale(page.description) or tiff_scale(*page.resolution, page.resolutionunit)


def _ome_scale(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> StatedScale | None:
    size = (str(series.keyframe.imagewidth), str(series.keyframe.imagelength))
    for pixels in ElementTree.fromstring(tiff.ome_metadata or "").iterfind(".//{*}Pixels"):
        stated = pixels.get("PhysicalSizeX")
        if stated and (pixels.get("SizeX"), pixels.get("SizeY")) == size:
            unit = pixels.get("PhysicalSizeXUnit", "µm")
            x = float(stated) * _MICRONS_PER_OME_UNIT.get(unit, float("nan"))
            y_unit = _MICRONS_PER_OME_UNIT.get(pixels.get("PhysicalSizeYUnit", unit), float("nan"))
            y = float(pixels.get("PhysicalSizeY", stated)) * y_unit
            return StatedScale(x, y, f"PhysicalSizeX {stated} {unit}")
    return _plain_scale(series.keyframe)
