"""Resizing patches for an encoder that takes only one size."""

from torch import Tensor
from torch.nn import functional

from patchlight.encoding.catalog import EncoderRecord


def resized(patches: Tensor, record: EncoderRecord) -> Tensor:
    """(n, height, width, 3) patches at the encoder's size. Resized pixels are float32."""
    if not record.resizes(patches.shape[1]):
        return patches
    images = patches.permute(0, 3, 1, 2).float()
    images = functional.interpolate(images, record.input_px, mode=record.resampling, antialias=True)
    return images.clamp(0, 255).permute(0, 2, 3, 1)
