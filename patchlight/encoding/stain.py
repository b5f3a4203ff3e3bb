"""Stain normalisation and stain augmentation of patches.

Both are one matrix on optical densities, which is fitted or drawn once for a slide. Stain libraries
are not used because they fit every patch anew, and need torch, which the CPU encoder avoids.
"""

from dataclasses import dataclass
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
# In radians. Two dyes that are closer cannot be separated, as in a section with almost no nuclei.
LEAST_ANGLE = 0.1
MOST_GAIN = 4.0

# Outlying squares are looked for only if there are enough squares with enough stained pixels.
FEWEST_IN_A_SQUARE = 50
FEWEST_SQUARES = 8
# A square is an outlier if its extreme hues are further from the median than both of these: a
# number of median absolute deviations, and a least distance.
OUTLIER_DEVIATIONS = 6
LEAST_HUE_GAP = 0.03
# Outliers are left out if that changes the normalised pixels by more than this, on average.
NOTABLE_GREY_LEVELS = 8

# For a random stain, the standard deviations of each dye's colour and of its log strength.
COLOUR_SPREAD = 0.06
STRENGTH_SPREAD = 0.35

_LOGARITHMS = np.log(np.arange(256).clip(min=1)).astype(np.float32)


@dataclass(frozen=True)
class Restain:
    """A change of stain.

    A pixel's optical density is measured against the colour `glass`, multiplied by `matrix`, and
    turned back into a colour against `new_glass`.
    """

    matrix: NDArray
    glass: tuple[int, int, int]
    new_glass: tuple[int, int, int]

    def then(self, other: "Restain") -> "Restain":
        """This change followed by the other, as one."""
        return Restain(self.matrix @ other.matrix, self.glass, other.new_glass)

    def on_cpu(self, patches: NDArray[np.uint8]) -> NDArray[np.uint8]:
        logs = cv2.LUT(patches.reshape(-1, *patches.shape[2:]), _LOGARITHMS)
        light = cv2.exp(cv2.transform(logs, self._affine()))
        return np.asarray(cv2.convertScaleAbs(light), np.uint8).reshape(patches.shape)

    def on_device(self, patches: "Tensor") -> "Tensor":
        import torch

        logs = patches.clamp(min=1).float().log()
        affine = torch.from_numpy(self._affine()).to(logs.device, non_blocking=True)
        # Not a matrix product, because autocast would compute that in half precision.
        mixed = sum(logs[..., k, None] * affine[:, k] for k in range(3)) + affine[:, 3]
        return mixed.exp().round().clamp(max=255).to(patches.dtype)

    def _affine(self) -> NDArray[np.float32]:
        """The (3, 4) affine map from a pixel's log intensities to the restained pixel's."""
        shift = np.log(self.new_glass) - np.log(self.glass) @ self.matrix
        return np.column_stack([self.matrix.T, shift]).astype(np.float32)


def macenko(densities: NDArray, glass: tuple[int, int, int]) -> Restain | None:
    """Macenko's normalisation, fitted to the optical densities of a slide's stained pixels.

    Returns None if the pixels are too few, or do not show two distinct dyes.
    """
    if len(densities) < FEWEST_PIXELS:
        return None
    _, eigenvectors = np.linalg.eigh(densities.T.astype(float) @ densities)
    plane = eigenvectors[:, :0:-1]  # The two main directions, the larger first.
    plane *= np.sign(plane[:, 0].sum())
    along, across = (densities @ plane).T
    angles = np.percentile(np.arctan2(across, along), (1, 99))
    if np.ptp(angles) < LEAST_ANGLE:
        return None
    dyes = np.column_stack([np.cos(angles), np.sin(angles)]) @ plane.T
    dyes = dyes[np.argsort(-dyes[:, 0])]  # Haematoxylin comes first: it absorbs more red.
    unmixing = np.linalg.inv(_stain_matrix(dyes))
    strengths = np.percentile(densities @ unmixing[:, :2], 99, axis=0)
    gains = (STRENGTHS / strengths).clip(1 / MOST_GAIN, MOST_GAIN)
    return Restain(unmixing[:, :2] @ (DYES * gains[:, None]), glass, STANDARD_GLASS)


def robust_macenko(
    squares: list[NDArray], glass: tuple[int, int, int]
) -> tuple[Restain | None, bool]:
    """Macenko's fit to the stained pixels of some squares, and whether outliers were left out.

    The method takes the most extreme colours for the dyes, so one square of blood can distort it.
    Outlying squares are left out only if they do, so that any other slide gets the standard fit.
    """
    standard = macenko(_concatenate(squares), glass)
    filled = [pixels for pixels in squares if len(pixels) >= FEWEST_IN_A_SQUARE]
    if standard is None or len(filled) < FEWEST_SQUARES:
        return standard, False
    usual_pixels = _concatenate(_without_outliers(filled))
    robust = macenko(usual_pixels, glass)
    if robust is None:
        return standard, False
    with_standard = STANDARD_GLASS * np.exp(-usual_pixels @ standard.matrix)
    with_robust = STANDARD_GLASS * np.exp(-usual_pixels @ robust.matrix)
    if np.abs(with_standard - with_robust).mean() > NOTABLE_GREY_LEVELS:
        return robust, True
    return standard, False


def _without_outliers(squares: list[NDArray]) -> list[NDArray]:
    """The squares whose extreme hues are like those of the other squares."""
    extremes = []
    for pixels in squares:
        red_and_blue_shares = pixels[:, ::2] / pixels.sum(axis=1, keepdims=True)
        extremes.append(np.percentile(red_and_blue_shares, (2, 98), axis=0).ravel())
    deviations = np.abs(np.array(extremes) - np.median(extremes, axis=0))
    limits = np.maximum(OUTLIER_DEVIATIONS * np.median(deviations, axis=0), LEAST_HUE_GAP)
    are_usual = (deviations <= limits).all(axis=1)
    return [pixels for pixels, is_usual in zip(squares, are_usual, strict=True) if is_usual]


def _concatenate(squares: list[NDArray]) -> NDArray:
    """All pixels of the squares, (n, 3). There may be no square."""
    return np.concatenate([np.empty((0, 3), np.float32), *squares])


def random_stain(rng: np.random.Generator, glass: tuple[int, int, int]) -> Restain:
    """As if another lab had stained the section: each dye has another colour and strength."""
    dyes = DYES + rng.normal(0, COLOUR_SPREAD, DYES.shape)
    gains = np.exp(rng.normal(0, STRENGTH_SPREAD, 2))
    return Restain(np.linalg.inv(_stain_matrix(DYES)) @ _stain_matrix(dyes, gains), glass, glass)


def _stain_matrix(dyes: NDArray, gains: NDArray | float = 1.0) -> NDArray:
    """A 3 × 3 stain matrix: the two dyes, and a residual colour at right angles to both."""
    residual = np.cross(*dyes)
    return np.vstack([dyes * np.reshape(gains, (-1, 1)), residual / np.linalg.norm(residual)])
