"""Annotations that are pictures, in which a pixel's value is its class."""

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
from patchlight.tiling.reader import Canvas

MASK_SUFFIXES = (".png", ".tif", ".tiff")
MOST_PIXELS = 170_000_000
# A patch is still many pixels of a mask that is thinned to this, on the largest of slides.
WORKING_PIXELS = 25_000_000
MOST_EDGE_PIXELS = 2_000_000


def is_mask(path: Path) -> bool:
    return path.suffix.lower() in MASK_SUFFIXES


def read_regions(path: Path, values: Sequence[str], canvas: Canvas | None = None) -> Annotations:
    """A file's regions, be it outlines or a mask. `values` are pairs such as 2=cancer.

    A mask covers the canvas's bounds, at any scale. With no canvas, regions are not moved.
    """
    if not is_mask(path):
        return read_annotations(path, canvas)
    if canvas and not canvas.bounds:
        raise InputError(
            f"{path} is a mask, which can be placed only if the slide's size is known. Give the "
            "slides with --slide-folder when training or predicting."
        )
    regions, (height, width) = _areas(path, path.stat().st_mtime_ns, tuple(values))
    x, y, slide_width, slide_height = (canvas and canvas.bounds) or (0, 0, width, height)
    scale = np.array([slide_width / width, slide_height / height])
    # A coarser level's sides were rounded, each by up to a pixel.
    if abs(scale[0] / scale[1] - 1) > 0.002 + 1 / width + 1 / height:
        raise InputError(
            f"{path} is {width:,} × {height:,} pixels, which is no level of its slide's "
            f"{slide_width:,} × {slide_height:,}. Give a mask of the whole slide."
        )
    corner_px = np.array([x, y])
    moved = shapely.transform([r.shape for r in regions], lambda xy: xy * scale + corner_px)
    return Annotations([Region(shape, r.name) for shape, r in zip(moved, regions, strict=True)])


@lru_cache(maxsize=512)
def _areas(
    path: Path, changed: int, values: tuple[str, ...]
) -> tuple[list[Region], tuple[int, ...]]:
    """Each named value's area in the mask's own pixels. Training asks for it several times."""
    whole = _pixels(path)
    step = math.ceil(math.sqrt(whole.size / WORKING_PIXELS))
    pixels = whole[::step, ::step]
    if not values:
        raise InputError(
            f"{path} is a mask with the values {listing(np.unique(pixels))}. Say what they mean, "
            "as in --annotation-value 2=cancer --annotation-value 255=ignore."
        )
    if np.count_nonzero(pixels[1:] != pixels[:-1]) > MOST_EDGE_PIXELS:
        raise InputError(f"{path} has too many specks for a mask of regions. Give a smoother one.")
    numbers: dict[str, list[int]] = {}
    for number, _, name in (pair.partition("=") for pair in values):
        numbers.setdefault(name.strip(), []).append(int(number))
    areas = {name: area_of(np.isin(pixels, numbers[name])).simplify(0.3) for name in numbers}
    scaled = {name: shapely.transform(area, lambda xy: xy * step) for name, area in areas.items()}
    return [Region(area, name) for name, area in scaled.items() if area.area], whole.shape


def _pixels(path: Path) -> NDArray:
    try:
        pixels = _png(path) if path.suffix.lower() == ".png" else _tiff(path)
    except (OSError, ValueError, IndexError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} cannot be read as a mask: {error}. Save it again.") from error
    if pixels.ndim == 3 and pixels.shape[2] <= 4:  # Grey, saved with colours or with opacity.
        colours = pixels[..., : 3 if pixels.shape[2] > 2 else 1]
        pixels = pixels if np.ptp(colours, axis=2).any() else pixels[..., 0]
    if pixels.ndim != 2:
        raise InputError(f"{path} is in colour. A mask has one number for each pixel.")
    return pixels


def _png(path: Path) -> NDArray:
    with warnings.catch_warnings(action="ignore"), Image.open(path, formats=["PNG"]) as image:
        return np.asarray(image)


def _tiff(path: Path) -> NDArray:
    with tifffile.TiffFile(path) as file:
        levels = file.series[0].levels
        level = next((level for level in levels if level.size <= WORKING_PIXELS), levels[-1])
        if level.size > MOST_PIXELS:
            raise ValueError(f"it has no level of under {MOST_PIXELS // 10**6} million pixels")
        return level.asarray().squeeze()
