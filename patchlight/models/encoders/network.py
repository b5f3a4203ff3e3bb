"""An encoder as a frozen torch module that takes uint8 patches."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.encoders.catalog import EncoderIdentity, EncoderRecord, Statistics
from patchlight.models.encoders.checkpoints import read_checkpoint, state_sha256
from patchlight.models.encoders.other_backbones import OTHER_BACKBONES
from patchlight.models.encoders.timm_backbone import timm_backbone
from patchlight.models.encoders.weights import Weights
from patchlight.models.own_code import import_own_code

log = logging.getLogger(__name__)

UNSCALED: Statistics = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


class EncoderNetwork(nn.Module):
    """(n, height, width, 3) uint8 to (n, dimensions). The whole patch is seen: none is cropped."""

    backbone: Any
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, record: EncoderRecord, statistics: Statistics) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = record.pooling if record.library == "timm" else "own"
        self.input_px, self.resampling = record.input_px, record.resampling
        for name, values in zip(("mean", "std"), statistics, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, patches: Tensor) -> Tensor:
        images = patches.permute(0, 3, 1, 2).float()
        if self.input_px not in (None, images.shape[-1]):
            images = functional.interpolate(
                images, self.input_px, mode=self.resampling, antialias=True
            )
            images = images.clamp(0, 255)
        images = (images - self.mean) / self.std
        if self.pooling in ("timm", "own"):
            return self.backbone(images).float()
        if self.pooling == "stage3-mean":
            return self.backbone(images)[0].float().mean(dim=(2, 3))
        # Pooled here, because asking timm for a mean would move the model's last normalisation.
        tokens = self.backbone.forward_features(images).float()
        if self.pooling == "cls":
            return tokens[:, 0]
        return torch.cat([tokens[:, 0], tokens[:, self.backbone.num_prefix_tokens :].mean(1)], 1)


def build_network(weights: Weights, size_px: int) -> tuple[EncoderNetwork, EncoderIdentity]:
    record = weights.record
    try:
        backbone, (mean, std) = _backbone(weights, record.input_px or size_px)
        network = EncoderNetwork(backbone, record, (mean, std))
        shape = tuple(network(torch.zeros(1, size_px, size_px, 3, dtype=torch.uint8)).shape)
        if len(shape) != 2 or shape[0] != 1:
            raise ValueError(f"for one patch it gives {shape}, and not (1, features)")
    except InputError:
        raise
    except Exception as error:
        raise InputError(_failure(weights, size_px, error)) from error
    if record.input_px not in (None, size_px):
        log.info("%s takes %d px, so patches are resized to that.", record.name, record.input_px)
    sha256 = weights.sha256 or state_sha256(backbone)
    return network, EncoderIdentity(record.name, sha256, record.pooling, mean, std, shape[1])


def _backbone(weights: Weights, size_px: int) -> tuple[nn.Module, Statistics]:
    record = weights.record
    if weights.path is None:
        return _own_backbone(record.name)
    if record.library == "timm":
        backbone = timm_backbone(record, size_px, read_checkpoint(weights.path))
    else:
        backbone = OTHER_BACKBONES[record.library](record, weights.path)
    return backbone, record.statistics or _timms_statistics(backbone)


def _own_backbone(name: str) -> tuple[nn.Module, Statistics]:
    built = import_own_code("--encoder", name)()
    backbone, *statistics = built if isinstance(built, tuple) else (built,)
    if not isinstance(backbone, nn.Module) or len(statistics) not in (0, 2):
        raise ValueError("it must return a torch module, or (module, mean, std)")
    if statistics:
        mean, std = (tuple(map(float, values)) for values in statistics)
        return backbone, (mean, std)
    if hasattr(backbone, "pretrained_cfg"):
        return backbone, _timms_statistics(backbone)
    log.info("%s gives no mean and std, so its module gets pixels from 0 to 1.", name)
    return backbone, UNSCALED


def _timms_statistics(backbone: Any) -> Statistics:
    return tuple(backbone.pretrained_cfg["mean"]), tuple(backbone.pretrained_cfg["std"])


def _failure(weights: Weights, size_px: int, error: Exception) -> str:
    record, cause = weights.record, " ".join(str(error).split())[:300]
    if weights.path is None:
        return (
            f"--encoder {record.name} fails on {size_px} px patches ({type(error).__name__}: "
            f"{cause}). Its module must be on the CPU, and take (n, 3, height, width)."
        )
    return (
        f"{weights.path} cannot be loaded as '{record.architecture or record.library}' for "
        f"{size_px} px patches ({cause}). Check --encoder and --patch-size; if the file is "
        "damaged, delete it."
    )
