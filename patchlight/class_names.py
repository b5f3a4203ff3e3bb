"""What the classes' names tell: which is the positive one, and which the background."""

import re
from collections import Counter
from collections.abc import Collection

from patchlight.errors import InputError
from patchlight.text import listing, same_text

NO_BACKGROUND = "none"

_LESION = (
    r"tumou?r(s|al|ous)?|cancer(ous)?|(adeno)?carcinoma|malignan(t|cy)|metasta(sis|ses|tic)|mets?|"
    r"neopla(sia|sm|stic)|dyspla(sia|stic)|lesion(s|al)?|(micro|macro)(metastasis)?"
)
_SITE = r"((solid|tissue|adjacent|lymph|node|mucosa|slide|sample) ?)*"
# These say by themselves that there is no lesion. "Normal-like" and "non-small cell" are cancers.
_NO_LESION = re.compile(
    rf"{_SITE}(normal|benign|healthy)(?! like)( [a-z]+){{0,2}}|none|"
    rf"(no|non|not|without|negative for|no evidence of) ?({_LESION})|"
    rf"({_LESION}) (free|absent|negative)"
)
# These say no to whatever was asked, which may be a mutation or a receptor.
_NO = re.compile(r"negative|neg|no|absent|false|control|0")
_NEGATIVE = re.compile(
    r"(none|no|non|not|absent|false|0|-)($|[\s_-].*)|non.+|.+-|"
    r"(.*[\W_])?(normal|benign|neg(ative)?|healthy|control|wt|wild.?type|un(mutated|methylated)|"
    r"low|mss|pmmr|proficient|stable|intact|retained|free|not .+|non.?\w+)([\W_].*)?",
    re.IGNORECASE,
)
_POSITIVE = re.compile(
    r"yes|true|1|.*\+|(.*[\W_])?(tumou?r|cancer|malignant|pos(itive)?|mut(ant|ated|ation)?|"
    r"amplified|methylated|deficient|msi.?h?|high)([\W_].*)?",
    re.IGNORECASE,
)
_UNDECIDED = re.compile(r"equivocal|indeterminate|inconclusive|uncertain|unclear|pending|tbd")


def says_yes(name: str) -> bool | None:
    """Whether a biomarker's value says that it is there, or None if its name does not tell."""
    if _NEGATIVE.fullmatch(name) or name.casefold() == "n":
        return False
    return True if _POSITIVE.fullmatch(name) or name.casefold() in ("y", "present") else None


def is_undecided(name: str) -> bool:
    return bool(_UNDECIDED.fullmatch(_words(name)))


def names_a_lesion(name: str) -> bool:
    return bool(
        re.fullmatch(rf"((has|is|invasive|primary) )?({_LESION})( (tissue|region))?", _words(name))
    )


def find_class(name: str, classes: Collection[str], option: str = "--positive") -> str:
    for known in classes:
        if same_text(known) == same_text(name):
            return known
    raise InputError(f"{option} is '{name}', but the classes are {listing(classes, 20)}.")


def choose_background(given: str | None, classes: list[str], target: str | None) -> str | None:
    """The class that --background names or, without it, that the names suggest."""
    if given is None:
        return likely_background(classes, target)
    if given == NO_BACKGROUND and given in classes:
        raise InputError(
            f"--background {given} could mean the class '{given}', or no background. For the "
            "class, write --background None. For no background, rename the class in the table."
        )
    names_a_class = given != NO_BACKGROUND and same_text(given) in map(same_text, classes)
    if same_text(given) == NO_BACKGROUND and not names_a_class:
        return None
    return find_class(given, classes, "--background")


def likely_positive(sizes: Counter[str], background: str | None) -> str:
    """The positive one of two classes: by their names if those tell, or else the rarer."""
    negative = [background] if background else list(filter(_NEGATIVE.fullmatch, sizes))
    return max(sizes, key=lambda c: ([c] != negative, bool(_POSITIVE.fullmatch(c)), -sizes[c], c))


def likely_background(classes: Collection[str], target: str | None) -> str | None:
    """The one class whose name says that there is no lesion, or says no to one that is named."""
    words = {name: _words(name) for name in classes}
    candidates = [name for name in classes if _NO_LESION.fullmatch(words[name])]
    if not candidates and any(map(names_a_lesion, [target or "", *classes])):
        candidates = [name for name in classes if _NO.fullmatch(words[name])]
    return candidates[0] if len(candidates) == 1 else None


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
