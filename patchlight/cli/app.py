"""The command line: the table of commands, and running one of them."""

import inspect
import signal
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from cyclopts import App, CycloptsError, Parameter
from cyclopts.exceptions import CoercionError, RepeatArgumentError, UnusedCliTokensError

from patchlight.cli import summaries
from patchlight.cli.flags import FunctionSource
from patchlight.cli.summaries import DONE, REFUSED, STOPPED, print_result
from patchlight.cli.terminal import reporting, say
from patchlight.errors import PatchlightError, StoppedError
from patchlight.release import VERSION
from patchlight.store.config import percentage_hint


@dataclass(frozen=True)
class Command:
    """One command. Its arguments and help come from its function, and its settings from `Settings`.

    Attributes:
        name: The name of the command, and of its function.
        module: The module in `patchlight` that defines the function.
        show: Prints what the function returned, and gives the exit status.
        show_needs: The command's arguments that `show` also takes, as keywords.
    """

    name: str
    module: str
    show: Callable[..., int]
    show_needs: tuple[str, ...] = ()


def _result(*files: str, pending: str = "pending") -> Callable[..., int]:
    """Show a `Result`, and point to these files in its folder."""
    return partial(print_result, files=files, pending=pending)


# In the order of `patchlight --help`.
COMMANDS = (
    Command("demo", "pipeline.demo", summaries.print_demo),
    Command("run", "pipeline.train", _result("report.html", "heatmaps")),
    Command("check", "pipeline.check", summaries.print_check),
    Command(
        "tile",
        "pipeline.extract",
        _result("tissue.html", "slides.csv", pending="tiled and waiting to be encoded"),
    ),
    Command("extract", "pipeline.extract", _result("features", "slides.csv")),
    Command("train", "pipeline.train", _result("report.html", "heatmaps")),
    Command("predict", "pipeline.predict", _result("predictions.csv", "report.html", "heatmaps")),
    Command("calibrate", "pipeline.calibrate", _result("model")),
    Command("evaluate", "pipeline.evaluate", summaries.print_evaluation),
    Command("compare", "pipeline.compare", summaries.print_comparison),
    Command("benchmark", "pipeline.benchmark", summaries.print_benchmark),
    Command("explore", "addons.explore.explore", summaries.print_exploration),
    Command("similar", "addons.explore.explore", summaries.print_hits),
    Command("view", "addons.review.view", summaries.serve_until_stopped),
    Command("status", "pipeline.status", _result()),
    Command("export", "pipeline.export", summaries.print_export, show_needs=("to", "dry_run")),
    Command("collect", "addons.review.collect", summaries.print_readers),
    Command("submit", "pipeline.submit", summaries.print_submission, show_needs=("dry_run",)),
    Command("encoders", "pipeline.doctor", summaries.print_presets, show_needs=("download",)),
    Command("doctor", "pipeline.doctor", summaries.print_findings),
)


def build_app(only: Collection[str] | None = None) -> App:
    """The parser. With `only`, the other commands are listed without their flags, to save time."""
    app = App(
        name="patchlight",
        help="From H&E whole-slide images to slide predictions and heatmaps. For research only.",
        version=VERSION,
        default_parameter=Parameter(negative_iterable=(), negative_none=(), show_env_var=False),
        help_format="plaintext",
        suppress_keyboard_interrupt=False,
        result_action="return_value",
    )
    for place, command in enumerate(COMMANDS):
        needs_flags = only is None or command.name in only
        app.command(_entry_point(command, needs_flags), name=command.name, sort_key=place)
    return app


def _entry_point(command: Command, needs_flags: bool) -> Callable[..., int]:
    """The function that cyclopts inspects, and then calls with only what the user typed."""

    def entry_point(*arguments: Any, **flags: Any) -> int:
        return _run(command, arguments, flags)

    source = FunctionSource(f"patchlight.{command.module}", command.name)
    entry_point.__doc__ = source.docstring
    if needs_flags:
        signature = source.signature()
        entry_point.__signature__ = signature  # type: ignore[attr-defined]
        entry_point.__annotations__ = {
            name: parameter.annotation for name, parameter in signature.parameters.items()
        }
    return entry_point


def _run(command: Command, arguments: Sequence[Any], flags: dict[str, Any]) -> int:
    function = getattr(import_module(f"patchlight.{command.module}"), command.name)
    parameters = inspect.signature(function).parameters
    with reporting() as progress:
        if "progress" in parameters:
            flags = flags | {"progress": progress}
        returned = function(*arguments, **flags)
    needed = {name: flags.get(name, parameters[name].default) for name in command.show_needs}
    return command.show(returned, **needed)


def execute(words: Sequence[str]) -> int:
    """Run one command and give its exit status."""
    try:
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
        return percentage_hint(error.token.value)
    return ""


def main() -> NoReturn:
    # Schedulers and containers stop a job with SIGTERM, which should tidy up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(execute(sys.argv[1:]))
