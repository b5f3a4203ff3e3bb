"""What each part of the lesion detector is worth, on OCELOT and on large bags."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from benchmarks.accuracy import ocelot
from benchmarks.accuracy.bag_sets import BagSet, Method
from benchmarks.accuracy.data import large_bags, read_large_bags
from benchmarks.common import print_table, remembered
from patchlight.folds import assign_folds
from patchlight.models import Bag, BagScores, score_bags

DETECTOR = Method(validate=False, background=0, alone=True)
# MILLET's form has no background, and its map is each patch's weight times its probability.
WEIGHTED = "Attention times probability"
METHODS = {
    "The defaults": DETECTOR,
    "No contrast within slides": replace(DETECTOR, options={"contrast_loss": 0.0}),
    "No loss on hot patches": replace(DETECTOR, options={"lesion_loss": 0.0}),
    "A random initialisation": replace(DETECTOR, options={"witness_start": False}),
    WEIGHTED: Method("conjunctive-sigmoid", alone=True),
}


@cache
def ocelot_bags() -> tuple[BagSet, NDArray]:
    """The fields, and their folds by hospital. A patch that is all unknown is left out."""
    table = ocelot.fields()
    bags, truth = [], []
    for slide in table.slide:
        shares = ocelot.cancer_shares(slide)
        bags.append(Bag(ocelot.features(slide).features[~np.isnan(shares)]))
        truth.append(shares[~np.isnan(shares)] >= 0.5)
    labels = (table.label == "cancer").to_numpy(np.int64)
    return BagSet(bags, labels, truth), assign_folds(list(table.site), list(labels), 5, seed=0)


def patch_values(name: str, scores: BagScores) -> NDArray:
    probabilities = 1 / (1 + np.exp(-2 * scores.instance_logits[:, 1].astype(float)))
    if name == WEIGHTED:
        return scores.weights * len(probabilities) * probabilities
    return probabilities


def measured(name: str, pairs: list[tuple[BagSet, BagSet]]) -> list[float]:
    """Slide AUROC, patch AP and Dice of the test bags of these (training, test) pairs together."""
    scores = []
    for seed, (training, test) in enumerate(pairs):
        scores += score_bags(METHODS[name].train(training, seed), test.bags)
    tested = BagSet.joined([test for _, test in pairs])
    truth = np.concatenate(tested.truth)
    values = np.concatenate([patch_values(name, each) for each in scores])
    return [
        roc_auc_score(tested.labels, [each.bag_logits[1] for each in scores]),
        average_precision_score(truth, values),
        f1_score(truth, values > 0.5),
    ]


def figures(name: str) -> list[float]:
    fields, folds = ocelot_bags()
    by_hospital = [(fields.select(folds != k), fields.select(folds == k)) for k in range(5)]
    large = (large_bags("train", 100, 64, 256), large_bags("external", 60, 64, 256))
    return measured(name, by_hospital) + measured(name, [tuple(map(read_large_bags, large))])


def main() -> None:
    found = {name: remembered(f"defaults/{name}", partial(figures, name)) for name in METHODS}
    header = ["", "OCELOT: AUROC", "Patch AP", "Dice", "Large bags: AUROC", "Patch AP", "Dice"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main()
