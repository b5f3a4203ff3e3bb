"""What a column's name says that it holds."""

import re

from patchlight.store.settings import NO_COLUMN
from patchlight.text import same_text, word_set

_ID_WORDS = word_set("id ids identifier code codes number no nr num")
_SITE_WORDS = word_set(
    "site centre center hospital institution institute clinic lab laboratory facility provider "
    "tss zentrum klinik centro"
)
# Any other word beside "site", as in tumor_site or biopsy_site, may make it a place in the body.
_SITE_QUALIFIERS = _ID_WORDS | word_set(
    "name source study trial clinical medical data contributing submitting referring sending "
    "treating enrolling enrollment enrolment recruiting recruitment participating "
    "originating"
)
_OTHER_SITE_NAMES = (
    ["tissue", "source", "site"],
    ["redcap", "data", "access", "group"],
    ["data", "access", "group"],
)


def name_words(name: str) -> list[str]:
    """The words of a name in lower case, whether it is written patient_id or PatientID."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())


def is_no_column(option: str | None) -> bool:
    """Whether an option that names a column was given as 'none'."""
    return option is not None and same_text(option) == NO_COLUMN


def named_column(option: str | None) -> str | None:
    """The column that such an option names, if it names one."""
    return None if is_no_column(option) else option or None


def names_a_site(name: str) -> bool:
    """Whether the name is that of the place which a slide came from, such as a hospital."""
    words = [word for part in name_words(name) for word in _without_id_ending(part)]
    if [word for word in words if word not in _ID_WORDS | {"name"}] in _OTHER_SITE_NAMES:
        return True
    if "site" not in words:
        words = [word for word in words if word not in ("of", "origin", "cancer", "pathology")]
    is_known = all(word in _SITE_WORDS | _SITE_QUALIFIERS for word in words)
    return is_known and not _SITE_WORDS.isdisjoint(words)


def _without_id_ending(word: str) -> list[str]:
    """SITEID, as trial databases write it, is two words."""
    match = re.fullmatch(r"(.+)(id|code|no|nr|name)", word)
    return list(match.groups()) if match and match[1] in _SITE_WORDS else [word]
