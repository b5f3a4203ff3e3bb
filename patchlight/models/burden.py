"""A kind of fold that format version 2 could store for a number. It is no longer trained."""

import torch
from torch import Tensor, nn

from patchlight.models.base import MILModel, Output, even_weights
from patchlight.models.poolings import weighted_sum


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
