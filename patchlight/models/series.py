"""MILLET's backbones for time series (Early et al. 2024), in which each step is an instance.

Every layer takes and returns (B, T, channels), the layout in which a CPU is several times as fast.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

# From the number of channels and the width to a backbone.
BackboneMaker = Callable[[int, int], nn.Module]


LONGEST_FFT = 256


class EdgeConvolution(nn.Conv1d):
    """A convolution padded with the edge value. Zeros would look like a jump at both ends."""

    def forward(self, series: Tensor) -> Tensor:
        (kernel,) = self.kernel_size
        if kernel == 1:
            return functional.linear(series, self.weight[..., 0], self.bias)
        padded = _as_image(_with_edges(series, (kernel - 1) // 2, kernel // 2))
        return _as_series(functional.conv2d(padded, self.weight[:, :, None], self.bias))


class StepNorm(nn.BatchNorm1d):
    """Batch normalisation of (B, T, channels)."""

    def forward(self, series: Tensor) -> Tensor:
        return _as_series(super().forward(_as_image(series)))

    def _check_input_dim(self, images: Tensor) -> None:
        """Accept the one-row images of `forward`, which BatchNorm1d would refuse."""


def _with_edges(series: Tensor, before: int, after: int) -> Tensor:
    """The series padded with copies of its first and last steps."""
    first = series[:, :1].expand(-1, before, -1)
    last = series[:, -1:].expand(-1, after, -1)
    return torch.cat([first, series, last], dim=1)


def _as_image(series: Tensor) -> Tensor:
    return series[:, None].permute(0, 3, 1, 2)


def _as_series(image: Tensor) -> Tensor:
    return image.permute(0, 2, 3, 1).squeeze(1)


def _convolved_together(series: Tensor, layers: Sequence[EdgeConvolution]) -> Tensor:
    """The layers' outputs, concatenated. By overlap-save FFT, a long kernel costs no more."""
    length = series.shape[1]
    longest = max(layer.kernel_size[0] for layer in layers)
    before = (longest - 1) // 2
    kernels = []
    for layer in layers:
        (size,) = layer.kernel_size
        left = before - (size - 1) // 2
        kernels.append(functional.pad(layer.weight, (left, longest - left - size)))

    # A block is the smallest power of two that holds the padded series, up to a limit.
    block = min(LONGEST_FFT, 2 ** (length + longest - 2).bit_length())
    valid = block - longest + 1
    to_fill_last_block = -length % valid
    padded = _with_edges(series, before, longest - 1 - before + to_fill_last_block)
    spectra = torch.fft.rfft(padded.unfold(1, block, valid))
    gains = torch.fft.rfft(torch.cat(kernels), block).conj()

    # One matrix product for each frequency.
    spectra = spectra.flatten(0, 1).permute(2, 0, 1).contiguous()
    mixed = spectra @ gains.permute(2, 1, 0).contiguous()
    blocks = torch.fft.irfft(mixed.permute(1, 2, 0), block)[..., :valid]
    joined = blocks.transpose(1, 2).reshape(len(series), -1, blocks.shape[1])[:, :length]
    return joined + torch.cat([layer.bias for layer in layers if layer.bias is not None])


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body = body
        self.shortcut = shortcut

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
        self.norm = StepNorm(width)

    def forward(self, series: Tensor) -> Tensor:
        convolved = _convolved_together(self.bottleneck(series), cast(Any, self.branches))
        peaks = functional.max_pool2d(_as_image(series), (1, 3), stride=1, padding=(0, 1))
        pooled = self.after_pooling(_as_series(peaks))
        return self.norm(torch.cat([convolved, pooled], dim=-1)).relu()


def _normed(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(EdgeConvolution(inputs, outputs, kernel), StepNorm(outputs))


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
        layers = [
            _normed(inputs, outputs, 8),
            _normed(outputs, outputs, 5),
            _normed(outputs, outputs, 3),
        ]
        shortcut = StepNorm(outputs) if inputs == outputs else _normed(inputs, outputs, 1)
        return Residual(nn.Sequential(*layers, nn.ReLU()), shortcut)

    return nn.Sequential(block(channels, width // 2), block(width // 2, width), block(width, width))


def inceptiontime(channels: int, width: int) -> nn.Module:
    def block(inputs: int) -> nn.Module:
        modules = (InceptionModule(size, width) for size in (inputs, width, width))
        return Residual(nn.Sequential(*modules), _normed(inputs, width, 1))

    return nn.Sequential(block(channels), block(width))


SERIES_BACKBONES: dict[str, BackboneMaker] = {
    "fcn": fcn,
    "resnet": resnet,
    "inceptiontime": inceptiontime,
}


def per_series(network: nn.Module, steps: Tensor, mask: Tensor) -> Tensor:
    """Embed (B, T, channels) as (B, T, width), one length at a time so that no padding is seen."""
    if mask.all():
        return network(steps)
    lengths = mask.sum(dim=1)
    rows: dict[int, Tensor] = {}
    for length in lengths.unique().tolist():
        chosen = (lengths == length).nonzero()[:, 0]
        embedded = network(steps[chosen, :length])
        padded = functional.pad(embedded, (0, 0, 0, mask.shape[1] - length))
        rows |= dict(zip(chosen.tolist(), padded, strict=True))
    return torch.stack([rows[index] for index in range(len(mask))])
