"""Finding the record and the files of the patch or slide encoder that a user names."""

import difflib
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from patchlight.cautions import CautionKind
from patchlight.encoding.catalog import (
    HUB_PREFIX,
    IMAGENET,
    PRESETS,
    WEIGHT_FILES,
    WITH_REGISTERS,
    EncoderIdentity,
    EncoderRecord,
    Pooling,
    SlideEncoderName,
    SlideEncoderRecord,
    find_preset,
    preset_named_by,
    preset_of_folder,
    split_local,
)
from patchlight.encoding.hub import cached_file, hub_file, hub_folder
from patchlight.errors import InputError
from patchlight.own_code import is_own_code
from patchlight.text import listing

log = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# How the arguments begin with which timm.create_model finds weights of its own.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")


@dataclass(frozen=True)
class Weights:
    """An encoder's record and file. A user's own code has no file, and no hash until it has run."""

    record: EncoderRecord
    path: Path | None
    sha256: str

    def as_in(self, earlier: EncoderIdentity | None) -> "Weights":
        """These weights with the statistics and pooling of earlier features that they made.

        A preset may have been corrected since, and new features must match the earlier ones.
        """
        record = self.record
        if not earlier or earlier.encoder != record.name or earlier.weights_sha256 != self.sha256:
            return self
        statistics = (earlier.mean, earlier.std)
        has_other_statistics = record.statistics is not None and record.statistics != statistics
        if has_other_statistics:
            log.warning("%s", CautionKind.EARLIER_STATISTICS(encoder=record.name))
        elif record.pooling == earlier.pooling:
            return self
        pooling = cast(Pooling, earlier.pooling)
        return replace(self, record=replace(record, statistics=statistics, pooling=pooling))


def find_weights(name: str) -> Weights:
    """The weights that --encoder names. They are downloaded if they are not on this machine."""
    if is_own_code(name):
        return Weights(EncoderRecord(name, name, pooling="own", library="own code"), None, "")
    known, local = split_local(name)
    if local is not None:
        record, path = _find_local(name, known, local)
    elif preset := find_preset(name):
        record = preset
        path = _download(record)
    elif name.startswith(HUB_PREFIX):
        record = _record_on_hub(name)
        path = _download(record)
    else:
        record, path = _find_in_timm(name)
    return Weights(record, path, sha256_of([path]))


def _download(record: EncoderRecord) -> Path:
    if record.library == "transformers":
        hub_file(record.repository, [CONFIG_FILE], record.revision, record.gated)
    return hub_file(record.repository, record.files, record.revision, record.gated)


def _record_on_hub(name: str) -> EncoderRecord:
    """The record of hf-hub:OWNER/REPOSITORY[@REVISION]."""
    address, _, suffix = name.partition("@")
    revision = suffix if suffix else None
    repository = address.removeprefix(HUB_PREFIX)
    record = find_preset(address)
    if record is None:
        record = _record_from_config(name, lambda file: hub_file(repository, [file], revision))
    return replace(record, name=name, repository=repository, revision=revision)


def _find_local(name: str, known: str | None, path: Path) -> tuple[EncoderRecord, Path]:
    """The record and file of weights at a path. `known` is the NAME of NAME=PATH, if given."""
    file = _file_of_weights(name, path)
    if known is not None:
        record = find_preset(known)
        if record is None:
            architecture, _ = _timm_config(known)
            record = EncoderRecord(known, architecture)
    elif preset := preset_of_folder(file.parent) or _preset_in_config(file.parent):
        log.info("The weights in %s are taken for those of %s.", file.parent, preset.name)
        record = preset
    else:
        record = _record_from_config(name, file.with_name)
        _warn_if_a_port(record, path)
    return replace(record, name=name), file


def _file_of_weights(name: str, path: Path) -> Path:
    """The path itself, or the file of weights in it if it is a folder."""
    candidates = [path]
    if path.is_dir():
        preset = preset_named_by(name)
        file_names = preset.files if preset else WEIGHT_FILES
        candidates = [path / file_name for file_name in file_names]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    places = " or ".join(str(candidate) for candidate in candidates)
    raise InputError(
        f"There are no weights at {places}. If they have moved, give their place with --encoder."
    )


def _preset_in_config(folder: Path) -> EncoderRecord | None:
    """The preset whose repository, or timm's tag, the folder's config.json names."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        source = config["pretrained_cfg"]
        preset = find_preset(f"{HUB_PREFIX}{source.get('hf_hub_id')}")
        if preset is not None:
            return preset
        return preset_of_folder(Path(f"{config['architecture']}.{source['tag']}"))
    return None


def _warn_if_a_port(record: EncoderRecord, path: Path) -> None:
    """Warn if the weights may be a timm port whose config wrongly gives ImageNet's statistics.

    Several ports of pathology encoders do that, and nothing in their files says which they are.
    """
    alike = [
        preset.name
        for preset in PRESETS.values()
        if preset.architecture == record.architecture and preset.statistics != IMAGENET
    ]
    if alike and record.statistics == IMAGENET and "swiglu" not in record.arguments:
        log.warning("%s", CautionKind.PORT_STATISTICS(path=path, presets=listing(alike)))


def _record_from_config(name: str, fetch: Callable[[str], Path]) -> EncoderRecord:
    """A record from the config files that timm or transformers save beside the weights."""
    try:
        config = json.loads(fetch(CONFIG_FILE).read_bytes())
        if "model_type" in config and "architecture" not in config:
            scaling = json.loads(fetch("preprocessor_config.json").read_bytes())
            return _record_from_transformers(name, config, scaling)
        scaling = config.get("pretrained_cfg", config)
        # A config may be a stranger's, so it must not make timm fetch or read anything else.
        if not re.fullmatch(r"[\w.-]+", config["architecture"]):
            raise ValueError(f"{config['architecture']} is no architecture of timm's")
        arguments = {
            key: value
            for key, value in config.get("model_args", {}).items()
            if not key.startswith(_LOADING_ARGUMENTS)
        }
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


def _record_from_transformers(
    name: str, config: dict[str, Any], scaling: dict[str, Any]
) -> EncoderRecord:
    statistics = (tuple(scaling["image_mean"]), tuple(scaling["image_std"]))
    record = EncoderRecord(name, "", statistics=statistics, pooling="own", library="transformers")
    if config["model_type"] != "dinov2":
        return record
    if config.get("num_register_tokens"):  # Hibou's config says only "dinov2".
        return replace(record, architecture=WITH_REGISTERS, pooling="cls")
    # timm builds a plain DINOv2, which therefore needs no transformers.
    arguments = _dinov2_arguments(config)
    return EncoderRecord(
        name, "vit_small_patch14_dinov2", statistics=statistics, pooling="cls", arguments=arguments
    )


def _dinov2_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """The arguments with which timm builds the DINOv2 of a transformers config."""
    width = config["hidden_size"]
    hidden = int(width * config.get("mlp_ratio", 4))
    swiglu = config.get("use_swiglu_ffn", False)
    if swiglu:  # Two packed layers, each two thirds as wide, rounded up to a multiple of 8.
        hidden = 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    return {
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "patch_size": config["patch_size"],
        "mlp_ratio": (hidden + 0.5) / width,  # timm rounds the product down.
        "swiglu": swiglu,
    }


def _find_in_timm(name: str) -> tuple[EncoderRecord, Path]:
    # Importing timm takes seconds, and nearly all of its weights are at this address.
    path = cached_file(f"timm/{name}", WEIGHT_FILES)
    if path is not None:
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
    """The name with its tag, since timm may change the default tag, and timm's config for it."""
    import timm

    known = timm.list_pretrained()
    tagged = [tag for tag in known if name in (tag, tag.split(".")[0])]
    if not tagged:
        near = difflib.get_close_matches(name, [*PRESETS, *known], n=3)
        if Path(name).exists():
            hint = f"For the weights in this folder, write ./{name}."
        elif near:
            hint = f"Did you mean {', '.join(near)}?"
        else:
            hint = "See 'patchlight encoders'."
        raise InputError(f"There is no pretrained encoder '{name}'. {hint}")
    config = timm.get_pretrained_cfg(name)
    if not (config and config.has_weights):
        config = timm.get_pretrained_cfg(tagged[0])
    assert config is not None
    if config.tag:
        name = f"{config.architecture}.{config.tag}"
    return name, config


@dataclass(frozen=True)
class SlideEncoderFiles:
    """A copy of a slide encoder's repository. `revision` is empty for a user's own folder."""

    record: SlideEncoderRecord
    folder: Path
    revision: str = ""

    @property
    def code(self) -> list[Path]:
        return [self.folder / CONFIG_FILE, *sorted(self.folder.glob("[!.]*.py"))]


def find_slide_encoder_files(name: SlideEncoderName) -> SlideEncoderFiles:
    """The files of a preset, from the folder that the user gave or else from the hub."""
    record = name.record
    assert record is not None
    needed = [CONFIG_FILE, WEIGHTS_FILE, *(f"{module}.py" for module in record.sources)]
    folder = name.folder
    if folder is None:
        folder = hub_folder(record.repository, needed, name.revision or record.revision)
    missing = [file for file in needed if not (folder / file).is_file()]
    if missing:
        raise InputError(
            f"{folder} has no {', '.join(missing)}. Give a copy of {record.repository}, as "
            f"--slide-encoder {record.name}=FOLDER."
        )
    # The hub's cache names a folder after its commit.
    return SlideEncoderFiles(record, folder, "" if name.folder else folder.name)


def require_trust(name: str, is_trusted: bool) -> None:
    """Refuse a slide encoder's preset, which runs downloaded code, unless the user trusts it."""
    parsed = SlideEncoderName.parse(name)
    record = parsed.record
    if record is None or is_trusted:
        return
    if parsed.folder is None:
        place = f"{record.repository} at {parsed.revision or record.revision}"
    else:
        place = str(parsed.folder)
    raise InputError(
        f"The slide encoder {record.name} runs its authors' code, from {place}. If you trust "
        "that, add --trust-remote-code; no folder remembers it."
    )


def sha256_of(paths: Iterable[Path]) -> str:
    """One hash of these files. A single file gets its own hash, which the hub also shows."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()
