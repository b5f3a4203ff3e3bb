"""Reading text as people save it, and wording lists for messages."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import charset_normalizer

from patchlight.errors import InputError

log = logging.getLogger(__name__)

# A table has too little text to tell further encodings from these: José would become Josй.
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAVE_AS_UNICODE = "Save it as UTF-8, which Excel calls 'CSV UTF-8'."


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
    return decode(read_bytes(path, limit_bytes), path)


def decode(data: bytes, path: Path) -> str:
    """The text of a file in Unicode, or in the Western encoding of Windows."""
    # Left to its statistics, the library takes a few short UTF-8 tables for something else.
    with suppress(UnicodeDecodeError):
        if b"\0" not in data[:2]:
            return data.decode("utf-8-sig")
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS).best()
    if match is None:
        raise InputError(
            f"{path} is neither Unicode nor Western text. It may be in another encoding, such as "
            f"GBK or Shift-JIS, or be no text at all. {_SAVE_AS_UNICODE}"
        )
    text = str(match).removeprefix("\ufeff")
    if match.encoding == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f]+\w{0,20}", text)):
        note = "%s is read as Windows-1252, which gives '%s'. Is that garbled? %s"
        log.warning(note, path, word[0][:40], _SAVE_AS_UNICODE)
    return text


def listing(items: Iterable[object], most: int = 8) -> str:
    names = [str(item) for item in items]
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row as a line, with its cells in even columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 's')) else 's'}"


def in_terms_of(unit: str, sentences: str) -> str:
    """Our own sentences about patients, for a study whose `unit` may be the slide."""
    sentences = re.sub(r"\bpatient(?=s?\b)", unit, sentences)
    return re.sub(r"\bPatient(?=s?\b)", unit.capitalize(), sentences)


def percent(share: float) -> str:
    """A probability in whole percent, but never as a certainty."""
    return "under 1%" if share < 0.005 else "over 99%" if share >= 0.995 else f"{share:.0%}"


def same_text(text: str) -> str:
    """The form in which labels or patients that differ only in case or spaces are equal."""
    return "".join(unicodedata.normalize("NFKC", text).split()).casefold()


def same_id(text: str) -> str:
    """The form in which ids are equal also if a spreadsheet has made 00500 into 500 or 500.0."""
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", plain := same_text(text))
    return number[1] if number else plain


def natural_order(text: str) -> list[tuple[int, str]]:
    """A key by which S2 comes before S10."""
    parts = re.findall(r"([0-9]{0,18})([^0-9]*)", text.casefold())
    return [(int(digits) if digits else 10**18, rest) for digits, rest in parts if digits or rest]


def words(text: str) -> list[str]:
    """A value's words in lower case. A hyphen parts words, but a sign is kept: ER- is er and -."""
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-")
    return list(filter(None, re.split(r"[\s_]+|(?<=\w)-(?=\w)|(?=[+-]$)", plain)))


def word_set(text: str) -> frozenset[str]:
    """A short way to write a long list of words."""
    return frozenset(text.split())
