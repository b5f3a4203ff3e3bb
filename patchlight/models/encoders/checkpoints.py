"""Reading a file of weights under timm's names, without running anything in it."""

import math
import re
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Tensor]

_DINOV2_NAMES = {
    r"embeddings\.cls_token": "cls_token",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"weights_in": "fc1",
    r"weights_out": "fc2",
    r"^layernorm": "norm",
}


def read_checkpoint(path: Path, size_px: int) -> Tensors:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors:
        tensors = safetensors.torch.load_file(path)
    else:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        tensors = tensors.get("state_dict") or tensors.get("model") or tensors
    tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}
    return _from_transformers(tensors, size_px) if "embeddings.cls_token" in tensors else tensors


def _from_transformers(dinov2: Tensors, size_px: int) -> Tensors:
    tensors = {}
    for name, tensor in dinov2.items():
        if re.search(r"mask_token|attention\.(key|value)\.", name):
            continue
        if ".query." in name:
            tensor = torch.cat(
                [dinov2[name.replace("query", n)] for n in ("query", "key", "value")]
            )
            name = name.replace("attention.attention.query", "attn.qkv")
        for theirs, ours in _DINOV2_NAMES.items():
            name = re.sub(theirs, ours, name)
        tensors[name] = tensor
    side = size_px // tensors["patch_embed.proj.weight"].shape[-1]
    return tensors | {"pos_embed": _resized_positions(tensors["pos_embed"], side)}


def _resized_positions(positions: Tensor, side: int) -> Tensor:
    """Position embeddings resized as by transformers. timm's antialiasing gives other features."""
    stored = math.isqrt(positions.shape[1] - 1)
    grid = positions[:, 1:].float().unflatten(1, (stored, stored)).permute(0, 3, 1, 2)
    resized = functional.interpolate(grid, (side, side), mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1].float(), resized.flatten(2).transpose(1, 2)], dim=1)
