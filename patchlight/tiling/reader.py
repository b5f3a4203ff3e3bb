"""What every slide reader offers: a header, and each level as a grid of RGB tiles."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

Pixels = NDArray[np.uint8]
Colour = tuple[int, int, int]
# NDP.view's origin: x and y of the glass's centre in level-0 pixels, and nm per pixel in x and y.
GlassCentre = tuple[float, float, float, float]
WHITE: Colour = (255, 255, 255)
BIO_FORMATS = (
    "to OME-TIFF with Bio-Formats: bfconvert -noflat -pyramid-resolutions 6 -pyramid-scale 2 IN "
    "OUT.ome.tif"
)
# A library's error seldom shows whether a file is truncated or of a kind that it does not know.
UNKNOWN_CAUSE = (
    f"If the scanner's own viewer fails on it too, copy it again. If not, convert it {BIO_FORMATS}."
)

# A level may be this much coarser than asked. Without the slack, a downsample of 4.0003 or a
# scale of 0.2527 would send the reader to a finer level and many times the pixels.
FINE_ENOUGH = 1.03


class UnsupportedError(Exception):
    """A file uses a feature that this reader does not support. It need not be damaged."""


class Box(NamedTuple):
    """A rectangle, in level-0 pixels unless stated otherwise."""

    x: int
    y: int
    width: int
    height: int

    @property
    def corner(self) -> tuple[int, int]:
        return self.x, self.y


class Canvas(NamedTuple):
    """The origins from which annotation programs count on a slide, in level-0 pixels.

    Attributes:
        qupath_corner: QuPath's origin.
        bounds: The scanned area, if it is known.
        glass: NDP.view's origin and unit. Only Hamamatsu's slides state them.
        qupath_views: If QuPath can show the slide in several ways, each part that it may show.
        size_px: The width and height of the whole canvas, if they are known.
    """

    qupath_corner: tuple[int, int] = (0, 0)
    bounds: Box | None = None
    glass: GlassCentre | None = None
    qupath_views: tuple[Box, ...] = ()
    size_px: tuple[int, int] | None = None


class Level(NamedTuple):
    """One resolution of a slide's pyramid."""

    width_px: int
    height_px: int
    downsample: float

    @property
    def size_px(self) -> tuple[int, int]:
        return self.width_px, self.height_px


class StatedScale(NamedTuple):
    """Microns per pixel as a header gives them, with the tag that they came from."""

    x: float
    y: float
    tag: str


@dataclass(frozen=True)
class Header:
    """The facts of a slide that need no pixels. It holds nothing that identifies a patient.

    Attributes:
        scales: Every scale that the file states, the most reliable first.
        qupath_corner: Where QuPath's coordinates start, if not at the corner of the bounds.
        glass: As in a `Canvas`, if the slide is Hamamatsu's.
        qupath_views: As in a `Canvas`.
        other_scan_mpp: The scale of another scan in the file, left out because its scale differs.
        notes: Sentences on what the reader chose or left out.
    """

    format: str
    levels: tuple[Level, ...]
    bounds: Box
    scales: tuple[StatedScale, ...]
    objective_power: float | None = None
    background: Colour = WHITE
    icc_profile: bytes | None = None
    qupath_corner: tuple[int, int] | None = None
    glass: GlassCentre | None = None
    qupath_views: tuple[Box, ...] = ()
    other_scan_mpp: float | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tiles:
    """One level, `reduction` times smaller than it is stored, as a grid of tiles.

    `read(column, row)` is thread-safe and gives (height, width, 3) pixels. Tiles at the right and
    bottom edges may reach past the level; what lies there is padding.
    """

    level: Level
    tile_width_px: int
    tile_height_px: int
    read: Callable[[int, int], Pixels]
    reduction: int = 1


class Reader(ABC):
    """An open slide file."""

    header: Header

    @abstractmethod
    def tiles(self, level: int, reduction: int) -> Tiles:
        """A level's reference pixels, reduced by as much of `reduction` as the codec does free."""

    def fast_tiles(self, level: int, reduction: int) -> Tiles | None:
        """A faster way to the same pixels, if any. The caller must compare it with `tiles`."""
        return None

    @abstractmethod
    def close(self) -> None:
        """Release the file."""


def flatten(image: Image.Image, background: Colour) -> Pixels:
    """Composite an image on the background. Dropping alpha would turn unscanned areas black."""
    if not image.has_transparency_data:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(rgba, mask=rgba)
    return np.asarray(canvas)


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
    """The coarsest level that is fine enough, and the most times that it can be halved."""
    limit = downsample * FINE_ENOUGH
    fine_enough = [index for index, level in enumerate(levels) if level.downsample <= limit]
    level = max(fine_enough, key=lambda index: levels[index].downsample, default=0)
    reduction = 1
    while levels[level].downsample * reduction * 2 <= limit:
        reduction *= 2
    return Sampling(level, reduction, levels[level].downsample * reduction)


def grid_points(xs: NDArray, ys: NDArray) -> NDArray:
    """Every pair of an x and a y, row by row, as (N, 2)."""
    return np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
