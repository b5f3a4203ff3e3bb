"""The command line: parsing the words, and running one command.

This module imports little, so that `--help` and `--version` are quick. The settings, the command
itself and its summary are each imported when they are first needed.
"""

import gc
import inspect
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from itertools import takewhile
from typing import Any, NoReturn

from cyclopts import App, CycloptsError, Parameter
from cyclopts.exceptions import CoercionError, RepeatArgumentError, UnusedCliTokensError

from patchlight.cli.commands import COMMANDS, Command
from patchlight.cli.exit_status import DONE, REFUSED, STOPPED
from patchlight.cli.help import HELP_ALL, HELP_FLAGS, print_command_help, print_overview
from patchlight.cli.terminal import reporting, say
from patchlight.errors import PatchlightError, StoppedError
from patchlight.release import VERSION


def build_app(only: Collection[str] | None = None) -> App:
    """The parser. With `only`, the other commands are listed without their flags, to save time."""
    app = App(
        name="patchlight",
        version=VERSION,
        default_parameter=Parameter(negative_iterable=(), negative_none=()),
        help_format="plaintext",
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for command in COMMANDS:
        needs_flags = only is None or command.name in only
        app.command(_entry_point(command, needs_flags), name=command.name)
    return app


def _entry_point(command: Command, needs_flags: bool) -> Callable[..., int]:
    """The function that cyclopts inspects, and then calls with only what the user typed."""

    def entry_point(*arguments: Any, **flags: Any) -> int:
        return _run(command, arguments, flags)

    if needs_flags:
        from patchlight.cli.flags import add_flags

        add_flags(entry_point, command)
    return entry_point


def _run(command: Command, arguments: Sequence[Any], flags: dict[str, Any]) -> int:
    from patchlight.threads import use_cpus

    # The bound comes before the import, so that numpy starts no thread for each of a node's CPUs.
    with use_cpus(None), reporting() as progress:
        function = getattr(import_module(f"patchlight.{command.module}"), command.name)
        parameters = inspect.signature(function).parameters
        if "progress" in parameters:
            flags = flags | {"progress": progress}
        returned = function(*arguments, **flags)
    needed = {name: flags.get(name, parameters[name].default) for name in command.show_needs}
    show = getattr(import_module("patchlight.cli.summaries"), command.show)
    return show(returned, **needed)


def _asks_for_help(words: Sequence[str]) -> bool:
    # After --, a word is an argument even if it looks like a flag.
    flags = takewhile(lambda word: word != "--", words)
    return not words or any(word in HELP_FLAGS for word in flags)


def _print_help(words: Sequence[str]) -> None:
    """Print the help of the first command among these words, or else the list of commands."""
    commands = {command.name: command for command in COMMANDS}
    name = next((word for word in words if word in commands), None)
    if name is None:
        print_overview()
        return
    from patchlight.cli.options import options_of

    options = options_of(commands[name], build_app(only=[name]))
    print_command_help(commands[name], options, explain_all=HELP_ALL in words)


def execute(words: Sequence[str]) -> int:
    """Run one command and give its exit status."""
    try:
        if _asks_for_help(words):
            _print_help(words)
            return DONE
        app = build_app(only=words)
        return app(list(words), exit_on_error=False, print_error=False) or DONE
    except StoppedError as error:
        say(f"Stopped: {error}", error=True, style="red")
        return STOPPED
    except CycloptsError as error:
        say(f"Error: {error} {_remedy(error)}".rstrip(), error=True, style="red")
        return REFUSED
    except PatchlightError as error:
        say(f"Error: {error}", error=True, style="red")
        return REFUSED
    except KeyboardInterrupt:
        say("Stopped. Finished work is kept; run the command again to go on.", error=True)
        return STOPPED


def _remedy(error: CycloptsError) -> str:
    """What to type instead, where the parser's own message does not say it."""
    if isinstance(error, RepeatArgumentError):
        if error.token.keyword == "--config":
            return "It takes one file. Copy all settings into one, or give the others as flags."
        return "It takes one value, so keep one."
    if isinstance(error, UnusedCliTokensError):
        return (
            "A flag takes one word. For several values, repeat the flag or, with --tune, put "
            "commas between them. Put quotation marks around a value that has a space."
        )
    if isinstance(error, CoercionError) and error.token:
        from patchlight.store.config import percentage_hint

        return percentage_hint(error.token.value)
    return ""


def main() -> NoReturn:
    # Schedulers and containers stop a job with SIGTERM, which should tidy up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Imports and a large folder's records make many lasting objects. At its default threshold,
    # the garbage collector scans them again and again.
    gc.set_threshold(10_000)
    status = execute(sys.argv[1:])
    # On exit Python searches all objects for garbage, which takes half a second after torch.
    gc.freeze()
    sys.exit(status)
