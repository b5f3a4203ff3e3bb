"""Dates in a label table. All of a column's are in one form, and none has two readings."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date, datetime
from itertools import product

_IN_DIGITS = product("/.-", ("%d %m", "%m %d"), ("%Y", "%y"))
_WITH_NAMES = product(("-", " ", "", "/"), ("%d %b", "%d %B"), ("%Y", "%y"))
_FORMS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%y-%m-%d"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *(f"{order} {year}".replace(" ", mark) for mark, order, year in (*_IN_DIGITS, *_WITH_NAMES)),
)
_TIME_OF_DAY = re.compile(r"[T :]\d\d?:\d\d.*")
# Databases write these years where they have no date.
_EARLIEST, _LATEST = date(1901, 1, 1), date(2100, 1, 1)


def date_readings(columns: Sequence[Collection[str]]) -> list[list[dict[str, date]]]:
    """For each column, the different ways to read the most of its values. One is a clear reading.

    A column that shows which number is the day settles that for the others in the same form.
    """
    best = []
    for values in columns:
        read = {form: _dates(values, form) for form in _FORMS}
        most = max(map(len, read.values()))
        best.append({form: dates for form, dates in read.items() if len(dates) == most})
    shared = set.intersection(*map(set, best))
    readings = ([read[form] for form in read if form in shared or not shared] for read in best)
    return [[one for i, one in enumerate(each) if one not in each[:i]] for each in readings]


def _dates(values: Collection[str], form: str) -> dict[str, date]:
    dates = {}
    for value in values:
        text = _TIME_OF_DAY.sub("", value)
        with suppress(ValueError):
            day = datetime.strptime(text, form).date()
            if _EARLIEST <= day < _LATEST and (not text.isdigit() or len(text) == 8):
                dates[value] = day
    return dates
