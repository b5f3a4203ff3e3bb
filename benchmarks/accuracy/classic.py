"""MIVAE on Musk1, Musk2, Fox, Tiger and Elephant in 10 folds, beside miGraph on the same folds."""

from functools import partial

import numpy as np

from benchmarks.accuracy.bag_sets import BagSet, Method
from benchmarks.accuracy.migraph import migraph_accuracies
from benchmarks.common import data_folder, print_table, remembered
from patchlight.models import Schedule

SETS, FOLDS = ("musk1", "musk2", "fox", "tiger", "elephant"), 10
# These bags are small and may hold a single witness, so none of their instances is left out.
_method = partial(Method, "mivae", validate=False, alone=True)
METHODS = {
    "As in train": Method("mivae"),
    "MIVAE": _method({}, Schedule(epochs=40, instance_dropout=0.0)),
    "Three, regularised": _method(
        {"input_dropout": 0.3, "mean_loss": 1.0},
        Schedule(epochs=30, instance_dropout=0.0),
        members=3,
    ),
}


def accuracies(name: str) -> list[float]:
    arrays = np.load(data_folder() / "papers" / "classic" / f"{name}.npz")
    data = BagSet.grouped(arrays["X"], arrays["bag"], arrays["y"])
    runs = (
        method.cross_validated(f"classic/{name} {key}", data, FOLDS)
        for key, method in METHODS.items()
    )
    graph = remembered(f"classic/{name} miGraph", partial(migraph_accuracies, data, FOLDS))
    return [*(np.mean([run["accuracy"] for run in folds]) for folds in runs), *graph]


def main() -> None:
    found = {name.capitalize(): accuracies(name) for name in SETS}
    found["Mean"] = list(np.mean(list(found.values()), axis=0))
    header = ["Set", *METHODS, "miGraph", "miGraph, tuned on the test folds"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main()
