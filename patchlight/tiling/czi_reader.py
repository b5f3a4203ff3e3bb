"""Zeiss files that OpenSlide cannot read, as in JPEG XR, through Zeiss's own optional library."""

import math
import threading
from pathlib import Path
from typing import Any

import numpy as np

from patchlight.errors import SlideError
from patchlight.tiling.reader import Box, Header, Level, Pixels, Reader, StatedScale, Tiles
from patchlight.tiling.scale import written_number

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
