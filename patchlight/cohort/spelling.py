"""Values that are written in several ways."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from patchlight.cohort import vocabulary

SHORTEST_WORD_WITH_TYPO = 5
_AMERICAN = {"our": "or", "ae": "e", "oe": "e", "ise": "ize", "isation": "ization"}
_SHORT_FORMS = {
    "pos": "positive",
    "+": "positive",
    "neg": "negative",
    "-": "negative",
    "y": "yes",
    "true": "yes",
    "false": "no",
    "wt": "wildtype",
    "mut": "mutant",
    "mutated": "mutant",
}
# Different things whose names are one letter apart.
_NEAR_PAIRS = (("micro", "macro"), ("blast", "clast"), ("ileum", "ilium"), ("ileal", "ilial"))
# A last letter that counts kinds or grades, as in luminala or stageii.
_COUNTING_LETTERS = frozenset("abcdhilvxyz")


def usual_spellings(values: Iterable[str], same: Callable[[str], str]) -> dict[str, str]:
    """For each value, the commonest of those that are the `same`."""
    sizes = Counter(values)
    usual = {same(value): value for value in sorted(sizes, key=lambda value: (sizes[value], value))}
    return {value: usual[same(value)] for value in sizes}


def misspelt(sizes: Mapping[str, int]) -> dict[str, str]:
    """The values that seem to be a commoner one in another spelling, each with that one."""
    kept: list[str] = []
    meant = {}
    for value in sorted(sizes, key=lambda value: (-sizes[value], value)):
        if commoner := spelt_alike(value, kept):
            meant[value] = commoner
        else:
            kept.append(value)
    return meant


def spelt_alike(value: str, others: Iterable[str]) -> str | None:
    """The first of the others that this value is a variant or a typo of."""
    return next((other for other in others if _are_alike(value, other)), None)


def _are_alike(first: str, second: str) -> bool:
    one, other = _parts(first), _parts(second)
    if _standard(one) == _standard(other) or _are_one_grade(first, second):
        return True
    if len(one) != len(other):
        return False
    differing = [pair for pair in zip(one, other, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_typo(*differing[0])


def _parts(value: str) -> list[str]:
    """Words, numbers and signs, without accents or the punctuation between them."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", value)).casefold()
    text = re.sub(r"(?<=\w)-(?=\w)", " ", text)
    return re.findall(r"[^\W\d_]+|\d+(?:[.,]\d+)?|[^\s_.,;:'\"()/]", text)


def _standard(parts: list[str]) -> str:
    """One text for British and American spelling, singular and plural, and usual short forms."""
    words = []
    for part in parts:
        word = _SHORT_FORMS.get(part, part)
        if len(word) >= SHORTEST_WORD_WITH_TYPO:
            word = re.sub("|".join(_AMERICAN), lambda match: _AMERICAN[match[0]], word)
            word = word.removesuffix("s")
        # A number keeps its end, so that 1-2 is not 12.
        words.append(word + " " if word[0].isdigit() else word)
    return "".join(words)


def _are_one_grade(first: str, second: str) -> bool:
    """As G2, Grade 2 and II are."""
    if not re.search(r"\d", first + second):
        return False
    ranks = vocabulary.ranks([first, second])
    return len(ranks) == 2 and ranks[first] == ranks[second]


def _is_typo(first: str, second: str) -> bool:
    """Whether two words are one slip apart. Abbreviations, such as LUAD and LUSC, never are."""
    short, long = sorted((first, second), key=len)
    is_word = len(long) >= SHORTEST_WORD_WITH_TYPO and (short + long).isalpha()
    if not is_word or max(len(re.findall("[aeiouy]", word)) for word in (short, long)) < 2:
        return False
    # A first letter may deny or tell apart, as in typical and atypical.
    if short[0] != long[0]:
        return False
    for one, other in _NEAR_PAIRS:
        if short.replace(one, other) == long.replace(one, other):
            return False
    start = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    end, long_end = short[start:], long[start:]
    if len(long_end) == 1 and long_end != short[-1]:
        return not _COUNTING_LETTERS.issuperset(end + long_end)
    if long.endswith("ii"):
        return False
    is_swapped = end[:2] == long_end[:2][::-1] and end[2:] == long_end[2:]
    return end == long_end[1:] or end[1:] == long_end[1:] or is_swapped
