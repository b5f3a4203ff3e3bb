"""Finding tissue in a slide's overview.

Brightness cannot tell tissue from a coverslip edge, and a threshold fitted to each slide loses pale
tissue beside dark. So tissue is what has the colour of H&E against the slide's own glass or, in any
other stain, what is both coloured and rough. Glass, dust and shadows are grey or smooth.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from PIL import Image

from patchlight.errors import InputError
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import Annotations, read_annotations
from patchlight.tiling.glass import (
    Absorbance,
    Mask,
    averaged,
    blurred,
    closed,
    components,
    grown,
    opened,
    shrunk,
)
from patchlight.tiling.label_masks import is_mask
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import Canvas, Colour

# Finding marker pen, without taking eosin, blood, pigment, nuclei or another stain for it.
# A pen can have any colour, so colour only proposes. Ink is smoother than tissue and, where its
# colour is also a stain's, it must be drawn as a stroke. What is in doubt stays tissue.

THINNEST_STROKE_UM = 40.0
SHORTEST_STROKE_UM = 1000.0
STROKE_EDGE_UM = 600.0
# Area over squared half-width: 3.1 for a disc, 12 for a stroke three times as long as wide.
LEAST_ELONGATION = 10.0
# Median roughness, under which a thing is even, smooth, or still too smooth for most tissue.
EVEN, SMOOTH, DOUBTFUL, ROUGH = 0.015, 0.04, 0.06, 0.085
PALEST_INK = 0.06


class Ink(NamedTuple):
    """Pen that is left out, and what may be pen but is kept."""

    certain: Mask
    doubtful: Mask


@dataclass(frozen=True)
class _Blot:
    """One connected candidate. `mask` lies at `place` in the overview."""

    place: tuple[slice, slice]
    mask: Mask
    light: Absorbance

    def roughness(self) -> float:
        """Of its inside, since any edge is rough. NaN if it is too thin to have one."""
        inside = shrunk(np.pad(self.mask, 1), 2)[1:-1, 1:-1]
        return _median(self.light.roughness[self.place][inside])

    def is_stroke(self) -> bool:
        if math.hypot(*self.mask.shape) < self.light.pixels(SHORTEST_STROKE_UM):
            return False
        half_width = cv2.distanceTransform(
            np.pad(self.mask, 1).view(np.uint8), cv2.DIST_L2, 5
        ).max()
        return bool(self.mask.sum() > LEAST_ELONGATION * half_width**2)

    def share(self, of: Mask) -> float:
        return float(of[self.place][self.mask].mean())


def find_ink(light: Absorbance) -> Ink:
    red, doubtful = _red(light)
    ink = _green_or_blue(light) | _black(light) | red
    ink = grown(ink | _smooth_strokes(light, ink), light.pixels(20))
    return Ink(ink, doubtful & ~ink)


def _green_or_blue(light: Absorbance) -> Mask:
    """On H&E these are ink. Where much of the blue is rough, as in a trichrome, it is a stain."""
    cold = _solid(light.is_cold, light)
    is_much = cold.sum() > 0.05 * np.sum(light.density > 0.15)
    is_stain = is_much and _median(light.roughness[shrunk(cold, 2)]) > DOUBTFUL
    ink = np.zeros_like(cold)
    for blot in _blots(cold, light):
        is_tissue = blot.roughness() > ROUGH and not blot.is_stroke()
        if blot.roughness() < SMOOTH if is_stain else not is_tissue:
            ink[blot.place] |= blot.mask
    return ink


def _black(light: Absorbance) -> Mask:
    """Dark, and greyer than the slide's own tissue.

    Dense nuclei are as dark, but they lower the share of blue light absorbed, and ink raises it.
    """
    red_share, blue_share = (
        channel / np.maximum(light.green, 0.1) for channel in (light.red, light.blue)
    )
    dark = (light.red > 0.6) & (blue_share < 1.2)
    ink = _solid(dark & (red_share > 0.85) & (blue_share > 0.85), light)
    stained = light.stain > 0.1
    if not stained.any():
        return ink
    dark &= light.red > 1.7 * _median(light.red[stained])
    more_red, more_blue = (np.subtract(s, _median(s[stained]), s) for s in (red_share, blue_share))
    core = _solid(dark & (more_red > 0.15) & (more_blue > 0.07), light)
    for blot in _blots(_spread(core, dark & (more_red > 0.08) & (more_blue > 0.02), light), light):
        if blot.is_stroke() and blot.roughness() < DOUBTFUL:
            ink[blot.place] |= blot.mask
    return ink


def _red(light: Absorbance) -> tuple[Mask, Mask]:
    """Red pen, and strokes that may be. Blood and eosin have its very colour, but are rougher."""
    reddish = (light.green > 0.3) & (light.red < 0.33 * light.green)
    reddish &= light.blue > 0.55 * light.green
    pure = reddish & (light.green > 0.7) & (light.red < 0.2 * light.green)
    core = _solid(pure & (light.roughness < SMOOTH), light)
    ink, doubtful = np.zeros_like(core), np.zeros_like(core)
    for blot in _blots(_spread(core, reddish, light), light):
        if blot.is_stroke() and (roughness := blot.roughness()) < DOUBTFUL:
            (ink if roughness < SMOOTH else doubtful)[blot.place] |= blot.mask
    return ink, doubtful


def _smooth_strokes(light: Absorbance, known: Mask) -> Mask:
    """Pens of any other colour, where they lie on glass or hide what is under them."""
    shows = (light.density > PALEST_INK) & ~light.is_glass
    # A pale stroke is rough by the noise of its few grey levels alone.
    is_smooth = averaged(light.roughness) < np.maximum(
        0.03, 0.004 / np.maximum(light.density, 0.05)
    )
    cores = _solid(shows & is_smooth & (light.chroma > 0.15 * light.density) & ~known, light)
    ink = np.zeros_like(cores)
    if not cores.any():
        return ink
    tissue = _median(light.roughness[shrunk(shows & ~cores & ~known, 4)])
    beside_glass = grown(light.density < PALEST_INK / 2, 6)
    for blot in _blots(closed(cores, 2), light):
        roughness, is_foreign = blot.roughness(), blot.share(light.is_cold | light.is_warm) > 0.5
        rim = _Blot(blot.place, blot.mask & ~shrunk(np.pad(blot.mask, 1), 1)[1:-1, 1:-1], light)
        # With no rough tissue to set it against, a smooth pink stroke may be a blurred core.
        stands_out = roughness < tissue / 2.5 and (
            roughness < EVEN or rim.share(beside_glass) > 0.6
        )
        if (is_foreign and roughness < 2 * EVEN and blot.mask.sum() * light.mpp**2 > 1e5) or (
            stands_out and blot.is_stroke()
        ):
            ink[blot.place] |= blot.mask
    return ink | (grown(ink, 4) & shows)


def _blots(mask: Mask, light: Absorbance) -> Iterator[_Blot]:
    labels, _, boxes = components(mask)
    for number, (x, y, width, height) in enumerate(boxes.tolist(), 1):
        place = np.s_[y : y + height, x : x + width]
        yield _Blot(place, labels[place] == number, light)


def _solid(mask: Mask, light: Absorbance) -> Mask:
    return opened(mask, light.pixels(THINNEST_STROKE_UM / 2))


def _spread(core: Mask, allowed: Mask, light: Absorbance) -> Mask:
    """Grow a stroke's core into its paler edges."""
    if not core.any():
        return core
    near = cv2.distanceTransform((~core).view(np.uint8), cv2.DIST_L2, 3) <= light.pixels(
        STROKE_EDGE_UM
    )
    labels = components((allowed & near) | core)[0]
    return np.isin(labels, np.unique(labels[core]))


def _median(values: np.ndarray) -> float:
    return float(np.median(values[:: max(1, len(values) // 20_000)])) if len(values) else math.nan


WORKING_MPP = 10.0
# In optical density. Faint stain (fat, faded tissue) counts where it has grain and touches clear.
CLEAR_STAIN = 0.03
FAINT_STAIN = 0.007
LEAST_GRAIN = 0.004
PALE_DENSITY = 0.3
# Dark grey things, such as a coverslip's edge, take on a slight tint from the optics.
TINT_OF_GREY = 0.12
FAT_CELL_UM = 140.0
SMALLEST_FRAGMENT_MM2 = 0.005
LARGEST_HOLE_MM2 = 0.25


@dataclass(frozen=True)
class TissueMask:
    """Where tissue and ink are, pixel for pixel with the overview. They never overlap.

    Attributes:
        doubtful: Tissue that may be ink.
        other_stain: The share of the stained tissue whose colour H&E does not have.
        glass: The usual colour of the slide's glass.
    """

    tissue: Mask
    ink: Mask
    doubtful: Mask
    other_stain: float
    glass: Colour


def find_tissue(overview: Overview, keep_ink: bool = False) -> TissueMask:
    """Mask the stained tissue. With `keep_ink`, nothing is dropped for looking like a pen."""
    step = max(1, round(WORKING_MPP / overview.mpp))
    pixels = np.asarray(Image.fromarray(overview.pixels).reduce(step))
    light, nothing = Absorbance.of(pixels, overview.mpp * step), np.zeros(pixels.shape[:2], bool)
    ink, doubtful = Ink(nothing, nothing) if keep_ink else find_ink(light)
    tissue = _fill_fat(_stained(light, ink), light) & ~ink
    labels, sizes, _ = components(tissue)
    tissue = np.append(False, sizes > _area(SMALLEST_FRAGMENT_MM2, light))[labels]
    other_stain = _other_stain(light, tissue)
    height, width = overview.pixels.shape[:2]
    tissue, ink, doubtful = (
        mask.repeat(step, 0).repeat(step, 1)[:height, :width] for mask in (tissue, ink, doubtful)
    )
    if overview.unreadable is not None:
        # It may be tissue. Its patches are tried, so that the damaged ones are counted.
        tissue, ink = tissue | overview.unreadable, ink & ~overview.unreadable
    return TissueMask(tissue, ink, doubtful & tissue, other_stain, light.glass)


def is_dark_field(overview: Overview) -> bool:
    """Whether the slide glows on black, as in fluorescence, and so has no glass to be seen."""
    pixels = overview.pixels[::4, ::4]
    return bool(np.mean(pixels.min(axis=2) > 150) < 0.005 and np.median(pixels.mean(axis=2)) < 40)


def _stained(light: Absorbance, ink: Mask) -> Mask:
    grey = np.minimum(light.red, light.blue).clip(0)
    brown_pigment = np.minimum(light.green - light.red, light.blue - light.red) - 0.15
    stain = np.maximum(light.stain - TINT_OF_GREY * grey, brown_pigment)
    # Capped before smoothing, or dark tissue would bleed further onto the glass than pale tissue.
    stain = np.where(ink | light.is_glass, 0, stain.clip(max=2 * CLEAR_STAIN))
    smooth = blurred(stain, max(0.6, 8 / light.mpp))
    is_clear = (smooth > CLEAR_STAIN) | (_rough_in_any_colour(light) & ~grown(ink, 3))
    labels = components(is_clear | ((smooth > FAINT_STAIN) & (light.grain >= LEAST_GRAIN)))[0]
    has_clear = np.bincount(labels[is_clear], minlength=labels.max() + 1) > 0
    return has_clear[labels]


def _rough_in_any_colour(light: Absorbance) -> Mask:
    """Tissue in another stain, or with a counterstain alone. Dust and edges are thin, or grey."""
    has_grain = light.grain > 2 * LEAST_GRAIN
    is_coloured = averaged(light.chroma, 5) > 0.01 + TINT_OF_GREY / 2 * averaged(light.density, 5)
    is_dense = closed((light.density > 0.05) & (light.roughness > SMOOTH) & has_grain, 2)
    radius = max(5, light.pixels(50))
    labels, sizes, _ = components(opened(is_coloured & is_dense, radius))
    return np.append(False, sizes > 10 * radius**2)[labels]


def _other_stain(light: Absorbance, tissue: Mask) -> float:
    dense = tissue & (light.density > 0.1)
    # Haematoxylin absorbs as much red as green. Where it is dense, as in crowded nuclei, it hides
    # the eosin. Only where it is pale does that colour show that there is none.
    lacks_eosin = (light.green < light.red) & (light.density < PALE_DENSITY)
    is_grey = light.stain < 0.08 * light.density
    is_other = light.is_warm | light.is_cold | is_grey | lacks_eosin
    return float(is_other[dense].mean()) if dense.any() else 0.0


def _fill_fat(stained: Mask, light: Absorbance) -> Mask:
    """Fat is clear inside thin stained walls: bridge the walls and fill what they enclose."""
    radius = light.pixels(FAT_CELL_UM / 2)
    # The margin keeps the glass between the tissue and the picture's edge from counting as a hole.
    margin = radius + 1 + int(np.sqrt(_area(LARGEST_HOLE_MM2, light)))
    labels, sizes, _ = components(~closed(np.pad(stained, margin), radius))
    filled = np.append(True, sizes <= _area(LARGEST_HOLE_MM2, light))[labels]
    return filled[margin:-margin, margin:-margin]


def _area(mm2: float, light: Absorbance) -> int:
    return round(mm2 * 1e6 / light.mpp**2)


_ADDING = ("", "tissue", "region")
_REMOVING = (
    "ignore",
    "remove",
    "ink",
    "pen",
    "glass",
    "background",
    "artefact",
    "artifact",
    "blur",
)


def read_corrections(path: Path, canvas: Canvas) -> Annotations:
    if is_mask(path):
        raise InputError(
            f"{path} is a picture, and --masks takes outlines in GeoJSON or XML. Label masks go "
            "with --annotations, or with --roi to choose what is tiled."
        )
    drawn = read_annotations(path, canvas).as_classes(
        lambda name: _kind(name) in _ADDING + _REMOVING
    )
    if unknown := sorted({_kind(region.name) for region in drawn.regions} - {*_ADDING, *_REMOVING}):
        raise InputError(
            f"{path} has regions of {listing(unknown)}. For --masks, call each 'tissue' to add it, "
            "or 'ignore' to remove it."
        )
    return drawn


def _kind(name: str | None) -> str:
    """QuPath ends the names of its classes for such things with a star."""
    return same_text(name or "").rstrip("*")


def corrected(mask: TissueMask, overview: Overview, corrections: Annotations) -> TissueMask:
    """Where the two kinds of region overlap, the tissue is removed."""
    groups = (
        [r.shape for r in corrections.regions if _kind(r.name) in kinds]
        for kinds in (_ADDING, _REMOVING)
    )
    added, removed = (_covered(shapely.union_all(shapes), overview) for shapes in groups)
    doubtful = mask.doubtful & ~(added | removed)
    tissue = (mask.tissue | added) & ~removed
    return replace(mask, tissue=tissue, ink=mask.ink & ~tissue, doubtful=doubtful)


def _covered(shape: shapely.Geometry, overview: Overview) -> Mask:
    rows, columns = np.ogrid[: overview.pixels.shape[0], : overview.pixels.shape[1]]
    x, y = (
        at + (steps + 0.5) * overview.downsample
        for at, steps in zip(overview.origin_px, (columns, rows), strict=True)
    )
    shapely.prepare(shape)
    return shapely.contains_xy(shape, x, y)
