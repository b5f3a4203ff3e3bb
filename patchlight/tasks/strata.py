"""The groups of patients that folds share evenly."""

from collections.abc import Sequence

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.rows import LabelRow


def pooled_strata(
    rows: dict[str, LabelRow], stratum_of: dict[str, str], order: Sequence[str], folds: int
) -> Cohort:
    """A cohort in which a stratum too small for the folds joins its neighbour in `order`."""
    cohort = Cohort(
        rows, tuple(name for name in order if name in stratum_of.values()), stratum_of, "group"
    )
    sizes = cohort.patient_counts()
    smallest = min(cohort.strata, key=sizes.__getitem__)
    if len(cohort.strata) == 1 or sizes[smallest] >= max(folds, 4):
        return cohort
    place = cohort.strata.index(smallest)
    pair = cohort.strata[max(place - 1, 0) :][:2]
    names = dict.fromkeys(pair, " or ".join(pair))
    order = list(dict.fromkeys(names.get(name, name) for name in cohort.strata))
    return pooled_strata(
        rows, {s: names.get(name, name) for s, name in stratum_of.items()}, order, folds
    )
