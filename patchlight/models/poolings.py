"""Models that embed each instance with a backbone and differ in how they pool."""

from abc import abstractmethod
from typing import Any, Literal

import torch
from torch import Tensor, nn

from patchlight.errors import InputError
from patchlight.models.backbones import Dropout, instance_network
from patchlight.models.bags import Batch
from patchlight.models.base import MILModel, Output, even_weights, masked_mean, one_of, per_instance
from patchlight.models.position import neighbourhood_mean, require_positions, sinusoid
from patchlight.models.series import SERIES_BACKBONES, per_series

Position = Literal["none", "weights", "predictor", "both"]

# A number and not a share, so that a small lesion in a large slide can still take all the weight.
SPREAD_INSTANCES = 64


class SoftmaxGate(nn.Module):
    """Gated attention (Ilse et al. 2018): weights that sum to 1 over each bag."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        self.score = nn.Linear(width // 2, 1, bias=False)

    def forward(self, embedded: Tensor, mask: Tensor) -> Tensor:
        value, gate = self.hidden(embedded).chunk(2, dim=-1)
        scores = self.score(value.tanh() * gate.sigmoid()).squeeze(-1)
        return scores.masked_fill(~mask, -torch.inf).softmax(dim=1)


class SigmoidGate(nn.Module):
    """MILLET's gate, from 0 to 1 for each instance, divided by the size of the bag."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())

    def forward(self, embedded: Tensor, mask: Tensor) -> Tensor:
        return self.gate(embedded).squeeze(-1) * even_weights(mask)


GATES = {"softmax": SoftmaxGate, "sigmoid": SigmoidGate}


class PooledModel(MILModel):
    """Backbone, position, dropout, pooling.

    Args:
        backbone: "instance" embeds each feature vector or small image alone. "fcn", "resnet" and
            "inceptiontime" read the bag as a series.
        width: The size of an embedding, a multiple of 4.
        dropout: On the embeddings.
        input_dropout: On feature vectors.
        position: Which of the weights and the predictor see a sinusoid of the position.
    """

    scores_each_instance_alone = False
    has_weights = False

    def __init__(
        self,
        instance_shape: tuple[int, ...],
        classes: int,
        backbone: str = "instance",
        width: int = 128,
        dropout: float = 0.25,
        input_dropout: float = 0.3,
        position: Position = "none",
    ) -> None:
        super().__init__(instance_shape)
        one_of("backbone", backbone, ["instance", *SERIES_BACKBONES])
        places = ["none", "predictor", *(["weights", "both"] if self.has_weights else [])]
        self.position = one_of("position", position, places)
        if width < 4 or width % 4:
            raise InputError(f"The width is {width}. Give a multiple of 4.")
        self.reads_series = backbone != "instance"
        self.independent_instances = self.scores_each_instance_alone and not (
            self.reads_series or position in ("predictor", "both")
        )
        if self.reads_series:
            self.backbone = SERIES_BACKBONES[backbone](instance_shape[0], width)
        else:
            self.backbone = instance_network(instance_shape, width)
        self.input_dropout = Dropout(input_dropout if len(instance_shape) == 1 else 0.0)
        self.dropout = Dropout(dropout)
        self.classifier = nn.Linear(width, classes)

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        scaled = self.standardise(instances)
        if self.reads_series:
            return per_series(self.backbone, scaled, mask)
        return per_instance(lambda x: self.backbone(self.input_dropout(x)), scaled, mask)

    def seen_by(self, head: Position, embedded: Tensor, positions: Tensor | None) -> Tensor:
        if self.position in (head, "both"):
            embedded = embedded + sinusoid(require_positions(positions), embedded.shape[-1])
        return self.dropout(embedded)

    def classify(self, embedded: Tensor) -> Tensor:
        return self.objective.centre(self.classifier(embedded))


class WeightedModel(PooledModel):
    """A pooling with learned weights.

    Args:
        gate: "softmax" weights sum to 1; "sigmoid" are MILLET's.
        neighbours: Whether the weights also see the mean embedding around each instance.
    """

    has_weights = True

    def __init__(
        self, *arguments: Any, gate: str = "softmax", neighbours: bool = False, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        width = self.classifier.in_features
        self.gate = GATES[one_of("gate", gate, GATES)](width)
        self.context = nn.Linear(width, width, bias=False) if neighbours else None
        self.reads_neighbours = neighbours

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        for_predictor = for_weights = self.seen_by("predictor", embedded, positions)
        if self.position in ("weights", "predictor"):
            for_weights = self.seen_by("weights", embedded, positions)
        if self.context is not None:
            around = neighbourhood_mean(embedded, mask, require_positions(positions))
            for_weights = for_weights + self.context(around)
        return self.combine(for_predictor, self.gate(for_weights, mask), mask)

    @abstractmethod
    def combine(self, embedded: Tensor, weights: Tensor, mask: Tensor) -> Output: ...


def weighted_sum(logits: Tensor, weights: Tensor) -> Output:
    """Conjunctive pooling. Nothing is added afterwards, so the evidence is the whole bag logit."""
    evidence = weights[..., None] * logits
    return Output(evidence.sum(dim=1), logits, weights, evidence)


class Conjunctive(WeightedModel):
    """Classifies each instance alone, then sums the logits by weight.

    Args:
        logit_limit: A soft bound on an instance's logits, so that a bag cannot be won by an
            extreme logit at a small weight. None leaves them linear, as in MILLET.
        spread: The loss for softmax weights that rest on fewer than `SPREAD_INSTANCES`. An instance
            with no weight is not trained, and its own probability would mean little.
    """

    scores_each_instance_alone = True

    def __init__(
        self, *arguments: Any, logit_limit: float | None = 3.0, spread: float = 0.05, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.logit_limit = logit_limit
        self.spread = spread if isinstance(self.gate, SoftmaxGate) else 0.0

    def combine(self, embedded: Tensor, weights: Tensor, mask: Tensor) -> Output:
        logits = self.classify(embedded)
        if self.logit_limit is not None:
            logits = self.objective.centre(self.logit_limit * (logits / self.logit_limit).tanh())
        return weighted_sum(logits, weights)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        output = self(batch)
        entropy = -(output.weights * (output.weights + 1e-12).log()).sum(dim=1)
        wanted = batch.mask.sum(dim=1).clamp(max=SPREAD_INSTANCES).log()
        return (
            self.objective.losses(output.bag_logits, labels)
            + self.spread * (wanted - entropy).relu()
        )


class Attention(WeightedModel):
    """Sums the embeddings by weight, then classifies. Instances get only a weight."""

    def combine(self, embedded: Tensor, weights: Tensor, mask: Tensor) -> Output:
        return Output(self.classify((weights[:, None] @ embedded).squeeze(1)), weights=weights)


class Additive(WeightedModel):
    """Classifies each embedding after weighting it, then averages the logits."""

    def combine(self, embedded: Tensor, weights: Tensor, mask: Tensor) -> Output:
        gates = weights * mask.sum(dim=1, keepdim=True)
        logits = self.classify(gates[..., None] * embedded)
        evidence = even_weights(mask)[..., None] * logits
        return Output(evidence.sum(dim=1), logits, weights, evidence)


class InstanceMean(PooledModel):
    scores_each_instance_alone = True

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        logits = self.classify(self.seen_by("predictor", embedded, positions))
        return weighted_sum(logits, even_weights(mask))


class InstanceMax(PooledModel):
    """mi-Net."""

    scores_each_instance_alone = True

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        logits = self.classify(self.seen_by("predictor", embedded, positions))
        return Output(self.objective.strongest(logits, mask), logits)


class EmbeddingMean(PooledModel):
    """Global average pooling. Its evidence is the class activation map (CAM), with the bias."""

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        embedded = self.seen_by("predictor", embedded, positions)
        evidence = even_weights(mask)[..., None] * self.classify(embedded)
        return Output(self.classify(masked_mean(embedded, mask)), evidence=evidence)


class EmbeddingMax(PooledModel):
    """An instance's weight is its share of the pooled embedding, with ties split evenly."""

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        embedded = self.seen_by("predictor", embedded, positions)
        embedded = embedded.masked_fill(~mask[..., None], -torch.inf)
        largest = embedded.max(dim=1, keepdim=True).values
        gives = embedded == largest
        weights = (gives / gives.sum(dim=1, keepdim=True)).mean(dim=-1)
        return Output(self.classify(largest[:, 0]), weights=weights)
