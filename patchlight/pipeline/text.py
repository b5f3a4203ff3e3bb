"""Reading text as people save it, and wording lists for messages."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from patchlight.decoding import decode
from patchlight.errors import InputError


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    if len(data) > limit_bytes:
        raise InputError(
            f"{path} is over the limit of {limit_bytes / 1e6:g} MB for such a file. "
            "Check that it is the right file, or keep only what is needed."
        )
    return data


def read_text(path: Path, limit_bytes: int) -> str:
    return decode(read_bytes(path, limit_bytes))


def listing(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 's')) else 's'}"


def same_text(text: str) -> str:
    """Labels and patients that differ only in letter case or spaces are the same."""
    return "".join(unicodedata.normalize("NFKC", text).split()).casefold()
