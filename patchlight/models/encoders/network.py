"""An encoder as a frozen torch module that takes uint8 patches."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from patchlight.errors import InputError
from patchlight.models.encoders.catalog import EncoderIdentity, EncoderRecord, Pooling, Statistics
from patchlight.models.encoders.checkpoints import Tensors, read_checkpoint
from patchlight.models.encoders.weights import Weights


class EncoderNetwork(nn.Module):
    """(n, height, width, 3) uint8 to (n, dimensions). The whole patch is seen: none is cropped."""

    backbone: Any
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, pooling: Pooling, statistics: Statistics) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = pooling
        for name, values in zip(("mean", "std"), statistics, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, patches: Tensor) -> Tensor:
        images = (patches.permute(0, 3, 1, 2).float() - self.mean) / self.std
        if self.pooling == "timm":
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
        backbone = build_backbone(record, size_px, read_checkpoint(weights.path, size_px))
        config: Any = backbone.pretrained_cfg
        mean, std = record.statistics or (tuple(config["mean"]), tuple(config["std"]))
        network = EncoderNetwork(backbone, record.pooling, (mean, std))
        _, dimensions = network(torch.zeros(1, size_px, size_px, 3, dtype=torch.uint8)).shape
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{weights.path} cannot be loaded as '{record.architecture}' for {size_px} px patches "
            f"({cause}). Check --encoder and --patch-size; if the file is damaged, delete it."
        ) from error
    identity = EncoderIdentity(record.name, weights.sha256, record.pooling, mean, std, dimensions)
    return network, identity


def build_backbone(record: EncoderRecord, size_px: int, tensors: Tensors | None) -> nn.Module:
    """The timm model, loaded strictly. Without `tensors`, its weights are random."""
    arguments: dict[str, Any] = record.arguments | {"num_classes": 0}
    if arguments.pop("swiglu", False):
        arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    if record.pooling == "stage3-mean":
        arguments = {"features_only": True, "out_indices": (3,)}
    config = timm.get_pretrained_cfg(record.architecture)
    if config is None or config.fixed_input_size:
        arguments["img_size"] = size_px
    if tensors is not None and not tensors:
        raise ValueError("it holds no tensors")
    overlay = {"state_dict": tensors, "custom_load": False}
    backbone = timm.create_model(
        record.architecture, tensors is not None, pretrained_cfg_overlay=overlay, **arguments
    )
    backbone.pretrained_cfg.pop("state_dict", None)  # type: ignore[operator, union-attr]
    patch_px = getattr(getattr(backbone, "patch_embed", None), "patch_size", (1,))
    if isinstance(patch_px, tuple) and size_px % patch_px[0]:
        raise ValueError(f"the size is no multiple of {patch_px[0]}, so the rim would be cut off")
    return backbone
