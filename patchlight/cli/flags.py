"""A command's settings as flags, grouped by stage, with the help that `Settings` has for them."""

import inspect
from collections.abc import Callable
from typing import Annotated, get_type_hints

from cyclopts import Group, Parameter

from patchlight.store.settings import GROUPS

Command = Callable[..., int]
# In Python, `predict` has an argument called model already.
_FLAGS = {"model_class": ["--model", "--model-class"]}
_HEADINGS = {group: Group(str(group.__doc__), sort_key=i) for i, group in enumerate(GROUPS, 1)}


def with_flags(keywords: type) -> Callable[[Command], Command]:
    """Show a command's `**settings` as these keywords. It is given only those that are typed."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for group, heading in _HEADINGS.items():
            # Without their limits, which `Settings` checks and words, as it does for a YAML file.
            types = get_type_hints(group)
            for name, field in group.model_fields.items():
                if name in keywords.__annotations__:
                    names = None if "model" in keywords.__annotations__ else _FLAGS.get(name)
                    flag = Parameter(names, help=field.description, group=heading)
                    hint = Annotated[types[name], flag]  # type: ignore[valid-type]
                    kind = inspect.Parameter.KEYWORD_ONLY
                    parameters.append(
                        inspect.Parameter(name, kind, default=field.default, annotation=hint)
                    )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
