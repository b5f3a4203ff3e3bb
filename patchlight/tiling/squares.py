"""Reading squares by the fastest route that gives the reference pixels."""

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

import numpy as np
import tifffile
from numpy.typing import NDArray

from patchlight.tiling.cutter import cut_squares
from patchlight.tiling.reader import Pixels, Reader, Tiles
from patchlight.tiling.sampling import Sampling

log = logging.getLogger(__name__)

PARITY_SQUARES = 3
PARITY_GREY_LEVELS = 2.0


@dataclass(frozen=True)
class Squares:
    """Squares to read, in the sampling's pixels. Each is delivered at `size_px`."""

    sampling: Sampling
    corners: NDArray[np.int64]
    side_px: int
    size_px: int


@dataclass(frozen=True)
class SquareReader:
    reader: Reader
    threads: int
    direct: bool
    convert: Callable[[Pixels], Pixels] | None

    def read(self, squares: Squares, damaged: list[int] | None) -> Generator[Pixels, None, None]:
        tiles = self.reader.tiles(squares.sampling.level, squares.sampling.reduction)
        if self.direct and len(squares.corners) and (fast := self._fast_tiles(squares.sampling)):
            if self._agree(tiles, fast, _parity_sample(squares)):
                tiles = fast
            else:
                log.debug("Reading through OpenSlide, since direct decoding differs from it.")
        if convert := self.convert:
            read = tiles.read
            tiles = replace(tiles, read=lambda column, row: convert(read(column, row)))
        return self._cut(tiles, squares, damaged)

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
        try:
            return self.reader.fast_tiles(sampling.level, sampling.reduction)
        except (tifffile.TiffFileError, ValueError):
            return None  # OpenSlide is more forgiving of broken tags.

    def _agree(self, reference: Tiles, fast: Tiles, sample: Squares) -> bool:
        lost_by_reference: list[int] = []
        lost_by_fast: list[int] = []
        expected = list(self._cut(reference, sample, lost_by_reference))
        quick = list(self._cut(fast, sample, lost_by_fast))
        # OpenSlide misses some damage, so one more square may be lost. More mean another fault.
        extra = set(lost_by_fast) - set(lost_by_reference)
        if not quick or len(extra) > 1 or not set(lost_by_reference) <= set(lost_by_fast):
            return False
        read = np.delete(np.arange(len(sample.corners)), lost_by_reference)
        both = np.concatenate(expected, dtype=np.int16)[~np.isin(read, lost_by_fast)]
        difference = np.abs(both - np.concatenate(quick))
        allowed = 0 if sample.sampling.downsample == 1 else PARITY_GREY_LEVELS
        return bool(difference.mean(axis=(1, 2, 3)).max() <= allowed)


def _parity_sample(squares: Squares) -> Squares:
    """A few squares from the inside of the list, where there is most likely to be tissue."""
    places = np.linspace(0, len(squares.corners) - 1, PARITY_SQUARES + 2)[1:-1]
    return replace(squares, corners=squares.corners[np.unique(places.astype(int))])
