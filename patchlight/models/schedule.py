"""How a network is trained. It imports no torch."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from patchlight.errors import InputError

OptimiserName = Literal["AdamW", "Adam", "RAdam with Lookahead"]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How to train.

    Attributes:
        epochs: The most passes over the bags.
        patience: Stop this many epochs after the last one that was kept. With None, all epochs
            are run and the last is kept.
        least_epochs: Training does not stop early before this epoch.
        warm_up_bags: No epoch's validation loss counts until this many bags have been trained on.
            In a small cohort, the lowest loss comes before the attention has formed.
        tolerance: An epoch is kept if its validation loss is within this many standard errors of
            the lowest so far. With 0, the epoch of the lowest loss is the result.
        optimiser: "Adam" adds the weight decay to the gradient, and the others apply it directly.
        learning_rate: Of the optimiser.
        weight_decay: Of the optimiser.
        anneal: Whether the learning rate falls to zero over the epochs, along a cosine.
        bags_per_step: Bags whose gradients make one step. By default a sixteenth of them, from 2
            to 32, so that an epoch is about as many steps in any cohort.
        instances_per_bag: A step sees a fresh sample of at most this many instances of a bag.
        instance_dropout: The share of each bag that a step leaves out, whatever its size. By
            default, what suits the model.
        averaging: How much of the running average of the weights a step keeps. 0 turns it off.
    """

    epochs: int = 25
    patience: int | None = 5
    least_epochs: int = 1
    warm_up_bags: int = 0
    tolerance: float = 1.0
    optimiser: OptimiserName = "AdamW"
    learning_rate: float = 1e-3
    weight_decay: float = 1.0
    anneal: bool = False
    bags_per_step: int | None = None
    instances_per_bag: int = 4096
    instance_dropout: float | None = None
    averaging: float = 0.98

    def __post_init__(self) -> None:
        counts = (self.epochs, self.patience, self.instances_per_bag, self.bags_per_step)
        if any(count is not None and count < 1 for count in counts):
            raise InputError("A schedule's counts must be at least 1.")
        is_dropout_valid = self.instance_dropout is None or 0 <= self.instance_dropout < 1
        if not (is_dropout_valid and 0 <= self.averaging < 1):
            raise InputError("instance_dropout and averaging must be at least 0 and below 1.")
        if self.optimiser not in get_args(OptimiserName):
            raise InputError(f"Choose the optimiser from {', '.join(get_args(OptimiserName))}.")

    def step_size(self, bags: int, least: int = 2) -> int:
        """How many bags make one step, in a cohort of this many bags."""
        if self.bags_per_step is not None:
            return self.bags_per_step
        return min(max(bags // 16, least), 32)

    def rate_at(self, epoch: int) -> float:
        """The learning rate in an epoch, counting from 1."""
        if not self.anneal:
            return self.learning_rate
        factor = (1 + math.cos(math.pi * (epoch - 1) / self.epochs)) / 2
        return self.learning_rate * factor

    def stops_after(self, epoch: int, kept_epoch: int) -> bool:
        """Whether training ends early after this epoch, given the last epoch that was kept."""
        if self.patience is None or epoch < self.least_epochs:
            return False
        return epoch - kept_epoch >= self.patience
