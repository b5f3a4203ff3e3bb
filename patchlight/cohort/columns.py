"""A label table's rows and columns: turning cells into values, and saying how each was read."""

import json
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from patchlight.cohort import vocabulary
from patchlight.cohort.vocabulary import name_words
from patchlight.errors import InputError
from patchlight.store.metrics import ColumnRead, ValueRead
from patchlight.text import aligned, count, listing, word_set

SHORTEST_WORD_WITH_TYPO = 5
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
# A last letter that counts kinds or grades, as in luminala or stageii.
_COUNTING_LETTERS = frozenset("abcdhilvxyz")


def usual_spellings(values: Iterable[str], same: Callable[[str], str]) -> dict[str, str]:
    """For each value, the commonest of those that are the `same`."""
    sizes = Counter(values)
    usual = {same(value): value for value in sorted(sizes, key=lambda value: (sizes[value], value))}
    return {value: usual[same(value)] for value in sizes}


def misspelt(sizes: Mapping[str, int]) -> dict[str, str]:
    """The values that seem to be a commoner one in another spelling, each with that one."""
    kept: list[str] = []
    meant = {}
    for value in sorted(sizes, key=lambda value: (-sizes[value], value)):
        if commoner := spelt_alike(value, kept):
            meant[value] = commoner
        else:
            kept.append(value)
    return meant


def spelt_alike(value: str, others: Iterable[str]) -> str | None:
    """The first of the others that this value is a variant or a typo of."""
    return next((other for other in others if _are_alike(value, other)), None)


def _are_alike(first: str, second: str) -> bool:
    one, other = _parts(first), _parts(second)
    if _standard(one) == _standard(other) or _are_one_grade(first, second):
        return True
    if len(one) != len(other):
        return False
    differing = [pair for pair in zip(one, other, strict=True) if pair[0] != pair[1]]
    return len(differing) == 1 and _is_typo(*differing[0])


def _parts(value: str) -> list[str]:
    """Words, numbers and signs, without accents or the punctuation between them."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", value)).casefold()
    text = re.sub(r"(?<=\w)-(?=\w)", " ", text)
    return re.findall(r"[^\W\d_]+|\d+(?:[.,]\d+)?|[^\s_.,;:'\"()/]", text)


def _standard(parts: list[str]) -> str:
    """One text for British and American spelling, singular and plural, and usual short forms."""
    words = []
    for part in parts:
        word = _SHORT_FORMS.get(part, part)
        if len(word) >= SHORTEST_WORD_WITH_TYPO:
            word = re.sub("|".join(_AMERICAN), lambda match: _AMERICAN[match[0]], word)
            word = word.removesuffix("s")
        # A number keeps its end, so that 1-2 is not 12.
        words.append(word + " " if word[0].isdigit() else word)
    return "".join(words)


def _are_one_grade(first: str, second: str) -> bool:
    """As G2, Grade 2 and II are."""
    if not re.search(r"\d", first + second):
        return False
    ranks = vocabulary.ranks([first, second])
    return len(ranks) == 2 and ranks[first] == ranks[second]


def _is_typo(first: str, second: str) -> bool:
    """Whether two words are one slip apart. Abbreviations, such as LUAD and LUSC, never are."""
    short, long = sorted((first, second), key=len)
    is_word = len(long) >= SHORTEST_WORD_WITH_TYPO and (short + long).isalpha()
    if not is_word or max(len(re.findall("[aeiouy]", word)) for word in (short, long)) < 2:
        return False
    # A first letter may deny or tell apart, as in typical and atypical.
    if short[0] != long[0]:
        return False
    for one, other in _NEAR_PAIRS:
        if short.replace(one, other) == long.replace(one, other):
            return False
    start = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    end, long_end = short[start:], long[start:]
    if len(long_end) == 1 and long_end != short[-1]:
        return not _COUNTING_LETTERS.issuperset(end + long_end)
    if long.endswith("ii"):
        return False
    is_swapped = end[:2] == long_end[:2][::-1] and end[2:] == long_end[2:]
    return end == long_end[1:] or end[1:] == long_end[1:] or is_swapped


@dataclass(frozen=True)
class LabelRow:
    """One slide's row.

    Attributes:
        label: Its cells in the target's columns as one text, if they hold enough to learn from.
        has_patient: Whether its patient is known. If not, `patient` is the slide's name.
        number: The row's number in the file.
        place: The row's index in the table, once that has a row for each slide.
        unselected_by: What excludes the row, such as --where, if not the table itself.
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
    number: int = field(default=0, compare=False)
    place: int = field(default=0, compare=False)
    unselected_by: str = ""
    cells: dict[str, str | None] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict, compare=False)


Meaning = TypeVar("Meaning")
MOST_GROUP_NUMBERS = 8
MOST_REFUSED = 60
_CODES = "has what looks like a code for a missing value:"
# In a column named for one of these, 0.5 beside 40 is no percentage.
_UNITS = word_set("age day days week weeks month months year years mm cm size diameter thickness")


@dataclass(frozen=True)
class Question:
    """Values that have two readings, so that the user must settle them with --recode.

    Attributes:
        problem: What the column has, in words.
        likely: For each value, what it more likely means. Empty is unknown.
    """

    problem: str
    likely: Mapping[str, str]


@dataclass(frozen=True)
class Column:
    """One column in some slides' rows. The user has recoded the cells that are `settled`."""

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
        return Counter(self.cells.values())

    @cached_property
    def unsettled(self) -> set[str]:
        """The values of the cells that the user has not recoded."""
        rows = (row for row in self.rows if row.written[self.name] not in self.settled)
        return {self.cells[row.slide] for row in rows if row.slide in self.cells}

    @property
    def has_padded_codes(self) -> bool:
        """Whether its numbers are written as only codes are: 007 beside 123."""
        is_padded = any(re.fullmatch(r"0\d\d+", value) for value in self.values)
        return is_padded and all(map(str.isdecimal, self.values))

    @property
    def is_measurement(self) -> bool:
        """Whether it has many numbers, as of age. Hospitals' codes, such as 05 and 3C, are none."""
        numbers = vocabulary.numbers(self.values)
        others = self.values.keys() - numbers
        are_codes = len({*map(len, self.values)}) == 1 and sum(map(str.isalnum, others)) > 2
        return len(set(numbers.values())) > MOST_GROUP_NUMBERS and not are_codes

    def numbers(self, use: str, is_time: bool = False) -> "Reading[float]":
        known = vocabulary.numbers(self.values)
        if is_time:
            known = {value: number for value, number in known.items() if number >= 0}
        kind = "plain numbers from 0 up" if is_time else "plain numbers"
        expected = f"{kind}, all in one unit and with no mark for thousands"
        reading = Reading(self, known, expected, use).with_codes_questioned()
        has_unit = vocabulary.unit(known) or not _UNITS.isdisjoint(name_words(self.name))
        return reading if is_time or has_unit else reading.with_fractions_questioned()

    def groups(self, use: str) -> "Reading[str]":
        return Reading(self, {value: value for value in self.values}, "groups", lambda _: use)


@dataclass(frozen=True)
class Reading(Generic[Meaning]):
    """What a column's values mean. Those that are not in `meanings` are to be refused.

    Attributes:
        expected: What the column should hold, in words.
        taken_for: A meaning in words. If it is one text for all, the column is shown as a range.
        questions: Values that have a meaning, and are refused as they may have another.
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
        return {v: meant for question in self.questions for v, meant in question.likely.items()}

    @property
    def unread(self) -> list[str]:
        values, questioned = self.column.values.most_common(), self.questioned
        return [value for value, _ in values if value not in self.meanings or value in questioned]

    def questioning(self, problem: str, likely: Mapping[str, str]) -> "Reading[Meaning]":
        """The reading with one more question, unless the user has settled its values."""
        open_values = self.column.unsettled - self.questioned.keys()
        likely = {value: meant for value, meant in likely.items() if value in open_values}
        if not likely:
            return self
        return replace(self, questions=(*self.questions, Question(problem, likely)))

    def accepting(self, values: Collection[str]) -> "Reading[Meaning]":
        """The reading with no question about these values."""
        questions = (
            Question(q.problem, {v: meant for v, meant in q.likely.items() if v not in values})
            for q in self.questions
        )
        return replace(self, questions=tuple(q for q in questions if q.likely))

    def with_codes_questioned(self) -> "Reading[Meaning]":
        """Numbers such as -999 are in question if they stand apart from the others."""
        numbers = vocabulary.numbers(self.column.values)
        cells = (numbers[value] for value in self.column.values.elements() if value in numbers)
        codes = vocabulary.codes(Counter(cells))
        likely = {value: "" for value in numbers if numbers[value] in codes}
        return self.questioning(_CODES, likely)

    def with_fractions_questioned(self) -> "Reading[Meaning]":
        """Of fractions and whole percentages in one column, the fewer are in question."""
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
        """A group is in question if it seems to be a commoner one in another spelling."""
        meant = misspelt(self.column.values)
        usual = listing(map(repr, dict.fromkeys(meant.values())))
        return self.questioning(f"has {usual}, and what looks like another spelling:", meant)

    def summary(self) -> ColumnRead:
        """Each value as it is written, or their range, with its count and its meaning."""
        name, taken_for, rows_of = self.column.name, self.taken_for, defaultdict(list)
        meanings: Mapping[str, Any] = self.meanings
        for row in self.column.rows:
            text, value = row.written[name], row.cells[name]
            if value is None or row.label is None:
                rows_of[
                    text or "(empty)",
                    "unknown" if value is None else "unused, as the slide has no label",
                ].append(row)
            elif not isinstance(taken_for, str):
                rows_of[text, taken_for(meanings[value])].append(row)
            elif text in self.column.settled:
                rows_of[text, f"{value}, {taken_for}"].append(row)
            else:
                rows_of["", taken_for].append(row)

        def line(text: str, meaning: str, rows: list[LabelRow]) -> ValueRead:
            if not text:
                ends = (
                    end(rows, key=lambda row: meanings[str(row.cells[name])]) for end in (min, max)
                )
                text = " to ".join(dict.fromkeys(row.written[name] for row in ends))
            return ValueRead(
                value=text,
                slides=len(rows),
                patients=len({r.patient for r in rows}),
                taken_for=meaning,
            )

        order = sorted(
            rows_of,
            key=lambda key: (
                key[1].startswith("un"),
                key[1],
                vocabulary.number(key[0]) or 0,
                key[0],
            ),
        )
        values = [line(*key, rows_of[key]) for key in order]
        return ColumnRead(column=name, values=values)


def require_read(source: str, readings: Iterable[Reading]) -> None:
    """Refuse every value that has no meaning, in one message with the options that settle them."""
    refused = [reading for reading in readings if reading.unread]
    if not refused:
        return
    recodings = list(dict.fromkeys(pair for reading in refused for pair in _recodings(reading)))
    lines = [
        f"{source} has values that cannot be read without a guess.",
        *(line for reading in refused for line in _problems(reading)),
        "These options settle them, and one that ends in = takes its value for unknown. For "
        "another meaning, or to keep a value as it is, write that after the last =.",
        "  " + " ".join(f"--recode {shlex.quote(pair)}" for pair in recodings),
        "Or in the YAML file:",
        f"  recode: {json.dumps(recodings, ensure_ascii=False)}",
    ]
    codes = [v for r in refused for q in r.questions if q.problem == _CODES for v in q.likely]
    if codes:
        lines.append(f"--missing={codes[0]} takes that code for unknown in every column.")
    raise InputError("\n  ".join(lines))


def _problems(reading: Reading) -> list[str]:
    column = reading.column
    rows = sorted((r for r in column.rows if r.slide in column.cells), key=lambda r: -r.number)
    first_row = {column.cells[row.slide]: row.number for row in rows}

    def line(problem: str, values: Iterable[str]) -> str:
        shown = (
            f"'{v}' ({count(column.values[v], 'slide')}, from row {first_row[v]})" for v in values
        )
        return f"'{column.name}' {problem} {listing(shown, MOST_REFUSED)}."

    lines, questioned = [], reading.questioned
    if strange := [value for value in reading.unread if value not in questioned]:
        lines.append(line(f"should hold {reading.expected}, but has", strange))
        if reading.meanings and not isinstance(taken_for := reading.taken_for, str):
            read = (f"'{v}' as {taken_for(reading.meanings[v])}" for v in sorted(reading.meanings))
            lines[-1] += f" It reads {listing(read)}."
    return lines + [line(question.problem, question.likely) for question in reading.questions]


def _recodings(reading: Reading) -> list[str]:
    name, likely = reading.column.name, reading.questioned
    return [
        f"{name}:{row.written[name]}={likely.get(value, '')}"
        for value in reading.unread[:MOST_REFUSED]
        for row in reading.column.rows
        if row.cells[name] == value
    ]


def refuse_lost_numbers(readings: Iterable[Reading]) -> None:
    """Refuse a --missing that is a code in one column, and seems to be a value in another."""
    columns = {reading.column.name: reading.column for reading in readings}
    dropped = {name: _dropped_numbers(column) for name, column in columns.items()}
    for name, column in columns.items():
        known = vocabulary.numbers(column.values)
        sizes = Counter(known[value] for value in column.values.elements() if value in known)
        codes = vocabulary.codes(sizes + dropped[name])
        for number in dropped[name].keys() - codes:
            is_inside = min(sizes, default=number) < number < max(sizes, default=number)
            if is_inside and any(number in dropped[other] for other in columns if other != name):
                pair = f"{name}:{number:.12g}="
                raise InputError(
                    f"--missing also drops {number:.12g} from '{name}', where it lies among the "
                    f"other values. To keep it there, add --recode "
                    f"{shlex.quote(f'{pair}{number:.12g}')}. If it is a code there too, add "
                    f"--recode {shlex.quote(pair)}."
                )


def _dropped_numbers(column: Column) -> Counter[float]:
    """The numbers that --missing, and no --recode, has made unknown."""
    cells = (row.written[column.name] for row in column.rows if row.cells[column.name] is None)
    numbers = (vocabulary.number(cell) for cell in cells if cell not in column.settled)
    return Counter(number for number in numbers if number is not None)


def columns_text(columns: Iterable[ColumnRead]) -> str:
    """The table of what each value was taken for, in lines of even columns."""
    rows = [["Column", "Value", "Slides", "Patients", "Taken for"]]
    for read in columns:
        names = [read.column, *[""] * len(read.values)]
        rows += [
            [name, v.value, f"{v.slides:,}", f"{v.patients:,}", v.taken_for]
            for name, v in zip(names, read.values, strict=False)
        ]
    # Patients are counted only where they are fewer than slides, as they never are if unknown.
    if all(row[2] == row[3] for row in rows[1:]):
        rows = [[*row[:3], row[4]] for row in rows]
    return "\n  ".join(["The table is read like this:", *aligned(rows)])
