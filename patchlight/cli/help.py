"""The text of `--help`: the list of commands, and each command's options under their headings."""

import shutil
import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from patchlight.cli.commands import COMMANDS_BY_HEADING, Command
from patchlight.cli.source import FunctionSource
from patchlight.cli.terminal import say

if TYPE_CHECKING:
    from patchlight.cli.options import Option

HELP_ALL = "--help-all"
HELP_FLAGS = ("--help", "-h", HELP_ALL)
# If a command has more options than this, --help explains the main ones and only names the others.
MOST_EXPLAINED = 22

NARROWEST = 60
WIDEST = 120
# The columns in which the explanations begin.
_COMMAND_COLUMN = 13
_OPTION_COLUMN = 24
_NO_BREAK = "\N{NO-BREAK SPACE}"


def print_overview() -> None:
    say("Usage: patchlight COMMAND [OPTIONS]\n")
    _print_paragraph(
        "From H&E whole-slide images to slide predictions and heatmaps. For research only."
    )
    for heading, commands in COMMANDS_BY_HEADING.items():
        _print_heading(heading)
        for command in commands:
            _print_row(command.name, FunctionSource(command).description[0], _COMMAND_COLUMN)
    say("")
    _print_paragraph(
        "Start with 'patchlight demo'. 'patchlight COMMAND --help' shows a command's options and "
        "an example, and 'patchlight --version' shows the version."
    )


def print_command_help(command: Command, options: Sequence["Option"], explain_all: bool) -> None:
    say(f"Usage: {_usage(command, options)}")
    for paragraph in FunctionSource(command).description:
        say("")
        _print_paragraph(paragraph)
    _print_heading("Example")
    # It is never wrapped, so that it can be copied.
    say(f"  {command.example_line}")

    if explain_all or len(options) <= MOST_EXPLAINED:
        _explain(options)
        _print_how_to_switch_off(options)
    else:
        _explain([option for option in options if option.is_main])
        _print_heading(f"More options, which 'patchlight {command.name} {HELP_ALL}' explains")
        _name([option for option in options if not option.is_main])


def _usage(command: Command, options: Sequence["Option"]) -> str:
    words = ["patchlight", command.name]
    for option in options:
        if option.required:
            words.append(option.spelling)
        elif not option.flags:
            words.append(f"[{option.spelling}]")
    if any(option.flags and not option.required for option in options):
        words.append("[OPTIONS]")
    return " ".join(words)


def _explain(options: Sequence["Option"]) -> None:
    for heading, group in groupby(options, lambda option: option.heading):
        _print_heading(heading)
        for option in group:
            default = f" Default:{_NO_BREAK}{option.default}" if option.default else ""
            _print_row(option.spelling, option.meaning + default, _OPTION_COLUMN)


def _name(options: Sequence["Option"]) -> None:
    column = max(len(option.heading) for option in options) + 4
    for heading, group in groupby(options, lambda option: option.heading):
        _print_row(heading, " ".join(flag for option in group for flag in option.flags), column)


def _print_how_to_switch_off(options: Sequence["Option"]) -> None:
    switches = [
        option.flags[0] for option in options if option.is_setting and not option.placeholder
    ]
    if switches:
        opposite = switches[0].replace("--", "--no-")
        say("")
        _print_paragraph(
            f"To turn off a switch that a settings file turns on, add no- to it, as in {opposite}."
        )


def _print_heading(heading: str) -> None:
    say(f"\n{heading}:", style="bold")


def _print_paragraph(text: str) -> None:
    say(_wrapped(text))


def _print_row(label: str, text: str, column: int) -> None:
    """Print a label, and its text from `column` on. A long label takes a line of its own."""
    start = f"  {label}  ".ljust(column)
    indent = " " * column
    if len(start) > column:
        say(start.rstrip())
        start = indent
    say(_wrapped(text, start, indent))


def _wrapped(text: str, start: str = "", indent: str = "") -> str:
    width = min(max(shutil.get_terminal_size().columns, NARROWEST), WIDEST)
    # A flag or a model's name stays whole, so that it can be searched for and copied.
    wrapped = textwrap.fill(
        text,
        width,
        initial_indent=start,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped.replace(_NO_BREAK, " ")
