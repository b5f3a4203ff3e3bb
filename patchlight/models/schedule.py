"""How long and how fast to train."""

import math
from dataclasses import dataclass

from patchlight.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How to train.

    Attributes:
        epochs: The most passes over the bags.
        patience: Stop after this many epochs in a row with a clearly worse validation loss.
        learning_rate: Of AdamW.
        weight_decay: Of AdamW.
        anneal: Whether the learning rate falls to zero over the epochs, along a cosine.
        bags_per_step: Bags whose gradients make one step. By default a sixteenth of them, from 2
            to 32, so that an epoch is about as many steps in any cohort.
        instances_per_bag: A step sees a fresh sample of at most this many instances of a bag.
        instance_dropout: The share of each bag that a step leaves out, whatever its size. By
            default, what suits the model.
        averaging: How much of the running average of the weights a step keeps. 0 turns it off.
    """

    epochs: int = 25
    patience: int = 5
    learning_rate: float = 1e-3
    weight_decay: float = 1.0
    anneal: bool = False
    bags_per_step: int | None = None
    instances_per_bag: int = 4096
    instance_dropout: float | None = None
    averaging: float = 0.98

    def __post_init__(self) -> None:
        if min(self.epochs, self.patience, self.instances_per_bag, self.step_size(1)) < 1:
            raise InputError("A schedule's counts must be at least 1.")
        if not (0 <= (self.instance_dropout or 0) < 1 and 0 <= self.averaging < 1):
            raise InputError("instance_dropout and averaging must be at least 0 and below 1.")

    def step_size(self, bags: int, least: int = 2) -> int:
        return min(max(bags // 16, least), 32) if self.bags_per_step is None else self.bags_per_step

    def rate_at(self, epoch: int) -> float:
        """The learning rate in an epoch, counting from 1."""
        fall = (1 + math.cos(math.pi * (epoch - 1) / self.epochs)) / 2
        return self.learning_rate * (fall if self.anneal else 1)
