"""A picture of a slide under its heatmap. Only the parts that take colour are worked on."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from patchlight.heatmaps.layers import Layer
from patchlight.heatmaps.raster import NUCLEUS_SURROUNDINGS_PX, Backdrop, hatched, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

_BAND_PX = 256
# Coloured areas that are closer than this are one piece of work, since each piece has a fixed cost.
_LEAST_GAP_PX = 256
# Interpolation carries a patch's colour this far beyond it, in patches.
_REACH = 0.65

Part = tuple[slice, slice]


def blended(scores: PatchScores, layer: Layer, backdrop: Backdrop, opacity: float) -> Pixels:
    """A copy of the backdrop with the layer's colours, and hatched where it was not scored."""
    bare, window = backdrop
    side_px = scores.footprint_px
    coloured = scores.coords[layer.colours(layer.values)[:, 3] > 0]
    reaches = window.boxes(coloured - _REACH * side_px, (1 + 2 * _REACH) * side_px)
    picture = bare.copy()
    for part in _parts_over(reaches, len(picture)):
        # A pixel's tint depends on its surroundings, so without a margin the parts would show.
        padded = _grown(part, NUCLEUS_SURROUNDINGS_PX // 2, window)
        place = _window_of(padded, window)
        colours = layer.rendered(scores.coords, side_px, place, _in_rows_of(place, scores))
        tinted = tint(bare[padded], colours, scores.tissue.within(place), opacity)
        picture[part] = tinted[_relative(part, padded)]
    if scores.unscored.any():
        for top in range(0, len(picture), _BAND_PX):
            band = np.s_[top : min(top + _BAND_PX, len(picture)), 0 : picture.shape[1]]
            place = _window_of(band, window)
            picture[band] = hatched(picture[band], scores.unscored_within(place), place)
    return picture


def _parts_over(boxes: NDArray[np.int64], height: int) -> Iterator[Part]:
    """Rows and columns that cover the boxes and do not overlap."""
    boxes = boxes[np.argsort(boxes[:, 0])]
    for start in range(0, height, _BAND_PX):
        end = start + _BAND_PX
        in_band = boxes[(boxes[:, 1] < end) & (boxes[:, 3] > start)]
        if not len(in_band):
            continue
        gaps = in_band[1:, 0] - np.maximum.accumulate(in_band[:-1, 2])
        for group in np.split(in_band, np.flatnonzero(gaps > _LEAST_GAP_PX) + 1):
            left, top = group[:, :2].min(axis=0).tolist()
            right, bottom = group[:, 2:].max(axis=0).tolist()
            yield np.s_[max(top, start) : min(bottom, end), left:right]


def _grown(part: Part, margin_px: int, window: Window) -> Part:
    rows, columns = part
    width, height = window.size_px
    return np.s_[
        max(rows.start - margin_px, 0) : min(rows.stop + margin_px, height),
        max(columns.start - margin_px, 0) : min(columns.stop + margin_px, width),
    ]


def _relative(part: Part, outer: Part) -> Part:
    rows, columns = part
    top = outer[0].start
    left = outer[1].start
    return np.s_[rows.start - top : rows.stop - top, columns.start - left : columns.stop - left]


def _window_of(part: Part, whole: Window) -> Window:
    rows, columns = part
    x, y = whole.origin_px
    step = whole.downsample
    size_px = (columns.stop - columns.start, rows.stop - rows.start)
    return Window((x + columns.start * step, y + rows.start * step), step, size_px)


def _in_rows_of(window: Window, scores: PatchScores) -> NDArray[np.int64]:
    """The indices of the patches that are near enough to the window's rows to colour them."""
    _, top = window.origin_px
    _, height = window.size_px
    margin_px = 2 * scores.footprint_px + window.downsample
    tops = scores.coords[:, 1]
    bottom = top + height * window.downsample
    return np.flatnonzero((tops > top - margin_px) & (tops < bottom + margin_px))
