"""miGraph (Zhou et al. 2009): a kernel between bags, in which similar instances count once."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from benchmarks.accuracy.bag_sets import BagSet

# A width of 1 is a Gaussian kernel's usual one: gamma is one over the number of features.
WIDTHS, COSTS = (0.25, 0.5, 1, 2, 4), (1, 10, 100)


def _weights(instances: NDArray) -> NDArray:
    """Instances are neighbours when they are closer than the bag's mean distance."""
    distances = euclidean_distances(instances)
    weights = 1 / (distances <= distances.mean()).sum(axis=1, dtype=np.float32)
    return weights / weights.sum()


def _kernels(data: BagSet, is_training: NDArray) -> Iterator[NDArray]:
    scaler = StandardScaler().fit(
        np.vstack([bag.instances for bag in data.select(is_training).bags])
    )
    bags = [scaler.transform(bag.instances) for bag in data.bags]
    weights = block_diag(*map(_weights, bags))
    squared = euclidean_distances(np.vstack(bags), squared=True) / scaler.n_features_in_
    for width in WIDTHS:
        kernel = weights @ np.exp(-squared / width) @ weights.T
        yield kernel / np.sqrt(np.outer(kernel.diagonal(), kernel.diagonal()))


def _settings_scored(data: BagSet, is_test: NDArray) -> Iterator[tuple[float, float]]:
    """Each setting's accuracy in folds of the training bags, and on the test bags."""
    for kernel in _kernels(data, ~is_test):
        seen, labels = kernel[~is_test][:, ~is_test], data.labels[~is_test]
        for model in (SVC(C=cost, kernel="precomputed") for cost in COSTS):
            tested = model.fit(seen, labels).score(
                kernel[is_test][:, ~is_test], data.labels[is_test]
            )
            yield cross_val_score(model, seen, labels).mean(), tested


def migraph_accuracies(data: BagSet, folds: int) -> tuple[float, float]:
    """With settings chosen in each fold's training bags, and with the best on the test folds."""
    fold_of = data.folds(folds)
    scored = [list(_settings_scored(data, fold_of == fold)) for fold in range(folds)]
    inner, tested = np.moveaxis(scored, -1, 0)
    return tested[np.arange(folds), inner.argmax(axis=1)].mean(), tested.mean(axis=0).max()
