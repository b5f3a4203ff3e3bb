"""What each part of the default model is worth, with each training patient left out in turn."""

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.accuracy.bag_sets import BagSet, Method, measure
from benchmarks.accuracy.data import PATIENTS, development_bags, mosaic_bags
from benchmarks.common import print_table, remembered

VARIANTS = {
    "The defaults": {},
    "A random start": {"witness_start": False},
    "No loss on normal slides' patches": {"background_loss": 0.0},
    "No loss on hot patches": {"lesion_loss": 0.0},
    "No contrast within slides": {"contrast_loss": 0.0},
}
METHODS = {
    **{
        name: Method(options=options, validate=False, background=0, alone=True)
        for name, options in VARIANTS.items()
    },
    "No background": Method(alone=True),
}
FIGURES = ("instance_ap", "dice", "warm_in_negative")


def left_out_in_turn(method: Method, bags_of: Callable[[str], BagSet]) -> list[float]:
    runs = []
    for patient in PATIENTS:
        others = BagSet.joined([bags_of(other) for other in PATIENTS if other != patient])
        runs.append(measure(method.train(others, seed=0), bags_of(patient)))
    return [float(np.mean([run[figure] for run in runs])) for figure in FIGURES]


def figures(method: Method) -> list[float]:
    return [*left_out_in_turn(method, development_bags), *left_out_in_turn(method, mosaic_bags)]


def main() -> None:
    found = {
        name: remembered(f"defaults/{name}", partial(figures, m)) for name, m in METHODS.items()
    }
    header = ["", "Large bags: AP", "Dice", "Hot", "Mosaics: AP", "Dice", "Hot"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main()
