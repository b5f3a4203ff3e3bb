"""Zeiss files that OpenSlide cannot read, as in JPEG XR, through Zeiss's own optional library."""

import math
import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from patchlight.errors import SlideError
from patchlight.tiling.reader import Box, Header, Level, Pixels, Reader, StatedScale, Tiles

TILE_PX, LEVEL_STEP = 512, 4


class CziReader(Reader):
    """All scenes, in their places on the glass. Raises `ImportError` without the library.

    The library scales any block from the file's own pyramid, so the levels here are nominal.
    """

    def __init__(self, path: Path) -> None:
        from pylibCZIrw import czi

        self._file, self._lock = czi.CziReader(str(path)), threading.Lock()
        if list(self._file.pixel_types.values()) != ["Bgr24"]:
            self.close()
            raise SlideError("The image is not 8-bit RGB. Export it as a brightfield image.")
        self._left, self._top, width, height = self._file.total_bounding_rectangle
        first, end = self._file.total_bounding_box["Z"]
        self._plane = (first + end) // 2
        levels = max(1, math.ceil(math.log(max(width, height) / TILE_PX, LEVEL_STEP)))
        steps = [LEVEL_STEP**level for level in range(levels)]
        note = f"Of {end - first} focal planes, only the middle one is read."
        self.header = Header(
            format="zeiss",
            levels=tuple(Level(width // step, height // step, step) for step in steps),
            bounds=Box(0, 0, width, height),
            scales=_scales(self._file.metadata["ImageDocument"]["Metadata"]),
            notes=(note,) if end - first > 1 else (),
        )

    def tiles(self, level: int, reduction: int) -> Tiles:
        chosen, side = self.header.levels[level], TILE_PX * LEVEL_STEP**level
        options = {"plane": {"Z": self._plane}, "zoom": 1 / chosen.downsample}

        def read(column: int, row: int) -> Pixels:
            box = (self._left + column * side, self._top + row * side, side, side)
            with self._lock:
                pixels = self._file.read(box, background_pixel=(1.0, 1.0, 1.0), **options)
            return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), np.uint8)

        return Tiles(chosen, TILE_PX, TILE_PX, read)

    def close(self) -> None:
        self._file.close()


def _scales(metadata: dict[str, Any]) -> tuple[StatedScale, ...]:
    distances = ((metadata.get("Scaling") or {}).get("Items") or {}).get("Distance", [])
    microns = {distance["@Id"]: 1e6 * float(distance["Value"]) for distance in distances}
    return (StatedScale(microns["X"], microns["Y"], "zeiss header"),) if microns.get("X") else ()
