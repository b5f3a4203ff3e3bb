"""A network averaged with a linear model on the mean feature, as the default and MIVAE are."""

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchlight.models.base import MILModel, Output, even_weights, masked_mean


class Blend(MILModel):
    """A network, averaged with mean pooling, whose part is `share`.

    A linear model on the mean feature is the mean of that model on each instance. So it is a
    conjunctive pooling with even weights, and a network's evidence still adds up.
    """

    def __init__(self, network: MILModel, features: int, classes: int) -> None:
        nn.Module.__init__(self)  # The network has the scaling, and the linear part needs none.
        self.network = network
        self.linear = nn.Linear(features, classes)
        self.share: Tensor
        self.register_buffer("share", torch.zeros(()))
        self.independent_instances = network.independent_instances
        self.reads_neighbours = network.reads_neighbours

    @classmethod
    def of(cls, network: MILModel, weight: NDArray, bias: NDArray, share: float) -> "Blend":
        """A blend with a linear model, whose `weight` is (outputs, features)."""
        blend = cls(network, *weight.shape[::-1])
        blend.linear.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        blend.share.fill_(share)
        return blend.to(network.device).eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        linear = self.linear(instances)
        return torch.cat([linear, self.network.embed(instances, mask)], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        linear, embedded = embedded.tensor_split([self.linear.out_features], dim=-1)
        own, even = self.network.pool(embedded, mask, positions), even_weights(mask)
        logits = own.instance_logits
        assert logits is not None
        # Only the network's own logits were trained to be an instance's probability.
        if self.network.background is None:
            logits = logits.lerp(linear, self.share)
        if own.evidence is None or own.weights is None:
            return Output(own.bag_logits.lerp(masked_mean(linear, mask), self.share), logits)
        evidence = own.evidence.lerp(even[..., None] * linear, self.share)
        return Output(evidence.sum(dim=1), logits, own.weights.lerp(even, self.share), evidence)
