"""The base class of multiple-instance models, their output, and helpers for padded batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch
from patchlight.models.objective import CrossEntropy, Objective

# A feature that hardly varies in training must not be magnified without bound in new data.
SMALLEST_STD_SHARE = 0.25
# Features are sparse if a smaller share than this is nonzero, as with word counts. Sparse features
# share one scale, because a scale for each would magnify the rarest.
SPARSE_SHARE = 0.1
# Some biases are multiplied by this. Adam moves all parameters at the same rate, and a single bias
# has to move much further than any one weight.
BIAS_GAIN = 10.0
VALUES_IN_CACHE = 200_000


@dataclass(frozen=True)
class Output:
    """What a model gives for a batch: one logit per class. Values at padding mean nothing.

    Attributes:
        bag_logits: (B, classes).
        instance_logits: (B, N, classes), each instance's own prediction.
        weights: (B, N), how much each instance counts.
        evidence: (B, N, classes), which sums over the instances to `bag_logits`.
        attention_logits: (B, N), the weights before their softmax over the bag.
    """

    bag_logits: Tensor
    instance_logits: Tensor | None = None
    weights: Tensor | None = None
    evidence: Tensor | None = None
    attention_logits: Tensor | None = None


class Standardiser(nn.Module):
    """Z-scores along the instances' first axis: the features of a vector, or an image's colours."""

    mean: Tensor
    std: Tensor

    def __init__(self, instance_shape: tuple[int, ...]) -> None:
        super().__init__()
        shape = (instance_shape[0], *(1 for _ in instance_shape[1:]))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def fit(self, instances: Tensor) -> None:
        values = instances.movedim(1, -1).flatten(end_dim=-2)
        if values.count_nonzero() < SPARSE_SHARE * values.numel():
            shared_std = float(values.std())
            self.std.fill_(shared_std if shared_std else 1.0)
            return
        mean = values.mean(dim=0)
        # In pieces that stay in the cache, this is several times as fast as torch.std.
        pieces = values.split(max(1, VALUES_IN_CACHE // len(mean)))
        squares = torch.stack([(piece - mean).square_().sum(dim=0) for piece in pieces])
        std = (squares.sum(dim=0) / len(values)).sqrt()
        varying = std[std > 1e-6 * mean.abs()]
        floor = SMALLEST_STD_SHARE * float(varying.median()) if len(varying) else 1.0
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(std.clamp(min=floor).view_as(self.std))

    def forward(self, instances: Tensor) -> Tensor:
        return torch.addcmul(-self.mean / self.std, instances, 1 / self.std)

    def folded_into(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A linear layer on z-scores, as one on the features. That saves a pass over a bag."""
        scaled = weight / self.std
        return scaled, bias - scaled @ self.mean


class MILModel(nn.Module, ABC):
    """A model in two steps, so that a bag too large for memory can be embedded in pieces.

    Attributes:
        independent_instances: Whether an instance's logits are the same in any bag. Only then can
            they be read as a prediction about that instance.
        reads_series: Whether `embed` reads a bag in order and as a whole.
        reads_neighbours: Whether `pool` needs instances to have their neighbours with them.
        instance_dropout: The share of a bag to leave out of a step, unless the schedule says.
        background: The class, if any, in whose bags it is trained to find no other class.
        objective: What its outputs are trained towards.
    """

    independent_instances = False
    reads_series = False
    reads_neighbours = False
    instance_dropout = 0.0
    background: int | None = None
    objective: Objective = CrossEntropy()

    def __init__(self, instance_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.standardise = Standardiser(instance_shape)

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    def prepare(self, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator) -> None:
        """Initialise the weights from the training bags. By default they stay random."""

    @abstractmethod
    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        """(B, N, ...) instances to (B, N, width)."""

    @abstractmethod
    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        """Combine the (B, N, width) embeddings of complete bags into their output."""

    def forward(self, batch: Batch) -> Output:
        return self.pool(self.embed(batch.instances, batch.mask), batch.mask, batch.positions)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        """The training loss of each bag, (B,)."""
        return self.objective.losses(self(batch).bag_logits, labels)


def one_of(option: str, value: str, choices: Collection[str]) -> str:
    """The value of a model's option, if it is among the choices."""
    if value not in choices:
        raise InputError(f"This model has no {option} '{value}'. Choose from {', '.join(choices)}.")
    return value


def feature_count(instance_shape: tuple[int, ...]) -> int:
    if len(instance_shape) != 1:
        raise InputError(f"This model takes feature vectors, and not a shape of {instance_shape}.")
    return instance_shape[0]


def per_instance(function: Callable[[Tensor], Tensor], instances: Tensor, mask: Tensor) -> Tensor:
    """Apply a function of (n, ...) to the real instances of a batch. Padding becomes zero."""
    flat = instances.flatten(0, 1)
    if not mask.is_cpu:
        # The padding is computed too, because locating it would mean waiting for the GPU.
        values = function(flat).unflatten(0, mask.shape)
        return values * mask.view(*mask.shape, *(1 for _ in values.shape[2:]))
    if mask.all():
        return function(flat).unflatten(0, mask.shape)
    # index_select copies rows several times as fast as indexing with a mask does.
    real_rows = mask.ravel().nonzero()[:, 0]
    values = function(flat.index_select(0, real_rows))
    return values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)


def even_weights(mask: Tensor) -> Tensor:
    """(B, N) weights that are equal over each bag's real instances, and sum to 1."""
    return mask / mask.sum(dim=1, keepdim=True)


def masked_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    """The softmax over each bag's real instances, which are along the last axis."""
    return logits.masked_fill(~mask, -torch.inf).softmax(dim=-1)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over each bag's real instances, from (B, N, K) to (B, K)."""
    return (values * even_weights(mask)[..., None]).sum(dim=1)
