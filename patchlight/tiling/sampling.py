"""Choosing the resolution at which a slide is read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from patchlight.tiling.reader import Level

# A level may be this much coarser than asked. Without the slack, a downsample of 4.0003 or a
# scale of 0.2527 would send the reader to a finer level and many times the pixels.
FINE_ENOUGH = 1.03


@dataclass(frozen=True)
class Sampling:
    """A pyramid level, reduced by a power of two. Squares are whole pixels at this resolution."""

    level: int
    reduction: int
    downsample: float

    def from_level0(self, values_px: ArrayLike) -> NDArray[np.int64]:
        return np.rint(np.asarray(values_px) / self.downsample).astype(np.int64)

    def to_level0(self, values_px: ArrayLike) -> NDArray[np.int64]:
        return np.rint(np.asarray(values_px) * self.downsample).astype(np.int64)


def choose_sampling(levels: tuple[Level, ...], downsample: float) -> Sampling:
    """The coarsest level that is fine enough, halved for as long as it stays so."""
    limit = downsample * FINE_ENOUGH
    fine_enough = [index for index, level in enumerate(levels) if level.downsample <= limit]
    level = max(fine_enough, key=lambda index: levels[index].downsample, default=0)
    reduction = 1
    while levels[level].downsample * reduction * 2 <= limit:
        reduction *= 2
    return Sampling(level, reduction, levels[level].downsample * reduction)
