"""A slide's own glass, which may be tinted and unevenly lit. All colour is judged against it."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.tiling.planes import Mask, Plane, blurred, components, grain, opened

USUAL_GLASS = 245.0
DARKEST_GLASS, MOST_TINT = 150, 45
# In grey levels. Glass has no grain, and its light changes slowly: a pale section has an edge.
MOST_GRAIN, STEEPEST_PER_MM = 1.2, 100.0
LEAST_SHARE = 0.03
# How far another stretch of glass may differ from the largest, in grey levels.
SAME_GLASS = 6.0
FIELD_CELLS = 24


@dataclass(frozen=True)
class Glass:
    """`colour` is (3, height, width): the light that would come through if nothing were there."""

    colour: Plane
    is_bare: Mask

    @classmethod
    def of(cls, planes: Plane, mpp: float) -> "Glass":
        is_even = _is_even(planes, mpp)
        # Pure white is what fills unscanned areas, so any other glass is the better witness.
        is_white = is_even & (planes.min(axis=0) >= 253)
        is_bare = _surrounding(planes, is_even & ~is_white, is_white)
        witness = is_bare if is_bare.mean() > LEAST_SHARE else is_white
        if witness.mean() <= LEAST_SHARE:
            return cls(np.full((3, 1, 1), USUAL_GLASS, np.float32), is_white)
        return cls(_field(planes, witness), witness | is_white)


def _is_even(planes: Plane, mpp: float) -> Mask:
    darkest, lightest, green = planes.min(axis=0), planes.max(axis=0), planes[1]
    smooth = blurred(green, max(1.0, 20 / mpp))
    slope = cv2.magnitude(*(cv2.Sobel(smooth, -1, *axis, scale=1 / 8) for axis in ((1, 0), (0, 1))))
    is_light = (darkest > DARKEST_GLASS) & (lightest - darkest < MOST_TINT)
    is_level = slope < np.clip(STEEPEST_PER_MM * mpp / 1000, 0.5, 1.0)
    return opened(is_light & is_level & (grain(green) < MOST_GRAIN), 1)


def _surrounding(planes: Plane, is_even: Mask, is_white: Mask) -> Mask:
    """The largest even stretch that lies around things, and all others of its colour."""
    labels, sizes, boxes = components(is_even)
    if not len(sizes):
        return is_even
    height, width = is_even.shape
    reaches = (boxes[:, :2] == 0).any(axis=1) | (
        boxes[:, :2] + boxes[:, 2:] == (width, height)
    ).any(axis=1)
    # A scanned area inside a white fill reaches no edge, but it has the section as a hole.
    encloses = (sizes < 0.99 * boxes[:, 2:].prod(axis=1)) & (is_white.mean() > LEAST_SHARE)
    sums = [np.bincount(labels.ravel(), plane.ravel())[1:] for plane in planes]
    means = np.stack(sums, 1) / sizes[:, None]
    merit = sizes * (reaches | (encloses & (means.min(axis=1) > 195)))
    if not merit.any():
        return np.zeros_like(is_even)
    is_alike = np.abs(means - means[merit.argmax()]).max(axis=1) < SAME_GLASS
    return np.append(False, is_alike)[labels]


def _field(planes: Plane, witness: Mask) -> Plane:
    """The witnesses' colour, cell by cell. Under a section it is that of the nearest glass."""
    height, width = witness.shape
    cell = max(8, max(height, width) / FIELD_CELLS)
    size = (max(1, round(width / cell)), max(1, round(height / cell)))

    def coarse(plane: NDArray) -> Plane:
        small = cv2.resize(plane.astype(np.float32, copy=False), size, interpolation=cv2.INTER_AREA)
        return blurred(small, 0.6) + 1e-2 * blurred(small, 2) + 1e-4 * small.mean()

    weight = coarse(witness)
    return np.stack(
        [cv2.resize(coarse(plane * witness) / weight, (width, height)) for plane in planes]
    )
