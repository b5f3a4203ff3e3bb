"""A number that follows how much of a bag is one kind of tissue, as a tumour's share does.

A linear model on the mean can predict such a number, but only by letting every normal patch count
a little for or against, and its map is noise. Here all other patches count nothing.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchlight.models.bags import Bag, collate
from patchlight.models.base import MILModel, Output, even_weights
from patchlight.models.poolings import weighted_sum
from patchlight.models.sampling import sample_rows
from patchlight.models.witnesses import Background, ReadBag, find_discriminant

MOST_BAGS, MOST_INSTANCES = 96, 16_384
FEWEST_BAGS = 12
MOST_UNEXPLAINED = 0.5
REFINEMENTS = 2
# Candidate limits between the tissue and the rest, by the share of all instances above them.
SHARES = np.geomspace(0.0005, 0.7, 25)
# The tissue's mean lies at this log-odds, and the limit at 0.
TYPICAL_LOG_ODDS = 10.0


class Burden(MILModel):
    """An instance's output is a base, plus a height times the probability that it is the tissue."""

    independent_instances = True

    def __init__(self, features: int) -> None:
        nn.Module.__init__(self)  # Its weights take the features as they are.
        self.tissue = nn.Linear(features, 1)
        self.base_and_height: Tensor
        self.register_buffer("base_and_height", torch.zeros(2))

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        base, height = self.base_and_height
        return base + height * self.tissue(instances).sigmoid()

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        return weighted_sum(embedded, even_weights(mask))


class _Fit(NamedTuple):
    weight: Tensor
    bias: Tensor
    line: NDArray
    error: float


@torch.no_grad()
def fit_burden(
    model: MILModel, bags: Sequence[Bag], values: NDArray, rng: np.random.Generator
) -> Burden | None:
    """The tissue whose share explains most of the values, if any does.

    `model` lends its scaling.
    """
    if len(bags) < FEWEST_BAGS:
        return None

    def read(bag: Bag, rows: NDArray | slice) -> Tensor:
        return model.standardise(collate([bag], [rows]).instances[0].to(model.device))

    order = np.argsort(values, kind="stable")
    order = order[np.unique(np.linspace(0, len(bags) - 1, MOST_BAGS).round().astype(int))]
    rising = [partial(read, bags[i], sample_rows(len(bags[i]), MOST_INSTANCES, rng)) for i in order]
    fits = (_fit(rising[::step], values[order][::step]) for step in (1, -1))
    best, scaling = min(fits, key=lambda fit: fit.error), model.standardise
    if not best.error < MOST_UNEXPLAINED * values[order].var():
        return None
    burden, weight = Burden(len(best.weight)).to(model.device), best.weight / scaling.std
    burden.tissue.weight.copy_(weight)
    burden.tissue.bias.copy_(best.bias - weight @ scaling.mean)
    burden.base_and_height.copy_(torch.tensor(best.line))
    return burden.eval()


def _fit(bags: Sequence[ReadBag], values: NDArray) -> _Fit:
    """For a tissue of which the first bags have the least, and the last the most."""
    third = len(bags) // 3
    background = Background.of(bags[:third])
    weight = find_discriminant(bags[: -third - 1 : -1], background)[0]
    fits = [_with_best_limit(weight, bags, values)]
    for _ in range(REFINEMENTS):
        total, count = torch.zeros_like(weight), 1e-6
        for read in bags[-third:]:
            instances = read()
            own = instances[instances @ fits[-1].weight + fits[-1].bias > 0]
            total, count = total + own.sum(dim=0), count + len(own)
        weight = (total / count - background.mean) @ background.precision
        fits.append(_with_best_limit(weight, bags, values))
    return min(fits, key=lambda fit: fit.error)


def _with_best_limit(weight: Tensor, bags: Sequence[ReadBag], values: NDArray) -> _Fit:
    scores = [read() @ weight for read in bags]
    ranked, fits = torch.cat(scores).sort(descending=True).values, []
    for above in np.ceil(SHARES * len(ranked)).astype(int):
        limit = ranked[above]
        steepness = TYPICAL_LOG_ODDS / (ranked[:above].mean() - limit + 1e-6)
        shares = torch.stack([((own - limit) * steepness).sigmoid().mean() for own in scores])
        design = np.column_stack([np.ones(len(bags)), shares.cpu()])
        line = np.linalg.lstsq(design, values)[0]
        error = float(np.mean((design @ line - values) ** 2))
        fits.append(_Fit(weight * steepness, -limit * steepness, line, error))
    return min(fits, key=lambda fit: fit.error)
