"""MIVAE on Musk1, Musk2, Fox, Tiger and Elephant, in 10 folds."""

import numpy as np

from benchmarks.accuracy.bag_sets import BagSet, Method
from benchmarks.common import column, data_folder, print_table
from patchlight.models import Schedule

SETS = ("musk1", "musk2", "fox", "tiger", "elephant")
# These bags are small and may hold a single witness, so none of their instances is left out.
SCHEDULE = Schedule(epochs=30, instance_dropout=0.0)
METHOD = Method(
    "mivae", {"input_dropout": 0.3, "mean_loss": 1.0}, SCHEDULE, validate=False, members=3
)


def main() -> None:
    rows, means = [], []
    for name in SETS:
        arrays = np.load(data_folder() / "papers" / "classic" / f"{name}.npz")
        data = BagSet.grouped(arrays["X"], arrays["bag"], arrays["y"])
        runs = METHOD.cross_validated(f"classic/{name}", data, folds=10)
        rows.append([name.capitalize(), column(runs, "accuracy")])
        means.append(np.mean([run["accuracy"] for run in runs]))
    print_table(["Set", "Accuracy"], [*rows, ["Mean", f"{np.mean(means):.3f}"]])


if __name__ == "__main__":
    main()
