"""Building a slide's overview in blocks, so that a slide with no pyramid needs no more memory."""

import math
from itertools import chain

import numpy as np

from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import Header, Pixels
from patchlight.tiling.sampling import FINE_ENOUGH, choose_sampling
from patchlight.tiling.squares import SquareReader, Squares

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
