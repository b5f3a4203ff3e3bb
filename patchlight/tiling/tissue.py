"""Finding tissue and pen ink in a slide's overview, and applying a user's corrections.

Brightness cannot distinguish tissue from a coverslip edge, and a threshold fitted to each slide
loses pale tissue beside dark tissue. So tissue is what has the colour of H&E against the slide's
own glass or, in any other stain, what is both coloured and rough. Glass, dust and shadows are grey
or smooth.

Ink must not be confused with eosin, blood, pigment, nuclei or another stain. A pen can have any
colour, so colour only gives candidates. A candidate is ink if it is smoother than tissue. If a
stain has the same colour, it must also be shaped like a stroke. An uncertain case stays tissue.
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

# Finding ink.
THINNEST_STROKE_UM = 40.0
SHORTEST_STROKE_UM = 1000.0
STROKE_EDGE_UM = 600.0
# Area over squared half-width: 3.1 for a disc, 12 for a stroke three times as long as wide.
LEAST_ELONGATION = 10.0
# Thresholds of median roughness. Ink is under SMOOTH, and most tissue is over BORDERLINE.
EVEN = 0.015
SMOOTH = 0.04
BORDERLINE = 0.06
ROUGH = 0.085
PALEST_INK = 0.06

# Finding tissue.
WORKING_MPP = 10.0
# In optical density. Weak stain (fat, faded tissue) counts if it has grain and touches clear stain.
CLEAR_STAIN = 0.03
WEAK_STAIN = 0.007
LEAST_GRAIN = 0.004
PALE_DENSITY = 0.3
# Dark grey things, such as a coverslip's edge, take on a slight tint from the optics.
TINT_OF_GREY = 0.12
FAT_CELL_UM = 140.0
SMALLEST_FRAGMENT_MM2 = 0.005
LARGEST_HOLE_MM2 = 0.25

# The classes of --masks regions that add tissue, and the classes that remove it.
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


@dataclass(frozen=True)
class TissueMask:
    """Where tissue and ink are, pixel for pixel with the overview. They never overlap.

    Attributes:
        possible_ink: Tissue that may be ink.
        other_stain: The share of the stained tissue whose colour H&E does not have.
        glass: The usual colour of the slide's glass.
    """

    tissue: Mask
    ink: Mask
    possible_ink: Mask
    other_stain: float
    glass: Colour


def find_tissue(overview: Overview, keep_ink: bool = False) -> TissueMask:
    """Mask the stained tissue. With `keep_ink`, nothing is dropped for looking like a pen."""
    step = max(1, round(WORKING_MPP / overview.mpp))
    pixels = np.asarray(Image.fromarray(overview.pixels).reduce(step))
    light = Absorbance.of(pixels, overview.mpp * step)
    if keep_ink:
        nothing = np.zeros(pixels.shape[:2], bool)
        found_ink = Ink(nothing, nothing)
    else:
        found_ink = find_ink(light)
    stained = _stained(light, found_ink.certain)
    fragments = components(_fill_fat(stained, light) & ~found_ink.certain)
    found_tissue = fragments.select(fragments.sizes > _area_px(SMALLEST_FRAGMENT_MM2, light))

    def at_overview_size(mask: Mask) -> Mask:
        height, width = overview.pixels.shape[:2]
        return mask.repeat(step, 0).repeat(step, 1)[:height, :width]

    tissue = at_overview_size(found_tissue)
    ink = at_overview_size(found_ink.certain)
    if overview.unreadable is not None:
        # An unreadable area may be tissue. Its patches are read, so that damaged ones are counted.
        tissue = tissue | overview.unreadable
        ink = ink & ~overview.unreadable
    return TissueMask(
        tissue=tissue,
        ink=ink,
        possible_ink=at_overview_size(found_ink.possible) & tissue,
        other_stain=_other_stain_share(light, found_tissue),
        glass=light.glass,
    )


def is_dark_field(overview: Overview) -> bool:
    """Whether the slide is bright on black, as in fluorescence, and so shows no glass."""
    pixels = overview.pixels[::4, ::4]
    light_share = np.mean(pixels.min(axis=2) > 150)
    return bool(light_share < 0.005 and np.median(pixels.mean(axis=2)) < 40)


def _stained(light: Absorbance, ink: Mask) -> Mask:
    """Clearly stained pixels, and the weakly stained pixels that are connected to them."""
    grey = np.minimum(light.red, light.blue).clip(0)
    brown_pigment = np.minimum(light.green - light.red, light.blue - light.red) - 0.15
    stain = np.maximum(light.stain - TINT_OF_GREY * grey, brown_pigment)
    # Capped before smoothing, or dark tissue would bleed further onto the glass than pale tissue.
    stain = np.where(ink | light.is_glass, 0, stain.clip(max=2 * CLEAR_STAIN))
    smooth = blurred(stain, max(0.6, 8 / light.mpp))
    is_clear = (smooth > CLEAR_STAIN) | (_rough_in_any_colour(light) & ~grown(ink, 3))
    is_weak = (smooth > WEAK_STAIN) & (light.grain >= LEAST_GRAIN)
    labels = components(is_clear | is_weak).labels
    has_clear = np.bincount(labels[is_clear], minlength=labels.max() + 1) > 0
    return has_clear[labels]


def _rough_in_any_colour(light: Absorbance) -> Mask:
    """Tissue in another stain, or with a counterstain alone. Dust and edges are thin, or grey."""
    has_grain = light.grain > 2 * LEAST_GRAIN
    is_coloured = averaged(light.chroma, 5) > 0.01 + TINT_OF_GREY / 2 * averaged(light.density, 5)
    is_dense = closed((light.density > 0.05) & (light.roughness > SMOOTH) & has_grain, 2)
    radius = max(5, light.pixels(50))
    areas = components(opened(is_coloured & is_dense, radius))
    return areas.select(areas.sizes > 10 * radius**2)


def _other_stain_share(light: Absorbance, tissue: Mask) -> float:
    """The share of the dense tissue whose colour does not occur in H&E."""
    dense = tissue & (light.density > 0.1)
    # Haematoxylin absorbs as much red as green. Dense haematoxylin, as in crowded nuclei, hides
    # eosin, so only pale tissue of that colour shows that eosin is absent.
    lacks_eosin = (light.green < light.red) & (light.density < PALE_DENSITY)
    is_grey = light.stain < 0.08 * light.density
    is_other = light.is_warm | light.is_cold | is_grey | lacks_eosin
    return float(is_other[dense].mean()) if dense.any() else 0.0


def _fill_fat(stained: Mask, light: Absorbance) -> Mask:
    """Fat is clear inside thin stained walls: bridge the walls and fill what they enclose."""
    radius = light.pixels(FAT_CELL_UM / 2)
    # The margin keeps the glass between the tissue and the picture's edge from counting as a hole.
    margin = radius + 1 + int(np.sqrt(_area_px(LARGEST_HOLE_MM2, light)))
    gaps = components(~closed(np.pad(stained, margin), radius))
    filled = ~gaps.select(gaps.sizes > _area_px(LARGEST_HOLE_MM2, light))
    return filled[margin:-margin, margin:-margin]


def _area_px(mm2: float, light: Absorbance) -> int:
    return round(mm2 * 1e6 / light.mpp**2)


class Ink(NamedTuple):
    """The ink that is left out, and what may be ink but is kept as tissue."""

    certain: Mask
    possible: Mask


@dataclass(frozen=True)
class _Candidate:
    """One connected area that may be ink. `mask` lies at `place` in the overview."""

    place: tuple[slice, slice]
    mask: Mask
    light: Absorbance

    def interior(self, margin_px: int) -> Mask:
        return shrunk(np.pad(self.mask, 1), margin_px)[1:-1, 1:-1]

    def rim(self) -> "_Candidate":
        return replace(self, mask=self.mask & ~self.interior(1))

    def roughness(self) -> float:
        """The median roughness of the interior, since any edge is rough. NaN if there is none."""
        return _median(self.light.roughness[self.place][self.interior(2)])

    def is_stroke(self) -> bool:
        """Whether it is long and thin."""
        if math.hypot(*self.mask.shape) < self.light.pixels(SHORTEST_STROKE_UM):
            return False
        padded = np.pad(self.mask, 1).view(np.uint8)
        half_width = cv2.distanceTransform(padded, cv2.DIST_L2, 5).max()
        return bool(self.mask.sum() > LEAST_ELONGATION * half_width**2)

    def share_in(self, other: Mask) -> float:
        """The share of its pixels that lie in a mask of the whole overview."""
        return float(other[self.place][self.mask].mean())

    def add_to(self, other: Mask) -> None:
        other[self.place] |= self.mask


def find_ink(light: Absorbance) -> Ink:
    red = _red_ink(light)
    ink = _green_or_blue_ink(light) | _black_ink(light) | red.certain
    ink = grown(ink | _smooth_strokes(light, ink), light.pixels(20))
    return Ink(ink, red.possible & ~ink)


def _green_or_blue_ink(light: Absorbance) -> Mask:
    """On H&E, green and blue are ink. Much rough blue, as in a trichrome, is a stain instead."""
    cold = _solid(light.is_cold, light)
    is_widespread = cold.sum() > 0.05 * np.sum(light.density > 0.15)
    has_blue_stain = is_widespread and _median(light.roughness[shrunk(cold, 2)]) > BORDERLINE
    ink = np.zeros_like(cold)
    for candidate in _candidates(cold, light):
        roughness = candidate.roughness()
        if has_blue_stain:
            is_ink = roughness < SMOOTH
        else:
            # A candidate that is too thin to measure has a roughness of NaN, and is ink.
            is_tissue = roughness > ROUGH and not candidate.is_stroke()
            is_ink = not is_tissue
        if is_ink:
            candidate.add_to(ink)
    return ink


def _black_ink(light: Absorbance) -> Mask:
    """Black ink is dark, and greyer than the slide's own tissue.

    Dense nuclei are as dark, but they lower the share of blue light absorbed, and ink raises it.
    """
    green = np.maximum(light.green, 0.1)
    red_share = light.red / green
    blue_share = light.blue / green
    dark = (light.red > 0.6) & (blue_share < 1.2)
    ink = _solid(dark & (red_share > 0.85) & (blue_share > 0.85), light)
    stained = light.stain > 0.1
    if not stained.any():
        return ink
    # Ink that lies on tissue is tinted by it, and so is compared with the tissue's usual colour.
    dark &= light.red > 1.7 * _median(light.red[stained])
    more_red = np.subtract(red_share, _median(red_share[stained]), out=red_share)
    more_blue = np.subtract(blue_share, _median(blue_share[stained]), out=blue_share)
    cores = _solid(dark & (more_red > 0.15) & (more_blue > 0.07), light)
    edges = dark & (more_red > 0.08) & (more_blue > 0.02)
    for candidate in _candidates(_spread(cores, edges, light), light):
        if candidate.is_stroke() and candidate.roughness() < BORDERLINE:
            candidate.add_to(ink)
    return ink


def _red_ink(light: Absorbance) -> Ink:
    """Red pen strokes. Blood and eosin have the same colour, but are rougher."""
    reddish = (light.green > 0.3) & (light.red < 0.33 * light.green)
    reddish &= light.blue > 0.55 * light.green
    pure = reddish & (light.green > 0.7) & (light.red < 0.2 * light.green)
    cores = _solid(pure & (light.roughness < SMOOTH), light)
    ink = Ink(certain=np.zeros_like(cores), possible=np.zeros_like(cores))
    for candidate in _candidates(_spread(cores, reddish, light), light):
        if not candidate.is_stroke():
            continue
        roughness = candidate.roughness()
        if roughness < SMOOTH:
            candidate.add_to(ink.certain)
        elif roughness < BORDERLINE:
            candidate.add_to(ink.possible)
    return ink


def _smooth_strokes(light: Absorbance, known_ink: Mask) -> Mask:
    """Pens of any other colour, where they lie on glass or hide what is under them."""
    is_visible = (light.density > PALEST_INK) & ~light.is_glass
    # A pale stroke has few grey levels, so noise alone makes it rough.
    most_roughness = np.maximum(0.03, 0.004 / np.maximum(light.density, 0.05))
    is_smooth = averaged(light.roughness) < most_roughness
    is_coloured = light.chroma > 0.15 * light.density
    cores = _solid(is_visible & is_smooth & is_coloured & ~known_ink, light)
    ink = np.zeros_like(cores)
    if not cores.any():
        return ink
    tissue_roughness = _median(light.roughness[shrunk(is_visible & ~cores & ~known_ink, 4)])
    beside_glass = grown(light.density < PALEST_INK / 2, 6)
    is_not_h_and_e = light.is_cold | light.is_warm
    for candidate in _candidates(closed(cores, 2), light):
        roughness = candidate.roughness()
        has_other_colour = candidate.share_in(is_not_h_and_e) > 0.5
        area_um2 = candidate.mask.sum() * light.mpp**2
        if has_other_colour and roughness < 2 * EVEN and area_um2 > 1e5:
            candidate.add_to(ink)
        # A smooth pink stroke may be a blurred biopsy core, unless the tissue is much rougher.
        elif roughness < tissue_roughness / 2.5:
            stands_out = roughness < EVEN or candidate.rim().share_in(beside_glass) > 0.6
            if stands_out and candidate.is_stroke():
                candidate.add_to(ink)
    return ink | (grown(ink, 4) & is_visible)


def _candidates(mask: Mask, light: Absorbance) -> Iterator[_Candidate]:
    labels, _, boxes = components(mask)
    for number, (x, y, width, height) in enumerate(boxes.tolist(), 1):
        place = np.s_[y : y + height, x : x + width]
        yield _Candidate(place, labels[place] == number, light)


def _solid(mask: Mask, light: Absorbance) -> Mask:
    """Remove the parts of a mask that are thinner than any pen stroke."""
    return opened(mask, light.pixels(THINNEST_STROKE_UM / 2))


def _spread(cores: Mask, allowed: Mask, light: Absorbance) -> Mask:
    """Grow the cores of strokes into their paler edges, within `allowed`."""
    if not cores.any():
        return cores
    distance = cv2.distanceTransform((~cores).view(np.uint8), cv2.DIST_L2, 3)
    is_near = distance <= light.pixels(STROKE_EDGE_UM)
    labels = components((allowed & is_near) | cores).labels
    return np.isin(labels, np.unique(labels[cores]))


def _median(values: np.ndarray) -> float:
    """The median of an evenly spaced sample of the values. NaN if there are none."""
    if not len(values):
        return math.nan
    step = max(1, len(values) // 20_000)
    return float(np.median(values[::step]))


def read_corrections(path: Path, canvas: Canvas) -> Annotations:
    """Read a --masks file. Each of its regions must either add tissue or remove it."""
    if is_mask(path):
        raise InputError(
            f"{path} is a picture, and --masks takes outlines in GeoJSON or XML. Label masks go "
            "with --annotations, or with --roi to choose what is tiled."
        )
    known = {*_ADDING, *_REMOVING}
    corrections = read_annotations(path, canvas).as_classes(lambda name: _class_name(name) in known)
    unknown = {_class_name(region.name) for region in corrections.regions} - known
    if unknown:
        raise InputError(
            f"{path} has regions of {listing(sorted(unknown))}. For --masks, call each 'tissue' to "
            "add it, or 'ignore' to remove it."
        )
    return corrections


def _class_name(name: str | None) -> str:
    """A class name for comparison. QuPath ends the names of its ignored classes with a star."""
    return same_text(name or "").rstrip("*")


def corrected(mask: TissueMask, overview: Overview, corrections: Annotations) -> TissueMask:
    """Apply a user's corrections. Where regions both add and remove tissue, it is removed."""
    added = _rasterise(corrections, _ADDING, overview)
    removed = _rasterise(corrections, _REMOVING, overview)
    possible_ink = mask.possible_ink & ~(added | removed)
    tissue = (mask.tissue | added) & ~removed
    return replace(mask, tissue=tissue, ink=mask.ink & ~tissue, possible_ink=possible_ink)


def _rasterise(corrections: Annotations, classes: tuple[str, ...], overview: Overview) -> Mask:
    """The overview's pixels whose centres lie in a region of one of the classes."""
    shapes = [region.shape for region in corrections.regions if _class_name(region.name) in classes]
    area = shapely.union_all(shapes)
    shapely.prepare(area)
    height, width = overview.pixels.shape[:2]
    rows, columns = np.ogrid[:height, :width]
    left, top = overview.origin_px
    x = left + (columns + 0.5) * overview.downsample
    y = top + (rows + 0.5) * overview.downsample
    return shapely.contains_xy(area, x, y)
