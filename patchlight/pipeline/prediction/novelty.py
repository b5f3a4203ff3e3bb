"""How unlike the training cohort a slide's mean feature is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchlight.folds import assign_folds

FEWEST_PATIENTS = 20
MOST_SLIDES = 1500
MOST_COMPONENTS = 32
# The limit lies beyond this quantile of ordinary slides' distances, by a share of the way from
# their median to it. A higher quantile would take hundreds of patients, and one bad slide moves it.
USUAL_SHARE = 0.95
MARGIN = 0.5
INNER_FOLDS = 5


@dataclass(frozen=True)
class NoveltyMeter:
    """A Mahalanobis distance with a few principal components and one variance for the residual."""

    mean: NDArray
    scale: NDArray
    components: NDArray
    variances: NDArray
    limit: NDArray

    def novelty(self, slide_means: NDArray) -> NDArray[np.float64]:
        """For (n, D) mean features, the distance over its limit: above 1 is unlike the cohort."""
        centred = (slide_means - self.mean) / self.scale
        projected = centred @ self.components.T
        residual = np.square(centred - projected @ self.components).sum(axis=1, keepdims=True)
        squares = np.hstack([np.square(projected), residual])
        distances = np.sqrt((squares / self.variances).sum(axis=1))
        return distances / self.limit


def fit_novelty(slide_means: NDArray, patients: Sequence[str], seed: int) -> NoveltyMeter | None:
    """Fit a meter to the slides' mean features. Returns None if there are too few patients.

    The limit is cross-validated by patient, because a meter underestimates the distances of the
    slides that it was fitted to.
    """
    if len(set(patients)) < FEWEST_PATIENTS:
        return None
    chosen = np.sort(np.random.default_rng(seed).permutation(len(patients))[:MOST_SLIDES])
    means = slide_means[chosen].astype(np.float64)
    fold = assign_folds([patients[i] for i in chosen], [0] * len(chosen), INNER_FOLDS, seed)
    held_out_distances = []
    for index in np.unique(fold):
        inner_meter = _fit(means[fold != index])
        held_out_distances.append(inner_meter.novelty(means[fold == index]))
    limit = limit_for(np.concatenate(held_out_distances))
    return replace(_fit(means), limit=np.array([limit]))


def limit_for(distances: NDArray) -> float:
    """The distance that fewer than one in a hundred slides like these would exceed."""
    ordered = np.sort(distances).clip(min=1e-6)
    rank = min(math.ceil((len(ordered) + 1) * USUAL_SHARE), len(ordered))
    usual = ordered[rank - 1]
    return float(usual * (usual / np.median(ordered)) ** MARGIN)


def _fit(means: NDArray) -> NoveltyMeter:
    """A meter with a limit of 1, which therefore gives plain distances."""
    from sklearn.utils.extmath import randomized_svd

    mean = means.mean(axis=0)
    spread = means.std(axis=0)
    # A feature that hardly varies in the cohort must not decide the distance alone.
    scale = spread + 0.25 * spread.mean() + 1e-12
    centred = (means - mean) / scale
    kept = max(1, min(MOST_COMPONENTS, len(means) // 4, means.shape[1] // 2))
    _, singular, components = randomized_svd(centred, kept, n_iter=2, random_state=0)
    residual = np.square(centred - centred @ components.T @ components).mean()
    variances = np.append(singular**2 / len(means), 0) + max(residual, 1e-12)
    return NoveltyMeter(mean, scale, components, variances, np.ones(1))
