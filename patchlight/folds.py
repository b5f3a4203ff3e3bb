"""Assigning bags to folds, so that a group, such as a patient, stays in one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def assign_folds(
    groups: Sequence[str], strata: Sequence[int], folds: int, seed: int
) -> NDArray[np.int64]:
    """A fold for each bag, keeping groups whole and each stratum as evenly spread as they allow.

    scikit-learn's splitter can leave a fold without a small stratum that would have gone round.
    """
    names, group_of = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(names), max(strata) + 1))
    np.add.at(counts, (group_of, np.asarray(strata)), 1)
    shares = counts / counts.sum(axis=0).clip(min=1)
    shuffled = np.random.default_rng(seed).permutation(len(names))
    loads = np.zeros((folds, counts.shape[1]))
    fold_of = np.empty(len(names), np.int64)
    # Largest first, each to the fold that has least of what it brings, and then least of all.
    for group in shuffled[np.argsort(-shares[shuffled].max(axis=1), kind="stable")]:
        fold_of[group] = np.lexsort((loads.sum(axis=1), (loads @ shares[group]).round(12)))[0]
        loads[fold_of[group]] += shares[group]
    return fold_of[group_of]
