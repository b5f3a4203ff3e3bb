"""The conjunctive model for a study with a background class, such as normal against tumour."""

from collections.abc import Sequence
from typing import Literal, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.backbones import Dropout, instance_network
from patchlight.models.bags import Bag, Batch
from patchlight.models.base import BIAS_GAIN, MILModel, Output, one_of, per_instance
from patchlight.models.poolings import SoftmaxGate, weighted_sum
from patchlight.models.position import neighbourhood_mean, require_positions, sinusoid
from patchlight.models.witnesses import find_lesions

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
