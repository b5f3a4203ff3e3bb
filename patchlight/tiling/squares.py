"""Reading squares and boxes of a slide by the fastest route, decoding each stored tile once."""

import io
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, product
from pathlib import Path

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageCms

from patchlight.concurrency import threaded_map
from patchlight.errors import InputError, SlideError
from patchlight.tiling.reader import (
    Box,
    Colour,
    Header,
    Pixels,
    Reader,
    Sampling,
    Tiles,
    choose_sampling,
    grid_points,
)

log = logging.getLogger(__name__)

SQUARES_PER_TASK = 16
TASKS_AHEAD_PER_THREAD = 3
# Above this ratio, cubic interpolation would skip source pixels and alias.
_LARGEST_CUBIC_RATIO = 1.1

TileKey = tuple[int, int]  # A tile's row and column.

# Direct decoding is compared with OpenSlide on this many squares of a read. Reduced pixels may
# differ by this much on average, and pixels at full resolution not at all.
PARITY_SQUARES = 3
PARITY_GREY_LEVELS = 2.0
# A difference that is this many times under or over that limit also decides for later reads. Nearer
# the limit each read decides for itself, or its pixels would depend on what was read before it.
PARITY_MARGIN = 2
# Bare glass looks the same however it is decoded. Tissue has at least this standard deviation.
LEAST_CONTRAST = 10

# The largest region that is read at once, and the side of the squares in which it is read.
MOST_MEGAPIXELS = 250
SQUARE_PX = 512


@dataclass(frozen=True)
class Squares:
    """Squares to read, in the sampling's pixels. Each is delivered at `size_px`."""

    sampling: Sampling
    corners: NDArray[np.int64]
    side_px: int
    size_px: int

    @property
    def pixels(self) -> int:
        return len(self.corners) * self.size_px**2


@dataclass(frozen=True)
class _Comparison:
    """How direct decoding compares with OpenSlide on a sample of squares.

    Attributes:
        pixels: The size of the sample.
        is_clear: Whether other squares of the same sampling can be expected to compare alike.
    """

    pixels: int
    agrees: bool
    is_clear: bool


def comparisons_of(path: Path) -> dict[Sampling, _Comparison]:
    """The clear comparisons of a slide's file so far. They last until the file changes."""
    status = path.stat()
    return _comparisons(path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=10_000)
def _comparisons(*file_key: object) -> dict[Sampling, _Comparison]:
    """A command may open each slide of a cohort twice, so this outlives the open slide."""
    return {}


@dataclass(frozen=True)
class SquareReader:
    """Reads squares from a slide.

    Attributes:
        direct: Whether the reader's `fast_tiles` may be used, if a sample of them is right.
        convert: A colour conversion for each tile.
        compared: The file's `comparisons_of`, to which reading adds.
    """

    reader: Reader
    threads: int
    direct: bool
    convert: Callable[[Pixels], Pixels] | None
    compared: dict[Sampling, _Comparison]
    _fast: dict[Sampling, Tiles | None] = field(default_factory=dict)

    def read(self, squares: Squares, damaged: list[int] | None) -> Generator[Pixels, None, None]:
        """Yield the squares in batches. `cut_squares` describes the batches and `damaged`."""
        tiles = self._choose_tiles(squares)
        convert = self.convert
        if convert:
            read = tiles.read
            tiles = replace(tiles, read=lambda column, row: convert(read(column, row)))
        return self._cut(tiles, squares, damaged)

    def _choose_tiles(self, squares: Squares) -> Tiles:
        reference = self.reader.tiles(squares.sampling.level, squares.sampling.reduction)
        if not self.direct or not len(squares.corners):
            return reference
        fast = self._fast_tiles(squares.sampling)
        if fast is None:
            return reference
        if self._agree(reference, fast, _parity_sample(squares)):
            return fast
        log.debug("Reading through OpenSlide, since direct decoding differs from it.")
        return reference

    def _cut(
        self, tiles: Tiles, squares: Squares, damaged: list[int] | None
    ) -> Generator[Pixels, None, None]:
        shrink = squares.sampling.reduction // tiles.reduction
        return cut_squares(
            tiles,
            squares.corners * shrink,
            squares.side_px * shrink,
            shrink=shrink,
            size_px=squares.size_px,
            background=self.reader.header.background,
            threads=self.threads,
            damaged=damaged,
        )

    def _fast_tiles(self, sampling: Sampling) -> Tiles | None:
        if sampling not in self._fast:
            try:
                self._fast[sampling] = self.reader.fast_tiles(sampling.level, sampling.reduction)
            except (tifffile.TiffFileError, ValueError):
                self._fast[sampling] = None  # OpenSlide is more forgiving of broken tags.
        return self._fast[sampling]

    def _agree(self, reference: Tiles, fast: Tiles, sample: Squares) -> bool:
        """Whether both ways of decoding give the same pixels. A clear answer is kept."""
        earlier = self.compared.get(sample.sampling)
        # At full resolution both ways give the same pixels, or the reference is used. Elsewhere
        # the choice shows, so a glimpse must not decide for a slide's patches: `export --to tiles`
        # reads those first, and has to choose as `extract` did.
        if earlier and (sample.sampling.downsample == 1 or earlier.pixels >= sample.pixels):
            return earlier.agrees
        comparison = self._compare(reference, fast, sample)
        if comparison.is_clear:
            self.compared[sample.sampling] = comparison
        return comparison.agrees

    def _compare(self, reference: Tiles, fast: Tiles, sample: Squares) -> _Comparison:
        lost_by_reference: list[int] = []
        lost_by_fast: list[int] = []
        reference_batches = list(self._cut(reference, sample, lost_by_reference))
        fast_batches = list(self._cut(fast, sample, lost_by_fast))
        # A damaged tile says nothing about the slide's other tiles.
        damaged = _Comparison(sample.pixels, agrees=False, is_clear=False)
        if not fast_batches or not set(lost_by_reference) <= set(lost_by_fast):
            return damaged
        # OpenSlide misses some damage, so direct decoding may lose one more square. If it loses
        # several more, the fault is its own.
        if len(set(lost_by_fast) - set(lost_by_reference)) > 1:
            return damaged
        read_by_reference = np.delete(np.arange(len(sample.corners)), lost_by_reference)
        is_read_by_both = ~np.isin(read_by_reference, lost_by_fast)
        expected = np.concatenate(reference_batches, dtype=np.int16)[is_read_by_both]
        difference = np.abs(expected - np.concatenate(fast_batches)).mean(axis=(1, 2, 3)).max()
        allowed = 0 if sample.sampling.downsample == 1 else PARITY_GREY_LEVELS
        if difference > allowed:
            is_clear = difference > allowed * PARITY_MARGIN
            return _Comparison(sample.pixels, agrees=False, is_clear=is_clear)
        shows_tissue = any(square.std() >= LEAST_CONTRAST for square in expected)
        is_clear = shows_tissue and difference <= allowed / PARITY_MARGIN
        return _Comparison(sample.pixels, agrees=True, is_clear=is_clear)


def _parity_sample(squares: Squares) -> Squares:
    """A few squares from the inside of the list, where there is most likely to be tissue."""
    places = np.linspace(0, len(squares.corners) - 1, PARITY_SQUARES + 2)[1:-1]
    return replace(squares, corners=squares.corners[np.unique(places.astype(int))])


def srgb_converter(profile: bytes | None) -> Callable[[Pixels], Pixels] | None:
    """A function that converts pixels from an ICC profile to sRGB. None if there is no profile."""
    if profile is None:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        # Without its one-pixel cache, a transform can be shared between threads.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent, ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        raise SlideError(
            f"The slide's colour profile cannot be used ({error}). Use --colour as-scanned."
        ) from error
    return lambda pixels: np.asarray(transform.apply(Image.fromarray(pixels)))


@dataclass(frozen=True)
class Region:
    """A box to read, in the sampling's pixels. It is delivered at `size_px`."""

    sampling: Sampling
    box: Box
    size_px: tuple[int, int]

    @classmethod
    def of(
        cls, header: Header, box: Sequence[float], slide_mpp: float, mpp: float | None
    ) -> "Region":
        """For a box of level-0 pixels. One that is empty, off the slide or too large is refused."""
        x, y, width, height = box
        across, down = header.levels[0].size_px
        step = 1.0 if mpp is None else mpp / slide_mpp
        if not all(0 < value < math.inf for value in (width, height, step)):
            raise InputError("A region's width, height and mpp must be above 0.")
        if not (-width < x < across and -height < y < down):
            raise InputError(
                f"The region at {x}, {y} lies outside the slide, which is {across:,} by {down:,} "
                "pixels. Give its top-left corner in level-0 pixels."
            )
        megapixels = float(width) * float(height) / step**2 / 1e6
        if megapixels > MOST_MEGAPIXELS:
            raise InputError(
                f"The region would have {megapixels:,.0f} megapixels; the limit is "
                f"{MOST_MEGAPIXELS}. Give a larger mpp, or read it in parts."
            )
        sampling = choose_sampling(header.levels, step)
        left, top, right, bottom = sampling.from_level0([x, y, x + width, y + height]).tolist()
        size_px = max(1, round(width / step)), max(1, round(height / step))
        return cls(sampling, Box(left, top, max(1, right - left), max(1, bottom - top)), size_px)

    def read(self, reader: SquareReader) -> Pixels:
        left, top, width, height = self.box
        side = min(SQUARE_PX, width, height)
        # The last squares overlap their neighbours, so that no tile outside the box is decoded.
        xs = np.minimum(np.arange(0, width, side), width - side)
        ys = np.minimum(np.arange(0, height, side), height - side)
        corners = grid_points(xs, ys)
        squares = Squares(self.sampling, np.add(corners, (left, top)), side, side)
        batches = reader.read(squares, damaged=None)
        pixels = np.empty((height, width, 3), np.uint8)
        for (x, y), square in zip(corners, chain.from_iterable(batches), strict=True):
            pixels[y : y + side, x : x + side] = square
        method = cv2.INTER_AREA if self.size_px[0] < width else cv2.INTER_CUBIC
        return np.asarray(cv2.resize(pixels, self.size_px, interpolation=method), np.uint8)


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
            error = cutter.copy_square(x, y, batch[row] if is_plain_copy else square)
            if error:
                errors[start + row] = error
            elif not is_plain_copy:
                _resample(square, shrink, batch[row])
        if errors:
            batch = np.delete(batch, [index - start for index in errors], axis=0)
        return batch, errors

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
        """Fill `out` with a square. Return the error of a tile that cannot be decoded, if any."""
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
        """The tiles under the square at (x, y)."""
        rows = _touched(y, self._side, self._height, self._tiles.tile_height_px)
        columns = _touched(x, self._side, self._width, self._tiles.tile_width_px)
        return product(rows, columns)

    def _take(self, key: TileKey) -> Pixels | Exception:
        """A tile's pixels or its decoding error. The first thread decodes it, and others wait."""
        with self._lock:
            is_first = key not in self._decoded
            if is_first:
                self._decoded[key] = Future()
            tile = self._decoded[key]
            self._uses_left[key] -= 1
            if self._uses_left[key] == 0:
                del self._decoded[key], self._uses_left[key]
        if is_first:
            row, column = key
            try:
                tile.set_result(self._tiles.read(column, row))
            except (OSError, MemoryError) as error:
                tile.set_exception(error)  # A fault of the disk or the machine is raised.
            except Exception as error:  # noqa: BLE001  Each decoder has its own exception types.
                tile.set_result(error)
        return tile.result()


def _touched(start: int, length: int, limit: int, step: int) -> range:
    """Along one axis, the tiles of size `step` under the part of a span that is on the level."""
    first = max(start, 0)
    end = min(start + length, limit)
    if first >= end:
        return range(0)
    return range(first // step, (end - 1) // step + 1)
