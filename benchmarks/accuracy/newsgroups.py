"""MIVAE on the 20 Newsgroups sets, in 5 folds, beside an untrained sum and a supervised model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score

from benchmarks.accuracy.bag_sets import BagSet, Method
from benchmarks.common import data_folder, print_table
from patchlight.models import Bag, Schedule

FOLDS = 5
# The settings were chosen on the first sets, so the mean is also given without them.
DEVELOPMENT_SETS = 5
TOTAL_WEIGHT = 3
SCHEDULE = Schedule(
    epochs=12, learning_rate=3e-3, weight_decay=0.1, bags_per_step=16, instance_dropout=0.0
)
OPTIONS = {"width": 64, "latent": 16, "alpha": 0.1, "mean_loss": 10.0}
METHOD = Method("mivae", OPTIONS, SCHEDULE, validate=False, members=3, alone=True)


def read_set(path: Path) -> BagSet:
    arrays = np.load(path)
    return BagSet.grouped(arrays["X"], arrays["bag"], arrays["y"], arrays["y_inst"])


def with_total(data: BagSet) -> BagSet:
    """The sum of a post's features as one more, so that a word not seen in training counts."""
    posts = (bag.instances[:] for bag in data.bags)
    return replace(
        data, bags=[Bag(np.c_[words, TOTAL_WEIGHT * words.sum(axis=1)]) for words in posts]
    )


def _posts(data: BagSet) -> tuple[NDArray, NDArray]:
    return np.concatenate([bag.instances[:] for bag in data.bags]), np.concatenate(data.truth or [])


def summed_ap(data: BagSet, is_test: NDArray) -> float:
    posts, truth = _posts(data.select(is_test))
    return average_precision_score(truth, posts.sum(axis=1))


def supervised_ap(data: BagSet, is_test: NDArray) -> float:
    """Of a logistic regression that is told every training post's label."""
    (posts, truth), (new, new_truth) = (_posts(data.select(part)) for part in (~is_test, is_test))
    model = LogisticRegression(C=10).fit(csr_matrix(posts), truth)
    return average_precision_score(new_truth, model.decision_function(new))


def figures(path: Path) -> NDArray:
    words = read_set(path)
    data, tests = with_total(words), [words.folds(FOLDS) == fold for fold in range(FOLDS)]
    runs = METHOD.cross_validated(f"newsgroups/{path.stem}", data, FOLDS)
    others = ((summed_ap, words), (supervised_ap, words), (supervised_ap, data))
    columns = [[score(bag_set, is_test) for is_test in tests] for score, bag_set in others]
    return np.mean([[run["instance_ap"] for run in runs], *columns], axis=1)


def main() -> None:
    paths = sorted((data_folder() / "papers" / "newsgroups").glob("*.npz"))
    found = {path.stem: figures(path) for path in paths}
    table = np.stack(list(found.values()))
    found |= {"Mean": table.mean(axis=0), "Untouched": table[DEVELOPMENT_SETS:].mean(axis=0)}
    header = ["Set", "MIVAE", "Summed features", "Supervised", "Supervised, with the total"]
    print_table(header, ([name, *(f"{v:.3f}" for v in values)] for name, values in found.items()))


if __name__ == "__main__":
    main()
