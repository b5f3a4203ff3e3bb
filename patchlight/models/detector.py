"""The lesion detector: the default model of a study with a background class, such as normal."""

from collections.abc import Sequence
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch
from patchlight.models.base import BIAS_GAIN, MILModel, Output, one_of
from patchlight.models.lesion_search import find_lesions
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
# Gradients are most of a step's cost, so only the weighted instances and a sample get one.
TRAINED_INSTANCES = WEIGHTED_INSTANCES + 128
# In a bag with a lesion, an instance is cold if its log-odds of being background are above this.
COLD_LOG_ODDS = 1.0
# The input dropout is set to keep about this many features, but its rate stays within the limits.
# A long feature vector is more redundant than a short one, and so needs more dropout.
KEPT_FEATURES = 400
INPUT_DROPOUT_LIMITS = (0.3, 0.6)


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
        width: int = 16,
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
        logits, hidden = self._logits_and_hidden(instances, with_dropout=self.training)
        return logits if self.gate is None else torch.cat([logits, hidden], dim=-1)

    def _logits_and_hidden(self, instances: Tensor, with_dropout: bool) -> tuple[Tensor, Tensor]:
        """Padding is computed too, since leaving it out would copy the features, at more cost."""
        first = cast(nn.Linear, next(self.backbone.children()))
        layers = [(first.weight, first.bias), (self.linear.weight, BIAS_GAIN * self.bias)]
        if with_dropout:
            instances = self.input_dropout(self.standardise(instances))
        else:
            layers = [self.standardise.folded_into(*layer) for layer in layers]
        hidden, linear = (functional.linear(instances, *layer) for layer in layers)
        hidden = hidden.relu()
        if with_dropout:
            hidden = self.dropout(hidden)
        return self.objective.centre(self.classifier(hidden) + linear), hidden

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
        # Instances are judged without dropout, and trained with it.
        with torch.no_grad():
            judged, _ = self._logits_and_hidden(batch.instances, with_dropout=False)
        counts = batch.mask.float()
        if batch.mask.shape[1] > TRAINED_INSTANCES and not self.reads_neighbours:
            rows, counts = self._sample(judged, batch.mask)
            judged = _gathered(judged, rows)
            positions = None if batch.positions is None else _gathered(batch.positions, rows)
            batch = Batch(_gathered(batch.instances, rows), counts > 0, positions)
        output = self(batch)

        odds = _log_odds(judged)
        is_hot = _of_label(odds, labels) > 0
        is_cold = odds[..., self.background] > COLD_LOG_ODDS
        instance_losses = functional.cross_entropy(
            output.instance_logits.transpose(1, 2),
            labels[:, None].expand_as(counts),
            reduction="none",
        )
        lesion_odds = _of_label(output.instance_logits, labels)
        lesion_odds = lesion_odds - output.instance_logits[..., self.background]

        bag_term = self.objective.losses(output.bag_logits, labels)
        hot_shares = _shares(counts * is_hot)
        hot_term = _mean(instance_losses, hot_shares)
        contrast_term = _contrast(lesion_odds, hot_shares, _shares(counts * is_cold))
        instance_terms = self.lesion_loss * hot_term + self.contrast_loss * contrast_term
        return bag_term + instance_terms.masked_fill(labels == self.background, 0)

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
        drawn, rows = priority.topk(TRAINED_INSTANCES)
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


def _gathered(values: Tensor, rows: Tensor) -> Tensor:
    """Each bag's `rows` of (B, N, ...) values."""
    starts = values.shape[1] * torch.arange(len(rows), device=rows.device)
    # index_select copies rows several times as fast as indexing with two tensors does.
    flat = values.flatten(0, 1).index_select(0, (starts[:, None] + rows).ravel())
    return flat.unflatten(0, rows.shape)


def _log_odds(logits: Tensor) -> Tensor:
    """The log-odds of each class against the likeliest of the other classes."""
    if logits.shape[-1] == 2:
        return logits - logits.flip(-1)
    first, second = logits.topk(2).values.split(1, dim=-1)
    return logits - torch.where(logits == first, second, first)


def _of_label(values: Tensor, labels: Tensor) -> Tensor:
    """From (B, N, classes) to (B, N), for each bag's own class."""
    return values.take_along_dim(labels[:, None, None], dim=2)[..., 0]


def _contrast(odds: Tensor, hot_shares: Tensor, cold_shares: Tensor) -> Tensor:
    """Each bag's loss on telling its hot instances from its cold ones, by a threshold of its own.

    The threshold lies midway between the two groups, so raising the whole bag gains nothing. A bag
    that lacks either group has no loss.
    """
    midway = _mean(odds, (hot_shares + cold_shares) / 2)
    above = odds - midway[:, None]
    of_hot = _mean(functional.softplus(-above), hot_shares)
    of_cold = _mean(functional.softplus(above), cold_shares)
    has_both = hot_shares.any(dim=1) & cold_shares.any(dim=1)
    return has_both * (of_hot + of_cold)


def _shares(counts: Tensor) -> Tensor:
    """Weights that sum to 1 over each bag, or are all 0 if the bag's counts are."""
    return counts / counts.sum(dim=1, keepdim=True).clamp(min=1)


def _mean(values: Tensor, shares: Tensor) -> Tensor:
    return (values * shares).sum(dim=1)
