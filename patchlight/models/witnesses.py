"""A first guess at what a lesion looks like, from bag labels alone.

From a random start, gradient descent often settles on normal tissue that happens to be commoner in
the positive slides, and never finds a lesion of ten patches in ten thousand. So training starts
from the best of many linear discriminants, each seeded by what is least like the background in one
positive bag. A bag's witnesses are its instances that score highest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from patchlight.errors import InputError
from patchlight.models.bags import Bag, collate
from patchlight.models.base import MILModel
from patchlight.models.sampling import sample_rows

# Gives a bag's standardised instances, (N, features). Bags are read again rather than kept.
ReadBag = Callable[[], Tensor]

STARTING_BAGS, STARTING_INSTANCES = 48, 16_384
WITNESSES = 2
MOST_SEEDS = 32
REFINEMENTS = 2
COVARIANCE_SAMPLE = 400
# Added to each variance, so that directions in which the background hardly varies do not decide.
SHRINKAGE = 0.03


@dataclass(frozen=True)
class Background:
    """The instances of background bags as a Gaussian, and the mean of each of those bags."""

    bags: Sequence[ReadBag]
    bag_means: Tensor
    mean: Tensor
    precision: Tensor

    @classmethod
    def of(cls, bags: Sequence[ReadBag]) -> "Background":
        means, samples = [], []
        for read in bags:
            instances = read()
            means.append(instances.mean(dim=0))
            samples.append(instances[:: max(1, len(instances) // COVARIANCE_SAMPLE)].clone())
        sample = torch.cat(samples)
        mean = sample.mean(dim=0)
        covariance = (sample - mean).T @ (sample - mean) / len(sample)
        covariance.diagonal().add_(SHRINKAGE)
        return cls(bags, torch.stack(means), mean, torch.linalg.inv_ex(covariance).inverse)

    def strangest(self, instances: Tensor) -> Tensor:
        """The mean offset of the few instances that are furthest from the background."""
        offsets = instances - self.mean
        distances = (offsets @ self.precision * offsets).sum(dim=1)
        return offsets[distances.topk(min(WITNESSES, len(offsets))).indices].mean(dim=0)


def find_lesions(
    model: MILModel, bags: Sequence[Bag], labels: Tensor, background: int, rng: np.random.Generator
) -> dict[int, tuple[Tensor, Tensor]]:
    """For each class but the background, the weight and bias of its lesion's linear log-odds."""
    bags_of = partial(_some_bags_of, model=model, bags=bags, labels=labels, rng=rng)
    normal = Background.of(bags_of(background))
    lesions = sorted(set(labels.tolist()) - {background})
    return {label: _find_discriminant(bags_of(label), normal) for label in lesions}


def _some_bags_of(
    label: int, model: MILModel, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator
) -> list[ReadBag]:
    """A sample of one class's bags and of their instances, as the model sees them."""

    def read(bag: Bag, rows: np.ndarray | slice) -> Tensor:
        return model.standardise(collate([bag], [rows]).instances[0].to(model.device))

    if label not in labels:
        raise InputError(f"No bag has the label {label}, so no lesion can be searched for.")
    chosen = (bags[i] for i in rng.permutation(np.flatnonzero(labels == label))[:STARTING_BAGS])
    return [partial(read, bag, sample_rows(len(bag), STARTING_INSTANCES, rng)) for bag in chosen]


def _find_discriminant(
    positive: Sequence[ReadBag], background: Background
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear log-odds that tells positive bags by their witnesses."""
    seeds = [background.strangest(read()) for read in positive[:MOST_SEEDS]]
    # A class that shows all over its slides has no strange instance, but it moves their means.
    positive_mean = torch.stack([read().mean(dim=0) for read in positive]).mean(dim=0)
    contrasts = torch.stack([*seeds, positive_mean - background.bag_means.mean(dim=0)])
    for _ in range(1 + REFINEMENTS):
        weights = contrasts @ background.precision
        high, witnesses = _witnesses(positive, weights)
        low, false_witnesses = _witnesses(background.bags, weights)
        contrasts = witnesses - false_witnesses

    auroc = (high[:, None] > low).float().mean(dim=(0, 1))
    spread = (high.var(dim=0, correction=0) + low.var(dim=0, correction=0)).sqrt() + 1e-6
    separation = (high.mean(dim=0) - low.mean(dim=0)) / spread
    best = (auroc + 1e-3 * separation).argmax()
    high, low = high[:, best], low[:, best]
    # The two kinds of bag start at log-odds of about 2 and -2.
    scale = 2 / torch.cat([high, low]).std().clamp(min=1e-6)
    return scale * weights[best], -scale * (high.mean() + low.mean()) / 2


def _witnesses(bags: Sequence[ReadBag], weights: Tensor) -> tuple[Tensor, Tensor]:
    """Under each of K discriminants: the bags' scores (bags, K), and the mean witness (K, D)."""
    scores, total = [], torch.zeros_like(weights)
    for read in bags:
        instances = read()
        top = (weights @ instances.T).topk(min(WITNESSES, len(instances)))
        scores.append(top.values.mean(dim=1))
        total += instances[top.indices].mean(dim=1)
    return torch.stack(scores), total / len(bags)
