"""Importing a user's own model or encoder, which is named as MODULE:NAME."""

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from patchlight.errors import InputError


def is_own_code(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def import_own_code(option: str, name: str) -> Any:
    """Import MODULE:NAME. The working folder is searched after installed packages."""
    module, _, attribute = name.partition(":")
    working_folder = str(Path.cwd())
    if working_folder not in sys.path:
        sys.path.append(working_folder)
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        is_absent = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
        if module.endswith(".py"):
            remedy = "Name the module without its .py."
        elif is_absent:
            remedy = f"Put {module}.py in the working folder or on PYTHONPATH."
        else:
            remedy = f"Check {module}.py, and the name after the colon."
        raise InputError(f"{option} {name} cannot be imported: {error}. {remedy}") from error
