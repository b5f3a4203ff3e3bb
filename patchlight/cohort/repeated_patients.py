"""Detecting that a table which names no patients has several slides of one patient.

Such slides would be both trained and tested on, and a model that only recognises patients would
look good. The patients are never guessed: the table is refused, and the user says who they are.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from patchlight.cohort import vocabulary
from patchlight.cohort.columns import LabelRow
from patchlight.cohort.tables import Table, date_readings
from patchlight.cohort.vocabulary import GROUP_WORDS, ID_WORDS, name_words, names_a_site
from patchlight.errors import InputError
from patchlight.text import count, listing, same_id, word_set

# Fewer groups than this are classes, hospitals or years more often than patients.
FEWEST_GROUPS = 5
# A column that is clearly an id needs only this many values, however many slides each has.
MANY_GROUPS = 8
# A patient's id at the start of a slide's name has at most this many numbers or fields.
MOST_PARTS = 6

# Words for things that belong to one patient, and for things that many patients share.
_OF_ONE_PATIENT = word_set(
    "accession specimen sample block biopsy resection lesion case record patient subject "
    "participant donor person name surname initials"
)
_OF_MANY_PATIENTS = GROUP_WORDS | word_set(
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
_AFTER_PATIENT = re.compile(r"|[\W_].*|[A-Za-z]\d{0,2}([\W_].*)?")
_TNM_STAGE = re.compile(r"y?[cp]?t\w+,?[cp]?n[0-3x].*")


@dataclass(frozen=True)
class _Grouping:
    """Slides in the table's order, each with a value that may be its patient's id."""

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

    def has_many_small_groups(self, is_clearly_an_id: bool) -> bool:
        """Whether the groups are many and small, as patients are and grades and organs are not."""
        groups = len(self.groups)
        slides = len(self.rows)
        if not self.repeated or groups < FEWEST_GROUPS:
            return False
        if groups < MANY_GROUPS and groups == len(self._labels) and self.shares_labels:
            return False  # These are the classes under other names.
        largest = max(len(rows) for rows in self.repeated)
        if largest > max(slides / 3, 3):
            return False
        return groups**2 >= slides or (is_clearly_an_id and groups >= MANY_GROUPS)

    @property
    def shares_labels(self) -> bool:
        """Whether the slides of a group have the same label too often for chance."""
        uniform = [rows for rows in self.repeated if all(r.label == rows[0].label for r in rows)]
        needed = max(FEWEST_GROUPS, 0.9 * len(self.repeated))
        return len(self._labels) > 1 and len(uniform) >= needed

    @property
    def is_in_runs(self) -> bool:
        """Whether each group's rows follow each other."""
        return len(list(groupby(self.values))) == len(self.groups)

    @property
    def is_regular(self) -> bool:
        """Whether the groups are in runs or all of one size, as no measurement would make them."""
        sizes = {len(rows) for rows in self.groups.values()}
        return self.is_in_runs or len(sizes) == 1

    def describe(self) -> str:
        together = listing((row.slide for row in self.repeated[0]), 3)
        return (
            f"{count(len(self.rows), 'slide')} into {count(len(self.groups), 'group')}, such as "
            f"{together}"
        )

    @cached_property
    def _labels(self) -> set[str | None]:
        return {row.label for row in self.rows}


class _Suspect(NamedTuple):
    """A column's name or a pattern that may give the patients, and the groups that it gives."""

    source: str
    grouping: _Grouping


def refuse_repeated_patients(table: Table, rows: Sequence[LabelRow], used: Collection[str]) -> None:
    """Refuse slides of unknown patients if their names, or a column not `used`, repeat an id."""
    signs = []
    options = []
    column = _id_column(table, rows, used)
    if column:
        signs.append(f"the column '{column.source}' puts {column.grouping.describe()}")
        options.append(f"--patient-column {shlex.quote(column.source)}")
    pattern = _id_in_names(rows)
    if pattern:
        signs.append(f"the slides' names put {pattern.grouping.describe()}")
        options.append(f"--patient-pattern {shlex.quote(pattern.source)}")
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


def _coarsest(suspects: list[_Suspect]) -> _Suspect | None:
    """The suspect with the fewest groups. Of a case and its blocks, that is the case."""
    return min(suspects, key=lambda suspect: len(suspect.grouping.groups), default=None)


# Ids in a column


def _id_column(table: Table, rows: Sequence[LabelRow], used: Collection[str]) -> _Suspect | None:
    """The column that is most like a patient's id."""
    suspects = []
    for place, name in enumerate(table.columns):
        if not name or name in used:
            continue
        cells = table.column(place)
        filled = [row for row in rows if vocabulary.present(cells[row.place])]
        grouping = _Grouping(filled, [same_id(cells[row.place]) for row in filled])
        if 2 * len(filled) > len(rows) and _is_like_an_id(name, grouping):
            suspects.append(_Suspect(name, grouping))
    return _coarsest(suspects)


def _is_like_an_id(name: str, grouping: _Grouping) -> bool:
    words = set(name_words(name))
    values = list(grouping.groups)
    is_named_as_id = not words.isdisjoint(ID_WORDS | _OF_ONE_PATIENT)
    # In Britain a "hospital number" identifies the patient. Then each number has few slides.
    has_few_slides_each = 5 * len(values) > len(grouping.rows)
    may_be_hospital_number = names_a_site(name) and is_named_as_id and has_few_slides_each
    if not words.isdisjoint(_OF_MANY_PATIENTS) and not may_be_hospital_number:
        return False
    if not grouping.has_many_small_groups(is_named_as_id) or _are_other_values(values):
        return False
    if _are_codes(values):
        return True
    if is_named_as_id:
        # A short value, such as biopsy 2 or block A1, may only count within a patient.
        are_long = all(len(value) > 3 for value in values)
        is_only_id = words <= ID_WORDS | {"study", "record"}
        return are_long or is_only_id or grouping.shares_labels or grouping.is_in_runs
    return _behaves_like_an_id(grouping)


def _behaves_like_an_id(grouping: _Grouping) -> bool:
    """Whether values that neither look like ids nor are called so still group slides as ids do."""
    values = list(grouping.groups)
    if not grouping.shares_labels or len(values) < MANY_GROUPS:
        return False
    if not all(value.isdecimal() for value in values):
        return grouping.is_regular and len(grouping.rows) <= 6 * len(values)
    if all(len(value) > 4 for value in values):
        return True
    # Measurements also share labels, but unlike serial numbers they leave gaps.
    serials = [int(value) for value in values]
    has_no_gaps = max(serials) - min(serials) < len(serials)
    return has_no_gaps and grouping.is_regular


def _are_other_values(values: Sequence[str]) -> bool:
    """Whether they are mostly measurements, grades, dates, stages or names such as 'batch 3'."""
    sample = values[:100]
    texts = [value for value in sample if not value.isdecimal()]
    (ways_to_read_dates,) = date_readings([sample])
    shared_things = [text for text in texts if _OF_MANY_PATIENTS.intersection(name_words(text)[:1])]
    most_of_one_kind = max(
        len(vocabulary.numbers(texts)),
        len(vocabulary.ranks(texts)),
        len(ways_to_read_dates[0]),
        len(shared_things),
        len([text for text in texts if _TNM_STAGE.fullmatch(text)]),
    )
    return 2 * most_of_one_kind > len(sample)


def _are_codes(values: Sequence[str]) -> bool:
    """Whether they are numbered on one pattern, as P07 and S12-345 are, or are long hashes."""
    coded = [value for value in values if re.search(r"\d", value) and not value.isdecimal()]
    forms = Counter(re.sub(r"\d+", "0", value) for value in coded)
    hashes = [value for value in coded if re.fullmatch(r"[\w-]{8,}", value)]
    commonest = max(forms.values(), default=0)
    return max(commonest, len(hashes)) >= 0.8 * len(values)


# Ids in the slides' names


def _id_in_names(rows: Sequence[LabelRow]) -> _Suspect | None:
    """A pattern that finds a patient in every name, and some patients in several."""
    names = [row.slide for row in rows]
    pattern = _pattern_with_patient_word(names)
    if pattern:
        grouping = _grouped(rows, pattern)
        return _Suspect(pattern, grouping) if grouping.repeated else None
    suspects = []
    for start in _start_patterns():
        # A name that is too short for the pattern is a patient of its own.
        fits_all = all(re.match(start, name) for name in names)
        pattern = f"^({start})" if fits_all else f"^({start}|.+)"
        grouping = _grouped(rows, pattern)
        if _names_start_with_id(grouping):
            suspects.append(_Suspect(pattern, grouping))
    return _coarsest(suspects)


def _pattern_with_patient_word(names: Sequence[str]) -> str | None:
    """The pattern for names that all have the same word, such as 'patient_', before a number."""
    first = _PATIENT_IN_NAME.search(names[0]) if names else None
    if first is None:
        return None
    pattern = f"({first[1]}[0-9]+)"
    ids = set()
    for name in names:
        found = re.search(pattern, name)
        word = _PATIENT_IN_NAME.search(name)
        if not found or not word or found.start() != word.start():
            return None
        ids.add(found[0])
    # Few ids mean that the number goes on, as in case_12_345, or names a stain, as in p53.
    return pattern if len(ids) >= FEWEST_GROUPS else None


def _start_patterns() -> Iterator[str]:
    """Patterns for a name's start: up to the end of its first numbers, or of its first fields."""
    for further in range(MOST_PARTS):
        yield "[^0-9]*[0-9]+" + "[^0-9]+[0-9]+" * further
    for further in range(MOST_PARTS):
        yield "[^-_ .]+" + "[-_ .]+[^-_ .]+" * further


def _grouped(rows: Sequence[LabelRow], pattern: str) -> _Grouping:
    matches = [re.search(pattern, row.slide) for row in rows]
    return _Grouping(rows, [match[1] if match else "" for match in matches])


def _names_start_with_id(grouping: _Grouping) -> bool:
    """Whether each name is a patient's id, followed by which of that patient's slides it is."""
    starts = list(grouping.groups)
    names = [row.slide for row in grouping.rows]
    ends = [name[len(start) :] for name, start in zip(names, grouping.values, strict=True)]
    are_long = _mostly([len(re.findall(r"\d", start)) > 3 for start in starts])
    if not grouping.has_many_small_groups(are_long):
        return False
    if not _mostly([_may_be_a_patient(start) for start in starts]):
        return False
    if not _mostly([_AFTER_PATIENT.fullmatch(end) is not None for end in ends]):
        return False
    are_accessions = _mostly([_ACCESSION.fullmatch(name) is not None for name in names])
    if are_accessions and not grouping.shares_labels:
        return False
    # Ends such as _A1 and _node_2 recur from patient to patient, and serial numbers do not.
    do_ends_recur = 2 * len(set(ends)) <= len(ends)
    return are_long or do_ends_recur or grouping.shares_labels


def _may_be_a_patient(start: str) -> bool:
    if not re.search(r"\d", start) or _DATE_OR_UID.fullmatch(start):
        return False
    words = name_words(start)
    return not words or words[-1] not in _OF_MANY_PATIENTS


def _mostly(facts: Sequence[bool]) -> bool:
    return sum(facts) >= 0.8 * len(facts)
