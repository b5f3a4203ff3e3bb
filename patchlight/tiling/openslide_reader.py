"""Slides that OpenSlide reads. Its pixels are the reference for the faster direct decoding."""

import threading
from pathlib import Path

import openslide
import tifffile

from patchlight.tiling.reader import (
    WHITE,
    Box,
    Colour,
    Header,
    Level,
    Pixels,
    Reader,
    StatedScale,
    Tiles,
    flatten,
)
from patchlight.tiling.scale import aperio_scale, tiff_scale
from patchlight.tiling.stored_tiles import SharedFile, decodes_directly, direct_tiles

SMALLEST_BLOCK_PX = 200
LARGEST_BLOCK_PX = 4096
# Other vendors overlap, pad or stitch their tiles, so that the stored grid is not the image.
DIRECT_VENDORS = ("aperio", "generic-tiff")
_TIFF_UNITS = {"inch": 2, "centimeter": 3}


class OpenSlideReader(Reader):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._slide = openslide.OpenSlide(path)
        self._reopening = threading.Lock()
        self._file: SharedFile | None = None
        self.header = _read_header(self._slide)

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
    bounds = (properties.get(f"openslide.bounds-{k}", str(v)) for k, v in whole._asdict().items())
    return Header(
        format=properties["openslide.vendor"],
        levels=tuple(Level(width, height, downsample) for (width, height), downsample in sizes),
        bounds=Box(*map(int, bounds)),
        scale=_stated_scale(properties),
        objective_power=float(properties.get("openslide.objective-power", 0)) or None,
        background=_background(properties),
        icc_profile=slide.color_profile.tobytes() if slide.color_profile else None,
    )


def _stated_scale(properties: dict[str, str]) -> StatedScale | None:
    vendor = properties["openslide.vendor"]
    if vendor == "aperio" and (scale := aperio_scale(properties.get("openslide.comment", ""))):
        return scale
    if vendor == "generic-tiff":
        return tiff_scale(
            float(properties.get("tiff.XResolution", 0)),
            float(properties.get("tiff.YResolution", 0)),
            _TIFF_UNITS.get(properties.get("tiff.ResolutionUnit", ""), 0),
        )
    if "openslide.mpp-x" not in properties:
        return None
    x = float(properties["openslide.mpp-x"])
    return StatedScale(x, float(properties.get("openslide.mpp-y", x)), f"{vendor} header")


def _background(properties: dict[str, str]) -> Colour:
    if "openslide.background-color" not in properties:
        return WHITE
    red, green, blue = bytes.fromhex(properties["openslide.background-color"])
    return red, green, blue
