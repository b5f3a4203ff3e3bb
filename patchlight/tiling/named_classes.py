"""Refusing a class that an option names and no annotation has, as when it is misspelt."""

from collections.abc import Collection, Iterable
from pathlib import Path

from patchlight.errors import InputError
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import IGNORED, Annotations


def require_classes(
    option: str, wanted: Collection[str], files: Iterable[Annotations], source: Path
) -> None:
    """Each wanted class must be in at least one file. Files are read only until all are found."""
    missing = {same_text(name): name for name in wanted}
    present: set[str] = set()
    has_files = False
    for file in files:
        has_files = True
        present |= file.class_names()
        for name in present:
            missing.pop(same_text(name), None)
        if not missing:
            return
    if has_files:
        raise InputError(
            f"{option} names {listing(map(repr, missing.values()))}, which no region in {source} "
            f"has. Its classes are: {listing(map(repr, sorted(present)), 30) or 'none'}. Correct "
            f"the option. To undo one that a folder or model remembers, give {option} ''."
        )


def mask_classes(values: Iterable[str]) -> list[str]:
    """The classes of pairs such as 2=cancer. Masks that have nothing to ignore are ordinary."""
    names = (pair.partition("=")[2].strip() for pair in values)
    return [name for name in dict.fromkeys(names) if name != IGNORED]
