"""Models that embed each instance with a backbone and differ in how they pool, and their layers."""

from abc import abstractmethod
from dataclasses import replace
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor, nn

from patchlight.errors import InputError
from patchlight.models.bags import Batch
from patchlight.models.base import (
    MILModel,
    Output,
    even_weights,
    masked_mean,
    masked_softmax,
    one_of,
    per_instance,
)
from patchlight.models.catalog import POSITION_IN_LOGITS
from patchlight.models.series import SERIES_BACKBONES, per_series

IMAGE_CHANNELS = 48
SMALLEST_IMAGE_PX = 11
# Conjunctive pooling asks its weights to spread over this many instances. It is a count and not a
# share, so that a small lesion in a large slide can still take all the weight.
SPREAD_INSTANCES = 64

Position = Literal["none", "weights", "predictor", "both"]


class Dropout(nn.Module):
    """Dropout from one random byte for each value. On a CPU, torch's takes 40% of a step."""

    def __init__(self, share: float) -> None:
        super().__init__()
        if not 0 <= share <= 0.99:
            raise InputError(f"A dropout of {share} is not between 0 and 0.99.")
        self._dropped = round(256 * share)

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self._dropped):
            return values
        # Each random int64 gives eight bytes.
        word_count = (values.numel() + 7) // 8
        words = values.new_empty(word_count, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.uint8)[: values.numel()].view(values.shape)
        # This is `draws >= self._dropped` as 0 or 1, computed in place.
        last_dropped = self._dropped - 1
        kept = draws.clamp_(last_dropped, self._dropped).sub_(last_dropped).to(values.dtype)
        return values * kept.mul_(256 / (256 - self._dropped))


def instance_network(instance_shape: tuple[int, ...], width: int) -> nn.Module:
    """A network that embeds feature vectors or small images, from (n, ...) to (n, width)."""
    if len(instance_shape) == 1:
        return nn.Sequential(nn.Linear(instance_shape[0], width), nn.ReLU())
    convolutions, flat = image_convolutions(instance_shape)
    return nn.Sequential(convolutions, nn.Linear(flat, width), nn.ReLU())


def image_convolutions(instance_shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """MIVAE's image encoder, and the number of values that it gives: 1,200 at 27 px."""
    height, width = _encoded_size(instance_shape)
    layers = nn.Sequential(
        # Pooling before the ReLU gives the same values from a quarter of the work.
        nn.Conv2d(instance_shape[0], 32, 4),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(32, IMAGE_CHANNELS, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
    )
    return nn.Sequential(_ChannelsLast(), layers, nn.Flatten()), IMAGE_CHANNELS * height * width


def image_decoder(inputs: int, instance_shape: tuple[int, ...]) -> nn.Module:
    """MIVAE's image decoder, which mirrors the encoder."""
    colours, full_height, full_width = instance_shape
    height, width = _encoded_size(instance_shape)
    return nn.Sequential(
        nn.Linear(inputs, 200),
        nn.ReLU(),
        nn.Linear(200, 512),
        nn.ReLU(),
        nn.Linear(512, IMAGE_CHANNELS * height * width),
        nn.Unflatten(1, (IMAGE_CHANNELS, height, width)),
        _ChannelsLast(),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(IMAGE_CHANNELS, 32, 3),
        nn.ReLU(),
        nn.Upsample((full_height - 3, full_width - 3)),
        nn.ConvTranspose2d(32, colours, 4),
        nn.ReLU(),
        nn.Conv2d(colours, colours, 1),
    )


class _ChannelsLast(nn.Module):
    """The layout in which small convolutions and pooling run fastest."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def _encoded_size(instance_shape: tuple[int, ...]) -> tuple[int, int]:
    """The height and width of an image after `image_convolutions`."""
    if len(instance_shape) != 3 or min(instance_shape[1:]) < SMALLEST_IMAGE_PX:
        raise InputError(
            f"Instances of shape {instance_shape} are neither (features,) nor (colours, height, "
            f"width) with sides of at least {SMALLEST_IMAGE_PX} px."
        )
    height, width = (((side - 3) // 2 - 2) // 2 for side in instance_shape[1:])
    return height, width


def require_positions(positions: Tensor | None) -> Tensor:
    if positions is None:
        raise InputError("This model uses position, and a bag has none. Give each its positions.")
    return positions


def sinusoid(positions: Tensor, width: int) -> Tensor:
    """(B, N, axes) to (B, N, width). Each axis has an equal share of alternating sin and cos."""
    share = width // positions.shape[-1]
    rates = 10_000 ** (-torch.arange(0, share, 2, device=positions.device) / share)
    angles = positions[..., None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-3)


def neighbourhood_mean(values: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    """For each instance, the mean over its own grid cell and the cells that touch it.

    Only occupied cells exist, so the cost follows the instances and not the area that they span.
    """
    keys, steps = _cell_keys(positions[mask].round().long(), mask.nonzero()[:, 0])
    cells, cell_of = keys.unique(return_inverse=True)
    real = values[mask]
    # A last column of ones counts the instances while the values are summed.
    counted = torch.cat([real, torch.ones_like(real[:, :1])], dim=1)
    # The extra row stays empty and stands for every cell that is not there.
    sums = counted.new_zeros(len(cells) + 1, counted.shape[1]).index_add(0, cell_of, counted)
    around = torch.zeros_like(sums[:-1])
    for step in steps:
        neighbours = cells + step
        found = torch.searchsorted(cells, neighbours).clamp(max=len(cells) - 1)
        rows = found.where(cells[found] == neighbours, len(cells))
        around = around + sums.index_select(0, rows)
    means = (around[:, :-1] / around[:, -1:]).index_select(0, cell_of)
    return torch.zeros_like(values).index_put((mask,), means)


def _cell_keys(cells: Tensor, bag: Tensor) -> tuple[Tensor, list[int]]:
    """A number for each (bag, cell), and what to add to it to reach each touching cell."""
    cells = cells - cells.min(dim=0).values + 1
    span = int(cells.max()) + 2
    keys = bag
    for axis in cells.T:
        keys = keys * span + axis
    steps = []
    for offset in product((-1, 0, 1), repeat=cells.shape[1]):
        steps.append(sum(move * span**power for power, move in enumerate(offset)))
    return keys, steps


class SoftmaxGate(nn.Module):
    """Gated attention (Ilse et al. 2018): weights that sum to 1 over each bag."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        self.score = nn.Linear(width // 2, 1, bias=False)

    def forward(self, embedded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, N) weights, and their logits."""
        value, gate = self.hidden(embedded).chunk(2, dim=-1)
        logits = self.score(value.tanh() * gate.sigmoid()).squeeze(-1)
        return masked_softmax(logits, mask), logits


class SigmoidGate(nn.Module):
    """MILLET's gate, from 0 to 1 for each instance, divided by the size of the bag."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(width, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, embedded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The (B, N) weights, and their logits."""
        logits = self.gate(embedded).squeeze(-1)
        return logits.sigmoid() * even_weights(mask), logits


GATES = {"softmax": SoftmaxGate, "sigmoid": SigmoidGate}


class PooledModel(MILModel):
    """A backbone and a linear classifier. Each subclass pools in its own way.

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
        choices = ["none", "predictor"]
        if self.has_weights:
            choices += ["weights", "both"]
        self.position = one_of("position", position, choices)
        if width < 4 or width % 4:
            raise InputError(f"The width is {width}. Give a multiple of 4.")
        self.reads_series = backbone != "instance"
        sees_context = self.reads_series or position in POSITION_IN_LOGITS
        self.independent_instances = self.scores_each_instance_alone and not sees_context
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

    def input_of(self, head: Position, embedded: Tensor, positions: Tensor | None) -> Tensor:
        """The embeddings for the predictor or the weights: with dropout, and position if asked."""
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
        for_predictor = self.input_of("predictor", embedded, positions)
        for_weights = for_predictor
        if self.position in ("weights", "predictor"):
            for_weights = self.input_of("weights", embedded, positions)
        if self.context is not None:
            around = neighbourhood_mean(embedded, mask, require_positions(positions))
            for_weights = for_weights + self.context(around)
        weights, attention_logits = self.gate(for_weights, mask)
        output = self.combine(for_predictor, weights, mask)
        return replace(output, attention_logits=attention_logits)

    @abstractmethod
    def combine(self, embedded: Tensor, weights: Tensor, mask: Tensor) -> Output:
        """The bags' output, from their instances' embeddings and weights."""


def weighted_sum(logits: Tensor, weights: Tensor) -> Output:
    """Conjunctive pooling. Nothing is added afterwards, so the evidence is the whole bag logit."""
    evidence = weights[..., None] * logits
    return Output(evidence.sum(dim=1), logits, weights, evidence)


class Conjunctive(WeightedModel):
    """Classifies each instance alone, then sums the logits by weight.

    Args:
        logit_limit: A soft bound on an instance's logits, so that a bag cannot be won by an
            extreme logit at a small weight. None leaves them linear, as in MILLET.
        spread: The weight of a loss on softmax weights that cover fewer than `SPREAD_INSTANCES`.
            An instance with no weight is not trained, and its probability would mean little.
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
        wanted_entropy = batch.mask.sum(dim=1).clamp(max=SPREAD_INSTANCES).log()
        bag_loss = self.objective.losses(output.bag_logits, labels)
        return bag_loss + self.spread * (wanted_entropy - entropy).relu()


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
    """Classifies each instance alone, then averages the logits."""

    scores_each_instance_alone = True

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        logits = self.classify(self.input_of("predictor", embedded, positions))
        return weighted_sum(logits, even_weights(mask))


class InstanceMax(PooledModel):
    """mi-Net: classifies each instance alone, then takes the largest logits."""

    scores_each_instance_alone = True

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        logits = self.classify(self.input_of("predictor", embedded, positions))
        return Output(self.objective.strongest(logits, mask), logits)


class EmbeddingMean(PooledModel):
    """Global average pooling. Its evidence is the class activation map (CAM), with the bias."""

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        embedded = self.input_of("predictor", embedded, positions)
        evidence = even_weights(mask)[..., None] * self.classify(embedded)
        return Output(self.classify(masked_mean(embedded, mask)), evidence=evidence)


class EmbeddingMax(PooledModel):
    """An instance's weight is its share of the pooled embedding, with ties split evenly."""

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        embedded = self.input_of("predictor", embedded, positions)
        embedded = embedded.masked_fill(~mask[..., None], -torch.inf)
        largest = embedded.max(dim=1, keepdim=True).values
        is_largest = embedded == largest
        weights = (is_largest / is_largest.sum(dim=1, keepdim=True)).mean(dim=-1)
        return Output(self.classify(largest[:, 0]), weights=weights)
