"""The optimisers that a `Schedule` can name, on torch's fused Adam step.

torch's optimiser classes import its compiler, which costs every process that trains 0.9 s of CPU
time (torch 2.14). A step of the detector on 1,024 features takes 55 microseconds here, 75 with the
class and `fused=True`, which gives the same weights, and 180 with `foreach=True`.
"""

from collections.abc import Callable, Iterable
from typing import cast

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from patchlight.models.schedule import OptimiserName

BETA1 = 0.9
BETA2 = 0.999
# As in TransMIL's code: after this many steps, the weights go half way back to where they were.
LOOKAHEAD_STEPS = 6
LOOKAHEAD_SHARE = 0.5


class Adam:
    """Adam, with the weight decay as a term of the gradient."""

    update: Callable[..., None] = staticmethod(adam)

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        self._weight_decay = weight_decay
        self._weights = list(weights)
        self._means = [torch.zeros_like(weight) for weight in self._weights]
        self._squares = [torch.zeros_like(weight) for weight in self._weights]
        self._steps = [weight.new_zeros(()) for weight in self._weights]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Update the weights that have a gradient, and clear their gradients."""
        trained = [i for i, weight in enumerate(self._weights) if weight.grad is not None]
        weights = [self._weights[i] for i in trained]
        self.update(
            params=weights,
            grads=[cast(Tensor, weight.grad) for weight in weights],
            exp_avgs=[self._means[i] for i in trained],
            exp_avg_sqs=[self._squares[i] for i in trained],
            max_exp_avg_sqs=[],
            state_steps=[self._steps[i] for i in trained],
            fused=True,
            amsgrad=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=rate,
            weight_decay=self._weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for weight in weights:
            weight.grad = None


class AdamW(Adam):
    """Adam, with the weight decay applied to the weights directly."""

    update = staticmethod(adamw)


class LookaheadRAdam(AdamW):
    """Rectified Adam (Liu et al. 2020) inside Lookahead (Zhang et al. 2019)."""

    def __init__(self, weights: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(weights, weight_decay)
        self._slow_weights = [weight.detach().clone() for weight in self._weights]
        self._step_count = 0

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._step_count += 1
        super().step(rate * _rectification(self._step_count))
        if self._step_count % LOOKAHEAD_STEPS == 0:
            torch._foreach_lerp_(self._slow_weights, self._weights, LOOKAHEAD_SHARE)
            torch._foreach_copy_(self._weights, self._slow_weights)


def _rectification(step: int) -> float:
    """RAdam's factor on the learning rate, which grows as the gradients' variance becomes known.

    In the first five steps there is no factor, and those steps only gather the moments.
    """
    longest = 2 / (1 - BETA2) - 1
    length = longest - 2 * step * BETA2**step / (1 - BETA2**step)
    if length <= 5:
        return 0.0
    known = (length - 4) * (length - 2) / length
    at_limit = (longest - 4) * (longest - 2) / longest
    return (known / at_limit) ** 0.5


OPTIMISERS: dict[OptimiserName, type[Adam]] = {
    "Adam": Adam,
    "AdamW": AdamW,
    "RAdam with Lookahead": LookaheadRAdam,
}
