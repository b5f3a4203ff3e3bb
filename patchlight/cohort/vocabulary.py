"""The words and numbers that label tables use in their cells and headers.

Only a complete value is matched, never a part of one. A function that takes a column's distinct
values returns the meanings of those that it knows.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, TypeVar

from patchlight.settings import NO_COLUMN
from patchlight.text import same_text, word_set, words

Meaning = TypeVar("Meaning")
Rank = tuple[float, str]
"""A grade's number, and what orders grades of one number, such as the b of stage IIb."""


def _joined(starts: Iterable[str], ends: Collection[str]) -> frozenset[str]:
    """Every start followed by every end."""
    return frozenset(start + end for start in starts for end in ends)


def _two_sides(no: Iterable[str], yes: Iterable[str]) -> dict[str, bool]:
    """Map the words for no to False, and the words for yes to True."""
    return dict.fromkeys(no, False) | dict.fromkeys(yes, True)


# Words in cells, written without their spaces. "None" is not missing: it is a common class.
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
    | {""}
    | _NOT
    | {f"[{word}]" for word in (*_NOT, "unknown", "discrepancy", "completed", "pending")}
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
# Beside one of the higher scores of a stain, 1 and + are its weakest score and do not mean yes.
_HIGHER_SCORES = word_set("2 3 ++ +++")
_WEAKEST_SCORES = word_set("1 +")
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
_NEGATIONS = word_set("no not non without")

_QUANTITY = re.compile(
    r"(?P<digits>.*?) ?(?P<unit>%|years?|yrs?|y|months?|days?|mm|cm)?", re.IGNORECASE
)
_MAY_BE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}.\d{3}")
# Numbers that are often codes for a missing value, such as -1, 9, 88 and 999.
_CODE = re.compile(r"-[1789]|-?(7{2,}|8{2,}|9+[789])(\.9+)?|[89]")
_ROMAN = ("i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
_GRADE = r"(?:grade|group|score|isup|who|figo|gleason|gs|gg|g|[ .:])*"
_STAGE = r"(?:stage|figo|ajcc|uicc|[ .:])*"
_NUMBERED = [
    re.compile(rf"{lead}(?P<rank>-?\d+(?:[.,]\d+)?|{'|'.join(_ROMAN)}) ?(?:(?P<part>[a-d]\d?)|\+)?")
    for lead in (_GRADE, _STAGE, *(rf"{_STAGE}y?[cp]?{letter} ?" for letter in "tnmf"))
]
_GLEASON = re.compile(
    rf"{_GRADE}(?:(?P<before>\d+) ?[=(] ?)?(?P<primary>[0-5]) ?\+ ?(?P<secondary>[0-5])\)?"
    r"(?: ?[=(] ?(?P<after>\d+)\)?)?"
)
# Scales in words, each from its lowest step to its highest.
_WORDED = (
    ("low", "intermediate|medium|moderate", "high"),
    ("none|absent|negative|normal", "minimal", "mild|weak", "moderate", "severe|strong|marked"),
    ("well", "moderate(ly)?", "poor(ly)?", "undifferentiated"),
)
_AFTER_STEP = r"( (grade|risk|differentiated))?( dysplasia)?"

# Words in headers.
ID_WORDS = word_set("id ids identifier code codes number no nr num barcode uuid uid key")

_PERSON_WORDS = word_set(
    "patient patients subject participant donor person individual animal mouse paciente paziente"
)
# These mean a patient only beside a word such as "id": PT alone is as often the tumour's stage.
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
# Words that may be written together with a following "id" or "name".
_JOINED_WORDS = _PERSON_WORDS | _SHORT_PERSON_WORDS | GROUP_WORDS | {"case", "sample", "study"}


# Cells


def present(cell: str) -> str | None:
    """The cell with single spaces, or None if it is empty or says that the value is not known."""
    parts = words(cell)
    is_unknown = "".join(parts) in _MISSING or _AWAITED.fullmatch(" ".join(parts))
    return None if is_unknown else " ".join(cell.split())


def is_undecided(value: str) -> bool:
    """Whether a value such as "equivocal" may be a class, or may mean that there is no result."""
    return _plain(value) in _UNDECIDED or bool(_UNDECIDED_PHRASE.fullmatch(" ".join(words(value))))


def number(cell: str) -> float | None:
    """A finite number, with a decimal point or comma, or None if the cell holds no such number."""
    with suppress(ValueError):
        value = float(cell.replace(",", ".").replace("\u2212", "-"))
        if "_" not in cell and math.isfinite(value):
            return value
    return None


class _Quantity(NamedTuple):
    """A number, its digits as they are written, and its unit, which may be empty."""

    number: float
    digits: str
    unit: str


def numbers(values: Collection[str]) -> dict[str, float]:
    """The values that are unambiguous numbers, with or without the column's unit."""
    quantities = _quantities(values)
    ambiguous = _with_ambiguous_unit(quantities, unit(values))
    ambiguous |= _with_ambiguous_separator(quantities, separator=",", other=".")
    ambiguous |= _with_ambiguous_separator(quantities, separator=".", other=",")
    return {value: q.number for value, q in quantities.items() if value not in ambiguous}


def unit(values: Collection[str]) -> str:
    """The unit that most of these numbers have, such as "days", or an empty string."""
    quantities = _quantities(values)
    sizes = Counter(quantities[value].unit for value in values if value in quantities)
    return max(sizes, key=lambda name: (sizes[name], name), default="")


def _quantities(values: Collection[str]) -> dict[str, _Quantity]:
    quantities = {}
    for value in values:
        match = _QUANTITY.fullmatch(value)
        if match:
            amount = number(match["digits"])
            if amount is not None:
                quantities[value] = _Quantity(amount, match["digits"], _unit_name(match["unit"]))
    return quantities


def _unit_name(written: str | None) -> str:
    name = (written or "").lower()
    if name.startswith("y"):
        return "years"
    if name in ("day", "month"):
        return name + "s"
    return name


def _with_ambiguous_unit(quantities: dict[str, _Quantity], usual_unit: str) -> set[str]:
    """The values in another unit than the column's, and those that may be fractions of 100%."""
    has_percentages = any(q.unit == "%" for q in quantities.values())
    are_bare_ones_fractions = all(0 <= q.number <= 1 for q in quantities.values() if not q.unit)
    is_column_of_fractions = not usual_unit and are_bare_ones_fractions
    ambiguous = set()
    for value, quantity in quantities.items():
        if not quantity.unit:
            # Beside percentages, 0.5 may be 0.5%, or 50% as a spreadsheet keeps it.
            is_ambiguous = (
                has_percentages and 0 < quantity.number <= 1 and not is_column_of_fractions
            )
        elif quantity.unit == "%" and not usual_unit:
            # 40% fits among numbers such as 25 and 60, but not among 0.25 and 0.6.
            is_ambiguous = is_column_of_fractions
        else:
            is_ambiguous = quantity.unit != usual_unit
        if is_ambiguous:
            ambiguous.add(value)
    return ambiguous


def _with_ambiguous_separator(
    quantities: dict[str, _Quantity], separator: str, other: str
) -> set[str]:
    """The values such as 1,200, if the rest of the column suggests a separator of thousands."""
    separated = {value for value in quantities if separator in value}
    if not all(_MAY_BE_THOUSANDS.fullmatch(quantities[value].digits) for value in separated):
        return set()
    rest = quantities.keys() - separated
    largest = max((abs(quantities[value].number) for value in rest), default=0)
    reaches_hundreds = 100 <= largest < 1000
    has_other_decimal_mark = any(other in value for value in rest)
    return separated if reaches_hundreds or has_other_decimal_mark else set()


def may_hold_fractions(known: Collection[float]) -> bool:
    """Whether some percentages seem to be kept as fractions, as Excel keeps 5% as 0.05."""
    fractions = {n for n in known if 0 < n < 1}
    rest = set(known) - fractions
    if not fractions or not rest:
        return False
    if not (min(rest) >= 0 and 10 < max(rest) <= 100):
        return False
    # A measurement that reaches below 1 has decimals above 1 as well.
    integers = [n for n in rest if n % 1 == 0]
    return len(integers) >= 0.8 * len(rest)


def codes(sizes: Counter[float]) -> set[float]:
    """The numbers such as 9, 99 or -999 that stand apart, as a code for a missing value does."""
    found = set()
    possible = {value for value in sizes if _CODE.fullmatch(f"{value:.12g}")}
    for code in possible:
        # A second code, as 98 beside 99, must not make the first look like a value.
        others = sorted(v for v in sizes if v not in possible or abs(v) < abs(code) / 2)
        if len(others) < 2:
            continue
        lowest, highest = others[0], others[-1]
        gap = max(lowest - code, code - highest)
        widest_step = max(high - low for low, high in pairwise(others))
        is_only_negative = code < 0 <= lowest
        is_commonest = abs(code) > 700 and sizes[code] > max(2, *(sizes[v] for v in others))
        is_far = gap >= max(highest - lowest, 4)
        # A patient of 88 among those up to 80 is an ordinary end of the range.
        is_apart = gap > max(3 * widest_step, 3, (highest - lowest) / 4)
        if is_far or is_apart or is_only_negative or is_commonest:
            found.add(code)
    return found


def exclusions(values: Collection[str]) -> dict[str, bool]:
    """Whether each value of an exclude column excludes its row."""
    return _matched(values, _EXCLUSIONS)


def flags(values: Collection[str]) -> dict[str, bool]:
    """Whether each value is a yes or a no. What that means depends on the column's name."""
    return _matched(values, _FLAGS)


def events(values: Collection[str]) -> dict[str, bool]:
    """Whether the event happened, for the words that say so in any column."""
    return _matched(values, _EVENTS)


def asks_for_event(column: str) -> bool | None:
    """Whether a yes in a column of this name means an event. None if the name does not say."""
    for digit, word in re.findall(r"\b([01]) ?[=:] ?([a-z]+)", column.casefold()):
        if word in _EVENTS:  # A legend, as in "Status (0=dead, 1=alive)".
            return _EVENTS[word] if digit == "1" else not _EVENTS[word]
    name = words(re.sub(r"(?<=[a-z])(?=[A-Z])|\W", " ", column))
    ends_in_free = name[-1:] == ["free"]
    says_censored = ends_in_free or not _NAMES_CENSORING.isdisjoint(name)
    says_event = not ends_in_free and not _HAPPENED.isdisjoint(name)
    if says_censored == says_event:
        return None
    states = _NAMES_CENSORING | _HAPPENED
    is_negated = any(first in _NEGATIONS and second in states for first, second in pairwise(name))
    return not says_event if is_negated else says_event


def weak_scores(cells: Collection[str]) -> set[str]:
    """A biomarker's cells that would mean yes, if other cells did not show them to be scores."""
    scores = {cell: _plain(cell).removesuffix(".0") for cell in cells}
    if _HIGHER_SCORES.isdisjoint(scores.values()):
        return set()
    return {cell for cell, score in scores.items() if score in _WEAKEST_SCORES}


def markers(values: Collection[str], column: str) -> dict[str, bool]:
    """Whether each value says that a biomarker is present.

    A value may include the biomarker's name, if the column's name or all other values do too.
    """
    name = set(words(column))
    if len(values) > 1:
        name |= set.intersection(*(set(words(value)) for value in values))
    name = {word for word in name if word[0].isalpha()}
    name -= {*_MARKERS, "non", "not"}

    def is_present(value: str, scale: Mapping[str, bool]) -> bool | None:
        # A score in brackets, as in "Positive (3+)", changes nothing.
        bare = re.sub(r"(?<=[a-z]{3}) ?\([\d\W]*\d[\d\W]*\)$", "", value, flags=re.IGNORECASE)
        if _plain(bare) in scale:
            return scale[_plain(bare)]
        without_name = "".join(word for word in words(bare) if word not in name)
        # "HER2 1" is a score, and does not mean yes.
        return None if without_name.isdigit() else scale.get(without_name)

    readings = []
    for scale in (_MARKERS, *_OPPOSITES):
        readings.append({value: is_present(value, scale) for value in values})
    return _most_complete(readings)


def ranks(values: Collection[str]) -> dict[str, Rank]:
    """A sort key for each grade or stage, on the one scale that most of the values are from."""
    texts = {value: " ".join(words(value)) for value in values}
    readings = [{value: _gleason_rank(text) for value, text in texts.items()}]
    for pattern in _NUMBERED:
        readings.append({value: _numbered_rank(text, pattern) for value, text in texts.items()})
    for steps in _WORDED:
        readings.append({value: _worded_rank(text, steps) for value, text in texts.items()})
    return _most_complete(readings)


def _gleason_rank(text: str) -> Rank | None:
    """Gleason scores are ordered by their sum and then their primary pattern: 3+4 is below 4+3."""
    match = _GLEASON.fullmatch(text)
    if match is None:
        return None
    total = int(match["primary"]) + int(match["secondary"])
    if any(written not in (None, str(total)) for written in (match["before"], match["after"])):
        return None
    return total, match["primary"]


def _numbered_rank(text: str, pattern: re.Pattern[str]) -> Rank | None:
    match = pattern.fullmatch(text)
    if match is None:
        return None
    rank = _ROMAN.index(match["rank"]) + 1 if match["rank"] in _ROMAN else number(match["rank"])
    return rank or 0, match["part"] or ""


def _worded_rank(text: str, steps: tuple[str, ...]) -> Rank | None:
    for rank, step in enumerate(steps):
        if re.fullmatch(f"({step}){_AFTER_STEP}", text):
            return rank, ""
    return None


def _most_complete(readings: Iterable[Mapping[str, Meaning | None]]) -> dict[str, Meaning]:
    """The known meanings of the first reading that knows the most values."""
    best: dict[str, Meaning] = {}
    for reading in readings:
        known = {value: meaning for value, meaning in reading.items() if meaning is not None}
        if len(known) > len(best):
            best = known
    return best


def _matched(values: Collection[str], known: Mapping[str, Meaning]) -> dict[str, Meaning]:
    return {value: known[_plain(value)] for value in values if _plain(value) in known}


def _plain(value: str) -> str:
    """A value as the word lists have it: in lower case, and without spaces."""
    return "".join(words(value))


# Headers


def name_words(name: str) -> list[str]:
    """The words of a name in lower case, whether it is patient_id, PatientID or PATIENTID."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.replace("#", " number "))
    words = []
    for word in re.findall(r"[^\W\d_]+", spaced.casefold()):
        match = re.fullmatch(r"(?P<stem>.+)(?P<end>id|code|no|nr|number|nummer|name)", word)
        if match and match["stem"] in _JOINED_WORDS:
            words += [match["stem"], match["end"].replace("nummer", "number")]
        else:
            words.append(word)
    return words


def is_no_column(option: str | None) -> bool:
    """Whether an option that names a column was given as 'none'."""
    return option is not None and same_text(option) == NO_COLUMN


def named_column(option: str | None) -> str | None:
    """The column that such an option names, if it names one."""
    if not option or is_no_column(option):
        return None
    return option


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
    rest = [word for word in words if word not in ID_WORDS and word != "name"]
    if rest in _OTHER_SITE_NAMES:
        return True
    if "site" not in words:
        words = [word for word in words if word not in ("of", "origin", "cancer", "pathology")]
    is_known = all(word in _SITE_WORDS | _SITE_QUALIFIERS for word in words)
    return is_known and not _SITE_WORDS.isdisjoint(words)


def names_codes(name: str) -> bool:
    """Whether numbers under this name stand for groups, as in hospital, batch_no or ward_id."""
    words = name_words(name)
    ends_in_code_word = bool(words) and words[-1] in _CODE_WORDS
    if ends_in_code_word or names_a_site(name):
        return True
    rest = [word for word in words if word not in ID_WORDS]
    ends_in_group_word = bool(rest) and rest[-1] in GROUP_WORDS
    return ends_in_group_word and _LINKING_WORDS.isdisjoint(rest)
