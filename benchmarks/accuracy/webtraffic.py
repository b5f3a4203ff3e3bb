"""WebTraffic with InceptionTime, in the parts "full", "long" and "narrow"."""

import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np

from benchmarks.accuracy.bag_sets import BagSet, Method, measure
from benchmarks.accuracy.millet import POOLINGS, millet
from benchmarks.common import data_folder, print_table, remembered
from patchlight.models import Bag, aopcr, explanation, ndcg_at_n, score_bags

AOPCR_EVERY = 5
_NARROW = {"series": 500, "epochs": 20, "backbone": "inceptiontime", "width": 32}
_LONG = millet(
    "Conjunctive", 500, 150, backbone="inceptiontime", width=64, position="weights", spread=0.0
)
PARTS = {
    "full": {"Conjunctive, full width": millet("Conjunctive", 500, 40, backbone="inceptiontime")},
    "long": {"Conjunctive, half width, softmax": replace(_LONG, model="conjunctive")},
    "narrow": {
        **{name: millet(name, **_NARROW) for name in POOLINGS},
        **{
            f"Conjunctive, position: {place}": millet("Conjunctive", position=place, **_NARROW)
            for place in ("none", "weights", "predictor")
        },
    },
}


@cache
def read(part: str) -> tuple[BagSet, np.ndarray]:
    arrays = np.load(data_folder() / "papers" / "webtraffic" / f"WebTraffic_{part}.npz")
    bags = [Bag.of_series(series) for series in arrays["X"]]
    return BagSet(bags, arrays["y"].astype(np.int64)), arrays["signature_mask"] > 0


def figures(method: Method) -> list[float]:
    model, (test, signatures) = method.train(read("TRAIN")[0], seed=0), read("TEST")
    scored = zip(score_bags(model, test.bags), test.labels, signatures, strict=True)
    ndcg = np.array([ndcg_at_n(explanation(s, label), marked) for s, label, marked in scored])
    return [
        measure(model, test)["accuracy"],
        # The paper counts every step of class 0 as relevant, so those series always score 1.
        np.nan_to_num(ndcg, nan=1.0).mean(),
        np.nanmean(ndcg),
        np.mean([aopcr(model, bag) for bag in test.bags[::AOPCR_EVERY]]),
    ]


def main(parts: list[str]) -> None:
    methods = {name: method for part in parts or PARTS for name, method in PARTS[part].items()}
    found = {n: remembered(f"webtraffic/{n}", partial(figures, m)) for n, m in methods.items()}
    header = ["Model", "Accuracy", "NDCG@n", "Without class 0", "AOPCR"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main(sys.argv[1:])
