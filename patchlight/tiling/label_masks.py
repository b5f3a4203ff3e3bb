"""Label masks: annotations that are images, in which a pixel's value is its class."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray
from PIL import Image

from patchlight.errors import InputError
from patchlight.text import listing
from patchlight.tiling.annotations import Annotations, area_of, read_annotations
from patchlight.tiling.drawings import Region
from patchlight.tiling.reader import Box, Canvas

MASK_SUFFIXES = (".png", ".tif", ".tiff")
MOST_PIXELS = 170_000_000
# A larger mask is subsampled to this size. Even on the largest slide, a patch is still many pixels.
WORKING_PIXELS = 25_000_000
MOST_EDGE_PIXELS = 2_000_000


def is_mask(path: Path) -> bool:
    return path.suffix.lower() in MASK_SUFFIXES


def read_regions(path: Path, values: Sequence[str], canvas: Canvas | None = None) -> Annotations:
    """The regions of an annotation file or a label mask. `values` are pairs such as 2=cancer.

    A mask covers the canvas's bounds, at any scale. Without a canvas, regions are not moved.
    """
    if not is_mask(path):
        return read_annotations(path, canvas)
    if canvas and not canvas.bounds:
        raise InputError(
            f"{path} is a mask, which can be placed only if the slide's size is known. Give the "
            "slides with --slide-folder when training or predicting."
        )
    regions, (height, width) = _mask_regions(path, path.stat().st_mtime_ns, tuple(values))
    bounds = canvas.bounds if canvas and canvas.bounds else Box(0, 0, width, height)
    scale_x = bounds.width / width
    scale_y = bounds.height / height
    # A coarser level's sides were rounded, each by up to a pixel.
    if abs(scale_x / scale_y - 1) > 0.002 + 1 / width + 1 / height:
        raise InputError(
            f"{path} is {width:,} × {height:,} pixels, which is no level of its slide's "
            f"{bounds.width:,} × {bounds.height:,}. Give a mask of the whole slide."
        )
    placed = []
    for region in regions:
        shape = shapely.transform(region.shape, lambda xy: xy * (scale_x, scale_y) + bounds.corner)
        placed.append(Region(shape, region.name))
    return Annotations(placed)


@lru_cache(maxsize=512)
def _mask_regions(
    path: Path, modified_ns: int, values: tuple[str, ...]
) -> tuple[list[Region], tuple[int, ...]]:
    """A region for each class, in the mask's own pixels, and the mask's height and width.

    Training asks for each mask several times. `modified_ns` is only a part of the cache's key.
    """
    full_size = _read_mask(path)
    step = math.ceil(math.sqrt(full_size.size / WORKING_PIXELS))
    pixels = full_size[::step, ::step]
    if not values:
        raise InputError(
            f"{path} is a mask with the values {listing(np.unique(pixels))}. Say what they mean, "
            "as in --annotation-value 2=cancer --annotation-value 255=ignore."
        )
    if np.count_nonzero(pixels[1:] != pixels[:-1]) > MOST_EDGE_PIXELS:
        raise InputError(f"{path} has too many specks for a mask of regions. Give a smoother one.")
    numbers_by_class: dict[str, list[int]] = {}
    for pair in values:
        number, _, name = pair.partition("=")
        numbers_by_class.setdefault(name.strip(), []).append(int(number))
    regions = []
    for name, numbers in numbers_by_class.items():
        area = area_of(np.isin(pixels, numbers)).simplify(0.3)
        area = shapely.transform(area, lambda xy: xy * step)
        if area.area:
            regions.append(Region(area, name))
    return regions, full_size.shape


def _read_mask(path: Path) -> NDArray:
    try:
        pixels = _read_png(path) if path.suffix.lower() == ".png" else _read_tiff(path)
    except (OSError, ValueError, IndexError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a mask: {error}. Save it again.") from error
    if pixels.ndim == 3 and pixels.shape[2] <= 4:
        # A grey mask may have been saved with an alpha channel, or as three equal colours.
        has_colour = pixels.shape[2] >= 3 and np.ptp(pixels[..., :3], axis=2).any()
        if not has_colour:
            pixels = pixels[..., 0]
    if pixels.ndim != 2:
        raise InputError(f"{path} is in colour. A mask has one number for each pixel.")
    return pixels


def _read_png(path: Path) -> NDArray:
    with warnings.catch_warnings(action="ignore"), Image.open(path, formats=["PNG"]) as image:
        return np.asarray(image)


def _read_tiff(path: Path) -> NDArray:
    """The finest level that needs no subsampling, or else the coarsest level."""
    with tifffile.TiffFile(path) as file:
        levels = file.series[0].levels
        level = next((level for level in levels if level.size <= WORKING_PIXELS), levels[-1])
        if level.size > MOST_PIXELS:
            raise ValueError(f"it has no level of under {MOST_PIXELS // 10**6} million pixels")
        return level.asarray().squeeze()
