"""From what a user calls an encoder to its record and its file of weights."""

import difflib
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patchlight.errors import InputError
from patchlight.models.encoders.catalog import (
    HUB_PREFIX,
    PRESETS,
    EncoderRecord,
    find_preset,
    split_local,
)
from patchlight.models.encoders.hub import WEIGHT_FILES, cached_file, hub_file


@dataclass(frozen=True)
class Weights:
    record: EncoderRecord
    path: Path
    sha256: str


def find_weights(name: str) -> Weights:
    known, local = split_local(name)
    if local is not None:
        record, path = _local(name, known, local)
    elif preset := find_preset(name):
        record = preset
        path = hub_file(preset.repository, WEIGHT_FILES, preset.revision, preset.gated)
    elif name.startswith(HUB_PREFIX):
        repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        record = _described(name, lambda file: hub_file(repository, [file], revision or None))
        path = hub_file(repository, WEIGHT_FILES, revision or None)
    else:
        record, path = _of_timm(name)
    with path.open("rb") as file:
        return Weights(record, path, hashlib.file_digest(file, "sha256").hexdigest())


def _local(name: str, known: str | None, path: Path) -> tuple[EncoderRecord, Path]:
    files = [path / file for file in WEIGHT_FILES] if path.is_dir() else [path]
    file = next((path for path in files if path.is_file()), None)
    if file is None:
        raise InputError(
            f"There are no weights at {' or '.join(map(str, files))}. If they have moved, give "
            "their place with --encoder."
        )
    if known is None:
        return _described(name, lambda other: file.with_name(other)), file
    record = find_preset(known) or EncoderRecord(known, _timm_config(known)[0])
    return replace(record, name=name), file


def _described(name: str, fetch: Callable[[str], Path]) -> EncoderRecord:
    """From the config files that timm or transformers save beside the weights."""
    try:
        config = json.loads(fetch("config.json").read_bytes())
        if config.get("model_type") == "dinov2":
            scaling = json.loads(fetch("preprocessor_config.json").read_bytes())
            statistics = (tuple(scaling["image_mean"]), tuple(scaling["image_std"]))
            fields = {"statistics": statistics, "arguments": _dinov2_arguments(config)}
            return EncoderRecord(name, "vit_small_patch14_dinov2", pooling="cls", **fields)  # type: ignore[arg-type]
        scaling = config.get("pretrained_cfg", config)
        arguments = dict(config.get("model_args", {}))
        if "global_pool" in config:
            arguments.setdefault("global_pool", config["global_pool"])
        statistics = (tuple(scaling["mean"]), tuple(scaling["std"]))
        return EncoderRecord(
            name, config["architecture"], statistics=statistics, arguments=arguments
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"'{name}' has no config.json of timm's, or of a DINOv2 model from transformers, that "
            f"gives its architecture and colour statistics ({error!r}). Say what the weights are "
            "with --encoder NAME=PATH, such as uni=pytorch_model.bin."
        ) from error


def _dinov2_arguments(config: dict[str, Any]) -> dict[str, Any]:
    width = config["hidden_size"]
    hidden = int(width * config.get("mlp_ratio", 4))
    if swiglu := config.get("use_swiglu_ffn", False):
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    return {
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "patch_size": config["patch_size"],
        "mlp_ratio": (hidden + 0.5) / width,  # timm rounds the product down.
        "swiglu": swiglu,
    }


def _of_timm(name: str) -> tuple[EncoderRecord, Path]:
    # Importing timm takes seconds, and nearly all of its weights are at this address.
    if path := cached_file(f"timm/{name}", WEIGHT_FILES):
        return EncoderRecord(name, name), path
    name, config = _timm_config(name)
    if config.hf_hub_id:
        files = (config.hf_hub_filename,) if config.hf_hub_filename else WEIGHT_FILES
        return EncoderRecord(name, name), hub_file(config.hf_hub_id, files)
    from timm.models._hub import download_cached_file

    try:
        return EncoderRecord(name, name), Path(download_cached_file(config.url))
    except (OSError, ValueError) as error:
        raise InputError(
            f"The weights of '{name}' could not be downloaded ({error}). Fetch them on another "
            f"machine, and give --encoder {name}=PATH."
        ) from error


def _timm_config(name: str) -> tuple[str, Any]:
    """The name completed with its tag, since timm may change which tag is the default."""
    import timm

    known = timm.list_pretrained()
    tagged = [tag for tag in known if name in (tag, tag.split(".")[0])]
    if not tagged:
        near = difflib.get_close_matches(name, [*PRESETS, *known], n=3)
        hint = f"Did you mean {', '.join(near)}?" if near else "See 'patchlight encoders'."
        if Path(name).exists():
            hint = f"For the weights in this folder, write ./{name}."
        raise InputError(f"There is no pretrained encoder '{name}'. {hint}")
    config = timm.get_pretrained_cfg(name)
    if not (config and config.has_weights):
        config = timm.get_pretrained_cfg(tagged[0])
    assert config is not None
    return f"{config.architecture}.{config.tag}" if config.tag else name, config
