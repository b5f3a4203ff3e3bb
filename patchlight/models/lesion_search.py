"""The search for a lesion, which initialises the models that look for one.

From random weights, gradient descent often settles on normal tissue that happens to be commoner in
the positive slides, and never finds a lesion of ten patches in ten thousand. So `find_lesions`
tries many linear discriminants and keeps the best. Each is seeded by the instances of one positive
bag that are least like the background. A bag's witnesses are its instances that score highest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchlight.errors import InputError
from patchlight.models.bags import Bag, read_rows, sample_rows, to_device
from patchlight.models.base import MILModel, Standardiser

# The search reads at most this many bags of a class, and instances of a bag.
SEARCH_BAGS = 48
SEARCH_INSTANCES = 16_384
WITNESSES = 2
MOST_SEEDS = 32
REFINEMENTS = 2
# About this many instances of each background bag go into the covariance.
COVARIANCE_SAMPLE = 400
# Added to each variance, so that directions in which the background hardly varies do not decide.
SHRINKAGE = 0.03
# Small bags are whitened together, up to about this many instances. One by one they take longer.
WHITENED_TOGETHER = 2048


@dataclass(frozen=True)
class Sample:
    """Some bags of one class, with the rows to read of each.

    Iterating gives each bag's features, not standardised. It reads them again, so that the search
    need not keep them in memory.
    """

    bags: Sequence[tuple[Bag, NDArray | slice]]
    standardise: Standardiser

    @classmethod
    def of(
        cls,
        label: int,
        model: MILModel,
        bags: Sequence[Bag],
        labels: Tensor,
        rng: np.random.Generator,
    ) -> "Sample":
        if label not in labels:
            raise InputError(f"No bag has the label {label}, so no lesion can be searched for.")
        chosen = [bags[i] for i in rng.permutation(np.flatnonzero(labels == label))[:SEARCH_BAGS]]
        rows = [sample_rows(len(bag), SEARCH_INSTANCES, rng) for bag in chosen]
        return cls(list(zip(chosen, rows, strict=True)), model.standardise)

    def __iter__(self) -> Iterator[Tensor]:
        for bag, rows in self.bags:
            yield to_device(read_rows(bag.instances, rows), self.standardise.mean.device)

    def mean(self) -> Tensor:
        """The standardised mean of the bags' means."""
        return self.standardise(torch.stack([bag.mean(dim=0) for bag in self]).mean(dim=0))

    def witnesses(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For K discriminants: the bags' scores (bags, K), and the mean witness (K, D)."""
        on_features, offsets = self.standardise.folded_into(weights, weights.new_zeros(()))
        scores = []
        total = torch.zeros_like(weights)
        for instances in self:
            top = (on_features @ instances.T).topk(min(WITNESSES, len(instances)))
            scores.append(top.values.mean(dim=1))
            total += torch.embedding(instances, top.indices).mean(dim=1)
        return torch.stack(scores) + offsets, self.standardise(total / len(self.bags))


@dataclass(frozen=True)
class Background:
    """The standardised instances of background bags as a Gaussian.

    `root` is the Cholesky factor of the covariance, which costs a sixth of its inverse.
    """

    sample: Sample
    mean: Tensor
    root: Tensor

    @classmethod
    def of(cls, sample: Sample) -> "Background":
        parts = [bag[:: max(1, len(bag) // COVARIANCE_SAMPLE)].clone() for bag in sample]
        instances = sample.standardise(torch.cat(parts))
        mean = instances.mean(dim=0)
        offsets = instances.sub_(mean)
        covariance = offsets.T @ offsets / len(offsets)
        covariance.diagonal().add_(SHRINKAGE)
        return cls(sample, mean, torch.linalg.cholesky_ex(covariance).L)

    def discriminants(self, contrasts: Tensor) -> Tensor:
        """Fisher's discriminant for each of (K, D) differences between two means."""
        return torch.cholesky_solve(contrasts.T, self.root).T

    def outlier_offsets(self, positive: Sample) -> Iterator[Tensor]:
        """For each bag, the mean offset of its instances that are furthest from the background."""
        for bags in _in_groups(positive):
            offsets = positive.standardise(torch.cat(bags)).sub_(self.mean)
            whitened = torch.linalg.solve_triangular(self.root.T, offsets, upper=True, left=False)
            distances = torch.linalg.vector_norm(whitened, dim=1)
            sizes = [len(bag) for bag in bags]
            for of_bag, distance in zip(offsets.split(sizes), distances.split(sizes), strict=True):
                yield of_bag[distance.topk(min(WITNESSES, len(distance))).indices].mean(dim=0)


def _in_groups(sample: Sample) -> Iterator[list[Tensor]]:
    group: list[Tensor] = []
    for bag in sample:
        group.append(bag)
        if sum(len(each) for each in group) >= WHITENED_TOGETHER:
            yield group
            group = []
    if group:
        yield group


def find_lesions(
    model: MILModel, bags: Sequence[Bag], labels: Tensor, background: int, rng: np.random.Generator
) -> dict[int, tuple[Tensor, Tensor]]:
    """For each class but the background, the weight and bias of its lesion's linear log-odds."""
    normal = Background.of(Sample.of(background, model, bags, labels, rng))
    discriminants = {}
    for label in sorted(set(labels.tolist()) - {background}):
        positive = Sample.of(label, model, bags, labels, rng)
        discriminants[label] = _find_discriminant(positive, normal)
    return discriminants


def _find_discriminant(positive: Sample, background: Background) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear log-odds that separates positive bags by their witnesses."""
    seeds = list(background.outlier_offsets(replace(positive, bags=positive.bags[:MOST_SEEDS])))
    # A class that covers its slides has no outlying instance, but it shifts the slides' means.
    seeds.append(positive.mean() - background.sample.mean())
    contrasts = torch.stack(seeds)
    for _ in range(1 + REFINEMENTS):
        weights = background.discriminants(contrasts)
        positive_scores, witnesses = positive.witnesses(weights)
        normal_scores, false_witnesses = background.sample.witnesses(weights)
        contrasts = witnesses - false_witnesses

    best = _best_column(positive_scores, normal_scores)
    positive_scores = positive_scores[:, best]
    normal_scores = normal_scores[:, best]
    # Positive bags begin at a log-odds of about 2, and background bags at about -2.
    scale = 2 / torch.cat([positive_scores, normal_scores]).std().clamp(min=1e-6)
    bias = -scale * (positive_scores.mean() + normal_scores.mean()) / 2
    return scale * weights[best], bias


def _best_column(positive: Tensor, normal: Tensor) -> Tensor:
    """The column of (bags, K) scores with the highest AUROC. The wider separation breaks a tie."""
    auroc = (positive[:, None] > normal).float().mean(dim=(0, 1))
    variance = positive.var(dim=0, correction=0) + normal.var(dim=0, correction=0)
    separation = (positive.mean(dim=0) - normal.mean(dim=0)) / (variance.sqrt() + 1e-6)
    return (auroc + 1e-3 * separation).argmax()
