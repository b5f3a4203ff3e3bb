"""Recognising the names of classes that mean a lesion, and of those that mean background tissue.

A name is recognised only if each of its words is known here.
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
# Words that say where the tissue is from, or what kind of column it is, and change no meaning.
_IGNORED = re.compile(
    r"solid|tissues?|adjacent|lymph|nodes?|mucosa|epithelium|parenchyma|glands?|slides?|sample|"
    r"region|biopsy|control|breast|colon(ic)?|colorectal|lung|prostat(e|ic)|skin|liver|kidney|"
    r"renal|gastric|stomach|brain|bladder|thyroid|pancreas|cervix|squamous|has|is|invasive|primary"
)
_NO_LESION = re.compile(
    rf"benign( (hyperplasia|{_LESION}))?|{_LESION} (free|absent|negative)|"
    rf"(no|non|not|without|negative for|no evidence of) ?{_LESION}"
)
# Words in the name of a column that holds a diagnosis.
_DIAGNOSIS = re.compile(
    r"labels?|class|category|target|y|gt|ground|truth|true|final|binary|diagnosis|dx|pathology|"
    r"histology|finding|type|group|condition|disease"
)
_DEGREE = re.compile(r"(partial|complete|minimal|mild|moderate|severe|weak|strong)( response)?")
_NORMAL = ("normal", "healthy")
_NEGATIVE = ("negative", "neg", "no", "absent", "false", "control", "0")


def names_a_lesion(name: str) -> bool:
    return bool(re.fullmatch(_LESION, _core(name)))


def find_class(name: str, classes: Collection[str], option: str = "--positive") -> str:
    """The class that an option names, in any letter case."""
    for known in classes:
        if same_text(known) == same_text(name):
            return known
    raise InputError(f"{option} is '{name}', but the classes are {listing(classes, 20)}.")


def choose_background(given: str | None, classes: list[str], target: str | None) -> str | None:
    """The class that --background names or, without that option, the one recognised by its name."""
    if given is None:
        return named_background(classes, target)
    if given == NO_BACKGROUND:
        if given in classes:
            raise InputError(
                f"--background {given} could mean the class '{given}', or no background. For the "
                "class, write --background None. For no background, rename the class with "
                "--classes."
            )
        return None
    has_class_none = any(same_text(name) == NO_BACKGROUND for name in classes)
    if same_text(given) == NO_BACKGROUND and not has_class_none:
        return None
    return find_class(given, classes, "--background")


def named_background(classes: Collection[str], target: str | None = None) -> str | None:
    """The one class whose name says that there is no lesion, if there is exactly one.

    "Normal", "none" and "no" can also describe a response, a subtype or a receptor. So they count
    only if the `target` column holds a diagnosis, or if it or one of the classes names a lesion.
    """
    has_lesion = any(names_a_lesion(name) for name in [target or "", *classes])
    is_about_lesions = has_lesion or _holds_diagnoses(target or "", classes)
    found = [name for name in classes if _says_no_lesion(name, is_about_lesions)]
    if has_lesion and not found:
        found = [name for name in classes if same_text(name) in _NEGATIVE]
    return found[0] if len(set(found)) == 1 else None


def _holds_diagnoses(target: str, classes: Collection[str]) -> bool:
    is_named_so = all(_DIAGNOSIS.fullmatch(word) for word in _core(target).split())
    has_degrees = any(_DEGREE.fullmatch(_core(name)) for name in classes)
    return is_named_so and not has_degrees


def _says_no_lesion(name: str, is_about_lesions: bool) -> bool:
    core = _core(name)
    if _NO_LESION.fullmatch(core):
        return True
    if core in _NORMAL:
        # "Normal tissue" and "healthy colon" are clear in any column.
        return is_about_lesions or len(words(name)) > 1
    return core == "none" and is_about_lesions


def _core(name: str) -> str:
    """The name in lower case, without the words that change no meaning."""
    return " ".join(word for word in words(name) if not _IGNORED.fullmatch(word))
