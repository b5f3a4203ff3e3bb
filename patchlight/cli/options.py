"""A command's options as `--help` and docs/options.md describe them, taken from its parser."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from cyclopts import App, Argument

from patchlight.cli.commands import Command
from patchlight.settings import Heading, heading_of, placeholder_of, settings_taken_by

MAIN = "Main options"
SETTINGS_FILE = "Settings file"
_PLACEHOLDERS = {Path: "PATH", int: "N", float: "NUMBER", str: "NAME"}


@dataclass(frozen=True)
class Option:
    """A flag, or an argument that is given by its position.

    Attributes:
        name: Its keyword in Python.
        flags: Its spellings, the usual one first. A positional argument has none.
        placeholder: What stands for its value. A switch has none.
        default: Its default as a user would type it, or "" if it has none.
        is_setting: Whether it can also be given in a YAML file.
    """

    name: str
    flags: tuple[str, ...]
    placeholder: str
    meaning: str
    default: str
    required: bool
    heading: str
    is_setting: bool

    @property
    def is_main(self) -> bool:
        return self.heading == MAIN

    @property
    def spelling(self) -> str:
        """How it is typed, as in `--mpp NUMBER`."""
        return f"{', '.join(self.flags)} {self.placeholder}".strip()


def options_of(command: Command, app: App) -> list[Option]:
    """The command's options in the order of its help: by heading, with the main options first."""
    arguments = app[command.name].assemble_argument_collection(parse_docstring=True)
    options = [_option(command, argument) for argument in arguments]
    headings = [MAIN, *command.headings, *(heading.value for heading in Heading), SETTINGS_FILE]
    # The table of commands sets the order of the options that it names, and they follow the others.
    named = [*command.main, *(name for names in command.headings.values() for name in names)]

    def place(option: Option) -> tuple[int, int]:
        within = named.index(option.name) if option.name in named else -1
        return headings.index(option.heading), within

    return sorted(options, key=place)


def _option(command: Command, argument: Argument) -> Option:
    name = argument.field_info.name
    is_setting = name in settings_taken_by(command.name)
    meaning = " ".join(str(argument.parameter.help).split())
    choices = argument.get_choices()
    if choices:
        meaning += f" Choices: {', '.join(choices)}."
    flags = [flag for flag in argument.names if flag.startswith("--")]
    placeholder = placeholder_of(name) if is_setting else command.placeholders.get(name)
    return Option(
        name=name,
        flags=tuple(flag for flag in flags if flag not in argument.negatives),
        placeholder=placeholder or _placeholder(argument),
        meaning=meaning,
        default=_default_text(argument.field_info.default),
        # A command's first argument is needed, even if it takes any number of words.
        required=argument.required or argument.index == 0,
        heading=_heading(command, name, is_setting),
        is_setting=is_setting,
    )


def _heading(command: Command, name: str, is_setting: bool) -> str:
    if is_setting and name not in command.main:
        return heading_of(name).value
    if name == "config":
        return SETTINGS_FILE
    for heading, names in command.headings.items():
        if name in names:
            return heading
    return MAIN


def _placeholder(argument: Argument) -> str:
    field = argument.field_info
    if field.kind is inspect.Parameter.VAR_POSITIONAL:
        return f"{field.name.upper()}..."
    if field.kind is inspect.Parameter.POSITIONAL_ONLY:
        return field.name.upper()
    if argument.hint is bool:
        return ""
    if argument.get_choices():
        return "CHOICE"
    return _PLACEHOLDERS.get(_value_type(argument.hint), "VALUE")


def _value_type(hint: Any) -> Any:
    """The type of one value: `int` for `int | None`, and for `tuple[int, ...]`."""
    inner = get_args(hint)
    return _value_type(inner[0]) if inner else hint


def _default_text(default: object) -> str:
    if default is False or default in (None, inspect.Parameter.empty):
        return ""
    if isinstance(default, tuple):
        return " ".join(default)
    if isinstance(default, float):
        return f"{default:g}"
    return str(default)
