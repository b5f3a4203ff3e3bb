"""A slide's thumbnail, with the transform between its pixels and the slide's."""

import io
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from patchlight.tiling.reader import Box, Canvas, GlassCentre, Pixels

BLANK_SIDE_PX = 1500


@dataclass(frozen=True)
class Window:
    """A picture's place on a slide: its pixel (0, 0) starts at level-0 `origin_px`."""

    origin_px: tuple[float, float]
    downsample: float
    size_px: tuple[int, int]

    @classmethod
    def of(cls, overview: "Overview") -> "Window":
        height, width = overview.pixels.shape[:2]
        return cls(overview.origin_px, overview.downsample, (width, height))

    def touches(self, coords: NDArray, footprint_px: float) -> NDArray[np.bool_]:
        """Whether each level-0 square shows in this window."""
        corners = (coords - self.origin_px) / self.downsample
        # A square that is less than half a pixel inside is drawn by the neighbouring window.
        inside = (corners + footprint_px / self.downsample > 0.5) & (corners + 0.5 < self.size_px)
        return inside[:, 0] & inside[:, 1]

    def boxes(self, coords: ArrayLike, footprint_px: float) -> NDArray[np.int64]:
        """Level-0 squares as (left, top, right, bottom) pixels, clipped and at least 1 px wide."""
        size = np.array(self.size_px)
        corners = (np.asarray(coords).reshape(-1, 2) - self.origin_px) / self.downsample
        starts = np.floor(corners + 0.5).clip(0, size - 1)
        ends = np.floor(corners + footprint_px / self.downsample + 0.5).clip(starts + 1, size)
        return np.hstack([starts, ends]).astype(np.int64)


@dataclass(frozen=True)
class Overview:
    """A thumbnail whose pixel (x, y) starts at level-0 `origin_px` + (x, y) * `downsample`.

    The tissue mask, the patch grid and every overlay share this one transform.

    Attributes:
        unreadable: The pixels whose tiles are damaged, and which show only the background.
        own_corner: QuPath's origin, if it is not the corner of the bounds.
        glass: As in a `Canvas`.
        qupath_views: As in a `Canvas`.
    """

    pixels: Pixels
    origin_px: tuple[float, float]
    downsample: float
    slide_mpp: float | None
    bounds: Box
    unreadable: NDArray[np.bool_] | None = None
    own_corner: tuple[int, int] | None = None
    glass: GlassCentre | None = None
    qupath_views: tuple[Box, ...] = ()

    @property
    def canvas(self) -> Canvas:
        bounds = None if self.is_blank else self.bounds
        return Canvas(self.qupath_corner, bounds, self.glass, self.qupath_views)

    @property
    def qupath_corner(self) -> tuple[int, int]:
        """The level-0 point from which QuPath counts its coordinates."""
        return self.own_corner or self.bounds.corner

    @cached_property
    def is_blank(self) -> bool:
        """Whether the picture is grey, like the placeholder from `blank_overview`."""
        return np.array_equal(self.pixels[..., 0], self.pixels[..., 1])

    @property
    def mpp(self) -> float:
        """NaN if the slide's scale is not known, as with some other tools' features."""
        return (self.slide_mpp or math.nan) * self.downsample

    def area_mm2(self, mask: NDArray[np.bool_]) -> float:
        return round(int(mask.sum()) * self.mpp**2 / 1e6, 4)

    def boxes(self, coords: ArrayLike, footprint_px: float) -> NDArray[np.int64]:
        return Window.of(self).boxes(coords, footprint_px)

    @cached_property
    def jpeg(self) -> bytes:
        """The picture as a JPEG file."""
        file = io.BytesIO()
        Image.fromarray(self.pixels).save(file, "JPEG", quality=88)
        return file.getvalue()

    def pack(self) -> tuple[Pixels, dict]:
        """The picture as the bytes of a JPEG file, and the rest as JSON values."""
        placement: dict[str, object] = {
            "origin_px": list(self.origin_px),
            "downsample": self.downsample,
            "slide_mpp": self.slide_mpp,
            "bounds": list(self.bounds),
            "qupath_corner": list(self.qupath_corner),
        }
        if self.glass:
            placement["glass"] = list(self.glass)
        if self.qupath_views:
            placement["qupath_views"] = [list(view) for view in self.qupath_views]
        return np.frombuffer(self.jpeg, np.uint8), placement

    @classmethod
    def unpack(cls, jpeg: Pixels, placement: dict) -> "Overview":
        """The inverse of `pack`."""
        with Image.open(io.BytesIO(jpeg.tobytes()), formats=["JPEG"]) as image:
            pixels = np.asarray(image)
        x, y = placement["origin_px"]
        bounds = Box(*placement["bounds"])
        left, top = placement.get("qupath_corner", bounds.corner)
        overview = cls(
            pixels,
            origin_px=(x, y),
            downsample=placement["downsample"],
            slide_mpp=placement["slide_mpp"],
            bounds=bounds,
            own_corner=(left, top),
            glass=tuple(placement["glass"]) if "glass" in placement else None,
            qupath_views=tuple(Box(*view) for view in placement.get("qupath_views", ())),
        )
        # Encoding the pixels again would take time, and lose detail.
        vars(overview)["jpeg"] = jpeg.tobytes()
        return overview


def blank_overview(width_px: int, height_px: int, slide_mpp: float | None) -> Overview:
    """A grey placeholder for a slide whose file is not available."""
    downsample = max(width_px / BLANK_SIDE_PX, height_px / BLANK_SIDE_PX, 1)
    shape = (math.ceil(height_px / downsample), math.ceil(width_px / downsample), 3)
    bounds = Box(0, 0, width_px, height_px)
    return Overview(np.full(shape, 240, np.uint8), (0, 0), downsample, slide_mpp, bounds)
