"""A user's own model or encoder, named as MODULE:NAME."""

import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from patchlight.errors import InputError


def is_own_code(name: str) -> bool:
    return bool(re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def import_own_code(option: str, name: str) -> Any:
    """What MODULE:NAME names. The working folder is searched after installed packages."""
    module, _, attribute = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return getattr(import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise InputError(
            f"{option} {name} cannot be imported: {error}. Put {module}.py in the working folder "
            "or on PYTHONPATH."
        ) from error
