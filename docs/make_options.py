"""Writes options.md from the command line's own help: `python docs/make_options.py`."""

import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from patchlight.cli.app import build_app
from patchlight.cli.commands import COMMANDS, COMMANDS_BY_HEADING, Command
from patchlight.cli.options import SETTINGS_FILE, Option, options_of
from patchlight.cli.source import FunctionSource
from patchlight.settings import Heading, Settings, heading_of

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """# Options

<!-- docs/make_options.py writes this page. -->

This page has each command with its main options, and then all [settings](#settings) by group.
`patchlight COMMAND --help-all` prints the same for one command.
"""
SETTINGS_INTRODUCTION = """## Settings

A setting can be given as a flag, as a keyword in [Python](api.md), or in a [YAML file](tables.md)
that `--config` names. The keyword has underscores: `--patch-size` is `patch_size`. A flag overrides
the file. To turn off a switch that the file turns on, add `no-` to it, as in `--no-keep-ink`.
"""
_FLAG = re.compile(r"(?<![\w'])--[a-z][a-z-]*")


def _link_to(heading: Heading) -> str:
    return f"[{heading.value}](#{heading.anchor})"


def _flags_as_code(text: str) -> str:
    return _FLAG.sub(r"`\g<0>`", text)


def _row(*cells: str) -> str:
    escaped = [cell.replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _table(titles: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> list[str]:
    return [_row(*titles), _row(*("---" for _ in titles)), *(_row(*row) for row in rows), ""]


def _cells(option: Option) -> tuple[str, str]:
    """An option's spelling and meaning."""
    meaning = _flags_as_code(option.meaning).replace("*", "\\*")
    if option.default:
        meaning += f" Default: `{option.default}`."
    return f"`{option.spelling}`", meaning


def _command_section(command: Command, options: list[Option]) -> list[str]:
    lines = [f"### {command.name}", ""]
    for paragraph in FunctionSource(command).description:
        lines += [_flags_as_code(paragraph), ""]
    lines += ["```sh", command.example_line, "```", ""]

    in_tables = [
        option for option in options if option.is_main or option.heading in command.headings
    ]
    for heading, group in groupby(in_tables, lambda option: option.heading):
        lines += _table((heading, "Meaning"), map(_cells, group))

    headings = dict.fromkeys(option.heading for option in options if option not in in_tables)
    links = [_link_to(Heading(heading)) for heading in headings if heading != SETTINGS_FILE]
    if links:
        lines += [f"It also takes `--config`, and settings from {', '.join(links)}.", ""]
    return lines


def _settings_section(options: dict[str, list[Option]]) -> list[str]:
    """Each setting under its heading, with the commands that take it."""
    commands_of: dict[str, dict[tuple[str, str], list[str]]] = {}
    for command, its_options in options.items():
        for option in its_options:
            if option.is_setting:
                # A setting has several rows if commands spell it differently.
                rows = commands_of.setdefault(option.name, {})
                rows.setdefault(_cells(option), []).append(command)

    lines = [SETTINGS_INTRODUCTION]
    for heading in Heading:
        names = [name for name in Settings.model_fields if heading_of(name) is heading]
        table = [
            (*cells, ", ".join(commands))
            for name in names
            for cells, commands in commands_of[name].items()
        ]
        lines += [f"### {heading.value}", "", *_table(("Option", "Meaning", "Commands"), table)]
    return lines


def page() -> str:
    app = build_app()
    options = {command.name: options_of(command, app) for command in COMMANDS}
    lines = [INTRODUCTION]
    for heading, commands in COMMANDS_BY_HEADING.items():
        lines += [f"## {heading}", ""]
        for command in commands:
            lines += _command_section(command, options[command.name])
    return "\n".join([*lines, *_settings_section(options)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
