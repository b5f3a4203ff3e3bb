"""Signs that a table which names no patients has several slides of one patient.

Such slides would be both trained and tested on, and a model that only recognises patients would
look good. A sign is never acted on: the table is refused, and the user says who the patients are.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from patchlight.cohort import vocabulary
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.tables import Table, date_readings
from patchlight.cohort.vocabulary import GROUP_WORDS, ID_WORDS, name_words, names_a_site
from patchlight.errors import InputError
from patchlight.text import count, listing, same_id, word_set

# Fewer groups than this are classes, hospitals or years more often than patients.
FEWEST_GROUPS = 5
# An id that is plainly one needs only so many values, however many slides each has.
MANY_GROUPS = 8
MOST_PARTS = 6

_OF_ONE_PATIENT = word_set(
    "accession specimen sample block biopsy resection lesion case record patient subject "
    "participant donor person name surname initials"
)
_NO_PATIENT = GROUP_WORDS | word_set(
    "age sex gender race ethnicity weight height bmi date dob birth born year years month months "
    "week weeks day days time timepoint visit grade stage score gleason isup tnm organ tissue "
    "diagnosis dx histology type subtype class label category status mutation variant gene drug "
    "therapy treatment regimen stain staining fold split set project protocol size width area "
    "length count n percent index level section magnification mpp tiles patches tray rack box "
    "drawer tma comment comments note notes"
)
_PATIENT_IN_NAME = re.compile(
    r"(?<![A-Za-z0-9])((?:patient|pat|pt|p|case|subject|subj|sub|donor|participant)[-_ ]?)[0-9]+"
    r"(?![0-9a-f]{3})",
    re.IGNORECASE,
)
_YEAR = r"(19|20)\d\d"
_DATE_OR_UID = re.compile(
    rf"\D*({_YEAR}([-_. ]?[01]\d([-_. ]?[0-3]\d(\D.*)?)?)?|\d\d?[-_.]\d\d?[-_.]{_YEAR}(\D.*)?)"
    r"|[12](\.\d+){3,}.*"
)
# S12-345 is a year and a serial number, and 'S12' is no patient.
_ACCESSION = re.compile(r"\D*\d\d[-_ ]\d{3,}")
# What follows the patient in a name: nothing, a separator, or a block such as A or B2.
_PART = re.compile(r"|[\W_].*|[A-Za-z]\d{0,2}([\W_].*)?")


@dataclass(frozen=True)
class _Grouping:
    """Slides in the table's order, and the value of each that may be its patient."""

    rows: Sequence[LabelRow]
    values: Sequence[str]

    @cached_property
    def groups(self) -> dict[str, list[LabelRow]]:
        groups = defaultdict(list)
        for row, value in zip(self.rows, self.values, strict=True):
            groups[value].append(row)
        return groups

    @cached_property
    def repeated(self) -> list[list[LabelRow]]:
        return [rows for rows in self.groups.values() if len(rows) > 1]

    def has_many_small_groups(self, is_plainly_an_id: bool) -> bool:
        """Patients are many and have few slides each. Grades and organs are the reverse."""
        groups, slides = len(self.groups), len(self.rows)
        if not self.repeated or groups < FEWEST_GROUPS:
            return False
        if groups < MANY_GROUPS and groups == len(self._labels) and self.shares_labels:
            return False  # These are the classes under other names.
        if max(map(len, self.repeated)) > max(slides / 3, 3):
            return False
        return groups**2 >= slides or (is_plainly_an_id and groups >= MANY_GROUPS)

    @property
    def shares_labels(self) -> bool:
        """Whether the slides of a group have one label, too often for chance."""
        alike = sum(len({row.label for row in rows}) == 1 for rows in self.repeated)
        return len(self._labels) > 1 and alike >= max(FEWEST_GROUPS, 0.9 * len(self.repeated))

    @property
    def is_in_runs(self) -> bool:
        """Whether each group's rows follow each other."""
        return len(list(groupby(self.values))) == len(self.groups)

    @property
    def is_regular(self) -> bool:
        """Whether the groups are in runs or all of one size, as no measurement would make them."""
        return self.is_in_runs or len(set(map(len, self.groups.values()))) == 1

    def describe(self) -> str:
        together = listing((row.slide for row in self.repeated[0]), 3)
        return (
            f"{count(len(self.rows), 'slide')} into {count(len(self.groups), 'group')}, such as "
            f"{together}"
        )

    @cached_property
    def _labels(self) -> set[str | None]:
        return {row.label for row in self.rows}


def refuse_repeated_patients(table: Table, rows: Sequence[LabelRow], used: Collection[str]) -> None:
    """Refuse slides of unknown patients if a column that is not `used`, or their names, repeat."""
    signs, options = [], []
    if column := _id_column(table, rows, used):
        name, grouping = column
        signs.append(f"the column '{name}' puts {grouping.describe()}")
        options.append(f"--patient-column {shlex.quote(name)}")
    if names := _id_in_names(rows):
        pattern, grouping = names
        signs.append(f"the slides' names put {grouping.describe()}")
        options.append(f"--patient-pattern {shlex.quote(pattern)}")
    if not signs:
        return
    raise InputError(
        f"{table.source} does not say which slides are of one patient, but {', and '.join(signs)}. "
        "If a patient's slides count as several patients, the results look better than they are."
        f"\n  If those groups are the patients, give {' or '.join(options)}"
        "\n  To find the patients another way, give --patient-column COLUMN or --patient-pattern "
        "REGEX"
        "\n  If every slide is of another patient, give --patient-column none"
    )


def _id_column(
    table: Table, rows: Sequence[LabelRow], used: Collection[str]
) -> tuple[str, _Grouping] | None:
    """The column that is most like a patient's id. Of a case and its blocks, that is the case."""
    found = {}
    for place, name in enumerate(table.columns):
        if not name or name in used:
            continue
        cells = [(row, table.rows[row.place][1][place]) for row in rows]
        filled = [(row, same_id(cell)) for row, cell in cells if vocabulary.present(cell)]
        grouping = _Grouping([row for row, _ in filled], [value for _, value in filled])
        if 2 * len(filled) > len(rows) and _is_like_an_id(name, grouping):
            found[name] = grouping
    return min(found.items(), key=lambda item: len(item[1].groups), default=None)


def _is_like_an_id(name: str, grouping: _Grouping) -> bool:
    words, values = set(name_words(name)), list(grouping.groups)
    is_named = bool(words & (ID_WORDS | _OF_ONE_PATIENT))
    # In Britain a "hospital number" is the patient's, and so it is if it has few slides each.
    may_be_hospital_number = (
        names_a_site(name) and is_named and 5 * len(values) > len(grouping.rows)
    )
    if words & _NO_PATIENT and not may_be_hospital_number:
        return False
    if not grouping.has_many_small_groups(is_named) or _are_other_values(values):
        return False
    if _are_codes(values):
        return True
    if is_named:
        # A short value, such as biopsy 2 or block A1, may only count within a patient.
        is_long = all(len(value) > 3 for value in values)
        is_only_id = words <= ID_WORDS | {"study", "record"}
        return is_long or is_only_id or grouping.shares_labels or grouping.is_in_runs
    if not grouping.shares_labels or len(values) < MANY_GROUPS:
        return False
    if all(value.isdecimal() for value in values):
        if min(map(len, values)) > 4:
            return True
        # Measurements also share labels, but unlike serial numbers they leave gaps.
        serials = list(map(int, values))
        return max(serials) - min(serials) < len(serials) and grouping.is_regular
    return grouping.is_regular and len(grouping.rows) <= 6 * len(values)


def _are_other_values(values: Sequence[str]) -> bool:
    """Whether they are mostly measurements, dates or stages, or name a batch or the like."""
    some = values[:100]
    rest = [value for value in some if not value.isdecimal()]
    kinds: tuple[Collection[str], ...] = (
        vocabulary.numbers(rest),
        vocabulary.ranks(rest),
        date_readings([some])[0][0],
        [value for value in rest if _NO_PATIENT.intersection(name_words(value)[:1])],
        [value for value in rest if re.fullmatch(r"y?[cp]?t\w+,?[cp]?n[0-3x].*", value)],
    )
    return 2 * max(map(len, kinds)) > len(some)


def _are_codes(values: Sequence[str]) -> bool:
    """Whether they are numbered on one pattern, as P07 and S12-345 are, or are long hashes."""
    coded = [value for value in values if re.search(r"\d", value) and not value.isdecimal()]
    forms = Counter(re.sub(r"\d+", "0", value) for value in coded)
    hashes = [value for value in coded if re.fullmatch(r"[\w-]{8,}", value)]
    commonest = max(forms.values(), default=0)
    return max(commonest, len(hashes)) >= 0.8 * len(values)


def _id_in_names(rows: Sequence[LabelRow]) -> tuple[str, _Grouping] | None:
    """A pattern that finds a repeated patient in every name, and the groups that it gives."""
    names = [row.slide for row in rows]
    if pattern := _after_a_patient_word(names):
        grouping = _grouped(rows, pattern)
        return (pattern, grouping) if grouping.repeated else None
    found = {}
    for start in _starts():
        # A name that is too short for the pattern is a patient of its own.
        fits_all = all(re.match(start, name) for name in names)
        pattern = f"^({start})" if fits_all else f"^({start}|.+)"
        grouping = _grouped(rows, pattern)
        if _start_with_an_id(grouping):
            found[pattern] = grouping
    return min(found.items(), key=lambda item: len(item[1].groups), default=None)


def _after_a_patient_word(names: Sequence[str]) -> str | None:
    """The pattern for names that all have one word, such as 'patient_', before a number."""
    match = _PATIENT_IN_NAME.search(names[0]) if names else None
    if match is None:
        return None
    pattern = f"({match[1]}[0-9]+)"
    for name in names:
        found, word = re.search(pattern, name), _PATIENT_IN_NAME.search(name)
        if not (found and word and found.start() == word.start()):
            return None
    # In case_12_345, the patient's number goes on. In p53, it is a stain.
    numbers = {match[0] for name in names if (match := re.search(pattern, name))}
    return pattern if len(numbers) >= FEWEST_GROUPS else None


def _starts() -> Iterator[str]:
    """Patterns for a name's start: up to the end of its first numbers, or of its first fields."""
    for parts in range(1, MOST_PARTS + 1):
        yield "[^0-9]*[0-9]+" + "[^0-9]+[0-9]+" * (parts - 1)
    for parts in range(1, MOST_PARTS + 1):
        yield "[^-_ .]+" + "[-_ .]+[^-_ .]+" * (parts - 1)


def _grouped(rows: Sequence[LabelRow], pattern: str) -> _Grouping:
    matches = (re.search(pattern, row.slide) for row in rows)
    return _Grouping(rows, [match[1] if match else "" for match in matches])


def _start_with_an_id(grouping: _Grouping) -> bool:
    """Whether names are a patient's id, followed by which of that patient's slides this is."""
    starts = list(grouping.groups)
    ends = [
        row.slide[len(start) :] for row, start in zip(grouping.rows, grouping.values, strict=True)
    ]
    is_long = _mostly([len(re.findall(r"\d", start)) > 3 for start in starts])
    if not grouping.has_many_small_groups(is_long):
        return False
    if not _mostly([_may_be_a_patient(start) for start in starts]):
        return False
    if not _mostly([bool(_PART.fullmatch(end)) for end in ends]):
        return False
    if _mostly([bool(_ACCESSION.fullmatch(row.slide)) for row in grouping.rows]) and not (
        grouping.shares_labels
    ):
        return False
    # Ends such as _A1 and _node_2 recur from patient to patient, and serial numbers do not.
    return is_long or 2 * len(set(ends)) <= len(ends) or grouping.shares_labels


def _may_be_a_patient(start: str) -> bool:
    last_word = name_words(start)[-1:]
    is_numbered = re.search(r"\d", start) is not None
    return is_numbered and not _DATE_OR_UID.fullmatch(start) and _NO_PATIENT.isdisjoint(last_word)


def _mostly(facts: Sequence[bool]) -> bool:
    return sum(facts) >= 0.8 * len(facts)
