"""The lesion detector: the default model of a study with a background class, such as normal.

From random weights, gradient descent often settles on normal tissue that happens to be commoner in
the positive slides, and never finds a lesion of ten patches in ten thousand. So the detector is
initialised by `find_lesions`, which tries many linear discriminants and keeps the best. Each is
seeded by the instances of one positive bag that are least like the background. A bag's witnesses
are its instances that score highest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch, collate, sample_rows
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

# An instance's weight is this share of the weight of the one that ranks just above it. The first
# five instances then have 92% of the weight, in a bag of any size.
RANK_DECAY = 0.6
WEIGHTED_INSTANCES = 64
# Gradients are most of a step's cost, so only the weighted instances and this many others get one.
SAMPLED_INSTANCES = 128
# In a bag with a lesion, an instance is cold if its log-odds of being background are above this.
COLD_LOG_ODDS = 1.0
# The input dropout is set to keep about this many features, but its rate stays within the limits.
# A long feature vector is more redundant than a short one, and so needs more dropout.
KEPT_FEATURES = 400
INPUT_DROPOUT_LIMITS = (0.3, 0.6)

# The search for lesions reads at most this many bags of a class, and instances of a bag.
SEARCH_BAGS = 48
SEARCH_INSTANCES = 16_384
WITNESSES = 2
MOST_SEEDS = 32
REFINEMENTS = 2
# About this many instances of each background bag go into the covariance.
COVARIANCE_SAMPLE = 400
# Added to each variance, so that directions in which the background hardly varies do not decide.
SHRINKAGE = 0.03

# Returns a bag's standardised instances, (N, features). The search reads bags again in each round,
# so that it need not keep them in memory.
ReadBag = Callable[[], Tensor]


class LesionDetector(MILModel):
    """Classifies each instance alone, and weighs the instances by their rank in the bag.

    The loss on the bag trains only the few instances that have weight. In a background bag that is
    enough, since all the others are colder. In any other bag, all hot instances are trained as
    that bag's class, or a large lesion would be hot only where it is clearest.

    Those two losses can be met by whatever sets whole slides apart, such as a hospital's stain or
    the stroma of tumours. So a third widens the gap between the hot and the cold instances of one
    bag, which only differences within a slide can do.

    Args:
        background: The class whose bags hold no instance of another class.
        width: The hidden layer's size, a multiple of 4. A linear path runs beside that layer.
        dropout: On the hidden layer.
        input_dropout: On the features. By default it grows with their number.
        position: With "weights", the weights also depend on a sinusoid of the position.
        neighbours: Whether an instance's weight also depends on the mean embedding around it.
        lesion_loss: The weight of the loss on the hot instances of bags with a lesion. The loss on
            the bag has weight 1.
        contrast_loss: The weight of the loss on the gap between their hot and cold instances.
        witness_start: Whether the weights are initialised by a search for the lesion.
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
        input_dropout: float | None = None,
        position: Literal["none", "weights"] = "none",
        neighbours: bool = False,
        lesion_loss: float = 2.0,
        contrast_loss: float = 4.0,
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
        self.lesion_loss = lesion_loss
        self.contrast_loss = contrast_loss
        self.witness_start = witness_start
        if input_dropout is None:
            share = 1 - KEPT_FEATURES / instance_shape[0]
            input_dropout = float(np.clip(share, *INPUT_DROPOUT_LIMITS))
        self.input_dropout = Dropout(input_dropout)
        self.dropout = Dropout(dropout)
        self.backbone = instance_network(instance_shape, width)
        self.classifier = nn.Linear(width, classes, bias=False)
        self.linear = nn.Linear(instance_shape[0], classes, bias=False)
        self.bias = nn.Parameter(torch.zeros(classes))
        self.gate = SoftmaxGate(width) if neighbours or self.has_position else None
        self.context = nn.Linear(width, width, bias=False) if neighbours else None

    @torch.no_grad()
    def prepare(self, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator) -> None:
        if not self.witness_start:
            return
        self.classifier.weight.zero_()
        self.linear.weight.zero_()
        for label, (weight, bias) in find_lesions(self, bags, labels, self.background, rng).items():
            self.linear.weight[label] = weight
            self.bias[label] = bias / BIAS_GAIN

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
            gates, _ = self.gate(context, weights > 0)
            weights = weights * gates
        return weighted_sum(logits, weights / weights.sum(dim=1, keepdim=True))

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        # A cheap pass over all instances chooses the rows that get a gradient.
        all_logits = per_instance(self._logits_without_dropout, batch.instances, batch.mask)
        rows, counts = self._sample(all_logits, batch.mask)
        is_real = counts > 0
        bags = torch.arange(len(rows), device=rows.device)[:, None]
        positions = None if batch.positions is None else batch.positions[bags, rows]
        # index_select copies rows several times as fast as indexing with two tensors does.
        flat_rows = (bags * all_logits.shape[1] + rows).ravel()
        sampled = batch.instances.flatten(0, 1).index_select(0, flat_rows).unflatten(0, rows.shape)
        output = self(Batch(sampled, is_real, positions))

        # Instances are judged without dropout, and trained with it.
        odds = _log_odds(all_logits[bags, rows])
        is_hot = _of_label(odds, labels) > 0
        is_cold = odds[..., self.background] > COLD_LOG_ODDS
        instance_losses = functional.cross_entropy(
            output.instance_logits.transpose(1, 2),
            labels[:, None].expand_as(rows),
            reduction="none",
        )
        lesion_odds = _of_label(output.instance_logits, labels)
        lesion_odds = lesion_odds - output.instance_logits[..., self.background]

        bag_term = self.objective.losses(output.bag_logits, labels)
        hot_term = _weighted_mean(instance_losses, counts * is_hot)
        contrast_term = _contrast(lesion_odds, counts * is_hot, counts * is_cold)
        instance_terms = self.lesion_loss * hot_term + self.contrast_loss * contrast_term
        return bag_term + instance_terms.masked_fill(labels == self.background, 0)

    @torch.no_grad()
    def _logits_without_dropout(self, instances: Tensor) -> Tensor:
        """The logits of `embed`, without dropout or gradients.

        The standardisation is folded into the weights, since they are fewer than the features.
        """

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
        """The rows to train on, and how many of its bag's instances each row stands for."""
        # Ranked instances have priority 2, other instances a random one below 1, and padding -1.
        priority = torch.rand_like(logits[..., 0]).scatter(1, self._ranked(logits, mask), 2.0)
        priority = priority.masked_fill(~mask, -1)
        size = mask.shape[1]
        if not self.reads_neighbours:
            size = min(size, WEIGHTED_INSTANCES + SAMPLED_INSTANCES)
        drawn, rows = priority.topk(size)
        is_ranked = drawn > 1
        is_sampled = (drawn >= 0) & (drawn <= 1)
        unranked = mask.sum(dim=1) - is_ranked.sum(dim=1)
        per_sampled_row = unranked / is_sampled.sum(dim=1).clamp(min=1)
        return rows, is_ranked + is_sampled * per_sampled_row[:, None]

    def _context(self, hidden: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        """The gate's input: the hidden layer, with the position and the neighbours if asked."""
        seen = hidden + sinusoid(positions, hidden.shape[-1]) if self.has_position else hidden
        if self.context is None:
            return seen
        return seen + self.context(neighbourhood_mean(hidden, mask, positions))


def _log_odds(logits: Tensor) -> Tensor:
    """The log-odds of each class against the likeliest of the other classes."""
    if logits.shape[-1] == 2:
        return logits - logits.flip(-1)
    first, second = logits.topk(2).values.split(1, dim=-1)
    return logits - torch.where(logits == first, second, first)


def _of_label(values: Tensor, labels: Tensor) -> Tensor:
    """From (B, N, classes) to (B, N), for each bag's own class."""
    return values.take_along_dim(labels[:, None, None], dim=2)[..., 0]


def _contrast(odds: Tensor, hot_counts: Tensor, cold_counts: Tensor) -> Tensor:
    """Each bag's loss on telling its hot instances from its cold ones, by a threshold of its own.

    The threshold lies midway between the two groups, so raising the whole bag gains nothing. A bag
    that lacks either group has no loss.
    """
    midway = (_weighted_mean(odds, hot_counts) + _weighted_mean(odds, cold_counts)) / 2
    above = odds - midway[:, None]
    of_hot = _weighted_mean(functional.softplus(-above), hot_counts)
    of_cold = _weighted_mean(functional.softplus(above), cold_counts)
    has_both = hot_counts.any(dim=1) & cold_counts.any(dim=1)
    return has_both * (of_hot + of_cold)


def _weighted_mean(values: Tensor, counts: Tensor) -> Tensor:
    """The mean over a bag's instances, weighted by `counts`. It is 0 if all counts are 0."""
    return (values * counts).sum(dim=1) / counts.sum(dim=1).clamp(min=1)


@dataclass(frozen=True)
class Background:
    """The instances of background bags as a Gaussian, and the mean of each of those bags."""

    bags: Sequence[ReadBag]
    bag_means: Tensor
    mean: Tensor
    precision: Tensor

    @classmethod
    def of(cls, bags: Sequence[ReadBag]) -> "Background":
        means = []
        samples = []
        for read in bags:
            instances = read()
            means.append(instances.mean(dim=0))
            stride = max(1, len(instances) // COVARIANCE_SAMPLE)
            samples.append(instances[::stride].clone())
        sample = torch.cat(samples)
        mean = sample.mean(dim=0)
        covariance = (sample - mean).T @ (sample - mean) / len(sample)
        covariance.diagonal().add_(SHRINKAGE)
        return cls(bags, torch.stack(means), mean, torch.linalg.inv_ex(covariance).inverse)

    def outlier_offset(self, instances: Tensor) -> Tensor:
        """The mean offset of the few instances that are furthest from the background."""
        offsets = instances - self.mean
        distances = (offsets @ self.precision * offsets).sum(dim=1)
        furthest = distances.topk(min(WITNESSES, len(offsets))).indices
        return offsets[furthest].mean(dim=0)


def find_lesions(
    model: MILModel, bags: Sequence[Bag], labels: Tensor, background: int, rng: np.random.Generator
) -> dict[int, tuple[Tensor, Tensor]]:
    """For each class but the background, the weight and bias of its lesion's linear log-odds."""
    normal = Background.of(_sample_bags(background, model, bags, labels, rng))
    discriminants = {}
    for label in sorted(set(labels.tolist()) - {background}):
        positive = _sample_bags(label, model, bags, labels, rng)
        discriminants[label] = _find_discriminant(positive, normal)
    return discriminants


def _sample_bags(
    label: int, model: MILModel, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator
) -> list[ReadBag]:
    """A sample of one class's bags and of their instances, as the model sees them."""

    def read(bag: Bag, rows: np.ndarray | slice) -> Tensor:
        return model.standardise(collate([bag], [rows]).instances[0].to(model.device))

    if label not in labels:
        raise InputError(f"No bag has the label {label}, so no lesion can be searched for.")
    readers: list[ReadBag] = []
    for index in rng.permutation(np.flatnonzero(labels == label))[:SEARCH_BAGS]:
        rows = sample_rows(len(bags[index]), SEARCH_INSTANCES, rng)
        readers.append(partial(read, bags[index], rows))
    return readers


def _find_discriminant(
    positive: Sequence[ReadBag], background: Background
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a linear log-odds that separates positive bags by their witnesses."""
    seeds = [background.outlier_offset(read()) for read in positive[:MOST_SEEDS]]
    # A class that covers its slides has no outlying instance, but it shifts the slides' means.
    positive_mean = torch.stack([read().mean(dim=0) for read in positive]).mean(dim=0)
    seeds.append(positive_mean - background.bag_means.mean(dim=0))
    contrasts = torch.stack(seeds)
    for _ in range(1 + REFINEMENTS):
        weights = contrasts @ background.precision
        positive_scores, witnesses = _witnesses(positive, weights)
        normal_scores, false_witnesses = _witnesses(background.bags, weights)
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


def _witnesses(bags: Sequence[ReadBag], weights: Tensor) -> tuple[Tensor, Tensor]:
    """Under each of K discriminants: the bags' scores (bags, K), and the mean witness (K, D)."""
    scores = []
    total = torch.zeros_like(weights)
    for read in bags:
        instances = read()
        top = (weights @ instances.T).topk(min(WITNESSES, len(instances)))
        scores.append(top.values.mean(dim=1))
        total += instances[top.indices].mean(dim=1)
    return torch.stack(scores), total / len(bags)
