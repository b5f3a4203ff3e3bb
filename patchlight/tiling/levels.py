"""Each pyramid level's downsample, which its size does not give if it is padded to whole tiles."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import tifffile

from patchlight.tiling.reader import Level

Size = tuple[int, int]

_POWERS_OF_TWO = [2**exponent for exponent in range(1, 14)]
# Headers round their pixel spacing, so Philips's step of 2 may be stated as 2.003.
_SPACING_TOLERANCE = 0.02
# Halving a side again and again, with rounding, leaves it within this of the true size.
_ROUNDING_PX = 2
# Some writers pad or crop a level to whole JPEG blocks.
_BLOCK_PX = 16
# A level that was cut into smaller tiles later keeps the padding of its first tiles.
_LARGEST_PADDING_PX = 1024


class StoredLevel(NamedTuple):
    """The width and height of a level, and those of its tiles, which are 0 for strips."""

    size_px: Size
    tile_px: Size


def may_be_padded(stored: Sequence[StoredLevel]) -> bool:
    """Whether the size of any level, after the first, may not give its downsample."""
    base, *others = stored
    return any(_is_whole_tiles(level) or not _is_proportional(level, base) for level in others)


def true_levels(stored: Sequence[StoredLevel], spacings: Mapping[Size, float]) -> dict[int, Level]:
    """The levels whose downsample is certain, by their index. The first is always among them.

    Leaving a level out costs only time, since a finer one is read in its place.

    Args:
        stored: The levels, the finest first.
        spacings: The pixel spacing that the file states for a level, in any one unit, by its size.
    """
    base = stored[0]
    base_spacing = spacings.get(base.size_px)
    levels_of_size = Counter(level.size_px for level in stored)
    levels = {0: Level(*base.size_px, 1.0)}
    for index, level in enumerate(stored):
        # The coarsest levels may all be padded to one tile, and nothing then tells them apart.
        if index == 0 or levels_of_size[level.size_px] > 1:
            continue
        spacing = spacings.get(level.size_px)
        stated = spacing / base_spacing if spacing and base_spacing else None
        is_padded = any(
            finer.downsample != size_ratio(finer.size_px, base.size_px) for finer in levels.values()
        )
        downsample = _downsample(level, base, stated, is_padded)
        if downsample:
            levels[index] = Level(*level.size_px, downsample)
    return levels


def tiff_levels(pages: Sequence[tifffile.TiffPage]) -> dict[int, Level]:
    """`true_levels` for a page of each level, the finest first."""
    stored = [StoredLevel(_page_size(page), (page.tilewidth, page.tilelength)) for page in pages]
    return true_levels(stored, tiff_spacings(pages))


def tiff_spacings(pages: Sequence[tifffile.TiffPage]) -> dict[Size, float]:
    """The pixel spacing in the pages' resolution tags, by the pages' sizes."""
    return {_page_size(page): 1 / page.resolution[0] for page in pages if page.resolution[0] > 0}


def size_ratio(size_px: Size, base_px: Size) -> float:
    """The downsample of a level that is not padded, as OpenSlide computes it."""
    return (base_px[0] / size_px[0] + base_px[1] / size_px[1]) / 2


def _page_size(page: tifffile.TiffPage) -> Size:
    return page.imagewidth, page.imagelength


def _downsample(
    level: StoredLevel, base: StoredLevel, stated: float | None, is_padded: bool
) -> float | None:
    """None if it is uncertain. `is_padded` says whether a finer level has proved to be padded."""
    ratio = size_ratio(level.size_px, base.size_px)
    is_proportional = _is_proportional(level, base)
    if is_proportional and not _is_whole_tiles(level):
        return ratio

    # Some converters repeat the finest spacing in every level, so a stated step must fit the size.
    for step in _POWERS_OF_TWO:
        is_stated = stated is not None and math.isclose(stated, step, rel_tol=_SPACING_TOLERANCE)
        if is_stated and _fits(level, base, step, _LARGEST_PADDING_PX):
            return ratio if _is_exact(level, base, step) else float(step)

    possible = [step for step in _POWERS_OF_TWO if _fits(level, base, step, _BLOCK_PX)]
    if not possible:
        return ratio if is_proportional else None
    if is_padded and len(possible) > 1:
        return None
    if _is_exact(level, base, possible[0]):
        return ratio
    # A third of 2,304 px is also a quarter of it that is padded to tiles of 256.
    if _is_exact(level, base, round(ratio)):
        return ratio if stated and round(stated) == round(ratio) else None
    return float(possible[0]) if len(possible) == 1 else None


def _is_whole_tiles(level: StoredLevel) -> bool:
    sides = zip(level.size_px, level.tile_px, strict=True)
    return all(tile > 0 and side % tile == 0 for side, tile in sides)


def _is_proportional(level: StoredLevel, base: StoredLevel) -> bool:
    """Whether one downsample gives both of the level's sides, apart from rounding."""
    sides = list(zip(level.size_px, base.size_px, strict=True))
    least = max(full / (side + _ROUNDING_PX) for side, full in sides)
    most = min(full / max(side - _ROUNDING_PX, 0.5) for side, full in sides)
    return least <= most


def _is_exact(level: StoredLevel, base: StoredLevel, step: int) -> bool:
    sides = zip(level.size_px, base.size_px, strict=True)
    return all(abs(side - full / step) <= _ROUNDING_PX for side, full in sides)


def _fits(level: StoredLevel, base: StoredLevel, step: int, padding_px: int) -> bool:
    """Whether the level can be the base at this step, padded by under a tile or `padding_px`."""
    sides = zip(level.size_px, base.size_px, level.tile_px, strict=True)
    return all(
        -_BLOCK_PX < side - full / step < max(tile, padding_px) for side, full, tile in sides
    )
