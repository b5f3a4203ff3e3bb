"""The models that a fold stores: an ensemble, mean pooling, their blend, and the burden model."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from patchlight.models.bags import Bag
from patchlight.models.base import MILModel, Output, even_weights, feature_count, masked_mean
from patchlight.models.mean_pooling import LinearModel, view_means
from patchlight.models.objective import Objective
from patchlight.models.poolings import weighted_sum

# Added to each model's gain over chance, so that two models near chance get equal weights.
LEAST_GAIN = 0.03


class Ensemble(MILModel):
    """The mean of its members' outputs. If their evidence adds up, so does the ensemble's."""

    def __init__(self, members: Sequence[MILModel]) -> None:
        nn.Module.__init__(self)  # Each member has its own scaling.
        self.members = nn.ModuleList(members)
        self.independent_instances = members[0].independent_instances
        self.reads_neighbours = members[0].reads_neighbours
        self.background = members[0].background
        self.objective = members[0].objective

    @classmethod
    def of(cls, members: Sequence[MILModel]) -> MILModel:
        """An ensemble of the members, or the member itself if there is only one."""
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
    """The mean of each field that the outputs have."""
    means = {}
    for field in fields(Output):
        values = [getattr(output, field.name) for output in outputs]
        if values[0] is not None:
            means[field.name] = torch.stack(values).mean(0)
    return Output(**means)


class MeanPooling(MILModel):
    """A linear model on the mean feature, which equals the mean of that model on each instance."""

    independent_instances = True

    def __init__(self, instance_shape: tuple[int, ...], classes: int) -> None:
        super().__init__(instance_shape)
        self.linear = nn.Linear(feature_count(instance_shape), classes)

    @classmethod
    def of(cls, pooling: LinearModel, objective: Objective) -> "MeanPooling":
        outputs, features = pooling.weight.shape
        model = cls((features,), outputs)
        model.objective = objective
        _load_linear(model.linear, pooling)
        return model.eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        return self.objective.centre(self.linear(self.standardise(instances)))

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        return weighted_sum(embedded, even_weights(mask))


def _load_linear(layer: nn.Linear, pooling: LinearModel) -> None:
    state = {"weight": torch.tensor(pooling.weight), "bias": torch.tensor(pooling.bias)}
    layer.load_state_dict(state)


class Blend(MILModel):
    """The weighted average of a network and mean pooling. Mean pooling has the weight `share`.

    Mean pooling is a conjunctive pooling with equal weights, so the evidence still adds up.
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
        outputs, features = pooling.weight.shape
        blend = cls(network, features, outputs)
        _load_linear(blend.linear, pooling)
        blend.share.fill_(share)
        return blend.to(network.device).eval()

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        linear = self.linear(instances)
        return torch.cat([linear, self.network.embed(instances, mask)], dim=-1)

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        linear, embedded = embedded.tensor_split([self.linear.out_features], dim=-1)
        output = self.network.pool(embedded, mask, positions)
        even = even_weights(mask)
        logits = output.instance_logits
        assert logits is not None
        # With a background, instance logits are probabilities, which only the network has learned.
        if self.network.background is None:
            logits = logits.lerp(linear, self.share)
        if output.evidence is None or output.weights is None:
            return Output(output.bag_logits.lerp(masked_mean(linear, mask), self.share), logits)
        evidence = output.evidence.lerp(even[..., None] * linear, self.share)
        return replace(
            output,
            bag_logits=evidence.sum(dim=1),
            instance_logits=logits,
            weights=output.weights.lerp(even, self.share),
            evidence=evidence,
        )


def fit_mean_pooling(
    objective: Objective, outputs: int, bags: Sequence[Bag], labels: NDArray
) -> LinearModel | None:
    """Mean pooling, averaged over the bags' views. None if the objective has no linear model."""
    from sklearn.preprocessing import StandardScaler

    targets = objective.encode(labels, outputs).double().numpy()
    means_of_bags = [view_means(bag) for bag in bags]
    fits = []
    for view in range(max(len(means) for means in means_of_bags)):
        scaler = StandardScaler()
        # A bag with fewer views than the others repeats its own.
        scaled = scaler.fit_transform([means[view % len(means)] for means in means_of_bags])
        fitted = objective.mean_pooling(scaled, targets, outputs)
        if fitted is None:
            return None
        weight = fitted.weight / scaler.scale_
        fits.append(LinearModel(weight, fitted.bias - weight @ scaler.mean_))
    return LinearModel.average(fits)


def mean_pooling_share(
    objective: Objective, network: NDArray, pooled: NDArray, labels: NDArray, refit: bool = False
) -> float:
    """Mean pooling's share of the blend, from both models' logits on held-out bags.

    Each model is weighted by the square of how far its loss is below that of chance.

    With `refit`, the network's loss is measured after a recalibration. The detector needs that: its
    logits are those of its highest patches, and are overconfident even when they rank slides well.
    """
    from sklearn.linear_model import LogisticRegression

    if len(labels) < 2:
        return 0.5
    outputs = network.shape[1]
    targets = objective.encode(labels, outputs)

    def total_loss(logits: NDArray) -> float:
        losses = objective.losses(torch.tensor(logits).float(), targets)
        return float(losses @ objective.weights(targets))

    def squared_gain(logits: NDArray) -> float:
        gain = np.maximum(total_loss(np.zeros_like(network)) - total_loss(logits), 0)
        return np.square(gain / len(labels) + LEAST_GAIN)

    calibrated = network
    if refit and len(set(labels)) == outputs:
        regression = LogisticRegression(class_weight="balanced").fit(network, labels)
        calibrated = regression.predict_log_proba(network)
    network_gain = squared_gain(calibrated)
    pooled_gain = squared_gain(pooled)
    # Rounded to quarters, so that noise in a few bags does not give each fold a different scale.
    weight = round(4 * pooled_gain / (network_gain + pooled_gain)) / 4
    # Allow for the scale of the logits, so that an overfitted network does not dominate the blend.
    scale_ratio = max(1, network.std(axis=0).sum() / (pooled.std(axis=0).sum() + 1e-9))
    return round(float(weight * scale_ratio / (weight * scale_ratio + 1 - weight)), 2)


class Burden(MILModel):
    """Regresses on how much of a bag is one kind of tissue.

    An instance's output is `base + height * p`, where p is the probability that the instance is
    that tissue. The bag's output is the mean over its instances.
    """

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
