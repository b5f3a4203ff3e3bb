"""Building a timm model around the tensors of a file, without copying them."""

from contextlib import ExitStack
from typing import Any

import timm
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from patchlight.models.encoders.catalog import EncoderRecord
from patchlight.models.encoders.checkpoints import Tensors, require_fit, under_timms_names


def timm_backbone(record: EncoderRecord, size_px: int, tensors: Tensors | None) -> nn.Module:
    """The timm model, loaded strictly. Without `tensors`, its weights are random."""
    arguments = _arguments(record, size_px)
    if tensors is None:
        backbone = timm.create_model(record.architecture, **arguments)
    else:
        backbone = _loaded(record, arguments, under_timms_names(tensors, size_px))
    patch_px = getattr(getattr(backbone, "patch_embed", None), "patch_size", (1,))
    if isinstance(patch_px, tuple) and size_px % patch_px[0]:
        raise ValueError(f"the size is no multiple of {patch_px[0]}, so the rim would be cut off")
    return backbone


def _loaded(record: EncoderRecord, arguments: dict[str, Any], tensors: Tensors) -> nn.Module:
    # The large encoders are plain ViTs. Others, such as Swin, compute with weights when built.
    is_plain_vit = timm.models.is_model_in_modules(record.architecture, ["vision_transformer"])
    state = {name: _Uncopied(tensor) for name, tensor in tensors.items()}
    overlay = {"state_dict": state, "custom_load": False}
    with _Adoption("meta" if is_plain_vit else "cpu") as adoption:
        backbone = timm.create_model(
            record.architecture, True, pretrained_cfg_overlay=overlay, **arguments
        )
    backbone.pretrained_cfg.pop("state_dict", None)  # type: ignore[operator, union-attr]
    # timm stops being strict as soon as the classifier is left out.
    require_fit(*adoption.misfits)
    return backbone


def _arguments(record: EncoderRecord, size_px: int) -> dict[str, Any]:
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
    """A tensor in timm's config, which timm copies before use. Its copy is the tensor itself."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.tensor


class _Adoption(ExitStack):
    """While it lasts, new parameters go to `device`, and loading adopts the tensors it is given.

    On "meta" they take no memory. `misfits` has the names that were missing, and those left over.
    """

    def __init__(self, device: str) -> None:
        super().__init__()
        self.misfits: Any = None
        self._device, self._is_loading = device, False
        self.enter_context(register_module_parameter_registration_hook(self._on_parameter))

    def _on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if self._is_loading or parameter.is_meta:
            return parameter
        self.enter_context(module.register_load_state_dict_pre_hook(self._before_loading))
        self.enter_context(module.register_load_state_dict_post_hook(self._after_loading))
        return nn.Parameter(parameter.to(self._device), requires_grad=False)

    def _before_loading(
        self, module: Any, state: Any, prefix: str, about: dict, *rest: Any
    ) -> None:
        self._is_loading = about["assign_to_params_buffers"] = True

    def _after_loading(self, module: nn.Module, misfits: Any) -> None:
        self.misfits = misfits
