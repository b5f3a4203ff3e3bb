"""Reading text files as people save them, comparing their values, and wording messages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from patchlight.errors import InputError

# In natural order, a run of digits is read up to this length, and text comes after every number.
_MOST_DIGITS = 18


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """The contents of a user's file. A file that is unreadable or too large is refused."""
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


def decode(data: bytes) -> str:
    """Decode by the byte order mark if there is one, or else as UTF-8, or else as Windows-1252."""
    from bs4 import UnicodeDammit  # Its import takes 50 ms, which most commands can do without.

    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def same_text(text: str) -> str:
    """A key that is equal for texts that differ only in letter case or spaces."""
    return "".join(unicodedata.normalize("NFKC", text).split()).casefold()


def same_id(text: str) -> str:
    """A key like `same_text` that is also equal for 00500, 500 and 500.0.

    Spreadsheets make such changes to ids.
    """
    plain = same_text(text)
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", plain)
    return number[1] if number else plain


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key by which S2 comes before S10."""
    parts = []
    for digits, rest in re.findall(rf"([0-9]{{0,{_MOST_DIGITS}}})([^0-9]*)", text.casefold()):
        if digits:
            parts.append((int(digits), rest))
        elif rest:
            parts.append((10**_MOST_DIGITS, rest))
    return parts


def words(text: str) -> list[str]:
    """A value's words in lower case. A hyphen separates words, but the sign of ER- is a word."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    parts = re.split(r"[\s_]+|(?<=\w)-(?=\w)|(?=[+-]$)", plain)
    return [part for part in parts if part]


def word_set(text: str) -> frozenset[str]:
    """The words of a text as a set: a short way to write a long list of words."""
    return frozenset(text.split())


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first items with commas between them, such as "a, b, c and 5 more"."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most:,} more"
    return shown


def in_a_sentence(parts: Sequence[str]) -> str:
    """All the parts, such as "a, b and c"."""
    if len(parts) < 2:
        return "".join(parts)
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "1 slide" or "2,000 patches"."""
    if number == 1:
        return f"{number:,} {noun}"
    ending = "es" if noun.endswith(("ch", "s")) else "s"
    return f"{number:,} {noun}{ending}"


def percent(share: float) -> str:
    """A probability rounded to a percent, but never to 0% or 100%."""
    if share < 0.005:
        return "under 1%"
    if share >= 0.995:
        return "over 99%"
    return f"{share:.0%}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row as a line, with its cells padded into columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return lines


def in_terms_of(unit: str, sentences: str) -> str:
    """Replace "patient" in our own sentences by the study's `unit`, which may be "slide"."""
    sentences = re.sub(r"\bpatient(?=s?\b)", unit, sentences)
    return re.sub(r"\bPatient(?=s?\b)", unit.capitalize(), sentences)
