"""Building an encoder from its weights, as a frozen torch module that takes uint8 patches."""

import logging
from contextlib import ExitStack
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from patchlight.encoding.catalog import EncoderIdentity, EncoderRecord, Statistics
from patchlight.encoding.checkpoints import (
    Tensors,
    read_checkpoint,
    require_matching_tensors,
    state_sha256,
    with_timm_names,
)
from patchlight.encoding.other_backbones import OTHER_BACKBONES
from patchlight.encoding.resizing import resized
from patchlight.encoding.weights import Weights
from patchlight.errors import InputError
from patchlight.own_code import import_own_code

log = logging.getLogger(__name__)

UNSCALED: Statistics = ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0))


class EncoderNetwork(nn.Module):
    """From (n, height, width, 3) uint8 patches to (n, dimensions). No patch is cropped.

    It also takes patches that `resized` has already brought to its size.
    """

    backbone: Any
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, record: EncoderRecord, statistics: Statistics) -> None:
        super().__init__()
        self.backbone = backbone
        self.pooling = record.pooling if record.library == "timm" else "own"
        self.record = record
        mean, std = statistics
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)

    def forward(self, patches: Tensor) -> Tensor:
        images = resized(patches, self.record).permute(0, 3, 1, 2).float()
        images = (images - self.mean) / self.std
        if self.pooling in ("timm", "own"):
            return self.backbone(images).float()
        if self.pooling == "stage3-mean":
            return self.backbone(images)[0].float().mean(dim=(2, 3))
        # Pooled here, because asking timm for a mean would move the model's last normalisation.
        tokens = self.backbone.forward_features(images).float()
        class_token = tokens[:, 0]
        if self.pooling == "cls":
            return class_token
        patch_tokens = tokens[:, self.backbone.num_prefix_tokens :]
        return torch.cat([class_token, patch_tokens.mean(dim=1)], dim=1)


def build_network(weights: Weights, size_px: int) -> tuple[EncoderNetwork, EncoderIdentity]:
    """Build the network for patches of this size, and check it on one patch."""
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
    if record.resizes(size_px):
        log.info("%s takes %d px, so patches are resized to that.", record.name, record.input_px)
    sha256 = state_sha256(backbone) if weights.path is None else weights.sha256
    return network, EncoderIdentity(record.name, sha256, record.pooling, mean, std, shape[1])


def _backbone(weights: Weights, size_px: int) -> tuple[nn.Module, Statistics]:
    record = weights.record
    if weights.path is None:
        return _own_backbone(record.name)
    if record.library == "timm":
        backbone = timm_backbone(record, size_px, read_checkpoint(weights.path))
    else:
        backbone = OTHER_BACKBONES[record.library](record, weights.path)
    if record.statistics is None:
        return backbone, _timm_statistics(backbone)
    return backbone, record.statistics


def _own_backbone(name: str) -> tuple[nn.Module, Statistics]:
    built = import_own_code("--encoder", name)()
    if not isinstance(built, tuple):
        built = (built,)
    backbone, *statistics = built
    if not isinstance(backbone, nn.Module) or len(statistics) not in (0, 2):
        raise ValueError("it must return a torch module, or (module, mean, std)")
    if statistics:
        mean, std = statistics
        return backbone, (tuple(map(float, mean)), tuple(map(float, std)))
    if hasattr(backbone, "pretrained_cfg"):
        return backbone, _timm_statistics(backbone)
    log.info("%s gives no mean and std, so its module gets pixels from 0 to 1.", name)
    return backbone, UNSCALED


def _timm_statistics(backbone: Any) -> Statistics:
    return tuple(backbone.pretrained_cfg["mean"]), tuple(backbone.pretrained_cfg["std"])


def _failure(weights: Weights, size_px: int, error: Exception) -> str:
    record = weights.record
    cause = " ".join(str(error).split())[:300]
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


def timm_backbone(record: EncoderRecord, size_px: int, tensors: Tensors | None) -> nn.Module:
    """The timm model, loaded strictly. Without `tensors`, its weights are random."""
    arguments = _arguments(record, size_px)
    if tensors is None:
        backbone = timm.create_model(record.architecture, **arguments)
    else:
        backbone = _load_timm_model(record, arguments, with_timm_names(tensors, size_px))
    patch_embedding = getattr(backbone, "patch_embed", None)
    patch_px = getattr(patch_embedding, "patch_size", None)
    if isinstance(patch_px, tuple) and size_px % patch_px[0]:
        raise ValueError(f"the size is no multiple of {patch_px[0]}, so the edge would be cut off")
    return backbone


def _arguments(record: EncoderRecord, size_px: int) -> dict[str, Any]:
    """The keyword arguments for timm.create_model."""
    arguments: dict[str, Any] = record.arguments | {"num_classes": 0}
    if arguments.pop("swiglu", False):
        arguments |= {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": nn.SiLU}
    if arguments.pop("conv_stem", False):
        arguments["embed_layer"] = _ConvStem
    if record.pooling == "stage3-mean":
        arguments = {"features_only": True, "out_indices": (3,)}
    config = timm.get_pretrained_cfg(record.architecture)
    if config is None or config.fixed_input_size:
        arguments["img_size"] = size_px
    return arguments


def _load_timm_model(
    record: EncoderRecord, arguments: dict[str, Any], tensors: Tensors
) -> nn.Module:
    """The timm model, built around the tensors so that they are in memory only once."""
    # Plain ViTs, which the large encoders are, can be built on the meta device. Other models, such
    # as Swin, compute with their weights while they are built.
    is_plain_vit = timm.models.is_model_in_modules(record.architecture, ["vision_transformer"])
    state = {name: _Uncopied(tensor) for name, tensor in tensors.items()}
    overlay = {"state_dict": state, "custom_load": False}
    with _Adoption("meta" if is_plain_vit else "cpu") as adoption:
        backbone = timm.create_model(
            record.architecture, pretrained=True, pretrained_cfg_overlay=overlay, **arguments
        )
    backbone.pretrained_cfg.pop("state_dict", None)  # type: ignore[operator, union-attr]
    # timm stops being strict as soon as the classifier is left out.
    require_matching_tensors(*adoption.mismatches)
    return backbone


class _ConvStem(timm.layers.PatchEmbed):
    """CTransPath's patch embedding: two halving convolutions, and then one of a single pixel."""

    def __init__(self, *, embed_dim: int, **arguments: Any) -> None:
        super().__init__(embed_dim=embed_dim, **arguments)
        layers: list[nn.Module] = []
        for inputs, outputs in ((3, embed_dim // 8), (embed_dim // 8, embed_dim // 4)):
            halving = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
            layers += [halving, nn.BatchNorm2d(outputs), nn.ReLU()]
        self.proj: Any = nn.Sequential(*layers, nn.Conv2d(embed_dim // 4, embed_dim, 1))


class _Uncopied:
    """Wraps a tensor in timm's config. timm deep-copies the config, which unwraps the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.tensor


class _Adoption(ExitStack):
    """A context in which loading a state dict adopts its tensors, and does not copy them.

    New parameters are made on `device`; on "meta" they take no memory. After loading,
    `mismatches` has the names of the missing tensors and of the extra ones.
    """

    def __init__(self, device: str) -> None:
        super().__init__()
        self.mismatches: Any = None
        self._device = device
        self._is_loading = False
        self.enter_context(register_module_parameter_registration_hook(self._on_parameter))

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if self._is_loading or parameter.is_meta:
            return parameter
        self.enter_context(module.register_load_state_dict_pre_hook(self._before_loading))
        self.enter_context(module.register_load_state_dict_post_hook(self._after_loading))
        return nn.Parameter(parameter.to(self._device), requires_grad=False)

    def _before_loading(
        self, module: Any, state: Any, prefix: str, metadata: dict, *rest: Any
    ) -> None:
        self._is_loading = True
        metadata["assign_to_params_buffers"] = True

    def _after_loading(self, module: nn.Module, mismatches: Any) -> None:
        self.mismatches = mismatches
