"""Networks that embed one instance at a time: feature vectors and small images."""

import torch
from torch import Tensor, nn

from patchlight.errors import InputError

IMAGE_CHANNELS = 48
SMALLEST_IMAGE_PX = 11


class Dropout(nn.Module):
    """Draws a byte for each value. On a CPU, torch's own dropout is 40% of a training step."""

    def __init__(self, share: float) -> None:
        super().__init__()
        if not 0 <= share <= 0.99:
            raise InputError(f"A dropout of {share} is not between 0 and 0.99.")
        self._dropped = round(256 * share)

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self._dropped):
            return values
        words = values.new_empty(-(-values.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.uint8)[: values.numel()].view(values.shape)
        # 1 from the first byte that is kept, and 0 below it.
        kept = (
            draws.clamp_(self._dropped - 1, self._dropped).sub_(self._dropped - 1).to(values.dtype)
        )
        return values * kept.mul_(256 / (256 - self._dropped))


def instance_network(instance_shape: tuple[int, ...], width: int) -> nn.Module:
    """(n, ...) to (n, width)."""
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
    if len(instance_shape) != 3 or min(instance_shape[1:]) < SMALLEST_IMAGE_PX:
        raise InputError(
            f"Instances of shape {instance_shape} are neither (features,) nor (colours, height, "
            f"width) with sides of at least {SMALLEST_IMAGE_PX} px."
        )
    height, width = (((side - 3) // 2 - 2) // 2 for side in instance_shape[1:])
    return height, width
