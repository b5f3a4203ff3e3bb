"""CONCH v1.5: a ViT-L, and one query that attends to its tokens. Names are those of its weights."""

import math
from pathlib import Path
from typing import Any, cast

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.models.encoders.catalog import EncoderRecord
from patchlight.models.encoders.checkpoints import read_checkpoint, require_fit

WIDTH, HEADS, PATCH_PX = 768, 8, 16
TRAINED_SIDE = 14


class ConchV15(nn.Module):
    def __init__(self, record: EncoderRecord, path: Path) -> None:
        super().__init__()
        assert record.input_px is not None
        with torch.device("meta"):
            self.trunk: Any = timm.create_model(
                record.architecture, num_classes=0, img_size=record.input_px, **record.arguments
            )
            self.attn_pool_contrast = _Pooler(cast(int, self.trunk.embed_dim))
            self.ln_contrast = nn.LayerNorm(WIDTH)
        tensors = read_checkpoint(path)
        if (positions := tensors.get("trunk.pos_embed")) is not None:
            tensors["trunk.pos_embed"] = _as_its_makers_resize(positions, record.input_px)
        require_fit(*self.load_state_dict(tensors, strict=False, assign=True))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.trunk.forward_features(images)
        return self.ln_contrast(self.attn_pool_contrast(tokens))


class _Pooler(nn.Module):
    def __init__(self, token_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(1, WIDTH))
        self.ln_q, self.ln_k = nn.LayerNorm(WIDTH), nn.LayerNorm(token_width)
        self.to_q, self.to_out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.to_kv = nn.Linear(token_width, 2 * WIDTH, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.to_q(self.ln_q(self.query)).expand(tokens.shape[0], 1, WIDTH)
        parts = (query, *self.to_kv(self.ln_k(tokens)).chunk(2, dim=-1))
        by_head = (part.unflatten(-1, (HEADS, WIDTH // HEADS)).transpose(1, 2) for part in parts)
        return self.to_out(functional.scaled_dot_product_attention(*by_head).flatten(1))


def _as_its_makers_resize(positions: Tensor, input_px: int) -> Tensor:
    """TRIDENT brings them to the grid of 224 px, and from there to the input's as DINO does."""
    stored = math.isqrt(positions.shape[1] - 1)
    grid = positions[:, 1:].unflatten(1, (stored, stored)).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, TRAINED_SIDE, mode="bilinear")
    scale = (input_px // PATCH_PX + 0.1) / TRAINED_SIDE
    grid = functional.interpolate(grid, scale_factor=scale, mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)
