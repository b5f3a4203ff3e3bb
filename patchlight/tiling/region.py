"""Any box of a slide as one picture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import cv2
import numpy as np

from patchlight.errors import InputError
from patchlight.tiling.reader import Header, Pixels
from patchlight.tiling.sampling import Sampling, choose_sampling
from patchlight.tiling.squares import SquareReader, Squares

MOST_MEGAPIXELS = 250
SQUARE_PX = 512


@dataclass(frozen=True)
class Region:
    """A `box` of x, y, width and height in the sampling's pixels, delivered at `size_px`."""

    sampling: Sampling
    box: tuple[int, int, int, int]
    size_px: tuple[int, int]

    @classmethod
    def of(
        cls, header: Header, box: Sequence[float], slide_mpp: float, mpp: float | None
    ) -> "Region":
        """For a box of level-0 pixels. One that is empty, off the slide or too large is refused."""
        (x, y, width, height), (across, down) = box, header.levels[0][:2]
        step = 1.0 if mpp is None else mpp / slide_mpp
        if not all(0 < value < math.inf for value in (width, height, step)):
            raise InputError("A region's width, height and mpp must be above 0.")
        if not (-width < x < across and -height < y < down):
            raise InputError(
                f"The region at {x}, {y} lies outside the slide, which is {across:,} by {down:,} "
                "pixels. Give its top-left corner in level-0 pixels."
            )
        if (megapixels := float(width) * float(height) / step**2 / 1e6) > MOST_MEGAPIXELS:
            raise InputError(
                f"The region would have {megapixels:,.0f} megapixels; the limit is "
                f"{MOST_MEGAPIXELS}. Give a larger mpp, or read it in parts."
            )
        sampling = choose_sampling(header.levels, step)
        left, top, right, bottom = sampling.from_level0([x, y, x + width, y + height]).tolist()
        size_px = max(1, round(width / step)), max(1, round(height / step))
        return cls(sampling, (left, top, max(1, right - left), max(1, bottom - top)), size_px)

    def read(self, reader: SquareReader) -> Pixels:
        left, top, width, height = self.box
        side = min(SQUARE_PX, width, height)
        # The last squares step back, so that no tile outside the box is decoded.
        xs, ys = (np.minimum(np.arange(0, size, side), size - side) for size in (width, height))
        corners = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
        batches = reader.read(
            Squares(self.sampling, np.add(corners, (left, top)), side, side), None
        )
        pixels = np.empty((height, width, 3), np.uint8)
        for (x, y), square in zip(corners, chain.from_iterable(batches), strict=True):
            pixels[y : y + side, x : x + side] = square
        method = cv2.INTER_AREA if self.size_px[0] < width else cv2.INTER_CUBIC
        return np.asarray(cv2.resize(pixels, self.size_px, interpolation=method), np.uint8)
