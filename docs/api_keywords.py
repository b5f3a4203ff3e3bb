"""Adds the keywords that commands share to their docstrings, as mkdocstrings builds api.md.

mkdocstrings reads the source, in which a command's settings are only `**settings`.
"""

import textwrap
from typing import Any

import griffe

from patchlight.settings import Heading, heading_of, settings_taken_by

PROGRESS = "progress: Is called with the name of a stage, how much of it is done, and its total."


class SharedKeywords(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if func.docstring is None or "\nArgs:\n" not in func.docstring.value:
            return
        added = []
        if "progress" in func.parameters and "progress:" not in func.docstring.value:
            added.append(PROGRESS)
        if any(str(decorator.value) == "takes_settings" for decorator in func.decorators):
            added.append(_settings_entry(func.name))
        entries = "".join(f"\n{textwrap.indent(entry, '    ')}" for entry in added)
        before, separator, returns = func.docstring.value.partition("\n\nReturns:")
        func.docstring.value = before + entries + separator + returns


def _settings_entry(command: str) -> str:
    """The command's settings by heading, each heading with a link to options.md."""
    lines = ["**settings: Any of these keywords.", ""]
    for heading in Heading:
        names = [f"`{name}`" for name in settings_taken_by(command) if heading_of(name) is heading]
        if names:
            lines.append(
                f"    - [{heading.value}](options.md#{heading.anchor}): {', '.join(names)}"
            )
    return "\n".join(lines)
