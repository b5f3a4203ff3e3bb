"""Which class, if any, has slides with no positive patch at all."""

import re
from collections.abc import Collection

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


def likely_background(classes: Collection[str], target: str | None) -> str | None:
    """The one class whose name says that there is no lesion, or says no to one that is named."""
    words = {name: _words(name) for name in classes}
    found = [name for name in classes if _NO_LESION.fullmatch(words[name])]
    asked = [_words(target or ""), *words.values()]
    if not found and any(re.fullmatch(rf"((has|is) )?({_LESION})", text) for text in asked):
        found = [name for name in classes if _NO.fullmatch(words[name])]
    return found[0] if len(found) == 1 else None


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))
