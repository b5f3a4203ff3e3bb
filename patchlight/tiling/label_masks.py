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
from patchlight.tiling.annotations import IGNORED, Annotations, area_of, read_annotations
from patchlight.tiling.drawings import Region
from patchlight.tiling.levels import size_ratio, tiff_levels
from patchlight.tiling.reader import Box, Canvas

MASK_SUFFIXES = (".png", ".tif", ".tiff")
# How HistoQC's mask of the usable tissue ends, after the name of the slide's file.
USABLE_TISSUE_SUFFIX = "_mask_use.png"
# The class of the white pixels in a mask of black and white, unless the user names one.
TISSUE = "tissue"
MOST_PIXELS = 170_000_000
# A larger mask is subsampled to this size. Even on the largest slide, a patch is still many pixels.
WORKING_PIXELS = 25_000_000
MOST_EDGE_PIXELS = 2_000_000


def is_mask(path: Path) -> bool:
    return path.suffix.lower() in MASK_SUFFIXES


def read_regions(path: Path, values: Sequence[str], canvas: Canvas | None = None) -> Annotations:
    """The regions of an annotation file or a label mask. `values` are pairs such as 2=cancer.

    A mask covers the slide at any scale. Without a canvas, regions are not moved.
    """
    if not is_mask(path):
        return read_annotations(path, canvas)
    regions, (height, width) = _mask_regions(path, path.stat().st_mtime_ns, tuple(values))
    bounds = _covered_box(path, width, height, canvas) if canvas else Box(0, 0, width, height)
    scale_x = bounds.width / width
    scale_y = bounds.height / height
    placed = []
    for region in regions:
        shape = shapely.transform(region.shape, lambda xy: xy * (scale_x, scale_y) + bounds.corner)
        placed.append(Region(shape, region.name))
    return Annotations(placed)


def _covered_box(path: Path, width: int, height: int, canvas: Canvas) -> Box:
    """The scanned area or the whole canvas: whichever has the proportions of the mask."""
    if not canvas.bounds:
        raise InputError(
            f"{path} is a mask, which can be placed only if the slide's size is known. Give the "
            "slides with --slide-folder when training or predicting."
        )

    def distortion(box: Box) -> float:
        return abs(box.width / width / (box.height / height) - 1)

    boxes = [canvas.bounds]
    if canvas.size_px:
        boxes.append(Box(0, 0, *canvas.size_px))
    box = min(boxes, key=distortion)
    # A coarser level's sides were rounded, each by up to a pixel.
    if distortion(box) > 0.002 + 1 / width + 1 / height:
        raise InputError(
            f"{path} is {width:,} × {height:,} pixels, which is no level of its slide's "
            f"{box.width:,} × {box.height:,}. Give a mask of the whole slide."
        )
    return box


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
    classes = {}
    for pair in values:
        number, _, name = pair.partition("=")
        classes[int(number)] = name.strip()
    if path.name.lower().endswith(USABLE_TISSUE_SUFFIX):
        # The values may be meant for the masks of --annotations, so they hide none of this one.
        pixels = pixels > 0
        classes = {number: name for number, name in classes.items() if number and name != IGNORED}
        classes.setdefault(255, TISSUE)
    if pixels.dtype == bool:
        # Programs show a set bit as 1 or as 255, so either number names it.
        white = 1 if 1 in classes else 255
        pixels = np.where(pixels, np.uint8(white), np.uint8(0))
        classes = classes or {white: TISSUE}
    if not classes:
        raise InputError(
            f"{path} is a mask with the values {listing(np.unique(pixels))}. Say what they mean, "
            "as in --annotation-value 2=cancer --annotation-value 255=ignore."
        )
    if np.count_nonzero(pixels[1:] != pixels[:-1]) > MOST_EDGE_PIXELS:
        raise InputError(f"{path} has too many specks for a mask of regions. Give a smoother one.")
    numbers_by_class: dict[str, list[int]] = {}
    for value, name in classes.items():
        numbers_by_class.setdefault(name, []).append(value)
    regions = []
    for name, numbers in numbers_by_class.items():
        # Outlines are at least 0.7 pixels apart, so simplifying them cannot make two cross.
        area = area_of(np.isin(pixels, numbers, kind="sort")).simplify(0.3, preserve_topology=False)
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
        # The numbers may be in three equal colours, or in red alone, and there may be an alpha.
        colours = pixels[..., :3]
        has_colour = (
            pixels.shape[2] >= 3 and np.ptp(colours, axis=2).any() and colours[..., 1:].any()
        )
        if not has_colour:
            pixels = pixels[..., 0]
    if pixels.ndim != 2:
        raise InputError(
            f"{path} is in colour. Save it with one number for each pixel: in grey, with a "
            "palette, or in the red channel alone."
        )
    return pixels


def _read_png(path: Path) -> NDArray:
    with warnings.catch_warnings(action="ignore"), Image.open(path, formats=["PNG"]) as image:
        return np.asarray(image)


def _read_tiff(path: Path) -> NDArray:
    """The finest level that needs no subsampling, or else the coarsest, without its padding."""
    with tifffile.TiffFile(path) as file:
        first, *others = file.series
        # tifffile does not take a padded level for a part of the pyramid.
        reduced = [series for series in others if series.keyframe.is_reduced]
        stored = [level for series in (first, *reduced) for level in series.levels]
        stored.sort(key=lambda level: -level.size)
        levels = tiff_levels([level.keyframe for level in stored])
        small = [index for index in levels if stored[index].size <= WORKING_PIXELS]
        index = min(small, default=max(levels))
        if stored[index].size > MOST_PIXELS:
            raise ValueError(f"it has no level of under {MOST_PIXELS // 10**6} million pixels")
        pixels = stored[index].asarray().squeeze()
        if stored[index].axes.startswith("S"):  # Each colour is stored by itself.
            pixels = np.moveaxis(pixels, 0, -1)
    level = levels[index]
    width, height = levels[0].size_px
    if level.downsample == size_ratio(level.size_px, (width, height)):
        return pixels
    return pixels[: math.ceil(height / level.downsample), : math.ceil(width / level.downsample)]
