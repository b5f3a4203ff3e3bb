"""Labelled bags, and scoring a model on held-out ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from torch import Tensor

from benchmarks.common import remembered
from patchlight.cohort.splits import validation_mask
from patchlight.folds import assign_folds
from patchlight.models import Bag, BagScores, MILModel, ModelSpec, Schedule, score_bags, train_fold
from patchlight.models.inference import bag_logits
from patchlight.stats.classes import auroc
from patchlight.tasks.calibration import softmax


@dataclass(frozen=True)
class BagSet:
    """`truth` says which instances are positive, where that is known. No model is shown it."""

    bags: list[Bag]
    labels: NDArray[np.int64]
    truth: list[NDArray[np.bool_]] | None = None

    @classmethod
    def grouped(
        cls, instances: NDArray, bag: NDArray, labels: NDArray, truth: NDArray | None = None
    ) -> "BagSet":
        """From one array of all instances and the bag number of each."""
        rows = [np.flatnonzero(bag == number) for number in np.unique(bag)]
        bags = [Bag(instances[of_bag].astype(np.float32)) for of_bag in rows]
        known = None if truth is None else [truth[of_bag] > 0 for of_bag in rows]
        return cls(bags, labels.astype(np.int64), known)

    @classmethod
    def joined(cls, sets: list["BagSet"]) -> "BagSet":
        bags = [bag for bag_set in sets for bag in bag_set.bags]
        truth = [known for bag_set in sets for known in bag_set.truth or []]
        return cls(bags, np.concatenate([bag_set.labels for bag_set in sets]), truth)

    def select(self, chosen: NDArray[np.bool_]) -> "BagSet":
        rows = np.flatnonzero(chosen)
        truth = None if self.truth is None else [self.truth[row] for row in rows]
        return BagSet([self.bags[row] for row in rows], self.labels[rows], truth)

    def folds(self, count: int, seed: int = 0) -> NDArray[np.int64]:
        return assign_folds(self._names(), self.labels.tolist(), count, seed)

    def validation(self, seed: int) -> NDArray[np.bool_]:
        return validation_mask(self._names(), self.labels.tolist(), seed)

    def _names(self) -> list[str]:
        return [f"{index:06d}" for index in range(len(self.bags))]


@dataclass(frozen=True)
class Method:
    """A model and how it is trained. With `validate`, a fifth of the bags choose the epoch.

    It is the model that `train` gives, unless `alone` takes its network without mean pooling.
    `members` is the size of its ensemble. With `offset`, the whole training bags set the threshold,
    as validation bags do in `train`.
    """

    model: str = "conjunctive"
    options: dict[str, Any] = field(default_factory=dict)
    schedule: Schedule | None = None
    validate: bool = True
    augment: Callable[[Tensor], Tensor] | None = None
    members: int = 1
    offset: bool = False
    background: int | None = None
    alone: bool = False

    def train(self, data: BagSet, seed: int) -> MILModel:
        shape = data.bags[0].instances.shape[1:]
        spec = ModelSpec(self.model, shape, int(data.labels.max()) + 1, self.options)
        validation = None
        if self.validate:
            is_validation = data.validation(seed)
            validation = (data.select(is_validation).bags, data.labels[is_validation])
            data = data.select(~is_validation)
        options = {"schedule": self.schedule, "augment": self.augment, "seed": seed}
        fold = train_fold(
            spec,
            data.bags,
            data.labels,
            background=self.background,
            validation=validation,
            **options,
        )
        return fold.network if self.alone else fold.model

    def ensemble(self, data: BagSet, seed: int) -> list[MILModel]:
        seeds = range(seed * self.members, (seed + 1) * self.members)
        return [self.train(data, member) for member in seeds]

    def on_fold(self, data: BagSet, is_test: NDArray[np.bool_], seed: int) -> dict[str, float]:
        models, threshold = self.ensemble(training := data.select(~is_test), seed), 0.0
        if self.offset:
            line = LogisticRegression().fit(
                bag_logits(models, training.bags)[:, 1:], training.labels
            )
            threshold = -line.intercept_[0] / line.coef_[0, 0]
        return measure(models, data.select(is_test), threshold)

    def cross_validated(
        self, name: str, data: BagSet, folds: int, first: int | None = None
    ) -> list[dict[str, float]]:
        """Each fold's figures, kept under `name` so that an interrupted run goes on."""
        fold_of = data.folds(folds)
        return [
            remembered(f"{name}/{fold}", partial(self.on_fold, data, fold_of == fold, fold))
            for fold in range(folds)[:first]
        ]


def measure(
    models: MILModel | list[MILModel], data: BagSet, threshold: float = 0.0
) -> dict[str, float]:
    """Instances are pooled over all bags, the negative ones too."""
    scores = score_bags(models, data.bags)
    logits = np.stack([bag.bag_logits for bag in scores])
    logits[:, 1] -= 2 * threshold  # Two classes' logits mirror each other.
    probabilities = softmax(logits)
    figures = {
        "accuracy": float(np.mean(probabilities.argmax(axis=1) == data.labels)),
        "auroc": auroc(data.labels, probabilities),
    }
    if data.truth is not None:
        values = np.concatenate([instance_scores(bag) for bag in scores])
        truth = np.concatenate(data.truth)
        ranks = np.concatenate([ranking_scores(bag) for bag in scores])
        figures["instance_ap"] = float(average_precision_score(truth, ranks))
        in_negative = np.repeat(data.labels == 0, [len(bag) for bag in data.bags])
        figures["warm_in_negative"] = float(np.mean(values[in_negative] > 0))
        figures["dice"] = float(f1_score(truth, values > 0))
    return figures


def ranking_scores(scores: BagScores) -> NDArray:
    """What instances are ranked by across bags. Attention is taken before its softmax."""
    if scores.instance_logits is None and scores.attention_logits is not None:
        return scores.attention_logits
    return instance_scores(scores)


def instance_scores(scores: BagScores) -> NDArray:
    """An instance's own logit, or failing that its weight against an even share."""
    if scores.instance_logits is not None:
        return scores.instance_logits[:, 1]
    if scores.weights is not None:
        return scores.weights * len(scores.weights) - 1
    assert scores.evidence is not None
    return scores.evidence[:, 1] * len(scores.evidence)
