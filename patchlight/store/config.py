"""Settings files, and which source of a setting wins."""

import difflib
import re
from collections.abc import Collection, Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from patchlight.atomic import write_text
from patchlight.encoding.catalog import (
    SlideEncoderName,
    anchored,
    anchored_slide_encoder,
    preset_named_by,
)
from patchlight.errors import InputError
from patchlight.own_code import is_own_code
from patchlight.settings import (
    AIMS,
    NOT_INHERITED,
    NOT_STORED,
    PATHS,
    ResultSettings,
    Settings,
    TableSettings,
    TrainingSettings,
)
from patchlight.store.folder import OutputFolder
from patchlight.store.records import check_version
from patchlight.store.result import open_result
from patchlight.store.upgrades import upgraded_config
from patchlight.text import listing, read_text

FORMAT_VERSION = 4
LARGEST_CONFIG_BYTES = 100_000
# Giving one setting of such a group unsets the others.
_ALTERNATIVES = (("event", "censored"), ("patient_column", "patient_pattern"), AIMS)
_RECORDED_LIBRARIES = ("patchlight", "torch", "timm", "openslide-bin", "numpy", "scikit-learn")


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def resolve_settings(
    flags: Mapping[str, Any],
    config: Path | None = None,
    folder: OutputFolder | None = None,
    defaults: Mapping[str, Any] | None = None,
    not_inherited: Collection[str] = (),
) -> Settings:
    """A flag beats the file, which beats the output folder's config.yaml, which beats a default."""
    from_folder = _inherited_values(folder, not_inherited) if folder else {}
    from_file = read_config(config) if config else {}
    from_flags = _absolute_paths(flags, Path())

    values = dict(from_folder)
    for given in (from_file, from_flags):
        for alternatives in _ALTERNATIVES:
            if any(given.get(name) for name in alternatives):
                values |= dict.fromkeys(alternatives, None)
        values |= given
    settings = _validated(dict(defaults or {}) | _without_unset(values), source=None)
    settings = _fitted_to_slide_encoder(settings, named={*from_file, *from_flags})

    # A value that the file only repeats from the folder, as a cluster job's does, is inherited too.
    inherited = [
        name
        for name, value in from_folder.items()
        if name not in flags and from_file.get(name, value) == value
    ]
    return as_inherited(settings, *inherited)


def is_given(settings: Settings, name: str) -> bool:
    """Whether the user gave a setting to this command, and it is not the output folder's."""
    return name in settings.model_fields_set


def as_inherited(settings: Settings, *names: str) -> Settings:
    """A copy of the settings in which the named ones do not count as given."""
    return Settings.model_construct(settings.model_fields_set - set(names), **dict(settings))


def read_config(path: Path) -> dict[str, Any]:
    """A YAML file's settings. A value of None unsets an inherited value."""
    values = _absolute_paths(_read_mapping(path), path.parent)
    format_version = values.pop("format_version", FORMAT_VERSION)
    check_version(path, format_version, FORMAT_VERSION)
    # Only a file that patchlight wrote has versions. It may have come with anyone's folder.
    if values.pop("versions", None) is not None:
        values.pop("trust_remote_code", None)
        values = upgraded_config(values, int(format_version))
    return values | _validated(_without_unset(values), path).model_dump(exclude_unset=True)


def write_config(path: Path, settings: Settings) -> None:
    values = settings.model_dump(mode="json", exclude=NOT_STORED)
    versions = {name: version(name) for name in _RECORDED_LIBRARIES}
    document = {"format_version": FORMAT_VERSION, **values, "versions": versions}
    write_text(path, yaml.safe_dump(document, sort_keys=False, allow_unicode=True))


def write_step_config(folder: OutputFolder, settings: Settings) -> None:
    """Record the settings of tiling or extraction, and keep those of the folder's result."""
    if open_result(folder).model and folder.has_own_config():
        kept = (
            TableSettings.model_fields | TrainingSettings.model_fields | ResultSettings.model_fields
        )
        earlier = Settings(**_without_unset(read_config(folder.config)))
        settings = settings.model_copy(update={name: getattr(earlier, name) for name in kept})
    write_config(folder.config, settings)


def _inherited_values(folder: OutputFolder, not_inherited: Collection[str]) -> dict[str, Any]:
    """The settings that a command takes over from its output folder's config.yaml."""
    if not folder.config.is_file():
        return {}
    if not folder.has_own_config():
        raise InputError(
            f"{folder.config} is empty or cut short, so the folder's settings are not known. "
            "Restore it, or delete it and give the settings again."
        )
    values = read_config(folder.config)
    for name in (*NOT_INHERITED, *not_inherited):
        values.pop(name, None)
    if is_own_code(str(values.get("model"))):
        del values["model"]  # Whoever shares a folder must not choose what its next user imports.
    return values


def _fitted_to_slide_encoder(settings: Settings, named: Collection[str]) -> Settings:
    """Set the patch encoder and the patches that a slide encoder's preset needs.

    They replace inherited values and defaults. A conflict with a `named` setting is refused.
    """
    if not settings.slide_encoder:
        return settings
    record = SlideEncoderName.parse(settings.slide_encoder).record
    if record is None:
        return settings
    values = settings.model_dump()
    preset = preset_named_by(settings.encoder)
    if preset:
        values["encoder"] = preset.name
    changed = {name: needed for name, needed in record.needs.items() if values[name] != needed}
    conflicts = [
        f"{flag(name)} {needed}, not {values[name]}"
        for name, needed in changed.items()
        if name in named
    ]
    if conflicts:
        raise InputError(
            f"The slide encoder {record.name} needs {'; '.join(conflicts)}. Leave that out, and it "
            "chooses its own."
        )
    return settings.model_copy(update=changed)


def _without_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that are None. An unknown key stays, so that validation reports it."""
    return {
        name: value
        for name, value in values.items()
        if value is not None or name not in Settings.model_fields
    }


def _absolute_paths(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """Make the paths among these settings absolute. An empty path unsets an inherited value."""
    values = dict(values)
    for name in PATHS:
        path = values.get(name)
        if isinstance(path, str | PathLike):
            values[name] = (base / Path(path).expanduser()).absolute() if path else None
    encoder = values.get("encoder")
    if isinstance(encoder, str | PathLike):
        values["encoder"] = anchored(str(encoder), base)
    slide_encoder = values.get("slide_encoder")
    if isinstance(slide_encoder, str):
        values["slide_encoder"] = anchored_slide_encoder(slide_encoder, base)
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
            given = problem["input"]
            values = given if isinstance(given, list | tuple) and given else [given]
            text = f"{name} cannot be {listing(map(repr, values))}: {reason}."
            problems.append(f"{text} {percentage_hint(str(given))}".strip())
    return "\n".join(problems)


def percentage_hint(text: str) -> str:
    """How to write a share, if this text is a percentage."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", text)
    return f"Write a share as a fraction: {float(match[1]) / 100:g}." if match else ""
