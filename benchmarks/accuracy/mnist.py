"""Bags of ten digits that are positive when they hold both a 3 and a 5."""

from functools import cache, partial

import numpy as np
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.accuracy.bag_sets import BagSet, Method, instance_scores
from benchmarks.common import data_folder, print_table, remembered
from patchlight.models import Bag, Schedule, score_bags

BAGS, BAG_SIZE, KEY_DIGITS = 400, 10, (3, 5)
MODELS = (
    "conjunctive",
    "conjunctive-sigmoid",
    "additive",
    "attention",
    "instance-max",
    "instance-mean",
    "embedding-max",
    "embedding-mean",
)
SCHEDULE = Schedule(epochs=15, weight_decay=0.01, anneal=True, bags_per_step=4, averaging=0.0)


@cache
def bags(is_test: bool) -> BagSet:
    """Random bags, every second one positive. No image is in both parts."""
    arrays = np.load(data_folder() / "papers" / "mnist" / "mnist_5k.npz")
    own = (np.arange(len(arrays["y"])) % 5 < 2) == is_test
    images, digits = arrays["X"][own].reshape(-1, 1, 28, 28).astype(np.float32), arrays["y"][own]
    rng, rows = np.random.default_rng(int(is_test)), []
    while len(rows) < BAGS:
        drawn = rng.choice(len(digits), BAG_SIZE, replace=False)
        if np.isin(KEY_DIGITS, digits[drawn]).all() == len(rows) % 2:
            rows.append(drawn)
    truth = [np.isin(digits[own], KEY_DIGITS) for own in rows]
    return BagSet([Bag(images[own]) for own in rows], np.arange(BAGS) % 2, truth)


def figures(model: str) -> list[float]:
    test = bags(is_test=True)
    trained = Method(model, schedule=SCHEDULE, validate=False).train(bags(is_test=False), seed=0)
    scores = score_bags(trained, test.bags)
    levels = [
        (test.labels, np.array([one.bag_logits[1] for one in scores])),
        (np.concatenate(test.truth or []), np.concatenate([*map(instance_scores, scores)])),
    ]
    aurocs = [roc_auc_score(truth, values) for truth, values in levels]
    f1s = [f1_score(truth, values > 0, average="macro") for truth, values in levels]
    return [*aurocs, aurocs[1] - aurocs[0], *f1s, f1s[1] - f1s[0]]


def main() -> None:
    found = {model: remembered(f"mnist/{model}", partial(figures, model)) for model in MODELS}
    header = ["Model", "Bag AUROC", "Instance AUROC", "Gap", "Bag F1", "Instance F1", "Gap"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main()
