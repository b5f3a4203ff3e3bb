"""A command's arguments and flags, made from its Python function and its settings."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin

from cyclopts import Parameter

from patchlight.cli.commands import Command
from patchlight.cli.source import FunctionSource
from patchlight.settings import Settings, setting_parameters, settings_taken_by


def add_flags(entry_point: Callable[..., int], command: Command) -> None:
    """Give this function the signature and docstring from which cyclopts makes the flags."""
    source = FunctionSource(command)
    own = [one.replace(annotation=_for_cyclopts(one.annotation)) for one in source.parameters()]
    parameters = [*own, *_setting_flags(command.name)]
    entry_point.__doc__ = source.docstring
    entry_point.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    entry_point.__annotations__ = {one.name: one.annotation for one in parameters}


def _for_cyclopts(annotation: Any) -> Any:
    """A switch gets no --no- form, and a sequence takes several words after one flag."""
    if annotation is bool:
        return Annotated[bool, Parameter(negative=())]
    if get_origin(annotation) is Sequence:
        (item,) = get_args(annotation)
        return Annotated[tuple[item, ...], Parameter(consume_multiple=True)]  # type: ignore[valid-type]
    return annotation


def _setting_flags(command: str) -> list[inspect.Parameter]:
    """The command's settings, each with its help."""
    flags = []
    for parameter in setting_parameters(command):
        description = Settings.model_fields[parameter.name].description
        flag = Parameter(_flag_names(command, parameter.name), help=description)
        flags.append(parameter.replace(annotation=Annotated[parameter.annotation, flag]))
    return flags


def _flag_names(command: str, setting: str) -> list[str] | None:
    """A setting's flags, or None if its name gives the only one."""
    # `predict` takes a user's model class as --model, as `train` does. The Python keyword has to
    # differ, because `model` is the model's folder there.
    if setting == "model_class" and "model" not in settings_taken_by(command):
        return ["--model", "--model-class"]
    return None
