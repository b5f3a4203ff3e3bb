"""What a column's name says that it holds."""

import re

from patchlight.store.settings import NO_COLUMN
from patchlight.text import same_text, word_set

ID_WORDS = word_set("id ids identifier code codes number no nr num barcode uuid uid key")

_PERSON_WORDS = word_set(
    "patient patients subject participant donor person individual animal mouse paciente paziente"
)
# These are a patient only beside a word such as "id": PT alone is as often the tumour's stage.
_SHORT_PERSON_WORDS = word_set("pat pt subj patienten submitter")
_PATIENT_QUALIFIERS = ID_WORDS | word_set(
    "anon anonymous anonymized anonymised deidentified hash hashed pseudo pseudonym unique study "
    "research submitter bcr tcga"
)
_OTHER_PATIENT_NAMES = word_set("mrn pid usubjid pseudonym medicalrecordnumber nhsnumber nhsno")

_SITE_WORDS = word_set(
    "site centre center hospital institution institute clinic lab laboratory facility provider "
    "tss zentrum klinik centro"
)
# Any other word beside "site", as in tumor_site or biopsy_site, may make it a place in the body.
_SITE_QUALIFIERS = ID_WORDS | word_set(
    "name source study trial clinical medical data contributing submitting referring sending "
    "treating enrolling enrollment enrolment recruiting recruitment participating originating"
)
_OTHER_SITE_NAMES = (
    ["tissue", "source", "site"],
    ["redcap", "data", "access", "group"],
    ["data", "access", "group"],
)

GROUP_WORDS = _SITE_WORDS | word_set(
    "batch run plate scanner device machine pathologist reader rater surgeon operator ward "
    "department region country cohort cluster zip postcode icd snomed morphology topography"
)
_CODE_WORDS = word_set("id identifier code barcode")
# These make a quantity of a group's word, as in days_in_hospital.
_LINKING_WORDS = word_set("of in to per from at since days distance")
_JOINED_WORDS = _PERSON_WORDS | _SHORT_PERSON_WORDS | GROUP_WORDS | {"case", "sample", "study"}


def name_words(name: str) -> list[str]:
    """The words of a name in lower case, whether it is patient_id, PatientID or PATIENTID."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.replace("#", " number "))
    words = []
    for word in re.findall(r"[^\W\d_]+", spaced.casefold()):
        match = re.fullmatch(r"(.+)(id|code|no|nr|number|nummer|name)", word)
        if match and match[1] in _JOINED_WORDS:
            words += [match[1], match[2].replace("nummer", "number")]
        else:
            words.append(word)
    return words


def is_no_column(option: str | None) -> bool:
    """Whether an option that names a column was given as 'none'."""
    return option is not None and same_text(option) == NO_COLUMN


def named_column(option: str | None) -> str | None:
    """The column that such an option names, if it names one."""
    return None if is_no_column(option) else option or None


def names_a_patient(name: str) -> bool:
    """Whether it is a usual name for a patient's id, such as subject_id, MRN or case."""
    words = name_words(name)
    rest = [word for word in words if word not in _PATIENT_QUALIFIERS]
    if "".join(words) in _OTHER_PATIENT_NAMES or rest in (["mrn"], ["patient", "mrn"]):
        return True
    if rest and set(rest) <= _PERSON_WORDS | {"case"}:
        return True
    is_short = set(rest) <= _SHORT_PERSON_WORDS and not _SHORT_PERSON_WORDS.isdisjoint(words)
    return is_short and not ID_WORDS.isdisjoint(words)


def names_a_site(name: str) -> bool:
    """Whether the name is that of the place which a slide came from, such as a hospital."""
    words = name_words(name)
    if [word for word in words if word not in ID_WORDS | {"name"}] in _OTHER_SITE_NAMES:
        return True
    if "site" not in words:
        words = [word for word in words if word not in ("of", "origin", "cancer", "pathology")]
    is_known = all(word in _SITE_WORDS | _SITE_QUALIFIERS for word in words)
    return is_known and not _SITE_WORDS.isdisjoint(words)


def names_codes(name: str) -> bool:
    """Whether numbers under this name stand for groups, as in hospital, batch_no or ward_id."""
    words = name_words(name)
    if names_a_site(name) or not _CODE_WORDS.isdisjoint(words[-1:]):
        return True
    rest = [word for word in words if word not in ID_WORDS]
    return not GROUP_WORDS.isdisjoint(rest[-1:]) and _LINKING_WORDS.isdisjoint(rest)
