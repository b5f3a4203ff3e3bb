"""Which names of classes and regions say that there is a lesion, and which that there is none.

A name counts only if each of its words is known here.
"""

import re
from collections.abc import Collection

from patchlight.errors import InputError
from patchlight.text import listing, same_text, words

NO_BACKGROUND = "none"

_LESION = (
    r"(tumou?r(s|al|ous)?|cancer(ous)?|(adeno)?carcinoma|malignan(t|cy)|metasta(sis|ses|tic)|mets?|"
    r"neopla(sia|sm|stic)|dyspla(sia|stic)|lesion(s|al)?|(micro|macro)(metastasis)?)"
)
# These say where the tissue is from, or what kind of column it is, and change no meaning.
_ASIDE = re.compile(
    r"solid|tissues?|adjacent|lymph|nodes?|mucosa|epithelium|parenchyma|glands?|slides?|sample|"
    r"region|biopsy|control|breast|colon(ic)?|colorectal|lung|prostat(e|ic)|skin|liver|kidney|"
    r"renal|gastric|stomach|brain|bladder|thyroid|pancreas|cervix|squamous|has|is|invasive|primary"
)
_NO_LESION = re.compile(
    rf"benign( (hyperplasia|{_LESION}))?|{_LESION} (free|absent|negative)|"
    rf"(no|non|not|without|negative for|no evidence of) ?{_LESION}"
)
_DIAGNOSIS = re.compile(
    r"labels?|class|category|target|y|gt|ground|truth|true|final|binary|diagnosis|dx|pathology|"
    r"histology|finding|type|group|condition|disease"
)
_DEGREE = re.compile(r"(partial|complete|minimal|mild|moderate|severe|weak|strong)( response)?")


def names_a_lesion(name: str) -> bool:
    return bool(re.fullmatch(_LESION, _core(name)))


def find_class(name: str, classes: Collection[str], option: str = "--positive") -> str:
    for known in classes:
        if same_text(known) == same_text(name):
            return known
    raise InputError(f"{option} is '{name}', but the classes are {listing(classes, 20)}.")


def choose_background(given: str | None, classes: list[str], target: str | None) -> str | None:
    """The class that --background names or, without it, that the names tell."""
    if given is None:
        return named_background(classes, target)
    if given == NO_BACKGROUND and given in classes:
        raise InputError(
            f"--background {given} could mean the class '{given}', or no background. For the "
            "class, write --background None. For no background, rename the class with --classes."
        )
    names_a_class = given != NO_BACKGROUND and same_text(given) in map(same_text, classes)
    if same_text(given) == NO_BACKGROUND and not names_a_class:
        return None
    return find_class(given, classes, "--background")


def named_background(classes: Collection[str], target: str | None = None) -> str | None:
    """The one class whose name says that there is no lesion.

    "Normal", "none" and "no" answer whatever was asked, such as a response, a subtype or a
    receptor. So they count only if the column asks for a diagnosis, or a lesion is named.
    """
    cores = {name: _core(name) for name in classes}
    has_lesion = any(map(names_a_lesion, [target or "", *classes]))
    is_diagnosis = all(map(_DIAGNOSIS.fullmatch, _core(target or "").split()))
    is_diagnosis = is_diagnosis and not any(map(_DEGREE.fullmatch, cores.values()))
    found = [
        name
        for name, core in cores.items()
        if _NO_LESION.fullmatch(core)
        or (core in ("normal", "healthy", "none") and (has_lesion or is_diagnosis))
        or (core in ("normal", "healthy") and len(words(name)) > 1)
    ]
    if has_lesion and not found:
        no = ("negative", "neg", "no", "absent", "false", "control", "0")
        found = [name for name in classes if same_text(name) in no]
    return found[0] if len(found) == 1 else None


def _core(name: str) -> str:
    return " ".join(word for word in words(name) if not _ASIDE.fullmatch(word))
