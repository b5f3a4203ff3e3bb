"""Three UCR sets: conjunctive pooling beside plain average pooling, on half-width backbones."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.accuracy.bag_sets import BagSet, measure
from benchmarks.accuracy.millet import millet
from benchmarks.common import data_folder, print_table, remembered
from patchlight.models import Bag

_ALL = ("fcn", "resnet", "inceptiontime")
# Epochs, backbones, and the models in an ensemble.
SETS = {
    "GunPoint": (40, _ALL, 2),
    "ItalyPowerDemand": (30, _ALL, 2),
    "LargeKitchenAppliances": (15, ("inceptiontime",), 1),
}
POOLINGS = ("Average pooling with CAM", "Conjunctive")


def accuracy(name: str, backbone: str, pooling: str) -> float:
    arrays = np.load(data_folder() / "papers" / "ucr" / f"{name}.npz")
    classes = np.unique(arrays["y_train"])
    train, test = (
        BagSet(
            [*map(Bag.of_series, arrays[f"X_{part}"])], classes.searchsorted(arrays[f"y_{part}"])
        )
        for part in ("train", "test")
    )
    epochs, _, models = SETS[name]
    method = millet(pooling, len(train.bags), epochs, backbone=backbone, width=64)
    return measure(replace(method, members=models).ensemble(train, seed=0), test)["accuracy"]


def main() -> None:
    rows = []
    for name, (_, backbones, _) in SETS.items():
        for backbone in backbones:
            found = (
                remembered(
                    f"ucr/{name} {backbone} {pooling}", partial(accuracy, name, backbone, pooling)
                )
                for pooling in POOLINGS
            )
            rows.append([name, backbone, *(f"{value:.3f}" for value in found)])
    print_table(["Set", "Backbone", "Average pooling", "Conjunctive"], rows)


if __name__ == "__main__":
    main()
