"""The preset encoders, and how an encoder's name is parsed.

It imports no torch, so that a name can be checked before any work begins.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from patchlight.own_code import is_own_code

DEFAULT_ENCODER = "resnet50-stage3"
HUB_PREFIX = "hf-hub:"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# "timm" is the pooling that feeds a timm model's classifier. "own" is any other model's output.
Pooling = Literal["timm", "own", "stage3-mean", "cls", "cls+mean", "two scales"]
Library = Literal["timm", "transformers", "conch", "conch-v1.5", "musk", "own code"]
# The mean and the standard deviation of red, green and blue, with which patches are normalised.
Statistics = tuple[tuple[float, ...], tuple[float, ...]]

IMAGENET: Statistics = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
HALF: Statistics = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
BIOPTIMUS: Statistics = ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517))
HIBOU: Statistics = ((0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816))
CLIP: Statistics = ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711))
LUNIT: Statistics = ((0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464))

# Licences, architectures and arguments that several presets share.
_NC_ND = "CC BY-NC-ND 4.0"
_APACHE = "Apache-2.0"
WITH_REGISTERS = "Dinov2WithRegistersModel"
_OPTIMUS = "vit_giant_patch14_reg4_dinov2"
_SCALED = {"init_values": 1e-5}
_VIRCHOW = {**_SCALED, "swiglu": True, "mlp_ratio": 5.3375}
_UNI2_SIZE = {"embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 2.66667 * 2}
_UNI2 = {**_SCALED, **_UNI2_SIZE, "swiglu": True, "reg_tokens": 8, "no_embed_class": True}


@dataclass(frozen=True)
class EncoderRecord:
    """How to build one encoder.

    Attributes:
        architecture: Its name in the `library` that builds it.
        repository: Where its weights are on the Hugging Face hub.
        statistics: Mean and standard deviation. None takes timm's, which several ports have wrong.
        arguments: For timm. `swiglu` stands for packed SwiGLU layers with SiLU, and `conv_stem`
            for CTransPath's first layers.
        input_px: The size to which patches are resized, if the encoder takes only one size.
        resampling: How patches are resized.
        files: The names that its file of weights may have.
        pathology: Whether it was trained on histology, and not on photographs.
        tried: Whether patchlight has been run with the real weights.
    """

    name: str
    architecture: str
    repository: str = ""
    licence: str = ""
    statistics: Statistics | None = None
    pooling: Pooling = "timm"
    arguments: dict[str, Any] = field(default_factory=dict)
    dimensions: int | None = None
    gated: bool = False
    revision: str | None = None
    library: Library = "timm"
    input_px: int | None = None
    resampling: Literal["bicubic", "bilinear"] = "bicubic"
    files: tuple[str, ...] = WEIGHT_FILES
    pathology: bool = True
    tried: bool = False

    def resizes(self, size_px: int) -> bool:
        return self.input_px not in (None, size_px)


@dataclass(frozen=True)
class EncoderIdentity:
    """All that decides which numbers an encoder gives for a patch."""

    encoder: str
    weights_sha256: str
    pooling: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dimensions: int


def _gated(
    name: str, architecture: str, repository: str, licence: str, **rest: Any
) -> EncoderRecord:
    """A gated preset. By default it has ImageNet's statistics, and gives its class token."""
    usual: dict[str, Any] = {"statistics": IMAGENET, "pooling": "cls", "gated": True}
    return EncoderRecord(name, architecture, repository, licence, **usual | rest)


def _kaiko(size: str, port: str, dimensions: int, architecture: str = "") -> EncoderRecord:
    return EncoderRecord(
        name=f"kaiko-{size}",
        architecture=architecture if architecture else port,
        repository=f"1aurent/{port}.kaiko_ai_towards_large_pathology_fms",
        licence="Kaiko non-commercial",
        statistics=HALF,
        pooling="cls",
        dimensions=dimensions,
    )


def _lunit(patch: int) -> EncoderRecord:
    architecture = f"vit_small_patch{patch}_224"
    return EncoderRecord(
        name=f"lunit-s{patch}",
        architecture=architecture,
        repository=f"1aurent/{architecture}.lunit_dino",
        licence="Lunit non-commercial",
        statistics=LUNIT,
        pooling="cls",
        dimensions=384,
    )


def _phikon(name: str, architecture: str, dimensions: int) -> EncoderRecord:
    return EncoderRecord(
        name=name,
        architecture=architecture,
        repository=f"owkin/{name}",
        licence="Owkin non-commercial",
        statistics=IMAGENET,
        pooling="cls",
        dimensions=dimensions,
        library="transformers",
    )


# fmt: off
_RECORDS = (
    EncoderRecord(DEFAULT_ENCODER, "resnet50", "timm/resnet50.a1_in1k", _APACHE, IMAGENET,
                  "stage3-mean", dimensions=1024, pathology=False, tried=True),
    EncoderRecord("dinov2-s", "vit_small_patch14_dinov2", "facebook/dinov2-small", _APACHE,
                  IMAGENET, "cls", dimensions=384, pathology=False, tried=True),
    _gated("uni", "vit_large_patch16_224", "MahmoodLab/UNI", _NC_ND,
           arguments=_SCALED, dimensions=1024),
    _gated("uni2-h", "vit_giant_patch14_224", "MahmoodLab/UNI2-h", _NC_ND,
           arguments=_UNI2, dimensions=1536),
    _gated("virchow", "vit_huge_patch14_224", "paige-ai/Virchow", _APACHE,
           arguments=_VIRCHOW, pooling="cls+mean", dimensions=2560),
    _gated("virchow2", "vit_huge_patch14_224", "paige-ai/Virchow2", _NC_ND,
           arguments={**_VIRCHOW, "reg_tokens": 4}, pooling="cls+mean", dimensions=2560),
    _gated("h-optimus-0", _OPTIMUS, "bioptimus/H-optimus-0", _APACHE,
           statistics=BIOPTIMUS, dimensions=1536),
    _gated("h-optimus-1", _OPTIMUS, "bioptimus/H-optimus-1", _NC_ND,
           statistics=BIOPTIMUS, dimensions=1536),
    _gated("h0-mini", "vit_base_patch14_reg4_dinov2", "bioptimus/H0-mini", _NC_ND,
           statistics=BIOPTIMUS, arguments={"swiglu": True, "mlp_ratio": 5.33334}, dimensions=768),
    _gated("prov-gigapath", "vit_giant_patch14_dinov2", "prov-gigapath/prov-gigapath",
           "Apache-2.0 with use terms", arguments={"patch_size": 16}, dimensions=1536),
    _kaiko("s16", "vit_small_patch16_224", 384),
    _kaiko("s8", "vit_small_patch8_224", 384),
    _kaiko("b16", "vit_base_patch16_224", 768),
    _kaiko("b8", "vit_base_patch8_224", 768),
    _kaiko("l14", "vit_large_patch14_reg4_224", 1024, "vit_large_patch14_reg4_dinov2"),
    _lunit(16),
    _lunit(8),
    EncoderRecord("midnight", "vit_giant_patch14_dinov2", "kaiko-ai/midnight", "MIT", HALF,
                  "cls+mean", dimensions=3072, revision="adc6b15679c981cce6f9b018bbad09d16eeeda9f"),
    _phikon("phikon", "ViTModel", 768),
    _phikon("phikon-v2", "Dinov2Model", 1024),
    _gated("hibou-b", WITH_REGISTERS, "histai/hibou-b", _APACHE,
           statistics=HIBOU, dimensions=768, library="transformers"),
    _gated("hibou-l", WITH_REGISTERS, "histai/hibou-L", _APACHE,
           statistics=HIBOU, dimensions=1024, library="transformers"),
    EncoderRecord("ctranspath", "swin_tiny_patch4_window7_224",
                  "1aurent/swin_tiny_patch4_window7_224.CTransPath", "GPL-3.0", IMAGENET,
                  arguments={"conv_stem": True}, dimensions=768, input_px=224),
    _gated("conch", "conch_ViT-B-16", "MahmoodLab/conch", _NC_ND,
           statistics=CLIP, pooling="own", dimensions=512, library="conch", input_px=448),
    _gated("conch-v1.5", "vit_large_patch16_224", "MahmoodLab/conchv1_5", _NC_ND,
           arguments=_SCALED, pooling="own", dimensions=768, library="conch-v1.5", input_px=448,
           resampling="bilinear", files=("pytorch_model_vision.bin",)),
    _gated("musk", "musk_large_patch16_384", "xiangjx/musk", _NC_ND,
           statistics=HALF, dimensions=1024, library="musk", input_px=384),
    _gated("musk-multiscale", "musk_large_patch16_384", "xiangjx/musk", _NC_ND,
           statistics=HALF, pooling="two scales", dimensions=2048, library="musk", input_px=384),
)
# fmt: on
PRESETS = {record.name: record for record in _RECORDS}


def find_preset(name: str) -> EncoderRecord | None:
    """The preset with this name or hub address.

    An address gets the preset's settings, because those in the hub's config may be wrong.
    """
    name = name.lower()
    if name in PRESETS:
        return PRESETS[name]
    for record in _RECORDS:
        if record.pathology and name == f"{HUB_PREFIX}{record.repository}".lower():
            return record
    return None


def preset_of_folder(folder: Path) -> EncoderRecord | None:
    """The preset whose repository the folder is named after, as a clone or in the hub's cache."""
    names = {folder.name.lower(), *(part.lower() for part in folder.parts if "--" in part)}
    for record in _RECORDS:
        owner, name = record.repository.lower().split("/")
        if record.pathology and names & {name, f"{owner}_{name}", f"models--{owner}--{name}"}:
            return record
    return None


def split_local(name: str) -> tuple[str | None, Path | None]:
    """Split an encoder's "NAME=PATH", "PATH" or "NAME" into name and path. Either may be None."""
    if name.startswith(HUB_PREFIX) or is_own_code(name):
        return name, None
    named_path = re.fullmatch(r"(?P<name>[\w.-]+)=(?P<path>.+)", name)
    if named_path:
        return named_path["name"], Path(named_path["path"]).expanduser()
    # A path has a separator, begins with . or ~, or ends like a file of weights.
    if re.search(r"[/\\]|^[.~]|\.(safetensors|bin|pth?)$", name):
        return None, Path(name).expanduser()
    return name, None


def preset_named_by(name: str) -> EncoderRecord | None:
    """The preset that a name, hub address or path refers to. No file is read."""
    known, path = split_local(name)
    if known is not None:
        return find_preset(known.partition("@")[0])
    assert path is not None
    return preset_of_folder(path) or preset_of_folder(path.parent)


def anchored(name: str, base: Path) -> str:
    """The same encoder, named so that it is found from any working folder."""
    known, path = split_local(name)
    if path is None:
        preset = find_preset(name)
        return preset.name if preset else name
    absolute = (base / path).absolute()
    return f"{known}={absolute}" if known else str(absolute)


def is_general_purpose(name: str) -> bool:
    """Whether the encoder is known to be trained on photographs, as timm's own models are."""
    preset = find_preset(name)
    if preset:
        return not preset.pathology
    _, path = split_local(name)
    return path is None and ":" not in name


@dataclass(frozen=True)
class SlideEncoderRecord:
    """Where a slide encoder's code and weights are, and the patches that it was trained on.

    Attributes:
        revision: The commit of `repository` that is run, unless the user names another.
        sources: The modules there that its vision part is built from.
        needs: The settings that it requires, with their values.
    """

    name: str
    repository: str
    revision: str
    sources: tuple[str, ...]
    needs: dict[str, Any]


_SLIDE_RECORDS = (
    SlideEncoderRecord(
        "titan",
        "MahmoodLab/TITAN",
        "dac6773d9961cfc75503440676ff157a2c6e8d2e",
        ("configuration_titan", "vision_transformer"),
        # It puts patches on a grid, and would add up those that overlap.
        {"encoder": "conch-v1.5", "mpp": 0.5, "patch_size": 512, "overlap": 0.0},
    ),
    SlideEncoderRecord(
        "prism",
        "paige-ai/Prism",
        "b5ef311e78a0811c71ecf618f6f7140e9ebb5fc6",
        ("configuring_prism", "perceiver"),
        {"encoder": "virchow", "mpp": 0.5, "patch_size": 224},
    ),
)
SLIDE_PRESETS = {record.name: record for record in _SLIDE_RECORDS}


@dataclass(frozen=True)
class SlideEncoderName:
    """What --slide-encoder says: PRESET, PRESET@REVISION, PRESET=FOLDER or MODULE:FUNCTION.

    `label` names the folder of its vectors. `record` is None for a user's own function.
    """

    label: str
    record: SlideEncoderRecord | None = None
    revision: str | None = None
    folder: Path | None = None

    @classmethod
    def parse(cls, name: str) -> "SlideEncoderName":
        if is_own_code(name):
            return cls(name.replace(":", "."))
        parts = re.fullmatch(r"(?P<preset>\w+)(?:@(?P<revision>[\w./-]+)|=(?P<folder>.+))?", name)
        if not parts or parts["preset"].lower() not in SLIDE_PRESETS:
            raise ValueError(
                f"choose from {', '.join(SLIDE_PRESETS)}, perhaps with @REVISION or =FOLDER, or "
                "give MODULE:FUNCTION"
            )
        record = SLIDE_PRESETS[parts["preset"].lower()]
        folder = Path(parts["folder"]) if parts["folder"] else None
        return cls(record.name, record, parts["revision"], folder)


def anchored_slide_encoder(name: str, base: Path) -> str:
    """The same slide encoder, named so that it is found from any working folder."""
    preset, _, folder = name.partition("=")
    return f"{preset}={(base / Path(folder).expanduser()).absolute()}" if folder else name
