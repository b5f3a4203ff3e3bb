"""Each slide's time and event, from the columns in which registries keep them."""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import NamedTuple

from patchlight.cohort import vocabulary
from patchlight.cohort.columns import Column, Reading
from patchlight.cohort.labels import Labels
from patchlight.cohort.table_layout import is_time_of_death
from patchlight.cohort.tables import date_readings
from patchlight.errors import InputError
from patchlight.stats.survival import IN_A_YEAR
from patchlight.text import count, listing

# The years 1960 to 2060, as Excel counts them.
_EXCEL_DAYS = (21_900, 58_800)


class TimeToEvent(NamedTuple):
    """A survival label: the time of the event or, if there was none, of censoring."""

    time: float
    had_event: bool


class _MissingTimes(NamedTuple):
    """Of the slides with an event, or of the censored ones: how many have no time."""

    had_event: bool
    slides: int
    slides_without_time: list[str]
    patients: int
    patients_without_time: int

    @property
    def share(self) -> float:
        return self.patients_without_time / max(self.patients, 1)


Times = dict[str, TimeToEvent]


def read_times(labels: Labels, slides: Collection[str]) -> tuple[Times, list[Reading]]:
    """Each slide's time and whether it ended in an event, and how the columns were read."""
    columns = labels.columns
    if columns.status is None:
        raise InputError(
            "--task survival needs --event COLUMN, or --censored COLUMN, beside the time in "
            "--target."
        )
    status = _read_status(labels.column(columns.status, slides), columns.is_status_censoring)
    time_readings = _read_time_columns(labels, slides)
    labels.read(slides, *time_readings, status)
    times = _times(status.of_slide, time_readings, has_start=bool(columns.start))
    early = [labels.rows[slide].number for slide, label in times.items() if label.time < 0]
    if early:
        raise InputError(
            f"{labels.source}: rows {listing(sorted(early), 30)} end before their "
            f"'{columns.start}'. Correct or empty those dates."
        )
    if len(times) > 1 and len({label.time for label in times.values()}) == 1:
        raise InputError(
            f"Every slide has the same time in '{labels.target}', so none outlives another. Check "
            "--target."
        )
    if not columns.follow_up:
        _refuse_other_time(labels, status)
    _refuse_unevenly_missing_times(status, times)
    if all(_status_of_slides(status).values()):
        _refuse_empty_statuses(status.column, labels)
    return times, labels.read(slides, *time_readings, status)


def time_unit(labels: Labels, slides: Collection[str], given: str | None) -> str | None:
    """The unit of time on which --time-unit, the cells and the columns' names agree, if any."""
    columns = labels.columns
    source_of_unit = {given: "--time-unit"} if given else {}
    if columns.start:
        source_of_unit["days"] = "counting from --start"
    else:
        for name in (labels.target, columns.follow_up):
            if not name:
                continue
            words = re.findall(r"[a-z]+", name.casefold())
            in_name = [unit for unit in IN_A_YEAR if unit in words]
            if len(in_name) == 1:
                source_of_unit[in_name[0]] = f"the name '{name}'"
            in_cells = vocabulary.unit(labels.column(name, slides).values)
            if in_cells in IN_A_YEAR:
                source_of_unit[in_cells] = f"the cells of '{name}'"
    if len(source_of_unit) > 1:
        conflict = " and in ".join(f"{unit} by {how}" for unit, how in source_of_unit.items())
        raise InputError(
            f"The times are in {conflict}. Give them all in one unit, and call them by it."
        )
    return next(iter(source_of_unit), None)


def _status_words(had_event: bool) -> str:
    return "an event" if had_event else "censored"


def _read_status(column: Column, is_censoring: bool) -> Reading[bool]:
    """Whether each value means an event. With `is_censoring`, a yes means that there was none."""
    # Rows with no time count too, as their statuses show whether times are missing at random.
    values = {cell for row in column.rows if (cell := row.cells[column.name])}
    flags = vocabulary.flags(values)
    meanings = {value: is_yes != is_censoring for value, is_yes in flags.items()}
    if flags and vocabulary.asks_for_event(column.name) == is_censoring:
        option = "--censored" if is_censoring else "--event"
        other_option = "--event" if is_censoring else "--censored"
        recodings = [
            shlex.quote(f"{column.name}:{value}={'event' if had_event else 'censored'}")
            for value, had_event in sorted(meanings.items())
        ]
        raise InputError(
            f"{option} takes 1 or yes for {_status_words(not is_censoring)}, but the name "
            f"'{column.name}' suggests the opposite. If it is the opposite, give {other_option} "
            f"{shlex.quote(column.name)} in its place. If not, add --recode "
            f"{' --recode '.join(recodings)}."
        )
    meanings |= vocabulary.events(values)
    return Reading(column, meanings, "'event' or 'censored', or the like", _status_words)


def _read_time_columns(labels: Labels, slides: Collection[str]) -> list[Reading]:
    """The columns of --target, --follow-up and --start, in that order, as far as they are given."""
    columns = labels.columns
    uses = {str(labels.target): "the time of the event, or of censoring"}
    if columns.follow_up:
        uses[str(labels.target)] = "the time of the event"
        uses[columns.follow_up] = "the end of follow-up"
    if columns.start:
        uses[columns.start] = "the start"
    by_use = {use: labels.column(name, slides) for name, use in uses.items()}
    if columns.start:
        return _read_dates(by_use)
    return [_read_time(column, use) for use, column in by_use.items()]


def _read_time(column: Column, use: str) -> Reading:
    reading = column.numbers(use, is_time=True)
    _refuse_serial_dates(column)
    (interpretations,) = date_readings([column.values])
    dates = interpretations[0]
    if 2 * len(dates) > len(column.values):
        raise InputError(
            f"'{column.name}' holds dates. Name the date from which they count with --start COLUMN."
        )
    return reading


def _read_dates(columns: Mapping[str, Column]) -> list[Reading]:
    """Each date as its number of days."""
    readings: list[Reading] = []
    for column in columns.values():
        _refuse_serial_dates(column)
    interpretations = date_readings([column.values for column in columns.values()])
    for (use, column), (dates, *others) in zip(columns.items(), interpretations, strict=True):
        ambiguous = []
        for other in others:
            ambiguous += [value for value, day in dates.items() if other.get(value, day) != day]
        if ambiguous:
            raise InputError(
                f"In '{column.name}', no date shows which number is the day and which the month: "
                f"'{ambiguous[0]}' can be read in two ways. Save the dates as 2020-12-31, or in a "
                "workbook's date cells."
            )
        days = {value: day.toordinal() for value, day in dates.items()}
        readings.append(Reading(column, days, "dates in one form, such as 2020-12-31", use))
    return readings


def _refuse_serial_dates(column: Column) -> None:
    numbers = vocabulary.numbers(column.values).values()
    first, last = _EXCEL_DAYS
    if numbers and all(first < number < last for number in numbers):
        raise InputError(
            f"'{column.name}' holds numbers such as {min(numbers):g}, as which Excel counts dates. "
            "Format them as dates there and save again, and name the first date with --start."
        )


def _times(events: Mapping[str, bool], readings: list[Reading], has_start: bool) -> Times:
    """Each slide's label, if it has a time.

    An event needs a time in the first column. A censored patient was last seen at the latest time.
    """
    ends = [reading.of_slide for reading in readings]
    starts = ends.pop() if has_start else {}
    times = {}
    for slide, had_event in events.items():
        candidates = ends[:1] if had_event else ends
        known = [end[slide] for end in candidates if slide in end]
        if known:
            times[slide] = TimeToEvent(max(known) - starts.get(slide, 0), had_event)
    return times


def _refuse_other_time(labels: Labels, status: Reading[bool]) -> None:
    """Refuse --target alone, if a registry keeps some slides' times in a second column."""
    target = str(labels.target)
    other = labels.columns.other_time
    if other is None:
        return
    death, contact = (target, other) if is_time_of_death(target) else (other, target)
    other_is_for_events = other == death
    had_event = _status_of_slides(status)
    rows = [row for row in status.column.rows if had_event.get(row.slide) == other_is_for_events]
    lost = [row for row in rows if row.cells[other] not in (None, row.cells[target])]
    if lost:
        kind = "an event" if other_is_for_events else "no event"
        raise InputError(
            f"For {count(len(lost), 'slide')} with {kind}, the time is in '{other}', and not in "
            f"'{target}'. Give --target {shlex.quote(death)} --follow-up {shlex.quote(contact)}."
        )


def _refuse_unevenly_missing_times(status: Reading[bool], times: Times) -> None:
    """Refuse times that are missing mostly for one status, since they would bias every figure."""
    from scipy.stats import fisher_exact

    censored = _missing_times(status, times, had_event=False)
    events = _missing_times(status, times, had_event=True)
    worse, better = (events, censored) if events.share > censored.share else (censored, events)
    excess = worse.share - better.share
    if worse.patients_without_time < 3 or (excess < 0.05 and worse.share < 1):
        return
    is_one_sided = worse.share == 1 or (excess > 0.2 and not better.patients_without_time)
    lost = [side.patients_without_time for side in (censored, events)]
    kept = [side.patients - side.patients_without_time for side in (censored, events)]
    if is_one_sided or fisher_exact([lost, kept]).pvalue < 0.01:
        raise InputError(
            f"Of {count(worse.slides, 'slide')} read as {_status_words(worse.had_event)}, "
            f"{len(worse.slides_without_time):,} have no time, against "
            f"{len(better.slides_without_time):,} of the {better.slides:,} others. Leaving them "
            "out would bias the result. If the table has two columns of times, give that of the "
            "event as --target, and the other as --follow-up. If not, fill in the times of "
            f"{listing(worse.slides_without_time, 3)}. To accept the bias, give those rows a yes "
            "in a column called 'exclude'."
        )


def _missing_times(status: Reading[bool], times: Times, had_event: bool) -> _MissingTimes:
    slides = [slide for slide, value in _status_of_slides(status).items() if value == had_event]
    without_time = [slide for slide in slides if slide not in times]
    # A patient's slides share one time, so they are one observation.
    patient_of = {row.slide: row.patient for row in status.column.rows}
    return _MissingTimes(
        had_event=had_event,
        slides=len(slides),
        slides_without_time=without_time,
        patients=len({patient_of[slide] for slide in slides}),
        patients_without_time=len({patient_of[slide] for slide in without_time}),
    )


def _refuse_empty_statuses(column: Column, labels: Labels) -> None:
    """Refuse a column of only events whose empty cells may stand for censored patients."""
    timed = [row for row in column.rows if row.cells[str(labels.target)]]
    empty = [row for row in timed if not row.written[column.name]]
    if empty and "" not in column.settled:
        pair = f"{column.name}:="
        raise InputError(
            f"'{column.name}' has only events, and is empty for {count(len(empty), 'slide')} with "
            f"a time. If empty means no event, give --recode {shlex.quote(pair + 'censored')}. If "
            f"it means unknown, give --recode {shlex.quote(pair)}."
        )


def _status_of_slides(status: Reading[bool]) -> dict[str, bool]:
    """Whether each slide had an event, also where its time is missing."""
    cells = {row.slide: row.cells[status.column.name] or "" for row in status.column.rows}
    return {
        slide: status.meanings[cell] for slide, cell in cells.items() if cell in status.meanings
    }
