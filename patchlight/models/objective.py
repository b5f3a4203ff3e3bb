"""Training objectives: the loss on a model's outputs for each kind of target."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.bags import to_device
from patchlight.models.mean_pooling import LinearModel, cox, logistic, logistic_for_each, ridge


class Objective(ABC):
    """A loss on bags' outputs. By default each output is a number of its own.

    Attributes:
        needs_whole_step: Whether a bag's loss depends on the others, as in a ranking. The bags of a
            step then go through the model together.
        least_step: How many bags a step should have at least, unless the schedule says.
    """

    needs_whole_step = False
    least_step = 2

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each bag's loss, (B,), from (B, outputs) and the bags' targets."""

    def encode(self, targets: NDArray, outputs: int) -> Tensor:
        """The bags' targets as `losses` takes them. Raises InputError for invalid ones."""
        return torch.tensor(targets, dtype=torch.float32).reshape(len(targets), -1)

    def weights(self, targets: Tensor) -> Tensor:
        """How much each bag counts, 1 on average."""
        return torch.ones(len(targets), device=targets.device)

    def centre(self, outputs: Tensor) -> Tensor:
        """The outputs without any offset that does not affect the loss."""
        return outputs

    def strongest(self, outputs: Tensor, mask: Tensor) -> Tensor:
        """Max pooling, from (B, N, outputs) to (B, outputs)."""
        return outputs.masked_fill(~mask[..., None], -torch.inf).max(dim=1).values

    def condition(self, table: Tensor, targets: Tensor) -> Tensor:
        """Each bag's prior in MIVAE, from its target and a table with a row for each output."""
        return targets @ table

    def mean_pooling(self, means: NDArray, targets: NDArray, outputs: int) -> LinearModel | None:
        """A linear model of encoded targets on the bags' standardised means, if it has one."""
        return None


class CrossEntropy(Objective):
    """Targets are class numbers, there is a logit for each class, and every class counts alike."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets, reduction="none")

    def encode(self, targets: NDArray, outputs: int) -> Tensor:
        if targets.ndim != 1 or not np.isin(targets, np.arange(outputs)).all():
            raise InputError(f"Labels must be class numbers from 0 to {outputs - 1}.")
        return torch.tensor(targets, dtype=torch.int64)

    def weights(self, targets: Tensor) -> Tensor:
        counts = targets.bincount()
        return len(targets) / (counts[targets] * counts.count_nonzero())

    def centre(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(dim=-1, keepdim=True)

    def strongest(self, outputs: Tensor, mask: Tensor) -> Tensor:
        """Max pooling. Of two classes, class 0 is the background, and no instance supports it."""
        if outputs.shape[-1] == 2:
            outputs = outputs - outputs[..., :1]
        return self.centre(super().strongest(outputs, mask))

    def condition(self, table: Tensor, targets: Tensor) -> Tensor:
        return table[targets]

    def mean_pooling(self, means: NDArray, targets: NDArray, outputs: int) -> LinearModel:
        return logistic(means, targets, outputs)


class LeastSquares(Objective):
    """One output, for a target standardised by `mean` and `spread`. Outliers count linearly."""

    def __init__(self, mean: float, spread: float) -> None:
        self._mean = mean
        self._spread = spread

    def encode(self, targets: NDArray, outputs: int) -> Tensor:
        return super().encode((targets - self._mean) / self._spread, outputs)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.huber_loss(outputs, targets, reduction="none", delta=3.0)[:, 0]

    def mean_pooling(self, means: NDArray, targets: NDArray, outputs: int) -> LinearModel:
        return ridge(means, targets)


class BinaryCrossEntropy(Objective):
    """A logit for each of several targets, which are 1, 0 or NaN for not known.

    Within each target both values count alike, given the `shares` of ones in training.
    """

    def __init__(self, shares: NDArray) -> None:
        self._shares = torch.tensor(shares, dtype=torch.float32)

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        values = targets.nan_to_num()
        shares = to_device(self._shares, targets.device)
        balancing = (values / shares + (1 - values) / (1 - shares)) / 2
        weights = balancing.masked_fill(targets.isnan(), 0)
        return functional.binary_cross_entropy_with_logits(
            outputs, values, weights, reduction="none"
        ).mean(dim=1)

    def condition(self, table: Tensor, targets: Tensor) -> Tensor:
        return (targets - 0.5).nan_to_num() @ table

    def mean_pooling(self, means: NDArray, targets: NDArray, outputs: int) -> LinearModel:
        return logistic_for_each(means, targets)


class PartialLikelihood(Objective):
    """Cox's loss for a log hazard, with Breslow's ties. A target is a time, and 1 for an event."""

    needs_whole_step = True
    least_step = 32

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        risks = outputs[:, 0]
        times, events = targets.T
        at_risk = risks.expand(len(risks), -1).masked_fill(times < times[:, None], -torch.inf)
        # Shifting all risks leaves the likelihood the same, so a small penalty keeps them near 0.
        return events * (at_risk.logsumexp(dim=1) - risks) + 0.01 * risks.square()

    def condition(self, table: Tensor, targets: Tensor) -> Tensor:
        return (targets[:, 1:] - 0.5) @ table

    def mean_pooling(self, means: NDArray, targets: NDArray, outputs: int) -> LinearModel:
        return cox(means, targets)
