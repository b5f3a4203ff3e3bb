"""What every multiple-instance model takes and gives."""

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
# Sparse features, such as word counts, share one scale: their own would magnify the rarest.
SPARSE_SHARE = 0.1
# Adam moves every parameter at one pace, and a lone bias has much further to go than a weight.
BIAS_GAIN = 10.0


@dataclass(frozen=True)
class Output:
    """What a model gives for a batch: one logit per class. Values at padding mean nothing.

    Attributes:
        bag_logits: (B, classes).
        instance_logits: (B, N, classes), each instance's own prediction.
        weights: (B, N), how much each instance counts.
        evidence: (B, N, classes), which sums over the instances to `bag_logits`.
    """

    bag_logits: Tensor
    instance_logits: Tensor | None = None
    weights: Tensor | None = None
    evidence: Tensor | None = None


class Standardiser(nn.Module):
    """Z-scores along the instances' first axis: the features of a vector, or an image's colours."""

    mean: Tensor
    std: Tensor

    def __init__(self, instance_shape: tuple[int, ...]) -> None:
        super().__init__()
        shape = (instance_shape[0], *[1] * (len(instance_shape) - 1))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("std", torch.ones(shape))

    def fit(self, instances: Tensor) -> None:
        values = instances.transpose(0, 1).flatten(1)
        if values.count_nonzero() < SPARSE_SHARE * values.numel():
            self.std.fill_(float(values.std()) or 1.0)
            return
        std, mean = torch.std_mean(values, dim=1, correction=0)
        varying = std[std > 1e-6 * mean.abs()]
        floor = SMALLEST_STD_SHARE * float(varying.median()) if len(varying) else 1.0
        self.mean.copy_(mean.view_as(self.mean))
        self.std.copy_(std.clamp(min=floor).view_as(self.std))

    def forward(self, instances: Tensor) -> Tensor:
        return torch.addcmul(-self.mean / self.std, instances, 1 / self.std)


class MILModel(nn.Module, ABC):
    """A model in two steps, so that a bag too large for memory can be embedded in pieces.

    Attributes:
        independent_instances: Whether an instance's logits are the same in any bag. Only then can
            they be read as a prediction about that instance.
        reads_series: Whether `embed` reads a bag in order and as a whole.
        reads_neighbours: Whether `pool` needs instances to have their neighbours with them.
        instance_dropout: The share of a bag to leave out of a step, unless the schedule says.
        background: The class whose bags' instances are all trained to be of it, if there is one.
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
        """A look at the training bags before the first step, for a model that wants one."""

    def varied(self, batch: Batch) -> Batch:
        """A training batch, changed in ways that the model should learn to ignore."""
        return batch

    @abstractmethod
    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        """(B, N, ...) instances to (B, N, width)."""

    @abstractmethod
    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output: ...

    def forward(self, batch: Batch) -> Output:
        return self.pool(self.embed(batch.instances, batch.mask), batch.mask, batch.positions)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        """The training loss of each bag, (B,)."""
        return self.objective.losses(self(batch).bag_logits, labels)


def one_of(option: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise InputError(f"This model has no {option} '{value}'. Choose from {', '.join(choices)}.")
    return value


def per_instance(function: Callable[[Tensor], Tensor], instances: Tensor, mask: Tensor) -> Tensor:
    """Apply a function of (n, ...) to the real instances of a batch. Padding becomes zero."""
    if not mask.is_cpu:  # To find the padding, a GPU would have to be waited for.
        values = function(instances.flatten(0, 1)).unflatten(0, mask.shape)
        return values * mask.view(*mask.shape, *[1] * (values.ndim - 2))
    if mask.all():
        return function(instances.flatten(0, 1)).unflatten(0, mask.shape)
    # Whole rows are copied several times as fast as they are picked by a mask.
    values = function(instances.flatten(0, 1).index_select(0, mask.ravel().nonzero()[:, 0]))
    return values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)


def even_weights(mask: Tensor) -> Tensor:
    return mask / mask.sum(dim=1, keepdim=True)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """(B, N, K) to (B, K)."""
    return (values * even_weights(mask)[..., None]).sum(dim=1)
