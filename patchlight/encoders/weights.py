"""From what a user calls a patch or slide encoder to its record and its files."""

import difflib
import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patchlight.cautions import CautionKind
from patchlight.encoders.catalog import (
    HUB_PREFIX,
    IMAGENET,
    PRESETS,
    WEIGHT_FILES,
    WITH_REGISTERS,
    EncoderIdentity,
    EncoderRecord,
    SlideEncoderName,
    SlideEncoderRecord,
    cached_file,
    find_preset,
    hub_file,
    hub_folder,
    preset_named_by,
    preset_of_folder,
    split_local,
)
from patchlight.errors import InputError
from patchlight.own_code import is_own_code
from patchlight.text import listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """An encoder's record and file. A user's own code has no file, and no hash until it has run."""

    record: EncoderRecord
    path: Path | None
    sha256: str

    def as_in(self, earlier: EncoderIdentity | None) -> "Weights":
        """With the statistics and pooling that this name and file had when features were made."""
        record = self.record
        if not earlier or (earlier.encoder, earlier.weights_sha256) != (record.name, self.sha256):
            return self
        statistics = (earlier.mean, earlier.std)
        if record.statistics not in (None, statistics):
            log.warning("%s", CautionKind.EARLIER_STATISTICS(encoder=record.name))
        kept: dict[str, Any] = {"statistics": statistics, "pooling": earlier.pooling}
        is_same = record.statistics in (None, statistics) and record.pooling == earlier.pooling
        return self if is_same else replace(self, record=replace(record, **kept))


def find_weights(name: str) -> Weights:
    if is_own_code(name):
        return Weights(EncoderRecord(name, name, pooling="own", library="own code"), None, "")
    known, local = split_local(name)
    if local is not None:
        record, path = _local(name, known, local)
    elif preset := find_preset(name):
        record, path = preset, _download(preset)
    elif name.startswith(HUB_PREFIX):
        record = _on_hub(name)
        path = _download(record)
    else:
        record, path = _of_timm(name)
    with path.open("rb") as file:
        return Weights(record, path, hashlib.file_digest(file, "sha256").hexdigest())


def _download(record: EncoderRecord) -> Path:
    if record.library == "transformers":
        hub_file(record.repository, ["config.json"], record.revision, record.gated)
    return hub_file(record.repository, record.files, record.revision, record.gated)


def _on_hub(name: str) -> EncoderRecord:
    address, _, revision = name.partition("@")
    repository = address.removeprefix(HUB_PREFIX)
    record = find_preset(address) or _described(
        name, lambda file: hub_file(repository, [file], revision or None)
    )
    return replace(record, name=name, repository=repository, revision=revision or None)


def _local(name: str, known: str | None, path: Path) -> tuple[EncoderRecord, Path]:
    names = preset.files if (preset := preset_named_by(name)) else WEIGHT_FILES
    files = [path / file for file in names] if path.is_dir() else [path]
    file = next((path for path in files if path.is_file()), None)
    if file is None:
        raise InputError(
            f"There are no weights at {' or '.join(map(str, files))}. If they have moved, give "
            "their place with --encoder."
        )
    if known is not None:
        record = find_preset(known) or EncoderRecord(known, _timm_config(known)[0])
    elif preset := preset_of_folder(file.parent) or _preset_in_config(file.parent):
        log.info("The weights in %s are taken for those of %s.", file.parent, preset.name)
        record = preset
    else:
        record = _described(name, file.with_name)
        _warn_if_a_port(record, path)
    return replace(record, name=name), file


def _preset_in_config(folder: Path) -> EncoderRecord | None:
    """The preset whose repository, or timm's tag, the folder's config.json names."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        source = config["pretrained_cfg"]
        return find_preset(f"{HUB_PREFIX}{source.get('hf_hub_id')}") or preset_of_folder(
            Path(f"{config['architecture']}.{source['tag']}")
        )
    return None


def _warn_if_a_port(record: EncoderRecord, path: Path) -> None:
    """Several ports state ImageNet's statistics wrongly, and nothing in them says what they are."""
    alike = [
        preset.name
        for preset in PRESETS.values()
        if preset.architecture == record.architecture and preset.statistics != IMAGENET
    ]
    if alike and record.statistics == IMAGENET and "swiglu" not in record.arguments:
        log.warning("%s", CautionKind.PORT_STATISTICS(path=path, presets=listing(alike)))


def _described(name: str, fetch: Callable[[str], Path]) -> EncoderRecord:
    """From the config files that timm or transformers save beside the weights."""
    try:
        config = json.loads(fetch("config.json").read_bytes())
        if "model_type" in config and "architecture" not in config:
            scaling = json.loads(fetch("preprocessor_config.json").read_bytes())
            return _of_transformers(name, config, scaling)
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
            f"'{name}' has no config files of timm's or of transformers' that give its "
            f"architecture and colour statistics ({error!r}). Say what the weights are with "
            "--encoder NAME=PATH, such as uni=pytorch_model.bin."
        ) from error


def _of_transformers(name: str, config: dict[str, Any], scaling: dict[str, Any]) -> EncoderRecord:
    statistics = (tuple(scaling["image_mean"]), tuple(scaling["image_std"]))
    record = EncoderRecord(name, "", statistics=statistics, pooling="own", library="transformers")
    if config["model_type"] != "dinov2":
        return record
    if config.get("num_register_tokens"):  # Hibou's config says only "dinov2".
        return replace(record, architecture=WITH_REGISTERS, pooling="cls")
    # timm builds a plain DINOv2, which therefore needs no transformers.
    arguments = _dinov2_arguments(config)
    return EncoderRecord(name, "vit_small_patch14_dinov2", "", "", statistics, "cls", arguments)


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


CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"


@dataclass(frozen=True)
class MakersFiles:
    """A copy of a preset's repository. `revision` is its commit, unless it is a user's folder."""

    record: SlideEncoderRecord
    folder: Path
    revision: str = ""

    @property
    def code(self) -> list[Path]:
        return [self.folder / CONFIG_FILE, *sorted(self.folder.glob("[!.]*.py"))]


def find_makers_files(name: SlideEncoderName) -> MakersFiles:
    record = name.record
    assert record is not None
    needed = [CONFIG_FILE, WEIGHTS_FILE, *(f"{module}.py" for module in record.sources)]
    folder = name.folder or hub_folder(record.repository, needed, name.revision or record.revision)
    if missing := [file for file in needed if not (folder / file).is_file()]:
        raise InputError(
            f"{folder} has no {', '.join(missing)}. Give a copy of {record.repository}, as "
            f"--slide-encoder {record.name}=FOLDER."
        )
    return MakersFiles(record, folder, "" if name.folder else folder.name)


def require_trust(name: str, is_trusted: bool) -> None:
    parsed = SlideEncoderName.parse(name)
    if (record := parsed.record) and not is_trusted:
        place = parsed.folder or f"{record.repository} at {parsed.revision or record.revision}"
        raise InputError(
            f"The slide encoder {record.name} runs its makers' code, from {place}. If you trust "
            "that, add --trust-remote-code; no folder remembers it."
        )


def sha256_of(paths: Iterable[Path]) -> str:
    """Of one file, its own hash, so that it can be compared with the hub's."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )
