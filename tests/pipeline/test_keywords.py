"""A command's typed keywords, its flags and the settings are one list."""

import inspect
import typing

import pytest

import patchlight
from patchlight.cli.app import app
from patchlight.pipeline.keywords import AnyPath, Place, Several
from patchlight.settings import Settings

COMMANDS = [
    "check",
    "compare",
    "doctor",
    "evaluate",
    "explore",
    "extract",
    "predict",
    "run",
    "similar",
    "submit",
    "tile",
    "train",
]


def keywords_of(command):
    (keywords,) = typing.get_args(typing.get_type_hints(getattr(patchlight, command))["settings"])
    return typing.get_type_hints(keywords)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_the_same_settings_as_keywords_and_as_flags(command):
    arguments = app[command].assemble_argument_collection()
    flags = {flag.field_info.name for flag in arguments if flag.name.startswith("--")}
    flags -= inspect.signature(getattr(patchlight, command)).parameters.keys() - {"model"}
    assert flags & set(Settings.model_fields) == set(keywords_of(command))


def test_every_setting_is_some_commands_keyword_of_the_same_type():
    keywords = {name: hint for command in COMMANDS for name, hint in keywords_of(command).items()}
    settings = typing.get_type_hints(Settings)
    assert keywords.keys() == Settings.model_fields.keys()
    for name, hint in keywords.items():
        assert hint == settings[name] or hint in (
            AnyPath,
            AnyPath | None,
            Place | None,
            Several,
            Several | None,
        ), name
