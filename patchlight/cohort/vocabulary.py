"""The words that label tables use in their cells and headers. A value is matched whole.

A function that takes a column's distinct values gives the meaning of those that it knows.
docs/tables.md lists what is known.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import TypeVar

from patchlight.settings import NO_COLUMN
from patchlight.text import same_text, word_set, words

Meaning = TypeVar("Meaning")
Rank = tuple[float, str]


def _joined(starts: Iterable[str], ends: Collection[str]) -> frozenset[str]:
    return frozenset(start + end for start in starts for end in ends)


def _two_sides(no: Iterable[str], yes: Iterable[str]) -> dict[str, bool]:
    return dict.fromkeys(no, False) | dict.fromkeys(yes, True)


# The lists are of values without their spaces. "None" is not missing: it is a common class.
_NOT = _joined(
    ["not"],
    word_set(
        "reported available applicable evaluated evaluable known done performed tested assessed "
        "determined specified recorded allowedtocollect"
    ),
)
_MISSING = (
    word_set("na n/a n.a. n.a nan nat null <na> ? -- '-- --- . .. unknown unk missing")
    | word_set("#n/a #value! #ref! #null! #div/0! #name? #num! #nv .a .b .c .d .m .n .r .u")
    | {
        "",
        *_NOT,
        *(f"[{word}]" for word in (*_NOT, "unknown", "discrepancy", "completed", "pending")),
    }
)
# A result that is still to come. "Tumor, pending IHC" says more, so it is only undecided.
_AWAITED = re.compile(
    r"((results?|diagnosis|report|review|ihc) )?(pending|awaited)|(pending|awaiting)( \S+){0,3}|"
    r"not yet( \S+)?|in progress|under review|to ?do|t\.?b\.?[acd]\.?|"
    r"to be (determined|confirmed|reviewed|done)"
)
# These may be a class of their own, or say that there is no result.
_UNDECIDED = word_set(
    "equivocal indeterminate inconclusive uncertain unclear unsure undetermined undecided deferred "
    "nd n.d. n/d - inadequate insufficient unsatisfactory nondiagnostic unevaluable "
    "nonevaluable failed nodata noresult nodiagnosis nolabel unlabeled unlabelled unavailable "
    "unassigned unreviewed unscored ungraded"
)
_UNDECIDED_PHRASE = re.compile(
    r".*\b(pending|awaited|awaiting|tbd|tbc)\b.*|\?.*|.*\?|see (comment|note|report)s?|"
    r"(inadequate|insufficient) (tissue|material|sample|for \S+)"
)
_FLAGS = _two_sides(word_set("0 false no n"), word_set("1 true yes y"))
_EXCLUSIONS = _FLAGS | _two_sides((), word_set("x exclude excluded"))
_FOUND = word_set(
    "positive present detected expressed overexpressed tumor tumour cancer malignant mut mutant "
    "mutated mutation amplified amplification methylated deficient dmmr msi msih msihigh"
)
_VARIANTS = word_set("missense nonsense nonstop nonsynonymous frameshift truncating splicesite")
_MARKERS = _FLAGS | _two_sides(
    word_set(
        "- (-) -ve neg negative absent none normal benign healthy control free wt wild wildtype "
        "mss msil msilow msil/mss mss/msil stable microsatellitestable pmmr proficient"
    )
    | _joined(word_set("no non not un"), _FOUND),
    word_set("+ (+) +ve +++ 3+ pos high frameshiftdel frameshiftins inframedel inframeins")
    | _FOUND
    | _joined(_VARIANTS, ["", "mutation", "variant"])
    | _joined(word_set("low weak weakly focal focally strong strongly high"), ["positive"]),
)
# Beside one of these, 1 and + are the weakest score of a stain, and no yes.
_SCORES, _WEAK = word_set("2 3 ++ +++"), word_set("1 +")
# "Low" and "retained" are negative only beside their opposites: low ER is positive.
_OPPOSITES = (
    _two_sides(["low"], ["high"]),
    _two_sides(word_set("retained intact preserved"), word_set("loss lost deficient")),
)
_HAPPENED = word_set(
    "event dead deceased died death dod expired deadofdisease diedofdisease deadwithtumor recurred "
    "progressed relapsed recurrence progression relapse recurred/progressed"
)
_CENSORED = word_set(
    "censored alive living ned noevent lost losttofollowup ltfu diseasefree progressionfree "
    "eventfree recurrencefree norecurrence noprogression norelapse aliveordeadtumorfree"
)
# cBioPortal writes 1:DECEASED and 0:LIVING.
_EVENTS = _two_sides(_joined(["", "0:"], _CENSORED), _joined(["", "1:"], _HAPPENED))
_NAMES_CENSORING = word_set("cens censor censored censoring censorship cnsr alive living survived")

_UNIT = re.compile(r"(.*?) ?(%|years?|yrs?|y|months?|days?|mm|cm)?", re.IGNORECASE)
_CODE = re.compile(r"-[1789]|-?(7{2,}|8{2,}|9+[789])(\.9+)?|[89]")
_ROMAN = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_GRADE = r"(?:grade|group|score|isup|who|figo|gleason|gs|gg|g|[ .:])*"
_STAGE = r"(?:stage|figo|ajcc|uicc|[ .:])*"
_NUMBERED = [
    re.compile(rf"{lead}(?P<rank>-?\d+(?:[.,]\d+)?|{'|'.join(_ROMAN)}) ?(?:(?P<part>[a-d]\d?)|\+)?")
    for lead in (_GRADE, _STAGE, *(rf"{_STAGE}y?[cp]?{letter} ?" for letter in "tnmf"))
]
_GLEASON = re.compile(
    rf"{_GRADE}(?:(?P<before>\d+) ?[=(] ?)?([0-5]) ?\+ ?([0-5])\)?(?: ?[=(] ?(?P<after>\d+)\)?)?"
)
_WORDED = [
    [re.compile(rf"({step})( (grade|risk|differentiated))?( dysplasia)?") for step in scale]
    for scale in (
        ("low", "intermediate|medium|moderate", "high"),
        ("none|absent|negative|normal", "minimal", "mild|weak", "moderate", "severe|strong|marked"),
        ("well", "moderate(ly)?", "poor(ly)?", "undifferentiated"),
    )
]


def present(cell: str) -> str | None:
    """The cell with single spaces, or None if it is empty or says that the value is not known."""
    parts = words(cell)
    is_unknown = "".join(parts) in _MISSING or _AWAITED.fullmatch(" ".join(parts))
    return None if is_unknown else " ".join(cell.split())


def is_undecided(value: str) -> bool:
    return _plain(value) in _UNDECIDED or bool(_UNDECIDED_PHRASE.fullmatch(" ".join(words(value))))


def number(cell: str) -> float | None:
    """A finite number, with a decimal point or comma, or None if the cell is none."""
    with suppress(ValueError):
        value = float(cell.replace(",", ".").replace("\u2212", "-"))
        if "_" not in cell and math.isfinite(value):
            return value
    return None


def numbers(values: Collection[str]) -> dict[str, float]:
    """Numbers, which may have the column's one unit. Those with two readings are left out."""
    parts = {value: match for value in values if (match := _UNIT.fullmatch(value))}
    found = {value: n for value in parts if (n := number(parts[value][1])) is not None}
    units = {value: _unit_name(parts[value][2]) for value in found}
    usual = unit(values)
    is_of_fractions = all(0 <= found[v] <= 1 for v in found if not units[v])
    # Beside percentages, 0.5 may be a half, as a spreadsheet keeps it.
    unclear = {
        v
        for v in found
        if (units[v] not in (usual, "") and (units[v], usual, is_of_fractions) != ("%", "", False))
        or (
            not units[v]
            and 0 < found[v] <= 1
            and "%" in units.values()
            and (usual or not is_of_fractions)
        )
    }
    for mark, other in (",.", ".,"):
        marked, rest = ({v for v in found if (mark in v) == has} for has in (True, False))
        may_be_thousands = all(re.fullmatch(r"-?[1-9]\d{0,2}.\d{3}", parts[v][1]) for v in marked)
        is_near = 100 <= max((abs(found[v]) for v in rest), default=0) < 1000
        unclear |= (
            marked if may_be_thousands and (is_near or any(other in v for v in rest)) else set()
        )
    return {value: found[value] for value in found if value not in unclear}


def unit(values: Collection[str]) -> str:
    """The unit that most of these numbers have, such as "days", or nothing."""
    matches = (m for value in values if (m := _UNIT.fullmatch(value)) and number(m[1]) is not None)
    sizes = Counter(_unit_name(match[2]) for match in matches)
    return max(sorted(sizes, reverse=True), key=sizes.__getitem__, default="")


def _unit_name(written: str | None) -> str:
    name = (written or "").lower()
    return "years" if name.startswith("y") else name + "s" * (name in ("day", "month"))


def may_hold_fractions(known: Collection[float]) -> bool:
    """Whether some whole percentages seem to be kept as fractions, as Excel keeps 5%."""
    small, rest = ({n for n in known if (0 < n < 1) == is_small} for is_small in (True, False))
    if not small or not 10 < max(rest, default=0) <= 100 or min(rest) < 0:
        return False
    # A measurement that reaches below 1 has decimals above 1 as well.
    return sum(n % 1 == 0 for n in rest) >= 0.8 * len(rest)


def codes(sizes: Counter[float]) -> set[float]:
    """The numbers such as 9, 99 or -999 that stand apart, as a code for a missing value does."""
    found = set()
    alike = {value for value in sizes if _CODE.fullmatch(f"{value:.12g}")}
    for code in alike:
        # A second code, as 98 beside 99, must not make the first look like a value.
        others = sorted(v for v in sizes if v not in alike or abs(v) < abs(code) / 2)
        if len(others) < 2:
            continue
        gap = max(others[0] - code, code - others[-1])
        is_alone_below = code < 0 <= others[0]
        step = max(high - low for low, high in pairwise(others))
        is_commonest = abs(code) > 700 and sizes[code] > max(2, *map(sizes.__getitem__, others))
        is_far = gap >= max(others[-1] - others[0], 4)
        # A patient of 88 among those up to 80 is an ordinary end of the range.
        is_apart = gap > max(3 * step, 3, (others[-1] - others[0]) / 4)
        if is_far or is_apart or is_alone_below or is_commonest:
            found.add(code)
    return found


def exclusions(values: Collection[str]) -> dict[str, bool]:
    return _matched(values, _EXCLUSIONS)


def flags(values: Collection[str]) -> dict[str, bool]:
    """Yes and no, which mean nothing without their column's name."""
    return _matched(values, _FLAGS)


def events(values: Collection[str]) -> dict[str, bool]:
    """Whether the event happened, of the words that say so by themselves."""
    return _matched(values, _EVENTS)


def asks_for_event(column: str) -> bool | None:
    """Whether by this column's name a yes is an event, or censored. None if it does not tell."""
    for flag, word in re.findall(r"\b([01]) ?[=:] ?([a-z]+)", column.casefold()):
        if word in _EVENTS:  # A legend, as in "Status (0=dead, 1=alive)".
            return _EVENTS[word] == (flag == "1")
    name = words(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", column))
    says_censored = bool(_NAMES_CENSORING.intersection(name)) or name[-1:] == ["free"]
    says_event = bool(_HAPPENED.intersection(name)) and name[-1:] != ["free"]
    is_denied = any(
        a in ("no", "not", "non", "without") and b in _NAMES_CENSORING | _HAPPENED
        for a, b in pairwise(name)
    )
    return None if says_censored == says_event else says_event != is_denied


def weak_scores(cells: Collection[str]) -> set[str]:
    """A biomarker's cells that would be a yes, if others did not show them to be scores."""
    is_scored = any(_plain(cell).removesuffix(".0") in _SCORES for cell in cells)
    return {cell for cell in cells if is_scored and _plain(cell).removesuffix(".0") in _WEAK}


def markers(values: Collection[str], column: str) -> dict[str, bool]:
    """Whether a biomarker is there. A value may name it, as the column or every value does."""
    shared = set.intersection(*(set(words(v)) for v in values)) if len(values) > 1 else set()
    subject = {
        w
        for w in (*shared, *words(column))
        if w[0].isalpha() and w not in (*_MARKERS, "non", "not")
    }

    def side(value: str, scale: Mapping[str, bool]) -> bool | None:
        # A score in brackets, as in "Positive (3+)", changes nothing.
        bare = re.sub(r"(?<=[a-z]{3}) ?\([\d\W]*\d[\d\W]*\)$", "", value, flags=re.IGNORECASE)
        rest = "".join(word for word in words(bare) if word not in subject)
        # "HER2 1" is a score, and no yes.
        return scale.get(_plain(bare), None if rest.isdigit() else scale.get(rest))

    return _widest(
        {value: side(value, scale) for value in values} for scale in (_MARKERS, *_OPPOSITES)
    )


def ranks(values: Collection[str]) -> dict[str, Rank]:
    """A sort key for each grade or stage, on the one scale that most of the values are from."""
    texts = {value: " ".join(words(value)) for value in values}
    scales = [{v: _gleason(text) for v, text in texts.items()}]
    scales += [
        {v: _numbered(form.fullmatch(text)) for v, text in texts.items()} for form in _NUMBERED
    ]
    scales += [
        {
            v: (rank, "")
            for v, text in texts.items()
            for rank, step in enumerate(scale)
            if step.fullmatch(text)
        }
        for scale in _WORDED
    ]
    return _widest(scales)


def _numbered(match: re.Match[str] | None) -> Rank | None:
    if match is None:
        return None
    rank = _ROMAN.index(match["rank"]) + 1 if match["rank"] in _ROMAN else number(match["rank"])
    return rank or 0, match["part"] or ""


def _gleason(text: str) -> Rank | None:
    """By the sum, and then by the commonest pattern: 3+4 is below 4+3."""
    match = _GLEASON.fullmatch(text)
    if match is None:
        return None
    total = int(match[2]) + int(match[3])
    return (total, match[2]) if {match["before"], match["after"]} <= {None, str(total)} else None


def _widest(scales: Iterable[Mapping[str, Meaning | None]]) -> dict[str, Meaning]:
    known = (
        {v: meaning for v, meaning in scale.items() if meaning is not None} for scale in scales
    )
    return max(known, key=len)


def _matched(values: Collection[str], known: Mapping[str, Meaning]) -> dict[str, Meaning]:
    return {value: known[_plain(value)] for value in values if _plain(value) in known}


def _plain(value: str) -> str:
    return "".join(words(value))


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
