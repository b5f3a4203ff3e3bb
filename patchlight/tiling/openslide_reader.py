"""Slides that OpenSlide reads. Its pixels are the reference for the faster direct decoding."""

import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openslide
import tifffile

from patchlight.tiling.other_readers import SCENES_IN_QUPATH
from patchlight.tiling.reader import (
    WHITE,
    Box,
    Colour,
    Glass,
    Header,
    Level,
    Pixels,
    Reader,
    StatedScale,
    Tiles,
    UnsupportedError,
    flatten,
)
from patchlight.tiling.scale import tiff_scales
from patchlight.tiling.stored_tiles import SharedFile, decodes_directly, direct_tiles

SMALLEST_BLOCK_PX = 200
LARGEST_BLOCK_PX = 4096
# Other vendors overlap, pad or stitch their tiles, so that the stored grid is not the image.
DIRECT_VENDORS = ("aperio", "generic-tiff")
# QuPath crops a slide to the bounds that its OpenSlide gives. Version 4.0.0 has them for the first
# two, and cannot open the others. Version 4.0.1 gives a sparse TIFF some too.
CROPPED_IN_QUPATH = ("leica", "mirax", "zeiss", "argos")
_SPARSE = (
    "Exported regions count from the corner of the whole canvas, as QuPath does with OpenSlide "
    "4.0.0. With 4.0.1 it crops this slide to its scanned part, which shifts them, unless the "
    "slide is added with the argument --no-crop."
)
_NDPI_FOCAL_OFFSET = 65424
_TIFF_UNITS = {"inch": 2, "centimeter": 3}


class OpenSlideReader(Reader):
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise UnsupportedError(str(error)) from error
        _refuse_deep_colour(self._slide)
        self._reopening = threading.Lock()
        self._file: SharedFile | None = None
        self.header = _read_header(self._slide)
        if self.header.format == "hamamatsu":
            self.header = replace(self.header, notes=_focal_planes(path))

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen = self.header.levels[level]
        width, height = self._block_side(level, "width"), self._block_side(level, "height")

        def read(column: int, row: int) -> Pixels:
            return self._read_region(chosen, column * width, row * height, width, height)

        return Tiles(chosen, width, height, read)

    def fast_tiles(self, level: int, reduction: int) -> Tiles | None:
        if self.header.format not in DIRECT_VENDORS:
            return None
        chosen = self.header.levels[level]
        with tifffile.TiffFile(self._path) as tiff:
            for page in tiff.pages:
                if page.shape[:2] == (chosen.height_px, chosen.width_px):
                    return self._direct_tiles(page.aspage(), chosen, reduction)
        return None

    def close(self) -> None:
        self._slide.close()
        if self._file:
            self._file.close()

    def _block_side(self, level: int, axis: str) -> int:
        """A whole number of stored tiles, so that no tile is decoded for two blocks."""
        stored = int(self._slide.properties.get(f"openslide.level[{level}].tile-{axis}", 512))
        return min(stored * -(-SMALLEST_BLOCK_PX // stored), LARGEST_BLOCK_PX)

    def _direct_tiles(self, page: tifffile.TiffPage, level: Level, reduction: int) -> Tiles | None:
        if not decodes_directly(page):
            return None
        self._file = self._file or SharedFile(self._path)
        return direct_tiles(self._file, page, level, reduction, absent=self._read_region)

    def _read_region(self, level: Level, x: int, y: int, width: int, height: int) -> Pixels:
        corner = (round(x * level.downsample), round(y * level.downsample))
        region = (corner, self.header.levels.index(level), (width, height))
        shared = self._slide
        try:
            image = shared.read_region(*region)
        except openslide.OpenSlideError:
            # One error ruins a handle for every thread, so this one may have been another's.
            with self._reopening:
                if self._slide is shared:
                    self._slide = openslide.OpenSlide(self._path)
            with openslide.OpenSlide(self._path) as private:
                image = private.read_region(*region)
        return flatten(image, self.header.background)


def _read_header(slide: openslide.OpenSlide) -> Header:
    properties = dict(slide.properties)
    sizes = zip(slide.level_dimensions, slide.level_downsamples, strict=True)
    whole = Box(0, 0, *slide.dimensions)
    bounds = Box(
        *(int(properties.get(f"openslide.bounds-{k}") or v) for k, v in whole._asdict().items())
    )
    is_cropped = properties["openslide.vendor"] in CROPPED_IN_QUPATH
    scenes = _regions(properties) if properties["openslide.vendor"] == "zeiss" else []
    views, notes = [], []
    if len(scenes) > 1:
        views = [bounds, *scenes]
        notes.append(SCENES_IN_QUPATH)
    elif any(bounds[:2]) and not is_cropped:
        views = [whole, bounds]
        notes.append(_SPARSE)
    return Header(
        format=properties["openslide.vendor"],
        levels=tuple(Level(width, height, downsample) for (width, height), downsample in sizes),
        bounds=bounds,
        scales=_stated_scales(properties),
        objective_power=float(properties.get("openslide.objective-power", 0)) or None,
        background=_background(properties),
        icc_profile=slide.color_profile.tobytes() if slide.color_profile else None,
        qupath_corner=None if is_cropped else (0, 0),
        glass=_glass(properties, whole),
        qupath_views=tuple(views),
        notes=tuple(notes),
    )


def _regions(properties: dict[str, str]) -> list[Box]:
    regions: list[Box] = []
    while f"openslide.region[{len(regions)}].x" in properties:
        prefix = f"openslide.region[{len(regions)}]"
        regions.append(Box(*(int(properties[f"{prefix}.{name}"]) for name in Box._fields)))
    return regions


def _refuse_deep_colour(slide: openslide.OpenSlide) -> None:
    """OpenSlide takes the high byte of Zeiss's 16, however few of the bits are used."""
    bits = slide.properties.get("zeiss.Information.Image.ComponentBitCount", "16")
    if bits != "16" and slide.properties.get("zeiss.Information.Image.PixelType") == "Bgr48":
        slide.close()
        raise UnsupportedError(f"its colours have {bits} bits")


def _glass(properties: dict[str, str], whole: Box) -> Glass | None:
    """Hamamatsu states how many nanometres the picture's middle lies from that of the glass."""
    with suppress(KeyError):
        across, down = (1000 * float(properties[f"openslide.mpp-{axis}"]) for axis in "xy")
        x, y = (float(properties[f"hamamatsu.{axis}OffsetFromSlideCentre"]) for axis in "XY")
        return whole.width / 2 - x / across, whole.height / 2 - y / down, across, down
    return None


def _stated_scales(properties: dict[str, str]) -> tuple[StatedScale, ...]:
    vendor = properties["openslide.vendor"]
    x, y = (float(properties.get(f"tiff.{axis}Resolution", 0)) for axis in "XY")
    unit = _TIFF_UNITS.get(properties.get("tiff.ResolutionUnit", ""), 0)
    if vendor in DIRECT_VENDORS:
        return tiff_scales(properties.get("openslide.comment", ""), (x, y), unit)
    if "openslide.mpp-x" not in properties:
        return ()
    x = float(properties["openslide.mpp-x"])
    return (StatedScale(x, float(properties.get("openslide.mpp-y", x)), f"{vendor} header"),)


def _focal_planes(path: Path) -> tuple[str, ...]:
    """OpenSlide shows the plane of an NDPI file on which the scanner focused, and no other."""
    with suppress(tifffile.TiffFileError, ValueError), tifffile.TiffFile(path) as tiff:
        offsets = {page.aspage().tags.valueof(_NDPI_FOCAL_OFFSET, 0) for page in tiff.pages}
        if len(offsets) > 1:
            return (
                f"Of {len(offsets)} focal planes, the one on which the scanner focused is read.",
            )
    return ()


def _background(properties: dict[str, str]) -> Colour:
    if "openslide.background-color" not in properties:
        return WHITE
    red, green, blue = bytes.fromhex(properties["openslide.background-color"])
    return red, green, blue
