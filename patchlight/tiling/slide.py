"""`Slide`, the public reader: it opens a file, and gives its overview, patches and regions."""

import math
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np

from patchlight.errors import InputError, PatchlightError, SlideError
from patchlight.tiling.formats import open_reader
from patchlight.tiling.grid import Grid, lay_grid, on_tissue
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import (
    FINE_ENOUGH,
    UNKNOWN_CAUSE,
    Box,
    Canvas,
    Header,
    Pixels,
    choose_sampling,
    grid_points,
)
from patchlight.tiling.scale import resolve_mpp
from patchlight.tiling.squares import Region, SquareReader, Squares, comparisons_of, srgb_converter
from patchlight.tiling.tissue import find_tissue, is_dark_field

OVERVIEW_SIDE_PX = 2048
FINEST_OVERVIEW_MPP = 1.9
STORED_BLOCK_PX = 512

# A whole-mount slide of 200 by 150 mm at 20x has 120 gigapixels.
MOST_GIGAPIXELS = 200
MOST_GIGAPIXELS_FOR_OVERVIEW = 20


class Slide:
    """An open slide with a known scale. Close it, or use it in a `with` block.

    Args:
        path: The slide file.
        mpp: Microns per level-0 pixel, in place of what the file states.
        fallback_mpp: The same, but used only if the file states no believable scale.
        threads: How many threads decode tiles.
        icc: Whether to convert pixels to sRGB by the slide's colour profile, if it has one.
        direct: Whether stored tiles may be decoded without OpenSlide, if the pixels are the same.

    Attributes:
        mpp: The slide's microns per level-0 pixel.
        mpp_source: Where that scale is from: "given", "header" or "fallback".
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
        self.path = Path(path)
        self._is_closed = False
        with _as_slide_error("The file cannot be opened", UNKNOWN_CAUSE):
            compared = comparisons_of(self.path)
            self._reader = open_reader(self.path)
        self._header = self._reader.header
        try:
            convert = srgb_converter(self._header.icc_profile) if icc else None
            self._pixels = SquareReader(self._reader, threads, direct, convert, compared)
            self.mpp, self.mpp_source = resolve_mpp(self._header, mpp, fallback_mpp)
            _check_size(self._header)
        except SlideError:
            self.close()
            raise

    @property
    def size_px(self) -> tuple[int, int]:
        """Width and height of the whole canvas at level 0."""
        return self._header.levels[0].size_px

    @property
    def bounds(self) -> Box:
        """The scanned part of the canvas: x, y, width and height in level-0 pixels."""
        return self._header.bounds

    @property
    def qupath_corner(self) -> tuple[int, int]:
        """The level-0 point from which QuPath counts its coordinates."""
        return self._header.qupath_corner or self.bounds.corner

    @property
    def notes(self) -> tuple[str, ...]:
        """What was chosen or left out in reading the file, in sentences."""
        return self._header.notes

    @property
    def has_icc_profile(self) -> bool:
        """Whether the file has a colour profile."""
        return self._header.icc_profile is not None

    def grid(self, mpp: float = 0.5, size_px: int = 224, overlap: float = 0.0) -> Grid:
        """Patches over the whole of the bounds, tissue or not."""
        if not (0 < mpp < math.inf and size_px > 0 and 0 <= overlap < 1):
            raise InputError("mpp and size_px must be above 0, and overlap from 0 to under 1.")
        return lay_grid(self._header, self.mpp, mpp, size_px, overlap)

    def tissue_grid(
        self,
        mpp: float = 0.5,
        size_px: int = 224,
        overlap: float = 0.0,
        *,
        min_tissue: float = 0.25,
        keep_ink: bool = False,
    ) -> Grid:
        """The patches that show tissue: those that `extract` encodes with the same settings."""
        if not 0 <= min_tissue <= 1:
            raise InputError(f"min_tissue is {min_tissue}. Give a share from 0 to 1.")
        grid = self.grid(mpp, size_px, overlap)
        overview = self.overview()
        if min_tissue and is_dark_field(overview):
            raise SlideError(
                "The slide is bright on black, like a fluorescence or dark-field scan, so its "
                "tissue cannot be found. Use `grid` for all of its patches."
            )
        return on_tissue(grid, find_tissue(overview, keep_ink).tissue, overview, min_tissue)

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
            return _build_overview(self._pixels, self._header, self.mpp)

    def close(self) -> None:
        """Release the slide file."""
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
    return Canvas(
        slide.qupath_corner, slide.bounds, header.glass, header.qupath_views, slide.size_px
    )


def stored_pixels(slide: Slide, downsample: float) -> float:
    """How many stored pixels are decoded to see the slide's bounds at this downsample."""
    levels = slide._header.levels
    level = levels[choose_sampling(levels, downsample).level]
    canvas_width, canvas_height = slide.size_px
    bounds_area = slide.bounds.width * slide.bounds.height
    return level.width_px * level.height_px * bounds_area / (canvas_width * canvas_height)


def _build_overview(source: SquareReader, header: Header, slide_mpp: float) -> Overview:
    """Read the slide's bounds at a coarse level, in blocks, and join the blocks."""
    bounds = header.bounds
    long_side = max(bounds.width, bounds.height)
    finest = max(long_side / OVERVIEW_SIDE_PX, FINEST_OVERVIEW_MPP / slide_mpp, 1)
    # Samplings are a factor of two apart, so this chooses one between `finest` and twice that.
    sampling = choose_sampling(header.levels, 1.98 * finest / FINE_ENOUGH)
    side = max(8, STORED_BLOCK_PX // sampling.reduction)
    left, top = sampling.from_level0(bounds.corner).tolist()
    width = math.ceil(bounds.width / sampling.downsample)
    height = math.ceil(bounds.height / sampling.downsample)
    xs = np.arange(0, width, side)
    ys = np.arange(0, height, side)
    corners = grid_points(left + xs, top + ys)
    blocks, lost = _read_blocks(source, header, Squares(sampling, corners, side, side))

    rows = blocks.reshape(len(ys), len(xs), side, side, 3).swapaxes(1, 2)
    pixels = rows.reshape(len(ys) * side, len(xs) * side, 3)[:height, :width].copy()
    unreadable = None
    if lost:
        is_lost = np.isin(np.arange(len(corners)), lost).reshape(len(ys), len(xs))
        unreadable = is_lost.repeat(side, 0).repeat(side, 1)[:height, :width]
    return Overview(
        pixels,
        origin_px=(left * sampling.downsample, top * sampling.downsample),
        downsample=sampling.downsample,
        slide_mpp=slide_mpp,
        bounds=bounds,
        unreadable=unreadable,
        own_corner=header.qupath_corner,
        glass=header.glass,
        qupath_views=header.qupath_views,
    )


def _read_blocks(
    source: SquareReader, header: Header, squares: Squares
) -> tuple[Pixels, list[int]]:
    """Like `_read_or_blank`, but a block on a damaged tile is retried at the next finer level."""
    blocks, lost = _read_or_blank(source, header, squares)
    coarse = squares.sampling
    if not lost or coarse.level == 0:
        return blocks, lost
    finer = choose_sampling(header.levels[: coarse.level], coarse.downsample)
    corners = finer.from_level0(squares.corners[lost] * coarse.downsample)
    side_px = int(finer.from_level0(squares.side_px * coarse.downsample))
    retried = Squares(finer, corners, side_px, squares.size_px)
    blocks[lost], still_lost = _read_or_blank(source, header, retried)
    return blocks, [lost[index] for index in still_lost]


def _read_or_blank(
    source: SquareReader, header: Header, squares: Squares
) -> tuple[Pixels, list[int]]:
    """The squares' pixels, and the indices of the unreadable ones, which show the background."""
    lost: list[int] = []
    pieces = list(chain.from_iterable(source.read(squares, lost)))
    shape = (len(squares.corners), squares.size_px, squares.size_px, 3)
    blocks = np.full(shape, header.background, np.uint8)
    if pieces:
        blocks[np.delete(np.arange(len(blocks)), lost)] = pieces
    return blocks, lost


def _check_size(header: Header) -> None:
    width, height = header.bounds.width, header.bounds.height
    if width * height > MOST_GIGAPIXELS * 1e9:
        raise SlideError(
            f"It claims {width:,} by {height:,} pixels; the limit is {MOST_GIGAPIXELS} gigapixels. "
            "Check that its header is correct, or cut it into parts."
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
    """Turn any decoder's exception into a `SlideError` that starts with `what`."""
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
