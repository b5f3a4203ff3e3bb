"""Patches that look like H&E to a network, for calibrating and checking int8 encoders.

They come out the same on every machine. They use numpy's frozen generator and only basic
arithmetic, which IEEE 754 fixes to the last bit. Any change here, even to the order of the random
draws, changes int8 features, so that stored ones would no longer match.
"""

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from patchlight.encoding.encoder import Patches

# The share of red, green and blue light that each dye absorbs where it is densest.
HAEMATOXYLIN = np.array([0.72, 0.86, 0.52])
EOSIN = np.array([0.2, 0.68, 0.4])
NUCLEUS_PX = (4, 14)


def drawn_tissue(count: int, size_px: int, seed: int) -> Patches:
    """Patches that range from pale fat to crowded nuclei, in the stains of many labs."""
    rng = RandomState(seed)
    return np.stack([_patch(rng, size_px) for _ in range(count)])


def _patch(rng: RandomState, size_px: int) -> NDArray[np.uint8]:
    def noise(width_px: int, height_px: int | None = None) -> NDArray:
        return _noise(rng, size_px, width_px, width_px if height_px is None else height_px)

    gaps = noise(rng.randint(12, 60)) + 0.25 * noise(5)
    tissue = _soft_threshold(gaps, rng.randint(10, 70) / 100, 12)
    fibres = noise(rng.randint(2, 24), rng.randint(2, 24)) * 0.7 + noise(2) * 0.3
    blobs = noise(rng.randint(*NUCLEUS_PX), rng.randint(*NUCLEUS_PX)) + 0.3 * noise(48)
    nuclei = _soft_threshold(blobs, rng.randint(65, 105) / 100, 14) * (0.55 + 0.45 * noise(2))
    light = np.full((size_px, size_px, 3), float(rng.randint(228, 252)))
    thickness = rng.randint(1, 4)
    haematoxylin = 0.85 * nuclei + 0.15 * noise(6)
    for dye, amount in ((HAEMATOXYLIN, haematoxylin), (EOSIN, fibres)):
        colour = dye * rng.randint(80, 116, 3) / 100 * (rng.randint(60, 121) / 100)
        transmitted = (1 - (tissue * amount)[..., None] * colour).clip(0)
        for _ in range(thickness):
            light *= transmitted
    sensor_noise = rng.randint(-3, 4, light.shape)
    return (light + sensor_noise).clip(0, 255).astype(np.uint8)


def _soft_threshold(values: NDArray, at: float, steepness: float) -> NDArray:
    return ((values - at) * steepness + 0.5).clip(0, 1)


def _noise(rng: RandomState, size_px: int, width_px: int, height_px: int) -> NDArray:
    """Values from 0 to 1 that change smoothly over about this width and height."""
    values = rng.randint(0, 256, (size_px // height_px + 2, size_px // width_px + 2)) / 255
    # Interpolate the rows and transpose, once for each axis.
    for grain_px in (height_px, width_px):
        cell, offset = np.divmod(np.arange(size_px), grain_px)
        share = offset[:, None] / grain_px
        values = (values[cell] * (1 - share) + values[cell + 1] * share).T
    return values
