"""Slides that OpenSlide reads. Its pixels are the reference for the faster direct decoding."""

import math
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openslide
import tifffile

from patchlight.tiling.dicom import series_levels
from patchlight.tiling.levels import Size, StoredLevel, may_be_padded, tiff_spacings, true_levels
from patchlight.tiling.other_readers import SCENES_IN_QUPATH
from patchlight.tiling.reader import (
    WHITE,
    Box,
    Colour,
    GlassCentre,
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
# In these, OpenSlide takes a level's downsample from its size, even if that includes padding.
_MEASURED_BY_SIZE = (*DIRECT_VENDORS, "dicom")
# How far before a block a padded level may be read, so that the read starts on a whole pixel.
_LARGEST_MARGIN_PX = 128
# QuPath crops a slide to the bounds that its OpenSlide gives. OpenSlide 4.0.0 gives bounds for
# Leica and MIRAX, and cannot open Zeiss or Argos. 4.0.1 also gives bounds for a sparse TIFF.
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
        levels = _levels(self._slide, path)
        # OpenSlide's own number for each level.
        self._numbers = {level: number for number, level in levels.items()}
        self._own_downsamples = self._slide.level_downsamples
        self.header = _read_header(self._slide, tuple(levels.values()))
        if self.header.format == "hamamatsu":
            self.header = replace(self.header, notes=_focal_plane_notes(path))

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen = self.header.levels[level]
        width = self._block_side(self._numbers[chosen], "width")
        height = self._block_side(self._numbers[chosen], "height")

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
        return min(stored * math.ceil(SMALLEST_BLOCK_PX / stored), LARGEST_BLOCK_PX)

    def _direct_tiles(self, page: tifffile.TiffPage, level: Level, reduction: int) -> Tiles | None:
        if not decodes_directly(page):
            return None
        if self._file is None:
            self._file = SharedFile(self._path)
        return direct_tiles(self._file, page, level, reduction, absent=self._read_region)

    def _read_region(self, level: Level, x: int, y: int, width: int, height: int) -> Pixels:
        number = self._numbers[level]
        own = self._own_downsamples[number]
        left, top = 0, 0
        if own != level.downsample:
            left, top = _margin_px(x, own), _margin_px(y, own)
        # OpenSlide divides the corner by its own downsample, whether or not that is the true one.
        corner = (round((x - left) * own), round((y - top) * own))
        region = (corner, number, (left + width, top + height))
        shared = self._slide
        try:
            image = shared.read_region(*region)
        except openslide.OpenSlideError:
            # One error disables a handle for all threads, so another thread's tile may be at fault.
            with self._reopening:
                if self._slide is shared:
                    self._slide = openslide.OpenSlide(self._path)
            # On a handle of its own, an error can only be this region's.
            with openslide.OpenSlide(self._path) as private:
                image = private.read_region(*region)
        return flatten(image, self.header.background)[top:, left:]


def _margin_px(start: int, downsample: float) -> int:
    """How far before `start` a level's pixel lies most nearly on a whole pixel of level 0.

    OpenSlide takes corners in whole level-0 pixels, and blurs a read that starts between pixels.
    """

    def misalignment(margin: int) -> float:
        return round(abs(math.remainder((start - margin) * downsample, 1)), 3)

    return min(range(min(start, _LARGEST_MARGIN_PX) + 1), key=misalignment)


def _levels(slide: openslide.OpenSlide, path: Path) -> dict[int, Level]:
    """The levels that can be used, with their true downsamples, by OpenSlide's numbers."""
    properties = slide.properties
    vendor = properties["openslide.vendor"]
    levels = {}
    stored = []
    for number, size_px in enumerate(slide.level_dimensions):
        levels[number] = Level(*size_px, slide.level_downsamples[number])
        tile_width = int(properties.get(f"openslide.level[{number}].tile-width", 0))
        tile_height = int(properties.get(f"openslide.level[{number}].tile-height", 0))
        stored.append(StoredLevel(size_px, (tile_width, tile_height)))
    if vendor not in _MEASURED_BY_SIZE or not may_be_padded(stored):
        return levels
    spacings: dict[Size, float] = {}
    if vendor == "dicom":
        _, spacings = series_levels(path)
    else:
        # OpenSlide is more forgiving of broken tags.
        with suppress(tifffile.TiffFileError, ValueError), tifffile.TiffFile(path) as tiff:
            spacings = tiff_spacings([page.aspage() for page in tiff.pages])
    return true_levels(stored, spacings)


def _read_header(slide: openslide.OpenSlide, levels: tuple[Level, ...]) -> Header:
    properties = dict(slide.properties)
    vendor = properties["openslide.vendor"]
    canvas = Box(0, 0, *slide.dimensions)
    bounds = Box(
        x=int(properties.get("openslide.bounds-x") or 0),
        y=int(properties.get("openslide.bounds-y") or 0),
        width=int(properties.get("openslide.bounds-width") or canvas.width),
        height=int(properties.get("openslide.bounds-height") or canvas.height),
    )
    is_cropped = vendor in CROPPED_IN_QUPATH
    scenes = _regions(properties) if vendor == "zeiss" else []
    views = []
    notes = []
    if len(scenes) > 1:
        views = [bounds, *scenes]
        notes.append(SCENES_IN_QUPATH)
    elif bounds.corner != (0, 0) and not is_cropped:
        views = [canvas, bounds]
        notes.append(_SPARSE)
    return Header(
        format=vendor,
        levels=levels,
        bounds=bounds,
        scales=_stated_scales(properties),
        objective_power=float(properties.get("openslide.objective-power", 0)) or None,
        background=_background(properties),
        icc_profile=slide.color_profile.tobytes() if slide.color_profile else None,
        qupath_corner=None if is_cropped else (0, 0),
        glass=_glass_centre(properties, canvas),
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
    """OpenSlide keeps the high byte of Zeiss's 16-bit colours, even if fewer bits are used."""
    bits = slide.properties.get("zeiss.Information.Image.ComponentBitCount", "16")
    if bits != "16" and slide.properties.get("zeiss.Information.Image.PixelType") == "Bgr48":
        slide.close()
        raise UnsupportedError(f"its colours have {bits} bits")


def _glass_centre(properties: dict[str, str], canvas: Box) -> GlassCentre | None:
    """Hamamatsu states the offset of the image's centre from the glass's, in nanometres."""
    try:
        nm_per_px_x = 1000 * float(properties["openslide.mpp-x"])
        nm_per_px_y = 1000 * float(properties["openslide.mpp-y"])
        offset_x_nm = float(properties["hamamatsu.XOffsetFromSlideCentre"])
        offset_y_nm = float(properties["hamamatsu.YOffsetFromSlideCentre"])
    except KeyError:
        return None
    x = canvas.width / 2 - offset_x_nm / nm_per_px_x
    y = canvas.height / 2 - offset_y_nm / nm_per_px_y
    return x, y, nm_per_px_x, nm_per_px_y


def _stated_scales(properties: dict[str, str]) -> tuple[StatedScale, ...]:
    vendor = properties["openslide.vendor"]
    if vendor in DIRECT_VENDORS:
        resolution = (
            float(properties.get("tiff.XResolution", 0)),
            float(properties.get("tiff.YResolution", 0)),
        )
        unit = _TIFF_UNITS.get(properties.get("tiff.ResolutionUnit", ""), 0)
        return tiff_scales(properties.get("openslide.comment", ""), resolution, unit)
    if "openslide.mpp-x" not in properties:
        return ()
    mpp_x = float(properties["openslide.mpp-x"])
    mpp_y = float(properties.get("openslide.mpp-y", mpp_x))
    return (StatedScale(mpp_x, mpp_y, f"{vendor} header"),)


def _focal_plane_notes(path: Path) -> tuple[str, ...]:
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
