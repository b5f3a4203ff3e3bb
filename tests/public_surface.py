"""What programs can rely on: exported names, their parameters and members, and the flags."""

import dataclasses
import inspect
from importlib import import_module

from patchlight.cli.app import build_app

MODULES = ("patchlight", "patchlight.models", "patchlight.tiling")


def surface():
    """For each public thing, the words that describe it. A release may only add words."""
    found = {}
    app = build_app()
    for module in map(import_module, MODULES):
        for name in module.__all__:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    for command in (name for name in app if not name.startswith("-")):
        arguments = app[command].assemble_argument_collection()
        found[f"patchlight {command}"] = sorted(
            flag for one in arguments for flag in one.names if flag.startswith("--")
        )
    return found


def _describe(name, thing):
    if not inspect.isclass(thing):
        return {name: _parameters(thing)}
    members = {key: getattr(thing, key) for key in vars(thing) if not key.startswith("_")}
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    bases = [f"is a {base.__name__}" for base in thing.__mro__[1:-1]]
    found = {name: sorted({*members, *(field.name for field in fields), *bases})}
    if inspect.isfunction(thing.__init__):
        found[f"{name}()"] = _parameters(thing)
    methods = {key: member for key, member in members.items() if inspect.isroutine(member)}
    return found | {f"{name}.{key}": _parameters(method) for key, method in methods.items()}


def _parameters(function):
    """Each with its place and default."""
    words = []
    for place, one in enumerate(inspect.signature(function).parameters.values()):
        if one.kind is not one.VAR_KEYWORD:
            word = one.name if one.kind is one.KEYWORD_ONLY else f"{place}: {one.name}"
            default = "a function" if callable(one.default) else repr(one.default)
            words.append(f"{word} (required)" if one.default is one.empty else f"{word}={default}")
    return words
