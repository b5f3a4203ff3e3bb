"""Cutting squares out of a grid of tiles, in threads, decoding each tile once."""

import threading
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from contextlib import closing
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.concurrency import threaded_map
from patchlight.tiling.reader import Colour, Pixels, Tiles

SQUARES_PER_TASK = 16
TASKS_AHEAD_PER_THREAD = 3
# Above this ratio, cubic interpolation would skip source pixels and alias.
_LARGEST_CUBIC_RATIO = 1.1

TileKey = tuple[int, int]


def cut_squares(
    tiles: Tiles,
    corners: NDArray[np.int64],
    side_px: int,
    *,
    shrink: int,
    size_px: int,
    background: Colour,
    threads: int,
    damaged: list[int] | None = None,
) -> Generator[Pixels, None, None]:
    """Yield the squares in order, a few at a time, as (n, size_px, size_px, 3) arrays.

    `corners` and `side_px` are in the pixels of `tiles`. Each square is averaged down by the whole
    factor `shrink`, as a reducing JPEG decoder would do it, and then resampled to `size_px`.
    A tile is held from its first square to its last, so corners in row order hold about one row.

    A tile that cannot be decoded raises its error, unless there is a list `damaged`: then the
    squares on it are left out, and their indices are added to the list.
    """
    cutter = _Cutter(tiles, corners, side_px, background)
    is_plain_copy = side_px == size_px and shrink == 1

    def cut(start: int) -> tuple[Pixels, dict[int, Exception]]:
        chosen = corners[start : start + SQUARES_PER_TASK].tolist()
        batch = np.empty((len(chosen), size_px, size_px, 3), np.uint8)
        square = np.empty((side_px, side_px, 3), np.uint8)
        errors = {}
        for row, (x, y) in enumerate(chosen):
            if error := cutter.copy_square(x, y, batch[row] if is_plain_copy else square):
                errors[start + row] = error
            elif not is_plain_copy:
                _resample(square, shrink, batch[row])
        return np.delete(batch, [i - start for i in errors], axis=0) if errors else batch, errors

    starts = range(0, len(corners), SQUARES_PER_TASK)
    with closing(threaded_map(cut, starts, threads, threads * TASKS_AHEAD_PER_THREAD)) as results:
        for batch, errors in results:
            if damaged is not None:
                damaged.extend(errors)
            elif errors:
                raise errors[min(errors)]
            if len(batch):
                yield batch


def _resample(square: Pixels, shrink: int, patch: Pixels) -> None:
    source: cv2.typing.MatLike = square
    if shrink > 1:
        side = len(square) // shrink
        source = cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA)
    ratio = len(source) / len(patch)
    method = cv2.INTER_AREA if ratio > _LARGEST_CUBIC_RATIO else cv2.INTER_CUBIC
    cv2.resize(source, patch.shape[:2], dst=patch, interpolation=method)


class _Cutter:
    """Shares decoded tiles between threads, and drops each after the last square that needs it."""

    def __init__(
        self, tiles: Tiles, corners: NDArray[np.int64], side_px: int, background: Colour
    ) -> None:
        self._tiles = tiles
        self._side = side_px
        self._background = background
        # Rounded down, since a reduced pixel across the edge is partly the tile's padding.
        self._width = tiles.level.width_px // tiles.reduction
        self._height = tiles.level.height_px // tiles.reduction
        self._lock = threading.Lock()
        self._decoded: dict[TileKey, Future[Pixels | Exception]] = {}
        self._uses_left = Counter(key for x, y in corners.tolist() for key in self._keys(x, y))

    def copy_square(self, x: int, y: int, out: Pixels) -> Exception | None:
        """Fill `out`, or give the error of a tile under it that cannot be decoded."""
        error = None
        right, bottom = min(x + self._side, self._width), min(y + self._side, self._height)
        if min(x, y) < 0 or right - x < self._side or bottom - y < self._side:
            out[:] = self._background
        width, height = self._tiles.tile_width_px, self._tiles.tile_height_px
        for row, column in self._keys(x, y):
            tile = self._take((row, column))
            if isinstance(tile, Exception):
                error = tile
                continue
            left, top = column * width, row * height
            x0, x1 = max(x, left), min(right, left + width)
            y0, y1 = max(y, top), min(bottom, top + height)
            out[y0 - y : y1 - y, x0 - x : x1 - x] = tile[y0 - top : y1 - top, x0 - left : x1 - left]
        return error

    def _keys(self, x: int, y: int) -> Iterator[TileKey]:
        rows = _touched(y, self._side, self._height, self._tiles.tile_height_px)
        return product(rows, _touched(x, self._side, self._width, self._tiles.tile_width_px))

    def _take(self, key: TileKey) -> Pixels | Exception:
        with self._lock:
            is_first = key not in self._decoded
            if is_first:
                self._decoded[key] = Future()
            tile = self._decoded[key]
            self._uses_left[key] -= 1
            if self._uses_left[key] == 0:
                del self._decoded[key], self._uses_left[key]
        if is_first:
            try:
                tile.set_result(self._tiles.read(key[1], key[0]))
            except (OSError, MemoryError) as error:
                tile.set_exception(error)  # The disk's or the machine's fault, not the tile's.
            except Exception as error:  # noqa: BLE001  Each decoder has types of its own.
                tile.set_result(error)
        return tile.result()


def _touched(start: int, length: int, limit: int, step: int) -> range:
    """Along one axis, the tiles of size `step` under the part of a span that is on the level."""
    first, end = max(start, 0), min(start + length, limit)
    return range(first // step, (end - 1) // step + 1) if first < end else range(0)
