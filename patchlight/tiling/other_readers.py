"""Readers of pictures, of Zeiss files in JPEG XR, and of several scanned regions as one slide."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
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


def check_fits_in_memory(width_px: int, height_px: int) -> None:
    if width_px * height_px > LARGEST_WHOLE_IMAGE_PX:
        raise SlideError(
            f"The image stores {width_px} by {height_px} pixels in one piece; the limit is "
            f"{LARGEST_WHOLE_IMAGE_PX // 10**6} megapixels. Convert it to a tiled TIFF, such as "
            "with 'vips tiffsave IN OUT.tif --tile --pyramid --compression jpeg'."
        )


class ImageReader(Reader):
    """A picture, opened by its own decoder: `Image.open` has a size limit too low for slides."""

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
        return Tiles(self.header.levels[0], *self._image.size, self._whole)

    def close(self) -> None:
        self._image.close()
        self._pixels = None

    def _whole(self, column: int, row: int) -> Pixels:
        with self._lock:
            if self._pixels is None:
                self._pixels = flatten(self._image, WHITE)
            return self._pixels


TILE_PX, LEVEL_STEP = 512, 4
SCENES_IN_QUPATH = (
    "Its scenes are read as one slide. QuPath, through Bio-Formats, opens each scene alone, and "
    "then shows exported regions off by the scene's offset. Open it with OpenSlide 4.0.1 there."
)


class CziReader(Reader):
    """All scenes, in their places on the glass. Raises `ImportError` without the library.

    The library scales any block from the file's own pyramid, so the levels here are nominal.
    """

    def __init__(self, path: Path) -> None:
        from pylibCZIrw import czi

        self._file, self._lock = czi.CziReader(str(path)), threading.Lock()
        metadata, kinds = (
            self._file.metadata["ImageDocument"]["Metadata"],
            [*self._file.pixel_types.values()],
        )
        if kinds not in (["Bgr24"], ["Bgr48"]):
            self.close()
            raise SlideError(
                f"Its pixels are {', '.join(kinds)}, and not RGB. Export it as a brightfield image."
            )
        stated = metadata.get("Information", {}).get("Image", {}).get("ComponentBitCount")
        self._bits = 8 if kinds == ["Bgr24"] else int(stated or 16)
        scenes = list(self._file.scenes_bounding_rectangle.values())
        self._left, self._top, width, height = self._file.total_bounding_rectangle
        first, end = self._file.total_bounding_box["Z"]
        self._plane = (first + end) // 2
        levels = max(1, math.ceil(math.log(max(width, height) / TILE_PX, LEVEL_STEP)))
        steps = [LEVEL_STEP**level for level in range(levels)]
        bounds = Box(0, 0, width, height)
        notes = []
        if end - first > 1:
            notes.append(f"Of {end - first} focal planes, only the middle one is read.")
        views = []
        if len(scenes) > 1:
            notes.append(SCENES_IN_QUPATH)
            views = [bounds, *(Box(s.x - self._left, s.y - self._top, s.w, s.h) for s in scenes)]
        self.header = Header(
            format="zeiss",
            levels=tuple(Level(width // step, height // step, step) for step in steps),
            bounds=bounds,
            scales=_scales(metadata),
            qupath_views=tuple(views),
            notes=tuple(notes),
        )
        # The library opens a file whose compression it lacks, and fails only on its pixels.
        x, y, across, down = scenes[0] if scenes else self._file.total_bounding_rectangle
        self._file.read((x + across // 2, y + down // 2, 1, 1), plane={"Z": self._plane})

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen, side = self.header.levels[level], TILE_PX * LEVEL_STEP**level
        options = {"plane": {"Z": self._plane}, "zoom": 1 / chosen.downsample}

        def read(column: int, row: int) -> Pixels:
            box = (self._left + column * side, self._top + row * side, side, side)
            with self._lock:
                pixels = self._file.read(box, background_pixel=(1.0, 1.0, 1.0), **options)
            return np.minimum(pixels[..., ::-1] >> (self._bits - 8), 255).astype(
                np.uint8, order="C"
            )

        return Tiles(chosen, TILE_PX, TILE_PX, read)

    def close(self) -> None:
        self._file.close()


def _scales(metadata: dict[str, Any]) -> tuple[StatedScale, ...]:
    distances = ((metadata.get("Scaling") or {}).get("Items") or {}).get("Distance", [])
    microns = {distance["@Id"]: 1e6 * written_number(distance["Value"]) for distance in distances}
    return (StatedScale(microns["X"], microns["Y"], "zeiss header"),) if microns.get("X") else ()


SCENE_TILE_PX = 1024
# No patch can lie on two scenes.
GAP_PX = 2048


def side_by_side(scenes: Sequence[Reader]) -> Reader:
    return scenes[0] if len(scenes) == 1 else _Scenes(scenes)


class _Scenes(Reader):
    """The first scene keeps its own coordinates. Only levels that all scenes have are kept."""

    def __init__(self, scenes: Sequence[Reader]) -> None:
        first, sizes = scenes[0].header, [scene.header.levels[0][:2] for scene in scenes]
        *lefts, end = accumulate((width + GAP_PX for width, _ in sizes), initial=0)
        width, height = end - GAP_PX, max(height for _, height in sizes)
        offered = (level.downsample for level in first.levels)
        steps = [step for step in offered if all(_alike(scene, step) for scene in scenes)]
        note = (
            f"The file's {len(scenes)} scanned regions are read side by side, the largest first. "
            "Only that one has the same coordinates in other programs."
        )
        self._scenes, self._lefts = scenes, lefts
        self.header = replace(
            first,
            levels=tuple(Level(round(width / step), round(height / step), step) for step in steps),
            bounds=Box(0, 0, width, height),
            qupath_views=tuple(
                Box(left, 0, *size) for left, size in zip(lefts, sizes, strict=True)
            ),
            notes=(note, *first.notes),
        )

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen, background = self.header.levels[level], self.header.background
        parts = [
            (round(left / chosen.downsample), scene.tiles(_alike(scene, chosen.downsample)[0], 1))
            for left, scene in zip(self._lefts, self._scenes, strict=True)
        ]

        def read(column: int, row: int) -> Pixels:
            pixels = np.full((SCENE_TILE_PX, SCENE_TILE_PX, 3), background, np.uint8)
            for left, tiles in parts:
                x, y = column * SCENE_TILE_PX - left, row * SCENE_TILE_PX
                if -SCENE_TILE_PX < x < tiles.level.width_px and y < tiles.level.height_px:
                    plain = {"shrink": 1, "size_px": SCENE_TILE_PX, "threads": 1}
                    ((square,),) = cut_squares(
                        tiles,
                        np.array([[x, y]]),
                        SCENE_TILE_PX,
                        background=background,
                        damaged=None,
                        **plain,
                    )
                    inside = slice(max(-x, 0), tiles.level.width_px - x)
                    pixels[:, inside] = square[:, inside]
            return pixels

        return Tiles(chosen, SCENE_TILE_PX, SCENE_TILE_PX, read)

    def close(self) -> None:
        for scene in self._scenes:
            scene.close()


def _alike(scene: Reader, downsample: float) -> list[int]:
    """The scene's levels that have about this downsample."""
    levels = enumerate(scene.header.levels)
    return [index for index, level in levels if abs(level.downsample / downsample - 1) < 0.01]
