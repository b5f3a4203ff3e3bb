"""Reading a file of weights, without running anything in it."""

import hashlib
import math
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.text import listing

Tensors = dict[str, Tensor]

# From the names of DINOv2's tensors in transformers to their names in timm.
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


# Tensors that features do not depend on: a classifier, and what only pretraining uses.
_UNUSED = re.compile(
    r"^(\w*head\w*|classif\w*|fc|last_linear|(?i:aux)\w*|pooler|decoder)\b|mask_token$"
)


def read_checkpoint(path: Path) -> Tensors:
    """A file's tensors. Those in float32 are mapped, so that a node's workers share one copy."""
    with path.open("rb") as file:
        # A safetensors file begins with the length of its header in 8 bytes, and then JSON.
        if file.read(9)[8:] == b"{":
            tensors: Any = safetensors.torch.load_file(path)
        elif zipfile.is_zipfile(file):
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    for key in ("state_dict", "model"):  # A training checkpoint has the weights under one of these.
        if tensors.get(key):
            tensors = tensors[key]
            break
    if not tensors:
        raise ValueError("it holds no tensors")
    return {
        name.removeprefix("module."): tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor)
    }


def state_sha256(module: nn.Module) -> str:
    """The hash of a module's weights, for those that come from code and so have no file."""
    digest = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def require_matching_tensors(missing: Iterable[str], extra: Iterable[str]) -> None:
    """Refuse a checkpoint that lacks tensors of the network, or has some that the network lacks."""
    missing = sorted(name for name in missing if not _UNUSED.search(name))
    if missing:
        raise ValueError(f"it lacks {listing(missing, 3)}")
    extra = sorted(name for name in extra if not _UNUSED.search(name))
    if extra:
        raise ValueError(f"it has the extra tensors {listing(extra, 3)}")


def with_timm_names(tensors: Tensors, size_px: int) -> Tensors:
    """The tensors as timm names them. Only a DINOv2 from transformers needs converting."""
    if "embeddings.cls_token" in tensors:
        return _from_transformers(tensors, size_px)
    return tensors


def _from_transformers(dinov2: Tensors, size_px: int) -> Tensors:
    tensors = {}
    for name, tensor in dinov2.items():
        if re.search(r"mask_token|attention\.(key|value)\.", name):
            continue
        if ".query." in name:
            # timm keeps the query, key and value in one tensor.
            parts = [dinov2[name.replace("query", part)] for part in ("query", "key", "value")]
            tensor = torch.cat(parts)
            name = name.replace("attention.attention.query", "attn.qkv")
        for pattern, replacement in _DINOV2_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    side = size_px // tensors["patch_embed.proj.weight"].shape[-1]
    return tensors | {"pos_embed": _resized_positions(tensors["pos_embed"], side)}


def _resized_positions(positions: Tensor, side: int) -> Tensor:
    """Position embeddings resized as by transformers. timm's antialiasing gives other features."""
    stored = math.isqrt(positions.shape[1] - 1)
    grid = positions[:, 1:].float().unflatten(1, (stored, stored)).permute(0, 3, 1, 2)
    resized = functional.interpolate(grid, (side, side), mode="bicubic", align_corners=False)
    return torch.cat([positions[:, :1].float(), resized.flatten(2).transpose(1, 2)], dim=1)
