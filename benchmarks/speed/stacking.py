"""Would the lesion detector's networks train sooner as one stacked model than one after another?"""

import timeit
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from benchmarks.common import print_table
from patchlight.models.bags import Batch
from patchlight.models.detector import LesionDetector
from patchlight.threads import use_cpus

# A step on OCELOT: bags, patches and features.
STEP = (9, 49, 1024)
# The members of one fold, and those of five folds.
NETWORKS = (3, 15)


class _Loss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.detector = LesionDetector(STEP[-1:], classes=2)

    def forward(self, instances: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        return self.detector.loss(Batch(instances, mask), labels).sum()


def step_ms(networks: int) -> tuple[float, float]:
    """The time of one network's loss and gradients: in a loop, and stacked."""
    losses = [_Loss() for _ in range(networks)]
    state = stack_module_state(losses)
    instances = torch.randn(networks, *STEP)
    mask = torch.ones(networks, *STEP[:2], dtype=torch.bool)
    labels = torch.randint(2, (networks, STEP[0]))

    def in_a_loop() -> None:
        for loss, *batch in zip(losses, instances, mask, labels, strict=True):
            loss(*batch).backward()

    def of_one(state: tuple[dict, dict], *batch: Tensor) -> Tensor:
        return functional_call(losses[0], state, batch)

    def stacked() -> None:
        vmap(of_one, randomness="different")(state, instances, mask, labels).sum().backward()

    def ms(step: Callable[[], None]) -> float:
        return 1000 * min(timeit.repeat(step, number=10, repeat=5)) / (10 * networks)

    stacked_ms = ms(stacked)
    return ms(in_a_loop), stacked_ms


def main() -> None:
    rows = []
    # vmap warns that it loops over the networks for one small operation of the dropout.
    with use_cpus(1), warnings.catch_warnings(action="ignore"):
        for networks in NETWORKS:
            looped, stacked = step_ms(networks)
            rows.append([networks, f"{looped:.2f}", f"{stacked:.2f}", f"{stacked / looped:.2f}"])
    print_table(["Networks", "In a loop, ms", "Stacked, ms", "Ratio"], rows)
