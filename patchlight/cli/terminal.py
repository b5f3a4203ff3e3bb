"""Progress and notes: bars on a terminal, plain lines anywhere else."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

from patchlight.cautions import CAUTIONS_LOGGER

PLAIN_LINE_EVERY_S = 30.0
# A note that holds for every slide of a cohort would bury the other notes.
MOST_ALIKE = 3
# Messages that are logged with this template have nothing in common, so all are printed.
_FREE_TEXT = "%s"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, *, error: bool = False, style: str | None = None) -> None:
    """Print a line. Names from users' files cannot act as markup or terminal commands in it."""
    _print(Console(stderr=error), text, style)


def _print(console: Console, text: str, style: str | None) -> None:
    encoding = console.encoding
    safe = _CONTROL_CHARACTERS.sub("?", text).encode(encoding, "replace").decode(encoding)
    console.print(safe, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Reporter(logging.Handler):
    """The library's log handler and progress callback on a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description:<17}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
        )
        self._bar_of_stage: dict[str, TaskID] = {}
        # When each stage's last plain line was printed, and the count that it gave.
        self._last_line: dict[str, tuple[float, int]] = {}
        self._seen: set[str] = set()
        self._notes_by_template: dict[str, list[str]] = defaultdict(list)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        # Cautions come with the summary, where they are not scrolled out of sight.
        if text in self._seen or record.name == CAUTIONS_LOGGER:
            return
        self._seen.add(text)
        if record.levelno < logging.WARNING:
            _print(self._console, text, None)
            return
        # A record that is relayed from a worker carries its template as `form`.
        template = getattr(record, "form", str(record.msg))
        alike = self._notes_by_template[template]
        alike.append(text)
        if template == _FREE_TEXT or len(alike) <= MOST_ALIKE:
            _print(self._console, f"Note: {text}", "yellow")

    def __call__(self, stage: str, done: float, total: int) -> None:
        if self._console.is_terminal:
            self._update_bar(stage, done, total)
        else:
            self._print_progress_line(stage, done, total)

    def stop(self) -> None:
        """End the bars, and say how many notes were left out."""
        if self._bar_of_stage:
            self._bars.stop()
        for template, texts in self._notes_by_template.items():
            more = texts[MOST_ALIKE:]
            if more and template != _FREE_TEXT:
                _print(self._console, f"Note: {len(more):,} more like this: {more[0]}", "yellow")

    def _update_bar(self, stage: str, done: float, total: int) -> None:
        if stage not in self._bar_of_stage:
            self._bars.start()
            self._bar_of_stage[stage] = self._bars.add_task(stage)
        self._bars.update(self._bar_of_stage[stage], completed=done, total=total)

    def _print_progress_line(self, stage: str, done: float, total: int) -> None:
        last_time, last_count = self._last_line.get(stage, (-PLAIN_LINE_EVERY_S, -1))
        now = time.monotonic()
        is_due = done == total or now > last_time + PLAIN_LINE_EVERY_S
        if is_due and int(done) > last_count:
            self._last_line[stage] = (now, int(done))
            _print(self._console, f"{stage}: {int(done):,} of {total:,}", None)


@contextmanager
def reporting() -> Iterator[Reporter]:
    """Print the library's log messages meanwhile, and give a callback that shows progress."""
    reporter = Reporter()
    logger = logging.getLogger("patchlight")
    level = logger.level
    logger.addHandler(reporter)
    logger.setLevel(logging.INFO)
    # tifffile warns of oddities in files that are read correctly, or fail with our own message.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        yield reporter
    finally:
        reporter.stop()
        logger.removeHandler(reporter)
        logger.setLevel(level)
