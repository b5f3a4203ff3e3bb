"""Restaining patches, to a standard stain or to a random one.

Either is one matrix on optical densities, fitted or drawn once for a slide. That is why no stain
library is used: those fit every patch anew, and need torch where the CPU's encoder has none.
"""

from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

import cv2
import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

# The usual reference of Macenko's method: haematoxylin's and eosin's colour, and their strengths.
DYES = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
STRENGTHS = np.array([1.9705, 1.0308])
STANDARD_GLASS = (240, 240, 240)
FEWEST_PIXELS = 200
# In radians. Two dyes that are closer cannot be told apart, as in a section with almost no nuclei.
LEAST_ANGLE = 0.1
MOST_GAIN = 4.0
FEWEST_IN_A_SQUARE, FEWEST_SQUARES = 50, 8
# A square is odd if its extreme hues are so many median gaps from the usual, and at least this far.
ODD_GAPS, LEAST_HUE_GAP = 6, 0.03
NOTABLE_GREY_LEVELS = 8
# Of a random stain: the spread of each dye's colour, and of the logarithm of its strength.
COLOUR_SPREAD, STRENGTH_SPREAD = 0.06, 0.35


@dataclass(frozen=True)
class Restain:
    """Densities against `glass` are multiplied by `matrix`, and shown against `new_glass`."""

    matrix: NDArray
    glass: tuple[int, int, int]
    new_glass: tuple[int, int, int]

    def then(self, other: "Restain") -> "Restain":
        return Restain(self.matrix @ other.matrix, self.glass, other.new_glass)

    def on_cpu(self, patches: NDArray[np.uint8]) -> NDArray[np.uint8]:
        logs = cv2.LUT(patches.reshape(-1, *patches.shape[2:]), _LOGARITHMS)
        light = cv2.exp(cv2.transform(logs, self._affine()))
        return np.asarray(cv2.convertScaleAbs(light), np.uint8).reshape(patches.shape)

    def on_device(self, patches: "Tensor") -> "Tensor":
        import torch

        logs = patches.clamp(min=1).float().log()
        affine = torch.from_numpy(self._affine()).to(logs.device, non_blocking=True)
        # Products and a sum, since a matrix product would be done in half precision.
        mixed = sum(logs[..., k, None] * affine[:, k] for k in range(3)) + affine[:, 3]
        return mixed.exp().round().clamp(max=255).to(patches.dtype)

    def _affine(self) -> NDArray[np.float32]:
        """(3, 4): from the logarithms of a pixel's light to those of the restained pixel's."""
        shift = np.log(self.new_glass) - np.log(self.glass) @ self.matrix
        return np.column_stack([self.matrix.T, shift]).astype(np.float32)


_LOGARITHMS = np.log(np.arange(256).clip(min=1)).astype(np.float32)


def macenko(densities: NDArray, glass: tuple[int, int, int]) -> Restain | None:
    """To the standard stain, from a slide's stained pixels. None if they show no two dyes."""
    if len(densities) < FEWEST_PIXELS:
        return None
    plane = np.linalg.eigh(densities.T.astype(float) @ densities)[1][:, :0:-1]
    plane *= np.sign(plane[:, 0].sum())
    along, across = (densities @ plane).T
    angles = np.percentile(np.arctan2(across, along), (1, 99))
    if np.ptp(angles) < LEAST_ANGLE:
        return None
    dyes = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane.T
    unmixing = np.linalg.inv(_with_rest(dyes[np.argsort(-dyes[:, 0])]))
    strengths = np.percentile(densities @ unmixing[:, :2], 99, axis=0)
    gains = (STRENGTHS / strengths).clip(1 / MOST_GAIN, MOST_GAIN)
    return Restain(unmixing[:, :2] @ (DYES * gains[:, None]), glass, STANDARD_GLASS)


def steady_macenko(
    squares: list[NDArray], glass: tuple[int, int, int]
) -> tuple[Restain | None, bool]:
    """The fit to some squares' stained pixels, and whether squares of another colour are left out.

    The method takes the most extreme colours for the dyes, so one square of blood can lead it.
    Such squares are left out only if they do, so that any other slide has the plain fit.
    """
    plain = macenko(np.concatenate([np.empty((0, 3), np.float32), *squares]), glass)
    filled = [pixels for pixels in squares if len(pixels) >= FEWEST_IN_A_SQUARE]
    if plain is None or len(filled) < FEWEST_SQUARES:
        return plain, False
    hues = (pixels[:, ::2] / pixels.sum(axis=1, keepdims=True) for pixels in filled)
    ends = np.array([np.percentile(hue, (2, 98), axis=0).ravel() for hue in hues])
    gaps = np.abs(ends - np.median(ends, axis=0))
    is_usual = (gaps <= np.maximum(ODD_GAPS * np.median(gaps, axis=0), LEAST_HUE_GAP)).all(axis=1)
    usual = np.concatenate([np.empty((0, 3), np.float32), *compress(filled, is_usual)])
    if (steady := macenko(usual, glass)) is None:
        return plain, False
    first, second = (STANDARD_GLASS * np.exp(-usual @ fit.matrix) for fit in (plain, steady))
    is_led = bool(np.abs(first - second).mean() > NOTABLE_GREY_LEVELS)
    return steady if is_led else plain, is_led


def random_stain(rng: np.random.Generator, glass: tuple[int, int, int]) -> Restain:
    """As if another lab had stained the section: each dye has another colour and strength."""
    dyes = DYES + rng.normal(0, COLOUR_SPREAD, DYES.shape)
    gains = np.exp(rng.normal(0, STRENGTH_SPREAD, 2))
    return Restain(np.linalg.inv(_with_rest(DYES)) @ _with_rest(dyes, gains), glass, glass)


def _with_rest(dyes: NDArray, gains: NDArray | float = 1.0) -> NDArray:
    """Two dyes, and the colour at right angles to them, which takes up the rest."""
    rest = np.cross(*dyes)
    return np.vstack([dyes * np.reshape(gains, (-1, 1)), rest / np.linalg.norm(rest)])
