"""Turning a column of the label table into values, and saying what each was taken for."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from patchlight.cohort import vocabulary
from patchlight.cohort.rows import LabelRow
from patchlight.errors import InputError
from patchlight.store.metrics import ColumnRead, ValueRead
from patchlight.text import aligned, count, listing

Meaning = TypeVar("Meaning")
MOST_GROUP_NUMBERS = 8
MOST_REFUSED = 60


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

    @property
    def is_measurement(self) -> bool:
        """Whether it has many numbers, as of age. Hospitals' codes, such as 05 and 3C, are none."""
        numbers = vocabulary.numbers(self.values)
        others = self.values.keys() - numbers
        are_codes = len({*map(len, self.values)}) == 1 and sum(map(str.isalnum, others)) > 2
        return len(set(numbers.values())) > MOST_GROUP_NUMBERS and not are_codes

    def numbers(self, use: str, least: float = -float("inf")) -> "Reading[float]":
        known = {v: n for v, n in vocabulary.numbers(self.values).items() if n >= least}
        expected = (
            f"plain numbers{f' from {least:g} up' * (least == 0)}, all in one unit and with no "
            "mark for thousands"
        )
        caution = (
            f"'{self.name}' has fractions under 1 among whole numbers up to 100. A spreadsheet "
            "keeps a cell that shows 5% as 0.05; if that is so here, give all cells one form."
        )
        cautions = (caution,) * vocabulary.may_hold_fractions(known.values())
        return Reading(self, known, expected, use, cautions=cautions).with_codes_questioned()

    def groups(self, use: str) -> "Reading[str]":
        return Reading(self, {value: value for value in self.values}, "groups", lambda _: use)


@dataclass(frozen=True)
class Reading(Generic[Meaning]):
    """What a column's values mean. Those that are not in `meanings` are to be refused.

    Attributes:
        expected: What the column should hold, in words.
        taken_for: A meaning in words. If it is one text for all, the column is shown as a range.
        codes: The values that are refused as codes for a missing value.
    """

    column: Column
    meanings: Mapping[str, Meaning]
    expected: str
    taken_for: Callable[[Meaning], str] | str
    codes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()

    @property
    def of_slide(self) -> dict[str, Meaning]:
        return {slide: self.meanings[cell] for slide, cell in self.column.cells.items()}

    @property
    def unread(self) -> list[str]:
        values = self.column.values.most_common()
        return [value for value, _ in values if value not in self.meanings or value in self.codes]

    def with_cautions(self, cautions: Iterable[str]) -> "Reading[Meaning]":
        return replace(self, cautions=(*self.cautions, *cautions))

    def with_codes_questioned(self) -> "Reading[Meaning]":
        """Numbers such as -999 are refused if they stand far apart, and else get a caution."""
        column = self.column
        written = {r.written[column.name]: r.cells[column.name] for r in column.rows}
        unsettled = {value for text, value in written.items() if text not in column.settled}
        numbers = vocabulary.numbers(column.values)
        sure, possible = vocabulary.codes(
            Counter(numbers[v] for v in column.values.elements() if v in numbers)
        )
        doubted = [v for v in numbers if v in unsettled and numbers[v] in possible]
        cautions = [
            f"In '{column.name}', {value} ({count(column.values[value], 'slide')}) may be a code "
            f"for a missing value. If so, give --missing={value}; if not, "
            f"{_option(column, value, value)}."
            for value in doubted
        ]
        dropped = (
            vocabulary.number(text)
            for text in written
            if written[text] is None and text not in column.settled
        )
        cautions += [
            f"--missing also drops {code:g} from '{column.name}', where it lies among the other "
            "values. For one column alone, give --recode COLUMN:CODE= in its place."
            for code in sorted(filter(None, dropped))
            if min(numbers.values(), default=code) < code < max(numbers.values(), default=code)
        ]
        codes = tuple(v for v in numbers if v in unsettled and numbers[v] in sure)
        return replace(self, codes=codes).with_cautions(cautions)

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
        return ColumnRead(column=name, values=values, cautions=self.cautions)


def require_read(source: str, readings: Iterable[Reading]) -> None:
    """Refuse every value that has no meaning, in one message with the options that settle them."""
    lines, recodings, codes = [], [], list[str]()
    for reading in (reading for reading in readings if reading.unread):
        column, name = reading.column, reading.column.name
        first = {
            r.cells[name]: r
            for r in sorted(column.rows, key=lambda row: -row.number)
            if r.slide in column.cells
        }
        strange = [value for value in reading.unread if value not in reading.codes]
        for values, problem in (
            (strange, f"should hold {reading.expected}, but has"),
            (reading.codes, "has what looks like a code for a missing value:"),
        ):
            shown = (
                f"'{v}' ({count(column.values[v], 'slide')}, from row {first[v].number})"
                for v in values
            )
            lines += [f"'{name}' {problem} {listing(shown, MOST_REFUSED)}."] if values else []
        if strange and not isinstance(taken_for := reading.taken_for, str):
            read = (f"'{v}' as {taken_for(reading.meanings[v])}" for v in sorted(reading.meanings))
            lines[-1] += f" It reads {listing(read)}." if reading.meanings else ""
        recodings += [
            f"{name}:{row.written[name]}="
            for value in reading.unread[:MOST_REFUSED]
            for row in column.rows
            if row.cells[name] == value
        ]
        codes += reading.codes
    if lines:
        recodings = list(dict.fromkeys(recodings))
        lines += [
            "These options take them for unknown. To keep one, write what it means after its "
            "last =.",
            "  " + " ".join(f"--recode {shlex.quote(pair)}" for pair in recodings),
            "Or in the YAML file:",
            f"  recode: {json.dumps(recodings, ensure_ascii=False)}",
        ]
        lines += [
            f"--missing={code} takes that code for unknown in every column." for code in codes[:1]
        ]
        raise InputError(
            "\n  ".join([f"{source} has values that cannot be read without a guess.", *lines])
        )


def columns_text(columns: Iterable[ColumnRead]) -> str:
    """The table of what each value was taken for, in lines of even columns."""
    rows = [("Column", "Value", "Slides", "Patients", "Taken for")]
    for read in columns:
        names = [read.column, *[""] * len(read.values)]
        rows += [
            (name, v.value, f"{v.slides:,}", f"{v.patients:,}", v.taken_for)
            for name, v in zip(names, read.values, strict=False)
        ]
    return "\n  ".join(["The table is read like this:", *aligned(rows)])


def _option(column: Column, old: str, new: str) -> str:
    return f"--recode {shlex.quote(f'{column.name}:{old}={new}')}"
