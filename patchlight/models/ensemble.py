"""A fold's model: an ensemble of networks, averaged with mean pooling."""

from collections.abc import Sequence
from dataclasses import fields

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchlight.models.bags import Bag
from patchlight.models.base import MILModel, Output, even_weights, masked_mean
from patchlight.models.mean_pooling import LinearModel, view_means
from patchlight.models.objective import Objective
from patchlight.models.poolings import weighted_sum


class Ensemble(MILModel):
    """The mean of its members' outputs. Their evidence adds up, and so does the mean's."""

    def __init__(self, members: Sequence[MILModel]) -> None:
        nn.Module.__init__(self)  # Each member has its own scaling.
        self.members = nn.ModuleList(members)
        for name in ("independent_instances", "reads_neighbours", "background", "objective"):
            setattr(self, name, getattr(members[0], name))

    @classmethod
    def of(cls, members: Sequence[MILModel]) -> MILModel:
        return members[0] if len(members) == 1 else cls(members).eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([member.embed(instances, mask) for member in self._members], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        parts = zip(self._members, embedded.chunk(len(self.members), dim=-1), strict=True)
        return mean_output([member.pool(part, mask, positions) for member, part in parts])

    @property
    def _members(self) -> list[MILModel]:
        return [member for member in self.members if isinstance(member, MILModel)]


def mean_output(outputs: Sequence[Output]) -> Output:
    given = [part.name for part in fields(Output) if getattr(outputs[0], part.name) is not None]
    return Output(**{n: torch.stack([getattr(o, n) for o in outputs]).mean(0) for n in given})


# Added to what each gains, so that two which are both near chance share evenly.
LEAST_GAIN = 0.03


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
    def of(cls, network: MILModel, pooling: LinearModel, share: float) -> "Blend":
        blend = cls(network, *pooling.weight.shape[::-1])
        blend.linear.load_state_dict({k: torch.tensor(v) for k, v in pooling._asdict().items()})
        blend.share.fill_(share)
        return blend.to(network.device).eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        linear = self.linear(instances)
        return torch.cat([linear, self.network.embed(instances, mask)], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        linear, embedded = embedded.tensor_split([self.linear.out_features], dim=-1)
        output, even = self.network.pool(embedded, mask, positions), even_weights(mask)
        logits = output.instance_logits
        assert logits is not None
        # Only the network's own logits were trained to be an instance's probability.
        if self.network.background is None:
            logits = logits.lerp(linear, self.share)
        if output.evidence is None or output.weights is None:
            return Output(output.bag_logits.lerp(masked_mean(linear, mask), self.share), logits)
        evidence = output.evidence.lerp(even[..., None] * linear, self.share)
        return Output(evidence.sum(dim=1), logits, output.weights.lerp(even, self.share), evidence)


def fit_mean_pooling(
    objective: Objective, outputs: int, bags: Sequence[Bag], labels: NDArray
) -> LinearModel | None:
    """Mean pooling, averaged over the bags' views. None if the objective has no linear model."""
    from sklearn.preprocessing import StandardScaler

    targets, each = objective.encode(labels, outputs).double().numpy(), list(map(view_means, bags))
    fits = []
    for view in range(max(map(len, each))):
        scaler = StandardScaler()
        scaled = scaler.fit_transform([means[view % len(means)] for means in each])
        if (fitted := objective.mean_pooling(scaled, targets, outputs)) is None:
            return None
        weight = fitted.weight / scaler.scale_
        fits.append(LinearModel(weight, fitted.bias - weight @ scaler.mean_))
    return LinearModel.average(fits)


def mean_pooling_share(
    objective: Objective, network: NDArray, pooled: NDArray, labels: NDArray, refit: bool = False
) -> float:
    """Each has a say by the square of how far it brings held-out bags' loss under chance.

    With `refit` the network is judged as calibration would leave it. A detector's logits are those
    of its hottest patches, far too sure for a slide even when they rank slides well.
    """
    from sklearn.linear_model import LogisticRegression

    if len(labels) < 2:
        return 0.5
    targets, judged = objective.encode(labels, network.shape[1]), network
    if refit and len(set(labels)) == network.shape[1]:
        line = LogisticRegression(class_weight="balanced").fit(network, labels)
        judged = line.predict_log_proba(network)
    chance, *losses = (
        float(objective.losses(torch.tensor(logits).float(), targets) @ objective.weights(targets))
        for logits in (0 * network, judged, pooled)
    )
    gains = np.square(np.subtract(chance, losses).clip(min=0) / len(labels) + LEAST_GAIN)
    # In quarters, so that a few bags' luck does not give each fold another scale.
    say = round(4 * gains[1] / gains.sum()) / 4
    # A network that has learned its training bags by heart is loud, and must not outvote its say.
    loudness = max(1, network.std(axis=0).sum() / (pooled.std(axis=0).sum() + 1e-9))
    return round(float(say * loudness / (say * loudness + 1 - say)), 2)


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
