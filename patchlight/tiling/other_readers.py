"""Readers of PNG and JPEG, of Zeiss files in JPEG XR, and of several scenes as one slide."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageFile

from patchlight.errors import SlideError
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
from patchlight.tiling.scale import tiff_scale, written_number
from patchlight.tiling.squares import cut_squares

LARGEST_WHOLE_IMAGE_PX = 500_000_000
_INCH = 2

CZI_TILE_PX = 512
CZI_LEVEL_STEP = 4
SCENES_IN_QUPATH = (
    "Its scenes are read as one slide. QuPath, through Bio-Formats, opens each scene alone, and "
    "then shows exported regions off by the scene's offset. Open it with OpenSlide 4.0.1 there."
)

SCENE_TILE_PX = 1024
# The gap between scenes is wide enough that no patch lies on two of them.
GAP_PX = 2048


def check_fits_in_memory(width_px: int, height_px: int) -> None:
    """Refuse an image, tile or strip that is too large to decode in one piece."""
    if width_px * height_px > LARGEST_WHOLE_IMAGE_PX:
        raise SlideError(
            f"The image stores {width_px} by {height_px} pixels in one piece; the limit is "
            f"{LARGEST_WHOLE_IMAGE_PX // 10**6} megapixels. Convert it to a tiled TIFF, such as "
            "with 'vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg'."
        )


class ImageReader(Reader):
    """A PNG or JPEG, opened by its decoder, since `Image.open` refuses images this large."""

    def __init__(self, decoder: type[ImageFile.ImageFile], path: Path) -> None:
        self._image = decoder(path)
        self._pixels: Pixels | None = None
        self._lock = threading.Lock()
        dots_per_inch = self._image.info.get("dpi", (0, 0))
        self.header = Header(
            format=str(self._image.format).lower(),
            levels=(Level(*self._image.size, 1.0),),
            bounds=Box(0, 0, *self._image.size),
            scales=tiff_scale(float(dots_per_inch[0]), float(dots_per_inch[1]), _INCH),
            icc_profile=self._image.info.get("icc_profile"),
        )
        try:
            check_fits_in_memory(*self._image.size)
            if self._image.mode.startswith(("I", "F")):
                raise SlideError("The image is 16-bit grey. Export it as an 8-bit RGB image.")
        except SlideError:
            self.close()
            raise

    def tiles(self, level: int, reduction: int) -> Tiles:
        return Tiles(self.header.levels[0], *self._image.size, self._decode)

    def close(self) -> None:
        self._image.close()
        self._pixels = None

    def _decode(self, column: int, row: int) -> Pixels:
        with self._lock:
            if self._pixels is None:
                self._pixels = flatten(self._image, WHITE)
            return self._pixels


class CziReader(Reader):
    """All scenes, in their places on the glass. Raises `ImportError` without the library.

    The library scales any block from the file's own pyramid, so the levels here are nominal.
    """

    def __init__(self, path: Path) -> None:
        from pylibCZIrw import czi

        self._file = czi.CziReader(str(path))
        self._lock = threading.Lock()
        metadata = self._file.metadata["ImageDocument"]["Metadata"]
        self._bits = self._bits_per_colour(metadata)
        self._left, self._top, width, height = self._file.total_bounding_rectangle
        bounds = Box(0, 0, width, height)
        notes = []

        first_plane, end_plane = self._file.total_bounding_box["Z"]
        self._plane = (first_plane + end_plane) // 2
        if end_plane - first_plane > 1:
            notes.append(f"Of {end_plane - first_plane} focal planes, only the middle one is read.")

        scenes = list(self._file.scenes_bounding_rectangle.values())
        views = []
        if len(scenes) > 1:
            notes.append(SCENES_IN_QUPATH)
            views.append(bounds)
            for scene in scenes:
                views.append(Box(scene.x - self._left, scene.y - self._top, scene.w, scene.h))

        levels = max(1, math.ceil(math.log(max(width, height) / CZI_TILE_PX, CZI_LEVEL_STEP)))
        steps = [CZI_LEVEL_STEP**level for level in range(levels)]
        self.header = Header(
            format="zeiss",
            levels=tuple(Level(width // step, height // step, step) for step in steps),
            bounds=bounds,
            scales=_czi_scales(metadata),
            qupath_views=tuple(views),
            notes=tuple(notes),
        )
        # The library opens a file whose compression it lacks, so one pixel is read as a test.
        x, y, across, down = scenes[0] if scenes else self._file.total_bounding_rectangle
        self._file.read((x + across // 2, y + down // 2, 1, 1), plane={"Z": self._plane})

    def _bits_per_colour(self, metadata: dict[str, Any]) -> int:
        """The bits that each colour uses. A file that is not RGB is closed and refused."""
        kinds = list(self._file.pixel_types.values())
        if kinds == ["Bgr24"]:
            return 8
        if kinds == ["Bgr48"]:
            image = metadata.get("Information", {}).get("Image", {})
            return int(image.get("ComponentBitCount") or 16)
        self.close()
        raise SlideError(
            f"Its pixels are {', '.join(kinds)}, and not RGB. Export it as a brightfield image."
        )

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen = self.header.levels[level]
        side = CZI_TILE_PX * CZI_LEVEL_STEP**level

        def read(column: int, row: int) -> Pixels:
            box = (self._left + column * side, self._top + row * side, side, side)
            with self._lock:
                bgr = self._file.read(
                    box,
                    plane={"Z": self._plane},
                    zoom=1 / chosen.downsample,
                    background_pixel=(1.0, 1.0, 1.0),
                )
            rgb = bgr[..., ::-1] >> (self._bits - 8)
            return np.minimum(rgb, 255).astype(np.uint8, order="C")

        return Tiles(chosen, CZI_TILE_PX, CZI_TILE_PX, read)

    def close(self) -> None:
        self._file.close()


def _czi_scales(metadata: dict[str, Any]) -> tuple[StatedScale, ...]:
    scaling = metadata.get("Scaling") or {}
    items = scaling.get("Items") or {}
    microns = {}
    for distance in items.get("Distance", []):
        microns[distance["@Id"]] = 1e6 * written_number(distance["Value"])
    if not microns.get("X"):
        return ()
    return (StatedScale(microns["X"], microns["Y"], "zeiss header"),)


def side_by_side(scenes: Sequence[Reader]) -> Reader:
    """One reader that shows the scenes in a row, from left to right."""
    return scenes[0] if len(scenes) == 1 else _Scenes(scenes)


class _Scenes(Reader):
    """The first scene keeps its own coordinates. Only levels that all scenes have are kept."""

    def __init__(self, scenes: Sequence[Reader]) -> None:
        self._scenes = scenes
        self._places = []
        left = 0
        for scene in scenes:
            place = Box(left, 0, *scene.header.levels[0].size_px)
            self._places.append(place)
            left += place.width + GAP_PX
        width = left - GAP_PX
        height = max(place.height for place in self._places)

        first = scenes[0].header
        levels = []
        for level in first.levels:
            step = level.downsample
            if all(_matching_levels(scene, step) for scene in scenes):
                levels.append(Level(round(width / step), round(height / step), step))
        note = (
            f"The file's {len(scenes)} scanned regions are read side by side, the largest first. "
            "Only the largest has the same coordinates in other programs."
        )
        self.header = replace(
            first,
            levels=tuple(levels),
            bounds=Box(0, 0, width, height),
            qupath_views=tuple(self._places),
            notes=(note, *first.notes),
        )

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen = self.header.levels[level]
        background = self.header.background
        parts = []
        for place, scene in zip(self._places, self._scenes, strict=True):
            scene_level = _matching_levels(scene, chosen.downsample)[0]
            parts.append((round(place.x / chosen.downsample), scene.tiles(scene_level, 1)))

        def read(column: int, row: int) -> Pixels:
            pixels = np.full((SCENE_TILE_PX, SCENE_TILE_PX, 3), background, np.uint8)
            for left, tiles in parts:
                x = column * SCENE_TILE_PX - left
                y = row * SCENE_TILE_PX
                if -SCENE_TILE_PX < x < tiles.level.width_px and y < tiles.level.height_px:
                    (batch,) = cut_squares(
                        tiles,
                        np.array([[x, y]]),
                        SCENE_TILE_PX,
                        shrink=1,
                        size_px=SCENE_TILE_PX,
                        background=background,
                        threads=1,
                    )
                    square = batch[0]
                    inside = slice(max(-x, 0), tiles.level.width_px - x)
                    pixels[:, inside] = square[:, inside]
            return pixels

        return Tiles(chosen, SCENE_TILE_PX, SCENE_TILE_PX, read)

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()


def _matching_levels(scene: Reader, downsample: float) -> list[int]:
    """The scene's levels that have about this downsample."""
    levels = enumerate(scene.header.levels)
    return [index for index, level in levels if abs(level.downsample / downsample - 1) < 0.01]
