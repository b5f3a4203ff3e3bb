"""Each slide's time and event, from the columns in which registries keep them."""

import re
import shlex
from collections.abc import Collection, Mapping

from patchlight.cohort import vocabulary
from patchlight.cohort.columns import Column, Reading
from patchlight.cohort.labels import Labels
from patchlight.cohort.table_layout import is_time_of_death
from patchlight.cohort.tables import date_readings
from patchlight.errors import InputError
from patchlight.stats.survival import IN_A_YEAR
from patchlight.text import count, listing

Times = dict[str, tuple[float, bool]]
_STATES = ("censored", "an event")
# The years 1960 to 2060, as Excel counts them.
_SERIALS = (21_900, 58_800)
_ENDS = ("the time of the event, or of censoring", "the time of the event", "the end of follow-up")


def read_times(labels: Labels, slides: Collection[str]) -> tuple[Times, list[Reading]]:
    """Each slide's time and whether it ended in an event, and how the columns were read."""
    columns = labels.columns
    if columns.status is None:
        raise InputError(
            "--task survival needs --event COLUMN, or --censored COLUMN, beside the time in "
            "--target."
        )
    status = _read_status(labels.column(columns.status, slides), columns.is_status_censoring)
    uses = {
        str(labels.target): _ENDS[bool(columns.follow_up)],
        columns.follow_up: _ENDS[2],
        columns.start: "the start",
    }
    named = {use: labels.column(name, slides) for name, use in uses.items() if name}
    clocks = (
        _read_dates(named)
        if columns.start
        else [_read_time(column, use) for use, column in named.items()]
    )
    labels.read(slides, *clocks, status)
    times = _times(status.of_slide, clocks, has_start=bool(columns.start))
    if early := [labels.rows[slide].number for slide, (time, _) in times.items() if time < 0]:
        raise InputError(
            f"{labels.source}: rows {listing(sorted(early), 30)} end before their "
            f"'{columns.start}'. Correct or empty those dates."
        )
    if len({time for time, _ in times.values()}) == 1 < len(times):
        raise InputError(
            f"Every slide has the same time in '{labels.target}', so none outlives another. Check "
            "--target."
        )
    if not columns.follow_up:
        _refuse_other_time(labels, status)
    _refuse_lopsided(status, times)
    if all(_states(status).values()):
        _refuse_empty_states(status.column, labels)
    return times, labels.read(slides, *clocks, status)


def time_unit(labels: Labels, slides: Collection[str], given: str | None) -> str | None:
    """The unit that --time-unit, the times' cells and a word in their columns' names agree on."""
    columns = labels.columns
    stated = {given: "--time-unit"} if given else {}
    for name in () if columns.start else filter(None, (labels.target, columns.follow_up)):
        named = [unit for unit in IN_A_YEAR if unit in re.findall(r"[a-z]+", name.casefold())]
        stated |= {named[0]: f"the name '{name}'"} if len(named) == 1 else {}
        if (unit := vocabulary.unit(labels.column(name, slides).values)) in IN_A_YEAR:
            stated[unit] = f"the cells of '{name}'"
    stated |= {"days": "counting from --start"} if columns.start else {}
    if len(stated) > 1:
        raise InputError(
            "The times are in "
            f"{' and in '.join(f'{unit} by {how}' for unit, how in stated.items())}. Give them "
            "all in one unit, and call them by it."
        )
    return next(iter(stated), None)


def _read_status(column: Column, is_censoring: bool) -> Reading[bool]:
    # Those with no time count too, as their states show whether times are missing at random.
    values = set(filter(None, (row.cells[column.name] for row in column.rows)))
    flags = vocabulary.flags(values)
    if flags and vocabulary.asks_for_event(column.name) == is_censoring:
        option, other = ("--censored", "--event") if is_censoring else ("--event", "--censored")
        meant = {
            value: "event" if is_yes != is_censoring else "censored"
            for value, is_yes in flags.items()
        }
        recodings = (
            shlex.quote(f"{column.name}:{value}={meant[value]}") for value in sorted(meant)
        )
        raise InputError(
            f"{option} takes 1 or yes for {_STATES[not is_censoring]}, but the name "
            f"'{column.name}' suggests the opposite. If it is the opposite, give {other} "
            f"{shlex.quote(column.name)} in its place. If not, add --recode "
            f"{' --recode '.join(recodings)}."
        )
    meanings = {value: is_yes != is_censoring for value, is_yes in flags.items()}
    meanings |= vocabulary.events(values)
    return Reading(column, meanings, "'event' or 'censored', or the like", _STATES.__getitem__)


def _read_time(column: Column, use: str) -> Reading:
    reading = column.numbers(use, is_time=True)
    _refuse_serial_dates(column)
    if 2 * len(date_readings([column.values])[0][0]) > len(column.values):
        raise InputError(
            f"'{column.name}' holds dates. Name the date from which they count with --start COLUMN."
        )
    return reading


def _read_dates(columns: Mapping[str, Column]) -> list[Reading]:
    """Each date as its number of days."""
    readings: list[Reading] = []
    for column in columns.values():
        _refuse_serial_dates(column)
    each = date_readings([column.values for column in columns.values()])
    for (use, column), (dates, *others) in zip(columns.items(), each, strict=True):
        if twofold := [v for other in others for v in dates if other.get(v, dates[v]) != dates[v]]:
            raise InputError(
                f"In '{column.name}', no date shows which number is the day and which the month: "
                f"'{twofold[0]}' can be read in two ways. Save the dates as 2020-12-31, or in a "
                "workbook's date cells."
            )
        days = {value: day.toordinal() for value, day in dates.items()}
        readings.append(Reading(column, days, "dates in one form, such as 2020-12-31", use))
    return readings


def _refuse_serial_dates(column: Column) -> None:
    numbers = vocabulary.numbers(column.values).values()
    if numbers and all(_SERIALS[0] < number < _SERIALS[1] for number in numbers):
        raise InputError(
            f"'{column.name}' holds numbers such as {min(numbers):g}, as which Excel counts dates. "
            "Format them as dates there and save again, and name the first date with --start."
        )


def _times(events: Mapping[str, bool], clocks: list[Reading], has_start: bool) -> Times:
    """An event needs its own time. Someone with none was last seen at the latest time."""
    ends = [clock.of_slide for clock in clocks]
    starts = ends.pop() if has_start else {}
    times = {}
    for slide, had_event in events.items():
        if known := [end[slide] for end in (ends[:1] if had_event else ends) if slide in end]:
            times[slide] = (max(known) - starts.get(slide, 0), had_event)
    return times


def _refuse_other_time(labels: Labels, status: Reading[bool]) -> None:
    """Refuse one of a registry's two times, if the other would give some slide another."""
    target, other, column = str(labels.target), labels.columns.other_time, status.column
    if other is None:
        return
    death, contact = (target, other) if is_time_of_death(target) else (other, target)
    states = _states(status)
    rows = [row for row in column.rows if states.get(row.slide) == (other == death)]
    if lost := [row for row in rows if row.cells[other] not in (None, row.cells[target])]:
        raise InputError(
            f"For {count(len(lost), 'slide')} with {'an' if other == death else 'no'} event, the "
            f"time is in '{other}', and not in '{target}'. Give --target {shlex.quote(death)} "
            f"--follow-up {shlex.quote(contact)}."
        )


def _refuse_lopsided(status: Reading[bool], times: Times) -> None:
    """Times that are missing mostly for one of the two states would bias every figure."""
    from scipy.stats import fisher_exact

    states = _states(status)
    patient_of = {row.slide: row.patient for row in status.column.rows}
    slides = [[slide for slide in states if states[slide] == state] for state in (False, True)]
    lacking = [[slide for slide in of_state if slide not in times] for of_state in slides]
    # A patient's slides share one time, so they are one observation.
    totals = [len({patient_of[slide] for slide in of_state}) for of_state in slides]
    losses = [len({patient_of[slide] for slide in of_state}) for of_state in lacking]
    shares = [lost / max(total, 1) for lost, total in zip(losses, totals, strict=True)]
    state = shares[True] > shares[False]
    excess = shares[state] - shares[not state]
    if losses[state] < 3 or (excess < 0.05 and shares[state] < 1):
        return
    is_one_sided = shares[state] == 1 or (excess > 0.2 and not losses[not state])
    kept = [total - lost for lost, total in zip(losses, totals, strict=True)]
    if is_one_sided or fisher_exact([losses, kept]).pvalue < 0.01:
        raise InputError(
            f"Of {count(len(slides[state]), 'slide')} read as {_STATES[state]}, "
            f"{len(lacking[state]):,} have no time, against {len(lacking[not state]):,} of the "
            f"{len(slides[not state]):,} others. Leaving them out would bias the result. If the "
            "table has two columns of times, give that of the event as --target, and the other as "
            f"--follow-up. If not, fill in the times of {listing(lacking[state], 3)}. To accept "
            "the bias, give those rows a yes in a column called 'exclude'."
        )


def _refuse_empty_states(column: Column, labels: Labels) -> None:
    """Where every state is an event, the rows that have a time and no state may be the censored."""
    timed = [row for row in column.rows if row.cells[str(labels.target)]]
    empty = [row for row in timed if not row.written[column.name]]
    if empty and "" not in column.settled:
        pair = f"{column.name}:="
        raise InputError(
            f"'{column.name}' has only events, and is empty for {count(len(empty), 'slide')} with "
            f"a time. If empty means no event, give --recode {shlex.quote(pair + 'censored')}. If "
            f"it means unknown, give --recode {shlex.quote(pair)}."
        )


def _states(status: Reading[bool]) -> dict[str, bool]:
    """Each slide's state, also where its time is missing."""
    cells = {row.slide: row.cells[status.column.name] or "" for row in status.column.rows}
    return {
        slide: status.meanings[cell] for slide, cell in cells.items() if cell in status.meanings
    }
