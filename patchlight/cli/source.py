"""A command's docstring and parameters, read from its source file.

The function is not imported. That would load h5py, OpenCV and most of patchlight, and more than
double the time that `--help` takes.
"""

import ast
import builtins
import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from patchlight.cli.commands import Command

# On the command line, a path or a DataFrame can only be a path.
_COMMAND_LINE_TYPES = {"AnyPath": Path, "AnyTable": Path}
_PYTHON_ONLY_PARAMETERS = ("progress",)


class FunctionSource:
    """The definition of a command's function. Its docstring's `Args:` are the arguments' help."""

    def __init__(self, command: Command) -> None:
        self._module = f"patchlight.{command.module}"
        spec = find_spec(self._module)
        assert spec is not None
        statements = ast.parse(Path(str(spec.origin)).read_bytes()).body
        functions = {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}
        self._definition = functions[command.name]
        self._imported_from = _imported_names(statements)

    @property
    def docstring(self) -> str:
        return ast.get_docstring(self._definition) or ""

    @property
    def description(self) -> list[str]:
        """The paragraphs before `Args:`, each as one line. The first is the summary."""
        paragraphs = self.docstring.partition("\n\nArgs:")[0].split("\n\n")
        return [" ".join(paragraph.split()) for paragraph in paragraphs]

    def parameters(self) -> list[inspect.Parameter]:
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
        annotation = self._value_of(argument.annotation)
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
