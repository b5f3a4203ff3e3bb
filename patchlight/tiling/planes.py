"""Filters on one plane or mask of an overview. OpenCV's are many times as fast as SciPy's."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]
Plane = NDArray[np.float32]


def blurred(plane: Any, sigma: float) -> Any:
    return cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)


def averaged(plane: Any, side: int = 3) -> Any:
    return cv2.blur(plane, (side, side), borderType=cv2.BORDER_REFLECT)


def grain(plane: Plane) -> Plane:
    """Fine texture, which tissue has and glass, glue and pen strokes lack."""
    return averaged(np.abs(plane - averaged(plane)))


def opened(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_OPEN, radius)


def closed(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_CLOSE, radius)


def grown(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_DILATE, radius)


def shrunk(mask: Mask, radius: int) -> Mask:
    return _morphed(mask, cv2.MORPH_ERODE, radius)


def components(mask: Mask) -> tuple[NDArray, NDArray, NDArray]:
    """Each pixel's component, counted from 1; their sizes; and their x, y, width and height."""
    _, labels, facts, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return labels, facts[1:, 4], facts[1:, :4]


def _morphed(mask: Mask, operation: int, radius: int) -> Mask:
    disc = np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc.view(np.uint8)) > 0
