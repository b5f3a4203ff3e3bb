"""TIFFs that OpenSlide cannot read, or reads without their pyramid: OME-TIFF and flat TIFF."""

import math
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import tifffile
from PIL import Image

from patchlight.errors import SlideError
from patchlight.text import count
from patchlight.tiling.levels import tiff_levels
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
# A channel's place in RGB, by its name or by its colour.
_COLOUR_NAMES = {"red": 0, "r": 0, "green": 1, "g": 1, "blue": 2, "b": 2}
_COLOUR_NUMBERS = {0xFF0000: 0, 0x00FF00: 1, 0x0000FF: 2}


@dataclass(frozen=True)
class TiffImage:
    """One scene in one focal plane. Each level is one page, or three of one colour each."""

    levels: list[list[tifffile.TiffPage]]
    scales: tuple[StatedScale, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class LeftOut:
    """A note on the images that are not read, and the scale of one that is clearly a scan."""

    notes: tuple[str, ...]
    scan_mpp: float | None


def slide_images(tiff: tifffile.TiffFile) -> tuple[list[TiffImage], LeftOut]:
    """The scanned regions, the largest first, and what is left out."""
    (main, main_ome), *others = _series_by_area(tiff)
    images = [_read_scene(main, main_ome)]
    main_scales = images[0].scales
    larger_series = [main]
    left_out = 0
    scan_mpp = None
    for series, ome in others:
        is_level = any(_is_reduced(series, larger) for larger in larger_series)
        larger_series.append(series)
        if is_level or _is_photograph(series):
            continue
        scales = _scales(series, ome)
        if not (scales and main_scales and _is_colour(series)):
            left_out += 1
        elif math.isclose(scales[0].x, main_scales[0].x, rel_tol=0.01):
            images.append(_read_scene(series, ome))
        else:
            left_out += 1
            if _is_another_scan(series, scales[0].x, main, main_scales[0].x):
                scan_mpp = scales[0].x
    note = (
        f"Beside the largest, the file has {count(left_out, 'image')} of another or no scale, left "
        "out as a label or overview. Export any that is tissue to a file of its own."
    )
    return images, LeftOut((note,) if left_out else (), scan_mpp)


def _series_by_area(
    tiff: tifffile.TiffFile,
) -> list[tuple[tifffile.TiffPageSeries, Element | None]]:
    """Each series with its OME <Image> element, if it has one, the largest series first."""
    elements = ElementTree.fromstring(tiff.ome_metadata or "<x/>").findall("{*}Image")
    matched: list[Element | None] = list(elements)
    if len(elements) != len(tiff.series):
        matched = [_element_of_same_size(elements, series) for series in tiff.series]
    return sorted(zip(tiff.series, matched, strict=True), key=lambda pair: -_area(pair[0]))


def _is_another_scan(
    series: tifffile.TiffPageSeries, mpp: float, main: tifffile.TiffPageSeries, main_mpp: float
) -> bool:
    """Whether a series is too fine for a label or overview, and is not a copy of the main image."""
    width_um = series.keyframe.imagewidth * mpp
    is_copy = math.isclose(width_um, main.keyframe.imagewidth * main_mpp, rel_tol=0.1)
    return PLAUSIBLE_MPP[0] <= mpp < _FINEST_OVERVIEW_MPP and not is_copy


def is_plain(tiff: tifffile.TiffFile) -> bool:
    """Whether the slide is just its first page, apart from pyramid levels and photographs."""
    first, *others = tiff.series
    is_alone = all(_is_photograph(other) or _is_reduced(other, first) for other in others)
    return is_alone and len(first.pages) == 1


def _read_scene(series: tifffile.TiffPageSeries, ome: Element | None) -> TiffImage:
    """Choose a series' focal plane, and find that plane's pages at each level."""
    if not _is_colour(series):
        raise SlideError(
            f"The image is not 8-bit RGB (it is {series.dtype} with axes {series.axes}). "
            "Export it as an 8-bit RGB brightfield image."
        )
    order = _colour_order(ome)
    planes_by_level = [_planes(level, order) for level in series.levels]
    # Detail compresses badly, so the plane that is in focus takes the most bytes.
    sizes = [_stored_bytes(plane) for plane in planes_by_level[0]]
    if min(sizes) < max(sizes):
        chosen = sizes.index(max(sizes))
        which = "sharpest"
    else:
        chosen = len(sizes) // 2
        which = "middle one"
    levels = []
    for planes in planes_by_level:
        if len(planes) == len(sizes):
            levels.append([page.aspage() for page in planes[chosen]])
    note = f"Of {len(sizes)} focal planes, or pages of one size, only the {which} is read."
    return TiffImage(levels, _scales(series, ome), (note,) if len(sizes) > 1 else ())


def _stored_bytes(pages: list[Any]) -> int:
    return sum(sum(page.databytecounts) for page in pages)


def _planes(level: tifffile.TiffPageSeries, order: list[int]) -> list[list[Any]]:
    """For each focal plane, its pages in the order red, green, blue."""
    pages = list(level.pages)
    if level.keyframe.samplesperpixel > 1:
        return [[page] for page in pages]
    numbers = np.arange(len(pages)).reshape(level.shape[:-2])
    by_plane = np.moveaxis(numbers, level.axes.index("C"), -1).reshape(-1, 3)
    planes = []
    for page_numbers in by_plane:
        planes.append([pages[number] for number in page_numbers[order]])
    return planes


def _is_colour(series: tifffile.TiffPageSeries) -> bool:
    """Whether a series is 8-bit RGB, with its colours in one page or in three."""
    page = series.keyframe
    if page.bitspersample != 8:
        return False
    if page.samplesperpixel == 1:
        return series.sizes.get("channel") == 3
    is_rgb = page.photometric == tifffile.PHOTOMETRIC.RGB
    is_ycbcr_jpeg = page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.compression == JPEG
    return page.samplesperpixel in (3, 4) and (is_rgb or is_ycbcr_jpeg)


def _colour_order(ome: Element | None) -> list[int]:
    """The numbers of the red, green and blue channels: by name, by colour, or else as stored."""
    channels = [] if ome is None else ome.findall("{*}Pixels/{*}Channel")
    by_name = []
    by_colour = []
    for channel in channels:
        name = channel.get("Name", "").strip().lower()
        rgb = (int(channel.get("Color", 0)) >> 8) & 0xFFFFFF  # OME has signed RGBA numbers.
        by_name.append(_COLOUR_NAMES.get(name, -1))
        by_colour.append(_COLOUR_NUMBERS.get(rgb, -1))
    for places in (by_name, by_colour):
        if sorted(places) == [0, 1, 2]:
            return np.argsort(places).tolist()
    return [0, 1, 2]


def _scales(series: tifffile.TiffPageSeries, ome: Element | None) -> tuple[StatedScale, ...]:
    """Every scale that a series states, with its OME scale first."""
    page = series.keyframe
    resolution = page.resolution if "XResolution" in page.tags else (0, 0)
    description = "" if page.is_ome else page.description
    scales = tiff_scales(description, resolution, page.resolutionunit)
    pixels = None if ome is None else ome.find("{*}Pixels")
    if pixels is None or not pixels.get("PhysicalSizeX"):
        return scales
    size_x = pixels.attrib["PhysicalSizeX"]
    unit_x = pixels.get("PhysicalSizeXUnit", "µm")
    size_y = pixels.get("PhysicalSizeY", size_x)
    unit_y = pixels.get("PhysicalSizeYUnit", unit_x)
    mpp_x = written_number(size_x) * microns_in(unit_x)
    mpp_y = written_number(size_y) * microns_in(unit_y)
    return StatedScale(mpp_x, mpp_y, f"PhysicalSizeX {size_x} {unit_x}"), *scales


def _element_of_same_size(
    elements: list[Element], series: tifffile.TiffPageSeries
) -> Element | None:
    page = series.keyframe
    query = f"{{*}}Pixels[@SizeX='{page.imagewidth}'][@SizeY='{page.imagelength}']"
    for element in elements:
        if element.find(query) is not None:
            return element
    return None


def _area(series: tifffile.TiffPageSeries) -> int:
    return series.keyframe.imagewidth * series.keyframe.imagelength


def _is_photograph(series: tifffile.TiffPageSeries) -> bool:
    """Whether a series is flagged or named as a label, macro image or thumbnail."""
    page = series.keyframe
    description = "" if page.is_ome else page.description[:200]
    words = f"{series.name} {description}".replace("_", " ")
    return bool(page.is_reduced or _PHOTOGRAPH.search(words))


def _is_reduced(series: tifffile.TiffPageSeries, larger: tifffile.TiffPageSeries) -> bool:
    """Whether a series is a pyramid level of a larger one. Some converters do not flag levels."""
    small = series.keyframe
    large = larger.keyframe
    step = round(large.imagewidth / small.imagewidth)
    return (
        step > 1
        and abs(large.imagewidth / step - small.imagewidth) <= 2
        and abs(large.imagelength / step - small.imagelength) <= 2
    )


def open_tiff(path: Path) -> Reader:
    with tifffile.TiffFile(path) as tiff:
        images, left_out = slide_images(tiff)
        for image in images:
            for page in chain.from_iterable(image.levels):
                check_fits_in_memory(*_segment_size(page))
                page.decode  # noqa: B018  Builds the cached decoder while the file is open.
        format = "ome-tiff" if tiff.is_ome else "tiff"
        return side_by_side([TiffReader(path, image, format, left_out) for image in images])


def _segment_size(page: tifffile.TiffPage) -> tuple[int, int]:
    """The width and height of a page's tiles, or of its strips."""
    return page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip


class TiffReader(Reader):
    """One scene of a TIFF, decoded with tifffile."""

    def __init__(self, path: Path, image: TiffImage, format: str, left_out: LeftOut) -> None:
        levels = tiff_levels([pages[0] for pages in image.levels])
        self._levels = [image.levels[index] for index in levels]
        base = image.levels[0][0]
        self.header = Header(
            format=format,
            levels=tuple(levels.values()),
            bounds=Box(0, 0, base.imagewidth, base.imagelength),
            scales=image.scales,
            icc_profile=base.iccprofile,
            other_scan_mpp=left_out.scan_mpp,
            notes=(*image.notes, *left_out.notes),
        )
        self._file = SharedFile(path)

    def tiles(self, level: int, reduction: int) -> Tiles:
        pages = self._levels[level]
        chosen = self.header.levels[level]
        first = pages[0]
        if decodes_directly(first) and first.compression == JPEG:
            return direct_tiles(self._file, first, chosen, reduction, absent=_blank)
        width, height = _segment_size(first)
        columns = math.ceil(first.imagewidth / width)
        tiles_per_colour = columns * math.ceil(first.imagelength / height)

        def read(column: int, row: int) -> Pixels:
            # The colours may be in one segment, in a segment each, or in a page each.
            segments = []
            for page in pages:
                for index in range(row * columns + column, len(page.dataoffsets), tiles_per_colour):
                    segments.append(self._decode(page, index))
            present = [segment for segment in segments if segment is not None]
            if len(present) < len(segments):
                return _blank(chosen, 0, 0, width, height)
            pixels = np.concatenate(present, axis=2)
            if pixels.shape[2] == 3 or first.extrasamples == (tifffile.EXTRASAMPLE.UNSPECIFIED,):
                return pixels[..., :3]
            return flatten(Image.fromarray(pixels), WHITE)

        return Tiles(chosen, width, height, read)

    def close(self) -> None:
        self._file.close()

    def _decode(self, page: tifffile.TiffPage, index: int) -> Pixels | None:
        """One tile or strip, or None if the file does not store it."""
        if page.databytecounts[index] == 0:
            return None
        data = self._file.read(page.dataoffsets[index], page.databytecounts[index])
        if page.compression == JPEG:
            check_end(data)
        segment, _, _ = page.decode(data, index, jpegtables=page.jpegtables)
        return None if segment is None else segment[0]


def _blank(level: Level, x: int, y: int, width: int, height: int) -> Pixels:
    return np.full((height, width, 3), WHITE, np.uint8)
