"""Writes options.md from the command line's own help: `python docs/make_options.py`."""

import inspect
from collections import defaultdict
from pathlib import Path

from cyclopts import Argument

from patchlight.cli.app import COMMANDS, build_app
from patchlight.settings import GROUPS

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """# Options

This page is written by `docs/make_options.py`. In Python, an option is a keyword with underscores.
Those under [Settings](#settings) can also be in a [YAML file](tables.md#settings).

## Commands
"""


def _row(*cells: str) -> str:
    escaped = [" ".join(cell.split()).replace("|", "\\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _header(*titles: str) -> list[str]:
    return [_row(*titles), _row(*("---" for _ in titles))]


def _default_text(default: object) -> str:
    if default is False or default in (None, (), inspect.Parameter.empty):
        return ""
    if isinstance(default, tuple):
        return f"`{' '.join(default)}`"
    return f"`{default}`"


def _cells(argument: Argument) -> tuple[str, str, str]:
    """An argument's name, default and meaning."""
    meaning = argument.parameter.help
    choices = argument.get_choices()
    if choices:
        meaning += f" One of {', '.join(choices)}."
    return f"`{argument.name}`", _default_text(argument.field_info.default), meaning


def page() -> str:
    app = build_app()
    lines = [INTRODUCTION]
    # For each heading, the cells of each setting and the commands that take it.
    settings = {str(group.__doc__): defaultdict(list) for group in GROUPS}
    for command in COMMANDS:
        parser = app[command.name]
        description = inspect.getdoc(parser.default_command).partition("\n\nArgs:")[0]
        lines += [f"### {command.name}", "", description, ""]
        lines += _header("Argument", "Default", "Meaning")
        for argument in parser.assemble_argument_collection(parse_docstring=True):
            heading = argument.parameter.group[0].name
            if heading in settings:
                settings[heading][_cells(argument)].append(command.name)
            else:
                lines.append(_row(*_cells(argument)))
        lines.append("")

    lines.append("## Settings")
    for heading, options in settings.items():
        lines += ["", f"### {heading}", ""]
        lines += _header("Option", "Default", "Meaning", "Commands")
        for cells, commands in options.items():
            lines.append(_row(*cells, ", ".join(commands)))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
