"""The conjunctive model for a study with a background class, such as normal against tumour."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch, collate
from patchlight.models.base import BIAS_GAIN, MILModel, Output, one_of, per_instance
from patchlight.models.poolings import (
    Dropout,
    SoftmaxGate,
    instance_network,
    neighbourhood_mean,
    require_positions,
    sinusoid,
    weighted_sum,
)
from patchlight.models.trainer import sample_rows

# A first guess at what a lesion looks like, from bag labels alone.
# From a random start, gradient descent often settles on normal tissue that happens to be commoner
# in
# the positive slides, and never finds a lesion of ten patches in ten thousand. So training starts
# from the best of many linear discriminants, each seeded by what is least like the background in
# one
# positive bag. A bag's witnesses are its instances that score highest.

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


# Each instance weighs this much of the one before it, so the first five have 92% in any bag.
RANK_DECAY = 0.6
WEIGHTED_INSTANCES = 64
# Only the weighted instances and this many others get a gradient, which is most of the cost.
SAMPLED_INSTANCES = 128


class LesionDetector(MILModel):
    """Classifies each instance alone, and weighs the instances by their rank in the bag.

    A loss on the bag trains only the few instances that have weight. The rest are held to what the
    labels imply, which makes an instance's probability mean something: every instance of a
    background bag is background, and the clearest instances of any other bag share its label.

    Args:
        background: The class whose bags hold no instance of another class.
        width: The hidden layer's size, a multiple of 4. A linear path runs beside it.
        dropout: On the hidden layer.
        input_dropout: On the features.
        position: "weights" lets a sinusoid of the position move the weights.
        neighbours: Whether the mean embedding around an instance may move its weight.
        background_loss: For the instances of background bags, beside 1 for the bag's own loss.
        lesion_loss: For the clear instances of the other bags.
        mean_loss: For the bag as its mean logit tells it, which teaches widespread, faint signs.
        stain_shift: Accepted from earlier programs and models. It does nothing.
        witness_start: Whether training starts from a search for the lesion, or at random.
    """

    independent_instances = True
    background: int

    def __init__(
        self,
        instance_shape: tuple[int, ...],
        classes: int,
        background: int = 0,
        width: int = 64,
        dropout: float = 0.0,
        input_dropout: float = 0.3,
        position: Literal["none", "weights"] = "none",
        neighbours: bool = False,
        background_loss: float = 3.0,
        lesion_loss: float = 3.0,
        mean_loss: float = 0.1,
        stain_shift: float = 0.0,
        witness_start: bool = True,
    ) -> None:
        super().__init__(instance_shape)
        if len(instance_shape) != 1 or background not in range(classes) or width < 4 or width % 4:
            raise InputError(
                "With a background, instances must be feature vectors, the background a class "
                f"number from 0 to {classes - 1}, and the width a multiple of 4."
            )
        self.background = background
        self.has_position = one_of("position", position, ["none", "weights"]) == "weights"
        self.reads_neighbours = neighbours
        self.background_loss, self.lesion_loss = background_loss, lesion_loss
        self.mean_loss, self.witness_start = mean_loss, witness_start
        self.input_dropout, self.dropout = Dropout(input_dropout), Dropout(dropout)
        self.backbone = instance_network(instance_shape, width)
        self.classifier = nn.Linear(width, classes, bias=False)
        self.linear = nn.Linear(instance_shape[0], classes, bias=False)
        self.bias = nn.Parameter(torch.zeros(classes))
        self.mean_bias = nn.Parameter(torch.zeros(classes))
        self.gate = SoftmaxGate(width) if neighbours or self.has_position else None
        self.context = nn.Linear(width, width, bias=False) if neighbours else None

    @torch.no_grad()
    def prepare(self, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator) -> None:
        if not self.witness_start:
            return
        self.classifier.weight.zero_()
        self.linear.weight.zero_()
        for label, (weight, bias) in find_lesions(self, bags, labels, self.background, rng).items():
            self.linear.weight[label], self.bias[label] = weight, bias / BIAS_GAIN

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        """Each instance's logits, followed by its hidden layer if the weights need that."""
        return per_instance(self._embed, instances, mask)

    def _embed(self, instances: Tensor) -> Tensor:
        scaled = self.input_dropout(self.standardise(instances))
        hidden = self.dropout(self.backbone(scaled))
        logits = self.objective.centre(
            self.classifier(hidden) + self.linear(scaled) + BIAS_GAIN * self.bias
        )
        return logits if self.gate is None else torch.cat([logits, hidden], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        logits, hidden = embedded.tensor_split([len(self.bias)], dim=-1)
        ranked = self._ranked(logits, mask)
        by_rank = RANK_DECAY ** torch.arange(ranked.shape[1], device=mask.device)
        weights = torch.zeros_like(logits[..., 0]).scatter(1, ranked, by_rank.expand_as(ranked))
        weights = weights * mask
        if self.gate is not None:
            context = self._context(hidden, mask, require_positions(positions))
            weights = weights * self.gate(context, weights > 0)
        return weighted_sum(logits, weights / weights.sum(dim=1, keepdim=True))

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        plain = per_instance(self._plain_logits, batch.instances, batch.mask)
        rows, counts = self._sample(plain, batch.mask)
        bags = torch.arange(len(rows), device=rows.device)[:, None]
        positions = None if batch.positions is None else batch.positions[bags, rows]
        # Whole rows are copied several times as fast as they are indexed.
        chosen = batch.instances.flatten(0, 1).index_select(
            0, (bags * plain.shape[1] + rows).ravel()
        )
        output = self(Batch(chosen.unflatten(0, rows.shape), counts > 0, positions))

        is_background = (labels == self.background)[:, None]
        implied = counts * (is_background | _is_clear(plain[bags, rows], counts > 0, labels))
        each = functional.cross_entropy(
            output.instance_logits.transpose(1, 2),
            labels[:, None].expand_as(rows),
            reduction="none",
        )
        strength = torch.where(is_background[:, 0], self.background_loss, self.lesion_loss)
        mean_logits = _weighted_mean(output.instance_logits, counts[..., None])
        return (
            self.objective.losses(output.bag_logits, labels)
            + strength * _weighted_mean(each, implied)
            # Its own bias, since a bag's mean is cold even where its lesion is plain.
            + self.mean_loss
            * self.objective.losses(mean_logits + BIAS_GAIN * self.mean_bias, labels)
        )

    @torch.no_grad()
    def _plain_logits(self, instances: Tensor) -> Tensor:
        """`embed`'s logits with no dropout. The scaling goes into the weights, which are fewer."""

        def on_scaled(layer: nn.Linear, bias: Tensor) -> Tensor:
            weight = layer.weight / self.standardise.std
            return functional.linear(instances, weight, bias - weight @ self.standardise.mean)

        first = cast(nn.Linear, next(self.backbone.children()))
        hidden = on_scaled(first, first.bias).relu_()
        logits = self.classifier(hidden) + on_scaled(self.linear, BIAS_GAIN * self.bias)
        return self.objective.centre(logits)

    def _ranked(self, logits: Tensor, mask: Tensor) -> Tensor:
        """The instances that get weight, the least like the background first."""
        suspicion = -_log_odds(logits.detach())[..., self.background]
        most = min(WEIGHTED_INSTANCES, mask.shape[1])
        return suspicion.masked_fill(~mask, -torch.inf).topk(most).indices

    def _sample(self, logits: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to train on, and how many of its bag's instances each stands for."""
        priority = torch.rand_like(logits[..., 0]).scatter(1, self._ranked(logits, mask), 2.0)
        most = mask.shape[1] if self.reads_neighbours else WEIGHTED_INSTANCES + SAMPLED_INSTANCES
        drawn, rows = priority.masked_fill(~mask, -1).topk(min(most, mask.shape[1]))
        is_ranked, is_sampled = drawn > 1, (drawn >= 0) & (drawn <= 1)
        others = (mask.sum(dim=1) - is_ranked.sum(dim=1)) / is_sampled.sum(dim=1).clamp(min=1)
        return rows, is_ranked + is_sampled * others[:, None]

    def _context(self, hidden: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        seen = hidden + sinusoid(positions, hidden.shape[-1]) if self.has_position else hidden
        if self.context is None:
            return seen
        return seen + self.context(neighbourhood_mean(hidden, mask, positions))


def _log_odds(logits: Tensor) -> Tensor:
    """Each class against the likeliest of the others."""
    if logits.shape[-1] == 2:
        return logits - logits.flip(-1)
    first, second = logits.topk(2).values.split(1, dim=-1)
    return logits - torch.where(logits == first, second, first)


def _is_clear(logits: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
    """Instances with over a third of their bag's best log-odds for its label.

    A bar at 0 would let a lesion grow, an epoch at a time, into whatever borders it.
    """
    odds = _log_odds(logits).take_along_dim(labels[:, None, None], dim=2)[..., 0]
    odds = odds.masked_fill(~mask, -torch.inf)
    return odds > odds.amax(dim=1, keepdim=True).clamp(min=0) / 3


def _weighted_mean(values: Tensor, counts: Tensor) -> Tensor:
    """Over the instances. It is 0 where none counts."""
    return (values * counts).sum(dim=1) / counts.sum(dim=1).clamp(min=1)
