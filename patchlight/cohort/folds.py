"""Splitting a cohort so that a patient, or a site, is never on both sides."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from patchlight.models.dealing import assign_folds
from patchlight.store.records import digest
from patchlight.text import same_id

VALIDATION_SHARE = 0.2


def validation_mask(groups: Sequence[str], strata: Sequence[int], seed: int) -> NDArray[np.bool_]:
    """Marks about a fifth of a fold's training part, leaving each stratum something to train on."""
    inner = assign_folds(groups, strata, round(1 / VALIDATION_SHARE), seed)
    totals = Counter(strata)

    def merit(fold: int) -> tuple[bool, int]:
        taken = Counter(np.asarray(strata)[inner == fold].tolist())
        return all(taken[stratum] < totals[stratum] for stratum in totals), len(taken)

    best = max(range(inner.max() + 1), key=merit)
    return (inner == best) & merit(best)[0]


def stable_folds(
    strata: Mapping[str, str], folds: int, seed: int, earlier: Mapping[str, int]
) -> dict[str, int]:
    """A fold for each patient, which a change to other patients seldom moves.

    Those in `earlier` stay. Each other patient ranks the folds by a hash of their id, and takes the
    first that has room for their stratum.
    """
    fold_of = {patient: earlier[patient] for patient in strata if patient in earlier}
    for stratum, size in Counter(strata.values()).items():
        patients = [patient for patient in strata if strata[patient] == stratum]
        sizes = Counter(fold_of[patient] for patient in patients if patient in fold_of)
        share, spare = divmod(size, folds)
        waiting = (patient for patient in patients if patient not in fold_of)
        wishes = [(digest(seed, same_id(p), f), p, f) for p in waiting for f in range(folds)]
        for _, patient, fold in sorted(wishes):
            if patient in fold_of:
                continue
            has_spare = sum(max(n - share, 0) for n in sizes.values()) < spare
            if sizes[fold] < share + has_spare:
                fold_of[patient] = fold
                sizes[fold] += 1
    return fold_of
