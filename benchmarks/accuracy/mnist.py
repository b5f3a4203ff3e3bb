"""Bags of ten digits that are positive when they hold a 9, or a 9 in their first half."""

import sys
from functools import cache, partial

import numpy as np
from sklearn.metrics import f1_score, roc_auc_score

from benchmarks.accuracy.bag_sets import BagSet, Method, instance_scores, ranking_scores
from benchmarks.common import data_folder, print_table, remembered, spread
from patchlight.models import Bag, Schedule, score_bags

BAGS, BAG_SIZE, KEY_DIGIT, SEEDS = 300, 10, 9, 5
SCHEDULE = Schedule(epochs=7, weight_decay=0.01, anneal=True, bags_per_step=4, averaging=0.0)
_method = partial(Method, schedule=SCHEDULE, validate=False)
_POOLINGS = (
    "conjunctive",
    "conjunctive-sigmoid",
    "additive",
    "attention",
    "instance-max",
    "instance-mean",
    "embedding-max",
    "embedding-mean",
)
_PLACES = ("none", "weights", "predictor", "both")
# In how many of the first places the digit counts, and the methods.
PARTS = {
    "poolings": (BAG_SIZE, {model: _method(model) for model in _POOLINGS}),
    "position": (BAG_SIZE // 2, {place: _method(options={"position": place}) for place in _PLACES}),
}


@cache
def bags(is_test: bool, places: int) -> BagSet:
    """Random bags, every second one positive. No image is in both parts."""
    arrays = np.load(data_folder() / "papers" / "mnist" / "mnist_5k.npz")
    is_chosen = (np.arange(len(arrays["y"])) % 5 < 2) == is_test
    images, digits = (
        arrays["X"][is_chosen].reshape(-1, 1, 28, 28).astype(np.float32),
        arrays["y"][is_chosen],
    )
    rng, rows = np.random.default_rng(int(is_test)), []
    while len(rows) < BAGS:
        drawn = rng.choice(len(digits), BAG_SIZE, replace=False)
        if (KEY_DIGIT in digits[drawn[:places]]) == len(rows) % 2:
            rows.append(drawn)
    drawn_bags = [Bag(images[drawn], np.arange(BAG_SIZE)[:, None]) for drawn in rows]
    return BagSet(drawn_bags, np.arange(BAGS) % 2, [digits[drawn] == KEY_DIGIT for drawn in rows])


def figures(method: Method, places: int, seed: int) -> list[float]:
    test = bags(True, places)
    scores = score_bags(method.train(bags(False, places), seed), test.bags)
    levels = [
        (test.labels, np.array([bag.bag_logits[1] for bag in scores])),
        (np.concatenate(test.truth or []), np.concatenate([*map(instance_scores, scores)])),
    ]
    ranks = np.concatenate([*map(ranking_scores, scores)])
    aurocs = [roc_auc_score(*levels[0]), roc_auc_score(levels[1][0], ranks)]
    f1s = [f1_score(truth, values > 0, average="macro") for truth, values in levels]
    return [*aurocs, *f1s, f1s[1] - f1s[0]]


def main() -> None:
    for part in sys.argv[1:] or PARTS:
        (places, methods), rows = PARTS[part], []
        for name, method in methods.items():
            runs = [
                remembered(f"mnist/{part} {name} {seed}", partial(figures, method, places, seed))
                for seed in range(SEEDS)
            ]
            rows.append([name, *map(spread, np.transpose(runs))])
        print_table([part, "Bag AUROC", "Instance AUROC", "Bag F1", "Instance F1", "Gap"], rows)


if __name__ == "__main__":
    main()
