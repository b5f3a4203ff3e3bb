"""A command's arguments and flags, made from its Python function and its settings.

The function is read from its source file, and is not imported. Importing a command loads h5py,
SciPy and most of patchlight, which would more than double the time that `--help` takes.
"""

import ast
import builtins
import inspect
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from cyclopts import Group, Parameter

from patchlight.settings import GROUPS, Settings, setting_parameters, settings_taken_by

# On the command line, a path or a DataFrame can only be a path.
_COMMAND_LINE_TYPES = {"AnyPath": Path, "AnyTable": Path}
_PYTHON_ONLY_PARAMETERS = ("progress",)
_HEADINGS = {group: Group(str(group.__doc__), sort_key=i) for i, group in enumerate(GROUPS, 1)}


class FunctionSource:
    """The definition of a command's function. Its docstring's `Args:` are the arguments' help."""

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        spec = find_spec(module)
        assert spec is not None
        statements = ast.parse(Path(str(spec.origin)).read_bytes()).body
        functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
        self._definition = functions[name]
        self._imported_from = _imported_names(statements)

    @property
    def docstring(self) -> str:
        return ast.get_docstring(self._definition) or ""

    def signature(self) -> inspect.Signature:
        """The signature that cyclopts parses: the function's own parameters, then its settings."""
        return inspect.Signature([*self._own_parameters(), *_setting_flags(self._definition.name)])

    def _own_parameters(self) -> list[inspect.Parameter]:
        """A positional parameter becomes an argument, and a keyword-only one becomes a flag."""
        arguments = self._definition.args
        parameters = []
        required = len(arguments.args) - len(arguments.defaults)
        for index, argument in enumerate(arguments.args):
            default = None if index < required else arguments.defaults[index - required]
            parameters.append(self._parameter(argument, inspect.Parameter.POSITIONAL_ONLY, default))
        if arguments.vararg:
            parameters.append(self._parameter(arguments.vararg, inspect.Parameter.VAR_POSITIONAL))
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
            if argument.arg not in _PYTHON_ONLY_PARAMETERS:
                parameters.append(
                    self._parameter(argument, inspect.Parameter.KEYWORD_ONLY, default)
                )
        return parameters

    def _parameter(
        self, argument: ast.arg, kind: Any, default: ast.expr | None = None
    ) -> inspect.Parameter:
        assert argument.annotation is not None
        annotation = _for_cyclopts(self._value_of(argument.annotation))
        value = inspect.Parameter.empty if default is None else self._value_of(default)
        return inspect.Parameter(argument.arg, kind, default=value, annotation=annotation)

    def _value_of(self, expression: ast.expr) -> Any:
        """Evaluate a type or a default, importing only the modules that define its names."""
        names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
        namespace: dict[str, Any] = dict(_COMMAND_LINE_TYPES)
        for name in names:
            if name not in namespace and not hasattr(builtins, name):
                module = import_module(self._imported_from.get(name, self._module))
                namespace[name] = getattr(module, name)
        return eval(ast.unparse(expression), namespace)


def _imported_names(statements: list[ast.stmt]) -> dict[str, str]:
    """The module of each name that a `from MODULE import NAME` statement imports."""
    modules = {}
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and statement.module:
            for alias in statement.names:
                modules[alias.name] = statement.module
    return modules


def _for_cyclopts(annotation: Any) -> Any:
    """A switch gets no --no- form, and a sequence takes several words after one flag."""
    if annotation is bool:
        return Annotated[bool, Parameter(negative=())]
    if get_origin(annotation) is Sequence:
        (item,) = get_args(annotation)
        return Annotated[tuple[item, ...], Parameter(consume_multiple=True)]  # type: ignore[valid-type]
    return annotation


def _setting_flags(command: str) -> list[inspect.Parameter]:
    """The command's settings, each with its help and under its group's heading."""
    flags = []
    for parameter in setting_parameters(command):
        name = parameter.name
        group = next(group for group in GROUPS if name in group.model_fields)
        description = Settings.model_fields[name].description
        flag = Parameter(_flag_names(command, name), help=description, group=_HEADINGS[group])
        flags.append(parameter.replace(annotation=Annotated[parameter.annotation, flag]))
    return flags


def _flag_names(command: str, setting: str) -> list[str] | None:
    """A setting's flags, or None if its name gives the only one."""
    # `predict` takes a user's model class as --model, as `train` does. The Python keyword has to
    # differ, because `model` is the model's folder there.
    if setting == "model_class" and "model" not in settings_taken_by(command):
        return ["--model", "--model-class"]
    return None
