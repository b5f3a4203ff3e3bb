"""TIFFs that OpenSlide cannot read, or reads without their pyramid: OME-TIFF and flat TIFF."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from PIL import Image

from patchlight.errors import SlideError
from patchlight.text import count
from patchlight.tiling.other_readers import check_fits_in_memory, side_by_side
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
from patchlight.tiling.scale import PLAUSIBLE_MPP, microns_in, tiff_scales, written_number
from patchlight.tiling.stored_tiles import (
    JPEG,
    SharedFile,
    check_end,
    decodes_directly,
    direct_tiles,
)

# Scanners take overviews with a 4x objective at most.
_FINEST_OVERVIEW_MPP = 1.5
_PHOTOGRAPH = re.compile(r"\b(label|macro|overview|thumbnail|preview)", re.IGNORECASE)
_COLOUR_NAMES = {
    name: k for k, colour in enumerate(("red", "green", "blue")) for name in (colour, colour[0])
}
# OME's colours are signed RGBA numbers.
_COLOUR_NUMBERS = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}


@dataclass(frozen=True)
class TiffImage:
    """One scene in one focal plane. Each level is one page, or three of one colour each."""

    levels: list[list[tifffile.TiffPage]]
    scales: tuple[StatedScale, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class LeftOut:
    """Of the images that are not read: a note, and the scale of one that is plainly a scan."""

    notes: tuple[str, ...]
    scan_mpp: float | None


def slide_images(tiff: tifffile.TiffFile) -> tuple[list[TiffImage], LeftOut]:
    """The scanned regions, the largest first, and what is left out."""
    described = ElementTree.fromstring(tiff.ome_metadata or "<x/>").findall("{*}Image")
    if len(described) != len(tiff.series):
        described = [_by_size(described, series) for series in tiff.series]
    pairs = sorted(zip(tiff.series, described, strict=True), key=lambda pair: -_area(pair[0]))
    images = [_image(*pairs[0])]
    unsure = 0
    scan_mpp = None
    for place, (series, ome) in enumerate(pairs[1:], 1):
        is_reduced = any(_is_reduced(series, larger) for larger, _ in pairs[:place])
        if _is_photograph(series) or is_reduced:
            continue
        scales, main = _scales(series, ome), images[0].scales
        if not (scales and main and _is_colour(series)):
            unsure += 1
        elif math.isclose(scales[0].x, main[0].x, rel_tol=0.01):
            images.append(_image(series, ome))
        else:
            unsure += 1
            if _is_another_scan(series, scales[0].x, pairs[0][0], main[0].x):
                scan_mpp = scales[0].x
    note = (
        f"Beside the largest, the file has {count(unsure, 'image')} of another or no scale, left "
        "out as a label or overview. Export any that is tissue to a file of its own."
    )
    return images, LeftOut((note,) if unsure else (), scan_mpp)


def _is_another_scan(
    series: tifffile.TiffPageSeries, mpp: float, main: tifffile.TiffPageSeries, main_mpp: float
) -> bool:
    """Whether it is too fine for a label or overview, and no coarser copy of the main image."""
    width_um = series.keyframe.imagewidth * mpp
    is_copy = math.isclose(width_um, main.keyframe.imagewidth * main_mpp, rel_tol=0.1)
    return PLAUSIBLE_MPP[0] <= mpp < _FINEST_OVERVIEW_MPP and not is_copy


def is_plain(tiff: tifffile.TiffFile) -> bool:
    """Whether the first page is all that there is to the slide, apart from its pyramid."""
    first, *others = tiff.series
    is_alone = all(_is_photograph(other) or _is_reduced(other, first) for other in others)
    return is_alone and len(first.pages) == 1


def _image(series: tifffile.TiffPageSeries, ome: Any) -> TiffImage:
    if not _is_colour(series):
        raise SlideError(
            f"The image is not 8-bit RGB (it is {series.dtype} with axes {series.axes}). "
            "Export it as an 8-bit RGB brightfield image."
        )
    levels = [_planes(level, _colour_order(ome)) for level in series.levels]
    # Detail is what does not compress, so the plane in focus takes the most bytes.
    sizes = np.array([sum(sum(page.databytecounts) for page in plane) for plane in levels[0]])
    best = int(sizes.argmax()) if np.ptp(sizes) else len(sizes) // 2
    which = "sharpest" if np.ptp(sizes) else "middle one"
    note = f"Of {len(sizes)} focal planes, or pages of one size, only the {which} is read."
    chosen = [
        [page.aspage() for page in level[best]] for level in levels if len(level) == len(sizes)
    ]
    return TiffImage(chosen, _scales(series, ome), (note,) if len(sizes) > 1 else ())


def _planes(level: tifffile.TiffPageSeries, order: list[int]) -> list[list[Any]]:
    """For each focal plane, its pages in the order red, green, blue."""
    pages = list(level.pages)
    if level.keyframe.samplesperpixel > 1:
        return [[page] for page in pages]
    numbers = np.arange(len(pages)).reshape(level.shape[:-2])
    by_plane = np.moveaxis(numbers, level.axes.index("C"), -1).reshape(-1, 3)
    return [[pages[number] for number in numbers[order]] for numbers in by_plane]


def _is_colour(series: tifffile.TiffPageSeries) -> bool:
    page = series.keyframe
    has_samples = page.samplesperpixel in (3, 4) and (
        page.photometric == tifffile.PHOTOMETRIC.RGB
        or (page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression == JPEG)
    )
    has_channel_pages = page.samplesperpixel == 1 and series.sizes.get("channel") == 3
    return page.bitspersample == 8 and (has_samples or has_channel_pages)


def _colour_order(ome: Any) -> list[int]:
    """Which channel is red, green and blue: by their names, their colours, or else as they come."""
    channels = [] if ome is None else ome.findall("{*}Pixels/{*}Channel")
    by_name = [
        _COLOUR_NAMES.get(channel.get("Name", "").strip().lower(), -1) for channel in channels
    ]
    by_colour = [
        _COLOUR_NUMBERS.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF, -1)
        for channel in channels
    ]
    colours = next(
        (found for found in (by_name, by_colour) if sorted(found) == [0, 1, 2]), [0, 1, 2]
    )
    return np.argsort(colours).tolist()


def _scales(series: tifffile.TiffPageSeries, ome: Any) -> tuple[StatedScale, ...]:
    page, pixels = series.keyframe, None if ome is None else ome.find("{*}Pixels")
    resolution = page.resolution if "XResolution" in page.tags else (0, 0)
    scales = tiff_scales("" if page.is_ome else page.description, resolution, page.resolutionunit)
    if pixels is None or not (stated := pixels.get("PhysicalSizeX")):
        return scales
    unit = pixels.get("PhysicalSizeXUnit", "µm")
    x = written_number(stated) * microns_in(unit)
    y = written_number(pixels.get("PhysicalSizeY", stated)) * microns_in(
        pixels.get("PhysicalSizeYUnit", unit)
    )
    return StatedScale(x, y, f"PhysicalSizeX {stated} {unit}"), *scales


def _by_size(described: list[Any], series: tifffile.TiffPageSeries) -> Any:
    size = f"[@SizeX='{series.keyframe.imagewidth}'][@SizeY='{series.keyframe.imagelength}']"
    return next(
        (image for image in described if image.find(f"{{*}}Pixels{size}") is not None), None
    )


def _area(series: tifffile.TiffPageSeries) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _is_photograph(series: tifffile.TiffPageSeries) -> bool:
    page = series.keyframe
    words = f"{series.name} {'' if page.is_ome else page.description[:200]}".replace("_", " ")
    return bool(page.is_reduced or _PHOTOGRAPH.search(words))


def _is_reduced(series: tifffile.TiffPageSeries, larger: tifffile.TiffPageSeries) -> bool:
    """Whether it is a level of another image, as converters write them without saying so."""
    size, other = ((s.keyframe.imagewidth, s.keyframe.imagelength) for s in (series, larger))
    step = round(other[0] / size[0])
    return step > 1 and all(
        abs(whole / step - part) <= 2 for whole, part in zip(other, size, strict=True)
    )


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
