"""Interpreting a column of the label table: what each value means, and which are ambiguous.

A `Column` holds one column's cells. A `Reading` adds the meaning of each value, and `Question`s
about the values that may mean something else. `require_read` refuses whatever is left unclear.
"""

import json
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

from patchlight.cohort import vocabulary
from patchlight.cohort.vocabulary import name_words
from patchlight.errors import InputError
from patchlight.store.metrics import ColumnRead, ValueRead
from patchlight.text import aligned, count, listing, word_set

# A column with more distinct numbers than this is a measurement, and not a set of groups.
MOST_GROUP_NUMBERS = 8
# How many values of one column a refusal lists.
MOST_REFUSED = 60
SHORTEST_WORD_WITH_TYPO = 5

_MISSING_CODE_PROBLEM = "has what looks like a code for a missing value:"
# In a column named for one of these, 0.5 beside 40 is no percentage.
_UNITS = word_set("age day days week weeks month months year years mm cm size diameter thickness")
_AMERICAN = {"our": "or", "ae": "e", "oe": "e", "ise": "ize", "isation": "ization"}
_SHORT_FORMS = {
    "pos": "positive",
    "+": "positive",
    "neg": "negative",
    "-": "negative",
    "y": "yes",
    "true": "yes",
    "false": "no",
    "wt": "wildtype",
    "mut": "mutant",
    "mutated": "mutant",
}
# Different things whose names are one letter apart.
_NEAR_PAIRS = (("micro", "macro"), ("blast", "clast"), ("ileum", "ilium"), ("ileal", "ilial"))
# A last letter that numbers subtypes or grades, as in luminala or stageii.
_COUNTING_LETTERS = frozenset("abcdhilvxyz")

Meaning = TypeVar("Meaning")


@dataclass(frozen=True)
class LabelRow:
    """One slide's row.

    Attributes:
        label: Its cells in the target's columns as one text, if they hold enough to learn from.
        has_patient: Whether its patient is known. If not, `patient` is the slide's name.
        barcode: The TCGA barcode in its slide's DICOM header, or else its slide's name.
        number: The row's number in the file.
        place: The row's index in the table, once that has a row for each slide.
        unselected_by: What excludes the row, such as --where, unless the table itself does.
        cells: Its values in the columns that are used, after any recoding. None is unknown.
        written: The same cells as the table has them.
    """

    slide: str
    patient: str
    label: str | None = None
    mpp: float | None = None
    exclude: bool = False
    site: str | None = None
    fold: str | None = None
    has_patient: bool = True
    barcode: str = field(default="", compare=False)
    number: int = field(default=0, compare=False)
    place: int = field(default=0, compare=False)
    unselected_by: str = ""
    cells: dict[str, str | None] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_usable(self) -> bool:
        """Whether it has a label and is not excluded."""
        return bool(self.label) and not self.exclude


@dataclass(frozen=True)
class Column:
    """One column in some slides' rows.

    Attributes:
        settled: The cells, as they are written, that the user has recoded.
    """

    name: str
    rows: list[LabelRow]
    settled: Collection[str] = ()

    @cached_property
    def cells(self) -> dict[str, str]:
        """The value of each labelled slide that has one."""
        cells = {row.slide: row.cells[self.name] for row in self.rows if row.label}
        return {slide: cell for slide, cell in cells.items() if cell is not None}

    @cached_property
    def values(self) -> Counter[str]:
        """The number of slides that have each value."""
        return Counter(self.cells.values())

    @cached_property
    def unsettled(self) -> set[str]:
        """The values of the cells that the user has not recoded."""
        rows = [row for row in self.rows if row.written[self.name] not in self.settled]
        return {self.cells[row.slide] for row in rows if row.slide in self.cells}

    @property
    def has_padded_codes(self) -> bool:
        """Whether its numbers have leading zeros, as only codes do: 007 beside 123."""
        is_padded = any(re.fullmatch(r"0\d\d+", value) for value in self.values)
        return is_padded and all(value.isdecimal() for value in self.values)

    @property
    def is_measurement(self) -> bool:
        """Whether it has many distinct numbers, as age does, and no codes such as 05 and 3C."""
        numbers = vocabulary.numbers(self.values)
        alphanumeric = [value for value in self.values if value not in numbers and value.isalnum()]
        have_one_length = len({len(value) for value in self.values}) == 1
        are_codes = have_one_length and len(alphanumeric) > 2
        return len(set(numbers.values())) > MOST_GROUP_NUMBERS and not are_codes

    def numbers(self, use: str, is_time: bool = False) -> "Reading[float]":
        """Read the column as numbers. `use` says in words what they are for."""
        known = vocabulary.numbers(self.values)
        kind = "plain numbers"
        if is_time:
            known = {value: number for value, number in known.items() if number >= 0}
            kind = "plain numbers from 0 up"
        expected = f"{kind}, all in one unit and with no mark for thousands"
        reading = Reading(self, known, expected, use).with_codes_questioned()
        has_unit = bool(vocabulary.unit(known)) or not _UNITS.isdisjoint(name_words(self.name))
        if is_time or has_unit:
            return reading
        return reading.with_fractions_questioned()

    def groups(self, use: str) -> "Reading[str]":
        """Read each value as a group. `use` says in words what the groups are for."""
        return Reading(self, {value: value for value in self.values}, "groups", lambda _: use)


@dataclass(frozen=True)
class Question:
    """Values that are ambiguous, so that the user must settle them with --recode.

    Attributes:
        problem: What the column has, in words.
        likely: For each value, what it more likely means. An empty string means unknown.
    """

    problem: str
    likely: Mapping[str, str]


class _SummaryKey(NamedTuple):
    """What the rows of one line of a summary share. With no `written`, the line shows a range."""

    written: str
    meaning: str

    def order(self) -> tuple[bool, str, float, str]:
        # The lines for "unknown" and "unused" come last.
        is_last = self.meaning.startswith("un")
        return is_last, self.meaning, vocabulary.number(self.written) or 0, self.written


@dataclass(frozen=True)
class Reading(Generic[Meaning]):
    """What a column's values mean. A value that is not in `meanings` will be refused.

    Attributes:
        expected: What the column should hold, in words.
        taken_for: Puts a meaning into words. If it is one text for all meanings, the summary shows
            the column as a range.
        questions: Values that have a meaning, but will be refused because they may have another.
    """

    column: Column
    meanings: Mapping[str, Meaning]
    expected: str
    taken_for: Callable[[Meaning], str] | str
    questions: tuple[Question, ...] = ()

    @property
    def of_slide(self) -> dict[str, Meaning]:
        return {slide: self.meanings[cell] for slide, cell in self.column.cells.items()}

    @property
    def questioned(self) -> dict[str, str]:
        """Each value that is in question, with what it more likely means."""
        likely: dict[str, str] = {}
        for question in self.questions:
            likely.update(question.likely)
        return likely

    @property
    def unread(self) -> list[str]:
        """The values that have no meaning or are in question, commonest first."""
        questioned = self.questioned
        values = [value for value, _ in self.column.values.most_common()]
        return [value for value in values if value not in self.meanings or value in questioned]

    def questioning(self, problem: str, likely: Mapping[str, str]) -> "Reading[Meaning]":
        """The reading with one more question, unless the user has settled its values."""
        open_values = self.column.unsettled - self.questioned.keys()
        likely = {value: meant for value, meant in likely.items() if value in open_values}
        if not likely:
            return self
        return replace(self, questions=(*self.questions, Question(problem, likely)))

    def accepting(self, values: Collection[str]) -> "Reading[Meaning]":
        """The reading with no question about these values."""
        remaining = []
        for question in self.questions:
            likely = {v: meant for v, meant in question.likely.items() if v not in values}
            if likely:
                remaining.append(Question(question.problem, likely))
        return replace(self, questions=tuple(remaining))

    def with_codes_questioned(self) -> "Reading[Meaning]":
        """Question numbers such as -999 if they lie far from the other numbers."""
        numbers = vocabulary.numbers(self.column.values)
        codes = vocabulary.codes(_number_counts(self.column))
        likely = {value: "" for value, number in numbers.items() if number in codes}
        return self.questioning(_MISSING_CODE_PROBLEM, likely)

    def with_fractions_questioned(self) -> "Reading[Meaning]":
        """If the column mixes fractions and percentages, question whichever are fewer."""
        numbers = vocabulary.numbers(self.column.values.keys() - self.questioned.keys())
        if not vocabulary.may_hold_fractions(set(numbers.values())):
            return self
        fractions = {v: f"{100 * n:.10g}" for v, n in numbers.items() if 0 < n < 1}
        percentages = {v: f"{n / 100:.10g}" for v, n in numbers.items() if n > 1}
        if self.column.unsettled.isdisjoint(fractions):
            return self
        problem = (
            "has fractions under 1 beside whole numbers up to 100, and a spreadsheet keeps a cell "
            "that shows 5% as 0.05. These seem to be on another scale than the rest:"
        )
        return self.questioning(problem, min(fractions, percentages, key=len))

    def with_spellings_questioned(self) -> "Reading[Meaning]":
        """Question a group that seems to be a commoner group in another spelling."""
        meant = _misspelt(self.column.values)
        usual = listing(map(repr, dict.fromkeys(meant.values())))
        return self.questioning(f"has {usual}, and what looks like another spelling:", meant)

    def summary(self) -> ColumnRead:
        """Each value as it is written, or the range of the values, with its count and meaning."""
        rows_of = defaultdict(list)
        for row in self.column.rows:
            rows_of[self._summary_key(row)].append(row)
        lines = []
        for key in sorted(rows_of, key=_SummaryKey.order):
            rows = rows_of[key]
            line = ValueRead(
                value=key.written if key.written else self._written_range(rows),
                slides=len(rows),
                patients=len({row.patient for row in rows}),
                taken_for=key.meaning,
            )
            lines.append(line)
        return ColumnRead(column=self.column.name, values=lines)

    def _summary_key(self, row: LabelRow) -> _SummaryKey:
        written = row.written[self.column.name]
        value = row.cells[self.column.name]
        if value is None:
            return _SummaryKey(written or "(empty)", "unknown")
        if row.label is None:
            return _SummaryKey(written or "(empty)", "unused, as the slide has no label")
        if not isinstance(self.taken_for, str):
            return _SummaryKey(written, self.taken_for(self.meanings[value]))
        if written in self.column.settled:
            return _SummaryKey(written, f"{value}, {self.taken_for}")
        return _SummaryKey("", self.taken_for)

    def _written_range(self, rows: list[LabelRow]) -> str:
        name = self.column.name

        def meaning(row: LabelRow) -> Any:
            return self.meanings[str(row.cells[name])]

        lowest = min(rows, key=meaning).written[name]
        highest = max(rows, key=meaning).written[name]
        return lowest if lowest == highest else f"{lowest} to {highest}"


def _number_counts(column: Column) -> Counter[float]:
    """The number of slides that have each number."""
    numbers = vocabulary.numbers(column.values)
    return Counter(numbers[value] for value in column.values.elements() if value in numbers)


# Refusing what is unclear, and showing what was read


def require_read(source: str, readings: Iterable[Reading]) -> None:
    """Refuse every unclear value, in one message with the options that would settle them."""
    refused = [reading for reading in readings if reading.unread]
    if not refused:
        return
    lines = [f"{source} has values that cannot be read without a guess."]
    recodings = []
    missing_codes: list[str] = []
    for reading in refused:
        lines += _problem_lines(reading)
        recodings += _suggested_recodings(reading)
        for question in reading.questions:
            if question.problem == _MISSING_CODE_PROBLEM:
                missing_codes += question.likely
    recodings = list(dict.fromkeys(recodings))
    lines += [
        "These options settle them, and one that ends in = takes its value for unknown. For "
        "another meaning, or to keep a value as it is, write that after the last =.",
        "  " + " ".join(f"--recode {shlex.quote(pair)}" for pair in recodings),
        "Or in the YAML file:",
        f"  recode: {json.dumps(recodings, ensure_ascii=False)}",
    ]
    if missing_codes:
        lines.append(f"--missing={missing_codes[0]} takes that code for unknown in every column.")
    raise InputError("\n  ".join(lines))


def _problem_lines(reading: Reading) -> list[str]:
    """A line for the values that have no meaning, and a line for each question."""
    column = reading.column
    first_row_of: dict[str, int] = {}
    for row in sorted(column.rows, key=lambda row: row.number):
        if row.slide in column.cells:
            first_row_of.setdefault(column.cells[row.slide], row.number)

    def line(problem: str, values: Iterable[str]) -> str:
        shown = [
            f"'{value}' ({count(column.values[value], 'slide')}, from row {first_row_of[value]})"
            for value in values
        ]
        return f"'{column.name}' {problem} {listing(shown, MOST_REFUSED)}."

    lines = []
    questioned = reading.questioned
    meaningless = [value for value in reading.unread if value not in questioned]
    if meaningless:
        text = line(f"should hold {reading.expected}, but has", meaningless)
        in_words = reading.taken_for
        if reading.meanings and not isinstance(in_words, str):
            read = [f"'{v}' as {in_words(reading.meanings[v])}" for v in sorted(reading.meanings)]
            text += f" It reads {listing(read)}."
        lines.append(text)
    for question in reading.questions:
        lines.append(line(question.problem, question.likely))
    return lines


def _suggested_recodings(reading: Reading) -> list[str]:
    """A COLUMN:OLD=NEW for each cell that is refused."""
    name = reading.column.name
    likely = reading.questioned
    recodings = []
    for value in reading.unread[:MOST_REFUSED]:
        for row in reading.column.rows:
            if row.cells[name] == value:
                recodings.append(f"{name}:{row.written[name]}={likely.get(value, '')}")
    return recodings


def refuse_lost_numbers(readings: Iterable[Reading]) -> None:
    """Refuse a --missing that is a code in one column, and seems to be a value in another."""
    columns = {reading.column.name: reading.column for reading in readings}
    dropped = {name: _dropped_numbers(column) for name, column in columns.items()}
    for name, column in columns.items():
        kept = _number_counts(column)
        codes = vocabulary.codes(kept + dropped[name])
        for number in dropped[name].keys() - codes:
            is_in_range = bool(kept) and min(kept) < number < max(kept)
            is_dropped_elsewhere = any(number in dropped[c] for c in columns if c != name)
            if is_in_range and is_dropped_elsewhere:
                text = f"{number:.12g}"
                to_keep = shlex.quote(f"{name}:{text}={text}")
                to_drop = shlex.quote(f"{name}:{text}=")
                raise InputError(
                    f"--missing also drops {text} from '{name}', where it lies among the other "
                    f"values. To keep it there, add --recode {to_keep}. If it is a code there too, "
                    f"add --recode {to_drop}."
                )


def _dropped_numbers(column: Column) -> Counter[float]:
    """The numbers that --missing, rather than --recode, has made unknown."""
    dropped: Counter[float] = Counter()
    for row in column.rows:
        written = row.written[column.name]
        if row.cells[column.name] is None and written not in column.settled:
            number = vocabulary.number(written)
            if number is not None:
                dropped[number] += 1
    return dropped


def columns_text(columns: Iterable[ColumnRead]) -> str:
    """A text table of what each value was taken for."""
    header = ["Column", "Value", "Slides", "Patients", "Taken for"]
    rows = [header]
    has_fewer_patients = False
    for read in columns:
        for index, line in enumerate(read.values):
            name = read.column if index == 0 else ""
            rows.append(
                [name, line.value, f"{line.slides:,}", f"{line.patients:,}", line.taken_for]
            )
            if line.patients != line.slides:
                has_fewer_patients = True
    # Unknown patients are never fewer than slides, so they are never shown.
    if not has_fewer_patients:
        place = header.index("Patients")
        rows = [row[:place] + row[place + 1 :] for row in rows]
    return "\n  ".join(["The table is read like this:", *aligned(rows)])


# Spelling variants and typos


def usual_spellings(values: Iterable[str], same: Callable[[str], str]) -> dict[str, str]:
    """Map each value to the commonest of the values that have the `same` key."""
    sizes = Counter(values)
    rarest_first = sorted(sizes, key=lambda value: (sizes[value], value))
    commonest = {same(value): value for value in rarest_first}
    return {value: commonest[same(value)] for value in sizes}


def spelt_alike(value: str, others: Iterable[str]) -> str | None:
    """The first of the others of which this value is a variant or a typo."""
    return next((other for other in others if _are_alike(value, other)), None)


def _misspelt(sizes: Mapping[str, int]) -> dict[str, str]:
    """Map each value that seems to be a misspelling to the commoner value that is meant."""
    correct: list[str] = []
    meant = {}
    for value in sorted(sizes, key=lambda value: (-sizes[value], value)):
        commoner = spelt_alike(value, correct)
        if commoner:
            meant[value] = commoner
        else:
            correct.append(value)
    return meant


def _are_alike(first: str, second: str) -> bool:
    first_tokens = _tokens(first)
    second_tokens = _tokens(second)
    if _standardised(first_tokens) == _standardised(second_tokens) or _are_one_grade(first, second):
        return True
    if len(first_tokens) != len(second_tokens):
        return False
    differing = [(a, b) for a, b in zip(first_tokens, second_tokens, strict=True) if a != b]
    return len(differing) == 1 and _is_typo(*differing[0])


def _tokens(value: str) -> list[str]:
    """Words, numbers and signs, without accents or the punctuation between them."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", value)).casefold()
    text = re.sub(r"(?<=\w)-(?=\w)", " ", text)
    return re.findall(r"[^\W\d_]+|\d+(?:[.,]\d+)?|[^\s_.,;:'\"()/]", text)


def _standardised(tokens: list[str]) -> str:
    """One text for British and American spelling, singular and plural, and usual short forms."""
    words = []
    for token in tokens:
        word = _SHORT_FORMS.get(token, token)
        if len(word) >= SHORTEST_WORD_WITH_TYPO:
            word = re.sub("|".join(_AMERICAN), lambda match: _AMERICAN[match[0]], word)
            word = word.removesuffix("s")
        # A space ends each number, so that 1-2 is not 12.
        words.append(word + " " if word[0].isdigit() else word)
    return "".join(words)


def _are_one_grade(first: str, second: str) -> bool:
    """Whether both name the same grade, as G2, Grade 2 and II do."""
    if not re.search(r"\d", first + second):
        return False
    ranks = vocabulary.ranks([first, second])
    return len(ranks) == 2 and ranks[first] == ranks[second]


def _is_typo(first: str, second: str) -> bool:
    """Whether two words are one slip apart. Abbreviations, such as LUAD and LUSC, never are."""
    short, long = sorted((first, second), key=len)
    is_word = len(long) >= SHORTEST_WORD_WITH_TYPO and (short + long).isalpha()
    has_vowels = any(len(re.findall("[aeiouy]", word)) >= 2 for word in (short, long))
    if not is_word or not has_vowels:
        return False
    # A first letter can change the meaning, as in typical and atypical.
    if short[0] != long[0]:
        return False
    for one, other in _NEAR_PAIRS:
        if short.replace(one, other) == long.replace(one, other):
            return False
    first_difference = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    short_end = short[first_difference:]
    long_end = long[first_difference:]
    differs_in_last_letter = len(long_end) == 1 and long_end != short[-1]
    if differs_in_last_letter:
        return not _COUNTING_LETTERS.issuperset(short_end + long_end)
    if long.endswith("ii"):
        return False
    is_inserted = short_end == long_end[1:]
    is_replaced = short_end[1:] == long_end[1:]
    is_swapped = short_end[:2] == long_end[:2][::-1] and short_end[2:] == long_end[2:]
    return is_inserted or is_replaced or is_swapped
