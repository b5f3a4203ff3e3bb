"""The slide reader: a file and its scale in, an overview and patches out."""

import math
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np

from patchlight.errors import PatchlightError, SlideError
from patchlight.tiling.formats import open_reader
from patchlight.tiling.grid import Grid, lay_grid
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import (
    FINE_ENOUGH,
    UNKNOWN_CAUSE,
    Box,
    Canvas,
    Header,
    Pixels,
    choose_sampling,
)
from patchlight.tiling.scale import resolve_mpp
from patchlight.tiling.squares import Region, SquareReader, Squares, srgb_converter

OVERVIEW_SIDE_PX = 2048
FINEST_OVERVIEW_MPP = 1.9
STORED_BLOCK_PX = 512


def build_overview(source: SquareReader, header: Header, slide_mpp: float) -> Overview:
    bounds = header.bounds
    finest = max(max(bounds[2:]) / OVERVIEW_SIDE_PX, FINEST_OVERVIEW_MPP / slide_mpp, 1)
    sampling = choose_sampling(header.levels, 1.98 * finest / FINE_ENOUGH)
    side = max(8, STORED_BLOCK_PX // sampling.reduction)
    left, top = sampling.from_level0(bounds[:2]).tolist()
    width, height = (math.ceil(length / sampling.downsample) for length in bounds[2:])
    xs, ys = np.arange(0, width, side), np.arange(0, height, side)
    corners = np.stack(np.meshgrid(left + xs, top + ys), axis=-1).reshape(-1, 2)
    blocks, lost = _read_blocks(source, header, Squares(sampling, corners, side, side))

    rows = blocks.reshape(len(ys), len(xs), side, side, 3).swapaxes(1, 2)
    pixels = rows.reshape(len(ys) * side, len(xs) * side, 3)[:height, :width].copy()
    unreadable = None
    if lost:
        is_lost = np.isin(np.arange(len(corners)), lost).reshape(len(ys), len(xs))
        unreadable = is_lost.repeat(side, 0).repeat(side, 1)[:height, :width]
    origin = (left * sampling.downsample, top * sampling.downsample)
    return Overview(
        pixels,
        origin,
        sampling.downsample,
        slide_mpp,
        bounds,
        unreadable,
        header.qupath_corner,
        header.glass,
        header.qupath_views,
    )


def _read_blocks(
    source: SquareReader, header: Header, squares: Squares
) -> tuple[Pixels, list[int]]:
    """The blocks, and which are lost. One on a damaged tile is taken from the next finer level."""
    blocks, lost = _read_or_blank(source, header, squares)
    coarse = squares.sampling
    if not lost or coarse.level == 0:
        return blocks, lost
    finer = choose_sampling(header.levels[: coarse.level], coarse.downsample)
    corners = finer.from_level0(squares.corners[lost] * coarse.downsample)
    side_px = int(finer.from_level0(squares.side_px * coarse.downsample))
    again = Squares(finer, corners, side_px, squares.size_px)
    blocks[lost], still_lost = _read_or_blank(source, header, again)
    return blocks, [lost[index] for index in still_lost]


def _read_or_blank(
    source: SquareReader, header: Header, squares: Squares
) -> tuple[Pixels, list[int]]:
    lost: list[int] = []
    pieces = list(chain.from_iterable(source.read(squares, lost)))
    shape = (len(squares.corners), squares.size_px, squares.size_px, 3)
    blocks = np.full(shape, header.background, np.uint8)
    if pieces:
        blocks[np.delete(np.arange(len(blocks)), lost)] = pieces
    return blocks, lost


# A whole-mount slide of 200 by 150 mm at 20x has 120 gigapixels.
MOST_GIGAPIXELS, MOST_GIGAPIXELS_FOR_OVERVIEW = 200, 20


class Slide:
    """An open slide with a known scale. Close it, or use it in a `with` block.

    Args:
        path: The slide file.
        mpp: Microns per level-0 pixel, in place of what the file states.
        fallback_mpp: The same, but used only if the file states no believable scale.
        threads: How many threads decode tiles.
        icc: Whether to convert pixels to sRGB by the slide's colour profile, if it has one.
        direct: Whether stored tiles may be decoded without OpenSlide, where that gives its pixels.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        mpp: float | None = None,
        fallback_mpp: float | None = None,
        threads: int = 1,
        icc: bool = False,
        direct: bool = True,
    ) -> None:
        self.path, self._is_closed = Path(path), False
        with _as_slide_error("The file cannot be opened", UNKNOWN_CAUSE):
            self._reader = open_reader(self.path)
        self._header = self._reader.header
        try:
            convert = srgb_converter(self._header.icc_profile) if icc else None
            self._pixels = SquareReader(self._reader, threads, direct, convert)
            self.mpp, self.mpp_source = resolve_mpp(self._header, mpp, fallback_mpp)
            _check_size(self._header)
        except SlideError:
            self.close()
            raise

    @property
    def size_px(self) -> tuple[int, int]:
        """Width and height of the whole canvas at level 0."""
        return self._header.levels[0][:2]

    @property
    def bounds(self) -> Box:
        """The scanned part of the canvas: x, y, width and height in level-0 pixels."""
        return self._header.bounds

    @property
    def qupath_corner(self) -> tuple[int, int]:
        """The level-0 point from which QuPath counts its coordinates."""
        return self._header.qupath_corner or self.bounds[:2]

    @property
    def notes(self) -> tuple[str, ...]:
        """What was chosen or left out in reading the file, in sentences."""
        return self._header.notes

    @property
    def has_icc_profile(self) -> bool:
        return self._header.icc_profile is not None

    def grid(self, mpp: float = 0.5, size_px: int = 224, overlap: float = 0.0) -> Grid:
        """Patches over the whole of the bounds, tissue or not."""
        return lay_grid(self._header, self.mpp, mpp, size_px, overlap)

    def patches(
        self, grid: Grid, damaged: list[int] | None = None
    ) -> Generator[Pixels, None, None]:
        """Yield the grid's patches in order, a few at a time, as uint8 (n, size, size, 3) RGB.

        A tile that cannot be decoded raises `SlideError`, unless a list `damaged` is given. Then
        the patches on that tile are left out, and their indices in the grid are added to the list.
        """
        sampling = choose_sampling(self._header.levels, grid.mpp / self.mpp)
        side_px = int(sampling.from_level0(grid.footprint_px))
        squares = Squares(sampling, sampling.from_level0(grid.coords), side_px, grid.size_px)
        with self._reading():
            yield from self._pixels.read(squares, damaged)

    def read_region(
        self, x: int, y: int, width: int, height: int, *, mpp: float | None = None
    ) -> Pixels:
        """A box of level-0 pixels as uint8 (rows, columns, 3) RGB, at `mpp` or as it was scanned.

        What overhangs the slide is background. A tile that cannot be decoded raises `SlideError`.
        """
        region = Region.of(self._header, (x, y, width, height), self.mpp, mpp)
        with self._reading():
            return region.read(self._pixels)

    def overview(self) -> Overview:
        """The bounds as a picture of at most about 2,048 px."""
        with self._reading():
            return build_overview(self._pixels, self._header, self.mpp)

    def close(self) -> None:
        self._is_closed = True
        self._reader.close()

    def _reading(self) -> AbstractContextManager[None]:
        if self._is_closed:
            raise SlideError("The slide is closed. Read it inside its `with` block.")
        return _as_slide_error("The slide's pixels cannot be read")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def header_of(slide: Slide) -> Header:
    return slide._header


def canvas_of(slide: Slide) -> Canvas:
    header = slide._header
    return Canvas(slide.qupath_corner, slide.bounds, header.glass, header.qupath_views)


def stored_pixels(slide: Slide, downsample: float) -> float:
    """How many pixels of its file are decoded to see the whole slide at this downsample."""
    levels = slide._header.levels
    width, height = levels[choose_sampling(levels, downsample).level][:2]
    return (
        width * height * slide.bounds[2] * slide.bounds[3] / (slide.size_px[0] * slide.size_px[1])
    )


def _check_size(header: Header) -> None:
    width, height = header.bounds[2:]
    if width * height > MOST_GIGAPIXELS * 1e9:
        raise SlideError(
            f"It claims {width:,} by {height:,} pixels; the limit is {MOST_GIGAPIXELS} gigapixels. "
            "Check that its header is sound, or cut it into parts."
        )
    if width * height / header.levels[-1].downsample ** 2 > MOST_GIGAPIXELS_FOR_OVERVIEW * 1e9:
        raise SlideError(
            f"Its smallest level is over the limit of {MOST_GIGAPIXELS_FOR_OVERVIEW} gigapixels. "
            "Give it a pyramid, such as with 'vips tiffsave IN OUT.tif --tile --pyramid'."
        )


@contextmanager
def _as_slide_error(
    what: str, remedy: str = "It may be damaged or copied in part; copy it again."
) -> Iterator[None]:
    """Turn the decoders' many types of error into the one that a caller knows."""
    try:
        yield
    except PatchlightError:
        raise
    except FileNotFoundError as error:
        raise SlideError(f"{what}: it does not exist. Check the path.") from error
    except PermissionError as error:
        raise SlideError(f"{what}: permission denied. Check who may read it.") from error
    except Exception as error:
        raise SlideError(f"{what} ({error}). {remedy}") from error
