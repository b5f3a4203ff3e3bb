"""Settings files, and which source of a setting wins."""

import difflib
from collections.abc import Collection, Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from patchlight.atomic import write_text
from patchlight.encoders.catalog import (
    SlideEncoderName,
    anchored,
    anchored_slide_encoder,
    preset_named_by,
)
from patchlight.errors import InputError
from patchlight.own_code import is_own_code
from patchlight.settings import (
    AIMS,
    ResultSettings,
    Settings,
    TableSettings,
    TrainingSettings,
)
from patchlight.store.folder import OutputFolder
from patchlight.store.records import check_version
from patchlight.store.result import read_result
from patchlight.text import read_text

FORMAT_VERSION = 4
LARGEST_CONFIG_BYTES = 100_000
# These describe one invocation, so the next does not inherit them from the output folder.
NOT_INHERITED = (
    "device",
    "workers",
    "engine",
    "shard",
    "overwrite",
    "slide_folder",
    "only_listed",
    "model_class",
    "retile",
    "sbatch",
    "trust_remote_code",
)
# Giving one setting of such a group undoes the others.
_ALTERNATIVES = (("event", "censored"), ("patient_column", "patient_pattern"), AIMS)
_PATHS = ("roi", "masks", "annotations", "splits", "slide_table", "slide_folder", "image")
_RECORDED_LIBRARIES = ("patchlight", "torch", "timm", "openslide-bin", "numpy", "scikit-learn")


def resolve_settings(
    flags: Mapping[str, Any],
    config: Path | None = None,
    folder: OutputFolder | None = None,
    defaults: Mapping[str, Any] | None = None,
    not_inherited: Collection[str] = (),
) -> Settings:
    """A flag beats the file, which beats the output folder's config.yaml, which beats a default."""
    earlier = _folders_config(folder) if folder else {}
    values = {k: v for k, v in earlier.items() if k not in NOT_INHERITED and k not in not_inherited}
    if is_own_code(str(values.get("model"))):
        del values["model"]  # Whoever shares a folder must not choose what its next user imports.
    from_file = read_config(config) if config else {}
    # A file that repeats what the folder has, as a cluster job's does, says nothing new.
    inherited = [k for k in values if k not in flags and from_file.get(k, values[k]) == values[k]]
    named: set[str] = set()
    for given in (from_file, _absolute_paths(flags, Path())):
        for group in _ALTERNATIVES:
            values |= dict.fromkeys(group) if any(map(given.get, group)) else {}
        values |= given
        named |= given.keys()
    settings = _validated(dict(defaults or {}) | _without_undone(values), source=None)
    return as_inherited(_as_slide_encoder_needs(settings, named), *inherited)


def is_given(settings: Settings, name: str) -> bool:
    """Whether the user gave a setting to this command, and it is not the output folder's."""
    return name in settings.model_fields_set


def as_inherited(settings: Settings, *names: str) -> Settings:
    """The same settings, of which these do not count as given."""
    return Settings.model_construct(settings.model_fields_set - set(names), **dict(settings))


def _as_slide_encoder_needs(settings: Settings, named: Collection[str]) -> Settings:
    """A preset's patch encoder and patches. They beat what is inherited, not what is `named`."""
    record = settings.slide_encoder and SlideEncoderName.parse(settings.slide_encoder).record
    if not record:
        return settings
    preset = preset_named_by(settings.encoder)
    values = settings.model_dump() | ({"encoder": preset.name} if preset else {})
    changed = {name: needed for name, needed in record.needs.items() if values[name] != needed}
    if refused := [name for name in changed if name in named]:
        wrong = (f"{flag(name)} {changed[name]}, not {values[name]}" for name in refused)
        raise InputError(
            f"The slide encoder {record.name} needs {'; '.join(wrong)}. Leave that out, and it "
            "chooses its own."
        )
    return settings.model_copy(update=changed)


def read_config(path: Path) -> dict[str, Any]:
    """A file's settings. One that is None undoes an inherited value."""
    values = _absolute_paths(_read_mapping(path), path.parent)
    check_version(path, values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if values.pop("versions", None) is not None:  # A stored file, which may be anyone's.
        values.pop("trust_remote_code", None)
    return values | _validated(_without_undone(values), path).model_dump(exclude_unset=True)


def _folders_config(folder: OutputFolder) -> dict[str, Any]:
    if not folder.config.is_file():
        return {}
    if not folder.has_own_config():
        raise InputError(
            f"{folder.config} is empty or cut short, so the folder's settings are not known. "
            "Restore it, or delete it and give the settings again."
        )
    return read_config(folder.config)


def _without_undone(values: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in values.items() if v is not None or k not in Settings.model_fields}


def write_stage_config(folder: OutputFolder, settings: Settings) -> None:
    """Record the settings of work that comes before a result. A result there keeps its own."""
    if (result := read_result(folder)) and result.model and folder.has_own_config():
        kept = (
            TableSettings.model_fields | TrainingSettings.model_fields | ResultSettings.model_fields
        )
        earlier = Settings(**_without_undone(read_config(folder.config)))
        settings = settings.model_copy(update={name: getattr(earlier, name) for name in kept})
    write_config(folder.config, settings)


def write_config(path: Path, settings: Settings) -> None:
    values = settings.model_dump(mode="json", exclude={"overwrite", "shard", "trust_remote_code"})
    versions = {name: version(name) for name in _RECORDED_LIBRARIES}
    document = {"format_version": FORMAT_VERSION, **values, "versions": versions}
    write_text(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _absolute_paths(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """The path options, and an encoder that is a path. An empty one undoes an inherited value."""
    values = dict(values)
    for key in _PATHS:
        if isinstance(value := values.get(key), str | PathLike):
            values[key] = (base / Path(value).expanduser()).absolute() if value else None
    if isinstance(encoder := values.get("encoder"), str | PathLike):
        values["encoder"] = anchored(str(encoder), base)
    if isinstance(encoder := values.get("slide_encoder"), str):
        values["slide_encoder"] = anchored_slide_encoder(encoder, base)
    return values


def _read_mapping(path: Path) -> dict[str, Any]:
    """A YAML file's values as text, for pydantic to type: YAML makes `positive: no` a boolean."""
    try:
        root = yaml.compose(read_text(path, LARGEST_CONFIG_BYTES))
    except (yaml.YAMLError, RecursionError) as error:
        problem = " ".join(str(error).replace('in "<unicode string>", ', "").split())
        raise InputError(f"{path} is not valid YAML: {problem}") from error
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines such as 'patch_size: 224'.")
    values: dict[str, Any] = {}
    for key_node, node in root.value:
        where = f"{path}, line {key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"{where}: expected a setting such as 'patch_size: 224'.")
        key = key_node.value.strip().lower().replace("-", "_")
        if key in values:
            raise InputError(f"{where}: '{key}' is set twice. Keep one.")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if key != "versions" and not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise InputError(f"{where}: '{key}' takes a value or a list; settings are not nested.")
        if isinstance(node, yaml.SequenceNode):
            values[key] = [item.value for item in items]
        else:
            values[key] = None if node.tag.endswith(":null") else node.value
    return values


def _validated(values: dict[str, Any], source: Path | None) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        raise InputError(_describe(error, source)) from None


def _describe(error: ValidationError, source: Path | None) -> str:
    problems = []
    for problem in error.errors():
        key = str(problem["loc"][0])
        name = f"{source}: '{key}'" if source else flag(key)
        if problem["type"] == "extra_forbidden":
            near = difflib.get_close_matches(key, Settings.model_fields, n=1)
            hint = f"Did you mean '{near[0]}'?" if near else "See 'patchlight run --help'."
            problems.append(f"{name} is not a setting. {hint}")
        else:
            reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
            problems.append(f"{name} cannot be {problem['input']!r}: {reason}.")
    return "\n".join(problems)
