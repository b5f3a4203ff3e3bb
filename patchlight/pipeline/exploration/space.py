"""How features are compared: each against its spread in the cohort."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Space:
    """Features less the cohort's mean, and divided by their spread."""

    centre: NDArray
    scale: NDArray

    @classmethod
    def of(cls, vectors: NDArray) -> "Space":
        centre, spread = vectors.mean(axis=0, dtype=np.float64), vectors.std(axis=0)
        # A feature that hardly varies in the cohort must not decide a distance alone.
        scale = spread + 0.25 * spread.mean() + 1e-12
        return cls(centre.astype(vectors.dtype), scale.astype(vectors.dtype))

    def standardised(self, vectors: NDArray) -> NDArray:
        centred = vectors - self.centre
        centred /= self.scale
        return centred

    def directions(self, vectors: NDArray) -> NDArray:
        """Of length 1, so that the product of two is their cosine."""
        rows = self.standardised(vectors)
        rows /= _lengths(rows)[:, None]
        return rows

    def cosines(self, vectors: NDArray, direction: NDArray) -> NDArray:
        rows = self.standardised(vectors)
        return rows @ direction / _lengths(rows)


def _lengths(rows: NDArray) -> NDArray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(min=1e-12)


def principal_axes(centred: NDArray, most: int) -> NDArray:
    """(features, axes). Unlike scikit-learn's PCA, it takes a single row, or rows all alike."""
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(centred, min(most, *centred.shape), n_iter=3, random_state=0)[2].T
