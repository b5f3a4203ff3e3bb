"""How long work tells its caller where it stands."""

from collections.abc import Callable

Progress = Callable[[str, float, int], None]
"""Called with a stage's name, how much of it is done, and its total."""


def silent(stage: str, done: float, total: int) -> None:
    """Report nothing."""
