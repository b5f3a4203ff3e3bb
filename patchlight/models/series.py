"""MILLET's backbones (Early et al. 2024). Each keeps the series' length: a step is an instance."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

BlockMaker = Callable[[int, int], nn.Module]


class EdgeConvolution(nn.Conv1d):
    """A convolution padded with the edge value. Zeros would look like a jump at both ends."""

    def forward(self, series: Tensor) -> Tensor:
        (kernel,) = self.kernel_size
        if kernel > 1:
            series = functional.pad(series, ((kernel - 1) // 2, kernel // 2), mode="replicate")
        return super().forward(series)


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, series: Tensor) -> Tensor:
        return (self.body(series) + self.shortcut(series)).relu()


class InceptionModule(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        branch = width // 4
        self.bottleneck = EdgeConvolution(inputs, branch, 1) if inputs > 1 else nn.Identity()
        narrowed = branch if inputs > 1 else 1
        self.branches = nn.ModuleList(EdgeConvolution(narrowed, branch, k) for k in (10, 20, 40))
        self.after_pooling = EdgeConvolution(inputs, branch, 1)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, series: Tensor) -> Tensor:
        narrowed = self.bottleneck(series)
        pooled = self.after_pooling(functional.max_pool1d(series, 3, stride=1, padding=1))
        return self.norm(
            torch.cat([*(branch(narrowed) for branch in self.branches), pooled], 1)
        ).relu()


def _normed(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(EdgeConvolution(inputs, outputs, kernel), nn.BatchNorm1d(outputs))


def fcn(channels: int, width: int) -> nn.Module:
    return nn.Sequential(
        _normed(channels, width, 8),
        nn.ReLU(),
        _normed(width, 2 * width, 5),
        nn.ReLU(),
        _normed(2 * width, width, 3),
        nn.ReLU(),
    )


def resnet(channels: int, width: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        # As in MILLET's released code, the only ReLU inside a block follows its third convolution.
        layers = (_normed(inputs, outputs, 8), *(_normed(outputs, outputs, k) for k in (5, 3)))
        shortcut = nn.BatchNorm1d(outputs) if inputs == outputs else _normed(inputs, outputs, 1)
        return Residual(nn.Sequential(*layers, nn.ReLU()), shortcut)

    return nn.Sequential(block(channels, width // 2), block(width // 2, width), block(width, width))


def inceptiontime(channels: int, width: int) -> nn.Module:
    def block(inputs: int) -> nn.Module:
        modules = (InceptionModule(size, width) for size in (inputs, width, width))
        return Residual(nn.Sequential(*modules), _normed(inputs, width, 1))

    return nn.Sequential(block(channels), block(width))


SERIES_BACKBONES: dict[str, BlockMaker] = {
    "fcn": fcn,
    "resnet": resnet,
    "inceptiontime": inceptiontime,
}


def per_series(network: nn.Module, steps: Tensor, mask: Tensor) -> Tensor:
    """(B, T, channels) to (B, T, width). Each length runs apart, so no series sees padding."""
    if mask.all():
        return network(steps.transpose(1, 2)).transpose(1, 2)
    lengths = mask.sum(dim=1)
    rows: dict[int, Tensor] = {}
    for length in lengths.unique().tolist():
        chosen = (lengths == length).nonzero()[:, 0]
        embedded = network(steps[chosen, :length].transpose(1, 2))
        padded = functional.pad(embedded, (0, mask.shape[1] - length)).transpose(1, 2)
        rows |= dict(zip(chosen.tolist(), padded, strict=True))
    return torch.stack([rows[index] for index in range(len(mask))])
