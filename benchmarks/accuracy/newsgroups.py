"""MIVAE on the 20 Newsgroups sets, in 5 folds, beside summing each post's features."""

from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks.accuracy.bag_sets import BagSet, Method
from benchmarks.common import data_folder, print_table, spread
from patchlight.models import Schedule

FOLDS = 5
# The settings were chosen on these, so the mean is also given without them.
DEVELOPMENT_SETS = ("alt.atheism", "comp.graphics")
SCHEDULE = Schedule(
    epochs=12, learning_rate=3e-3, weight_decay=0.1, bags_per_step=8, instance_dropout=0.0
)
METHOD = Method("mivae", {"input_dropout": 0.6, "alpha": 0.1}, SCHEDULE, validate=False, members=5)


def read_set(path: Path) -> BagSet:
    arrays = np.load(path)
    return BagSet.grouped(arrays["X"], arrays["bag"], arrays["y"], arrays["y_inst"])


def summed_features_ap(data: BagSet) -> float:
    assert data.truth is not None
    sums = np.concatenate([bag.instances[:].sum(axis=1) for bag in data.bags])
    return float(average_precision_score(np.concatenate(data.truth), sums))


def main() -> None:
    found = {}
    for path in sorted((data_folder() / "papers" / "newsgroups").glob("*.npz")):
        data = read_set(path)
        runs = METHOD.cross_validated(f"newsgroups/{path.stem}", data, FOLDS)
        summed = [summed_features_ap(data.select(data.folds(FOLDS) == k)) for k in range(FOLDS)]
        found[path.stem] = [[run["instance_ap"] for run in runs], summed]
    rows = [[name, *map(spread, columns)] for name, columns in found.items()]
    others = [name for name in found if name not in DEVELOPMENT_SETS]
    for title, names in (("Mean", found), (f"Mean of the other {len(others)}", others)):
        rows.append([title, *(f"{v:.3f}" for v in np.mean([found[n] for n in names], axis=(0, 2)))])
    print_table(["Set", "MIVAE", "Summed features"], rows)


if __name__ == "__main__":
    main()
