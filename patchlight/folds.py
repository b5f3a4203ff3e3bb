"""Assigning bags to folds, so that a group, such as a patient, stays in one."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def assign_folds(
    groups: Sequence[str], strata: Sequence[int], folds: int, seed: int
) -> NDArray[np.int64]:
    """A fold for each bag. A group is never split, and each stratum is spread as evenly as it can.

    scikit-learn's StratifiedGroupKFold can leave a fold without a small stratum, even when that
    stratum has enough groups for every fold.
    """
    names, group_of = np.unique(groups, return_inverse=True)
    counts = np.zeros((len(names), max(strata) + 1))
    np.add.at(counts, (group_of, np.asarray(strata)), 1)
    shares = counts / counts.sum(axis=0).clip(min=1)
    shuffled = np.random.default_rng(seed).permutation(len(names))
    largest_first = shuffled[np.argsort(-shares[shuffled].max(axis=1), kind="stable")]
    # The share of each stratum that each fold has so far.
    loads = np.zeros((folds, counts.shape[1]))
    fold_of = np.empty(len(names), np.int64)
    for group in largest_first:
        # Take the fold with the least of this group's strata. Among equals, take the emptiest.
        load_in_own_strata = (loads @ shares[group]).round(12)
        fold = np.lexsort((loads.sum(axis=1), load_in_own_strata))[0]
        fold_of[group] = fold
        loads[fold] += shares[group]
    return fold_of[group_of]
