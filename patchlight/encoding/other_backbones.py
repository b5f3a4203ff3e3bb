"""Encoders that timm does not build. Each is a module from normalised images to their features."""

import inspect
import math
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.encoding.catalog import EncoderRecord
from patchlight.encoding.checkpoints import read_checkpoint, require_matching_tensors
from patchlight.errors import InputError

# CONCH v1.5: its pooler's width and heads, a token's size, and the tokens on a side at 224 px.
WIDTH = 768
HEADS = 8
PATCH_PX = 16
TRAINED_SIDE = 14


class ConchV15(nn.Module):
    """CONCH v1.5: a timm ViT, and attention pooling of its tokens."""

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
        positions = tensors.get("trunk.pos_embed")
        if positions is not None:
            tensors["trunk.pos_embed"] = _resize_conch_positions(positions, record.input_px)
        require_matching_tensors(*self.load_state_dict(tensors, strict=False, assign=True))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.trunk.forward_features(images)
        return self.ln_contrast(self.attn_pool_contrast(tokens))


class _Pooler(nn.Module):
    """Attention pooling with one learned query. Its layers are named as in the checkpoint."""

    def __init__(self, token_width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.empty(1, WIDTH))
        self.ln_q = nn.LayerNorm(WIDTH)
        self.ln_k = nn.LayerNorm(token_width)
        self.to_q = nn.Linear(WIDTH, WIDTH, bias=False)
        self.to_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.to_kv = nn.Linear(token_width, 2 * WIDTH, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.to_q(self.ln_q(self.query)).expand(tokens.shape[0], 1, WIDTH)
        key, value = self.to_kv(self.ln_k(tokens)).chunk(2, dim=-1)

        def by_head(values: Tensor) -> Tensor:
            return values.unflatten(-1, (HEADS, WIDTH // HEADS)).transpose(1, 2)

        pooled = functional.scaled_dot_product_attention(
            by_head(query), by_head(key), by_head(value)
        )
        return self.to_out(pooled.flatten(1))


def _resize_conch_positions(positions: Tensor, input_px: int) -> Tensor:
    """Resize position embeddings as TRIDENT does: to 224 px, and then to the input as in DINO."""
    stored = math.isqrt(positions.shape[1] - 1)
    grid = positions[:, 1:].unflatten(1, (stored, stored)).permute(0, 3, 1, 2)
    grid = functional.interpolate(grid, TRAINED_SIDE, mode="bilinear")
    scale = (input_px // PATCH_PX + 0.1) / TRAINED_SIDE
    grid = functional.interpolate(grid, scale_factor=scale, mode="bicubic")
    return torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1)


class FromTransformers(nn.Module):
    """The class token of a vision model, a CLIP's image embedding, or else its pooled output."""

    def __init__(self, record: EncoderRecord, path: Path) -> None:
        super().__init__()
        transformers = _import_package(record, "transformers", 'pip install ".[transformers]"')
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if record.architecture:
            model_class = getattr(transformers, record.architecture)
            config = model_class.config_class.from_json_file(path.with_name("config.json"))
        else:
            config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
            model_class = transformers.MODEL_MAPPING[type(config)]
        if getattr(config, "mask_ratio", 0):  # A masked autoencoder would hide most of the patch.
            config.mask_ratio = 0.0
        self.model, loading = model_class.from_pretrained(
            None, config=config, state_dict=read_checkpoint(path), output_loading_info=True
        )
        require_matching_tensors(loading["missing_keys"], loading["unexpected_keys"])
        embeddings = getattr(self.model, "embeddings", None)
        self._has_class_token = hasattr(embeddings, "cls_token")
        self._method = (
            "get_image_features" if hasattr(model_class, "get_image_features") else "forward"
        )
        accepted = inspect.signature(getattr(model_class, self._method)).parameters
        self._options = {}
        if "interpolate_pos_encoding" in accepted:
            self._options["interpolate_pos_encoding"] = True
        if not self._has_class_token and any("pooler" in name for name in loading["missing_keys"]):
            raise ValueError("it has neither a class token nor trained pooling")

    def forward(self, images: Tensor) -> Tensor:
        output = getattr(self.model, self._method)(pixel_values=images, **self._options)
        if self._has_class_token:
            return output.last_hidden_state[:, 0]
        return output.pooler_output.flatten(1)


class Conch(nn.Module):
    """CONCH's attention pooling, before the projection that serves only to match it with text."""

    def __init__(self, record: EncoderRecord, path: Path) -> None:
        super().__init__()
        conch = _import_package(
            record, "conch.open_clip_custom", "install mahmoodlab/CONCH from GitHub"
        )
        # Read the file first: CONCH's loader neither refuses pickled code nor says what is missing.
        stored = read_checkpoint(path)
        model, _ = conch.create_model_from_pretrained(record.architecture, str(path))
        self.visual = model.visual
        needed = {f"visual.{name}" for name in self.visual.state_dict()}
        require_matching_tensors(missing=needed - stored.keys(), extra=())

    def forward(self, images: Tensor) -> Tensor:
        return self.visual.forward_no_head(images, normalize=False)


class Musk(nn.Module):
    """MUSK's class token, with no head and no normalising, at one scale or at two."""

    def __init__(self, record: EncoderRecord, path: Path) -> None:
        super().__init__()
        # Importing it makes the architecture known to timm.
        remedy = "install lilab-stanford/MUSK from GitHub, and fairscale and einops"
        _import_package(record, "musk.modeling", remedy)
        self._has_two_scales = record.pooling == "two scales"
        self.model = timm.create_model(record.architecture)
        loading = self.model.load_state_dict(read_checkpoint(path), strict=False, assign=True)
        require_matching_tensors(loading.missing_keys, extra=())

    def forward(self, images: Tensor) -> Tensor:
        return self.model(
            image=images, with_head=False, out_norm=False, ms_aug=self._has_two_scales
        )[0]


OTHER_BACKBONES = {
    "transformers": FromTransformers,
    "conch": Conch,
    "conch-v1.5": ConchV15,
    "musk": Musk,
}


def _import_package(record: EncoderRecord, module: str, remedy: str) -> Any:
    """Import an optional package that the encoder needs, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"The encoder {record.name} needs a package that is not here ({error}). To add it, "
            f"{remedy}."
        ) from error
