"""Mean pooling with a linear model: the report's baseline, and a part of the default model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from patchlight.models.base import MILModel, Output, even_weights

# Standardised features number in the hundreds, and cohorts are seldom much larger.
BASELINE_INVERSE_PENALTY = 0.05


@dataclass(frozen=True)
class MeanPooling:
    """Logistic regression on a bag's mean feature, in which every class counts the same.

    `weight` is (classes, features) and `bias` (classes,), both centred over the classes.
    """

    weight: NDArray[np.float64]
    bias: NDArray[np.float64]

    @classmethod
    def fit(
        cls,
        means: NDArray,
        labels: NDArray,
        inverse_penalties: Sequence[float] = (BASELINE_INVERSE_PENALTY,),
    ) -> "MeanPooling":
        """The average of a fit for each penalty. Its classes are those in `labels`, in order."""
        scaler = StandardScaler().fit(means)
        fits = [
            LogisticRegression(C=one, class_weight="balanced", max_iter=1000).fit(
                scaler.transform(means), labels
            )
            for one in inverse_penalties
        ]
        weight = np.mean([one.coef_ for one in fits], axis=0) / scaler.scale_
        bias = np.mean([one.intercept_ for one in fits], axis=0) - weight @ scaler.mean_
        if len(bias) == 1:
            weight, bias = np.vstack([-weight, weight]) / 2, np.append(-bias, bias) / 2
        return cls(weight - weight.mean(axis=0), bias - bias.mean())

    def logits(self, means: NDArray) -> NDArray[np.float64]:
        return means @ self.weight.T + self.bias


class Blend(MILModel):
    """A conjunctive network, averaged with mean pooling, whose part is `share`.

    A linear model on the mean feature is the mean of that model on each instance. So it is a
    conjunctive pooling with even weights, and the blend's evidence still adds up.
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
    def of(cls, network: MILModel, pooling: MeanPooling, share: float) -> "Blend":
        blend = cls(network, *pooling.weight.shape[::-1])
        blend.linear.load_state_dict({k: torch.from_numpy(v) for k, v in vars(pooling).items()})
        blend.share.fill_(share)
        return blend.to(network.device).eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        linear = self.linear(instances)
        return torch.cat([linear, self.network.embed(instances, mask)], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        linear, embedded = embedded.tensor_split([self.linear.out_features], dim=-1)
        own, even = self.network.pool(embedded, mask, positions), even_weights(mask)
        assert own.instance_logits is not None
        assert own.weights is not None
        assert own.evidence is not None
        evidence = own.evidence.lerp(even[..., None] * linear, self.share)
        logits = own.instance_logits
        # Only the network's own logits were trained to be an instance's probability.
        if self.network.background is None:
            logits = logits.lerp(linear, self.share)
        return Output(evidence.sum(dim=1), logits, own.weights.lerp(even, self.share), evidence)
