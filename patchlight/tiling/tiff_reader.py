"""TIFFs that OpenSlide cannot read, or reads without their pyramid: OME-TIFF and flat TIFF."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from patchlight.tiling.image_reader import check_fits_in_memory
from patchlight.tiling.reader import (
    WHITE,
    Box,
    Header,
    Level,
    Pixels,
    Reader,
    Tiles,
    flatten,
)
from patchlight.tiling.scenes import side_by_side
from patchlight.tiling.stored_tiles import (
    JPEG,
    SharedFile,
    check_end,
    decodes_directly,
    direct_tiles,
)
from patchlight.tiling.tiff_images import LeftOut, TiffImage, slide_images


def open_tiff(path: Path) -> Reader:
    with tifffile.TiffFile(path) as tiff:
        images, left_out = slide_images(tiff)
        for page in (page for image in images for level in image.levels for page in level):
            check_fits_in_memory(
                page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip
            )
            page.decode  # noqa: B018  Builds the cached decoder while the file is open.
        format = "ome-tiff" if tiff.is_ome else "tiff"
        return side_by_side([TiffReader(path, image, format, left_out) for image in images])


class TiffReader(Reader):
    def __init__(self, path: Path, image: TiffImage, format: str, left_out: LeftOut) -> None:
        self._planes, base = image.levels, image.levels[0][0]
        self.header = Header(
            format=format,
            levels=tuple(_level(planes[0], base) for planes in self._planes),
            bounds=Box(0, 0, base.imagewidth, base.imagelength),
            scales=image.scales,
            icc_profile=base.iccprofile,
            other_scan_mpp=left_out.scan_mpp,
            notes=(*image.notes, *left_out.notes),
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
            if pixels.shape[2] == 3 or page.extrasamples == (tifffile.EXTRASAMPLE.UNSPECIFIED,):
                return pixels[..., :3]
            return flatten(Image.fromarray(pixels), WHITE)

        return Tiles(chosen, width, height, read)

    def close(self) -> None:
        self._file.close()

    def _decode(self, page: tifffile.TiffPage, index: int) -> Pixels | None:
        if page.databytecounts[index] == 0:
            return None
        data = self._file.read(page.dataoffsets[index], page.databytecounts[index])
        if page.compression == JPEG:
            check_end(data)
        segment, _, _ = page.decode(data, index, jpegtables=page.jpegtables)
        return None if segment is None else segment[0]


def _blank(level: Level, x: int, y: int, width: int, height: int) -> Pixels:
    return np.full((height, width, 3), WHITE, np.uint8)


def _level(page: tifffile.TiffPage, base: tifffile.TiffPage) -> Level:
    downsample = (base.imagewidth / page.imagewidth + base.imagelength / page.imagelength) / 2
    return Level(page.imagewidth, page.imagelength, downsample)
