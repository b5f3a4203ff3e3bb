"""Writes options.md from the command line's own help: `python docs/make_options.py`."""

import inspect
from collections import defaultdict
from pathlib import Path

from patchlight.cli.app import app
from patchlight.settings import GROUPS

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """# Options

This page is written by `docs/make_options.py`. In Python, an option is a keyword with underscores.
Those under [Settings](#settings) can also be in a [YAML file](tables.md#settings).

## Commands
"""


def _row(*cells: object) -> str:
    return "| " + " | ".join(" ".join(str(c).split()).replace("|", "\\|") for c in cells) + " |"


def _cells(argument: object) -> tuple[str, str, str]:
    default, choices = argument.field_info.default, argument.get_choices()
    has_default = default not in (None, (), False, inspect.Parameter.empty) or type(default) in (
        int,
        float,
    )
    shown = " ".join(default) if isinstance(default, tuple) else default
    meaning = argument.parameter.help + (f" One of {', '.join(choices)}." if choices else "")
    return f"`{argument.name}`", f"`{shown}`" if has_default else "", meaning


def page() -> str:
    lines, groups = [INTRODUCTION], {str(group.__doc__): defaultdict(list) for group in GROUPS}
    for command in (name for name in app if not name.startswith("-")):
        rows = []
        for argument in app[command].assemble_argument_collection():
            if (group := argument.parameter.group[0].name) in groups:
                groups[group][_cells(argument)].append(command)
            else:
                rows.append(_row(*_cells(argument)))
        lines += [f"### {command}", "", inspect.getdoc(app[command].default_command), ""]
        lines += [_row("Argument", "Default", "Meaning"), _row(*["---"] * 3), *rows, ""]
    lines.append("## Settings")
    for group, options in groups.items():
        lines += ["", f"### {group}", "", _row("Option", "Default", "Meaning", "Commands")]
        lines += [
            _row(*["---"] * 4),
            *(_row(*c, ", ".join(commands)) for c, commands in options.items()),
        ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
