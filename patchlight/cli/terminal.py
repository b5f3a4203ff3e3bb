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
# A note that holds for every slide of a cohort would bury the others.
MOST_ALIKE = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def say(text: str, *, error: bool = False, style: str | None = None) -> None:
    """Print a line. Names from users' files are neither markup nor terminal commands in it."""
    _print(Console(stderr=error), text, style)


def _print(console: Console, text: str, style: str | None) -> None:
    encoding = console.encoding
    safe = _CONTROL.sub("?", text).encode(encoding, "replace").decode(encoding)
    console.print(safe, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)


class Reporter(logging.Handler):
    """The library's log handler and progress callback on a terminal."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True)
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
        )
        self._bars = Progress(TextColumn("{task.description:<17}"), *columns, console=self._console)
        self._tasks: dict[str, TaskID] = {}
        self._last_line: dict[str, tuple[float, int]] = {}
        self._said: set[str] = set()
        self._alike: dict[str, list[str]] = defaultdict(list)

    def emit(self, record: logging.LogRecord) -> None:
        text, form = record.getMessage(), getattr(record, "form", str(record.msg))
        # Cautions come with the summary, where they are not scrolled out of sight.
        if text in self._said or record.name == CAUTIONS_LOGGER:
            return
        self._said.add(text)
        if record.levelno < logging.WARNING:
            _print(self._console, text, None)
            return
        self._alike[form].append(text)
        if form == "%s" or len(self._alike[form]) <= MOST_ALIKE:
            _print(self._console, f"Note: {text}", "yellow")

    def __call__(self, stage: str, done: float, total: int) -> None:
        if self._console.is_terminal:
            if stage not in self._tasks:
                self._bars.start()
                self._tasks[stage] = self._bars.add_task(stage)
            self._bars.update(self._tasks[stage], completed=done, total=total)
            return
        said_at, said = self._last_line.get(stage, (-PLAIN_LINE_EVERY_S, -1))
        if int(done) > said and (done == total or time.monotonic() > said_at + PLAIN_LINE_EVERY_S):
            self._last_line[stage] = (time.monotonic(), int(done))
            _print(self._console, f"{stage}: {int(done):,} of {total:,}", None)

    def stop(self) -> None:
        if self._tasks:
            self._bars.stop()
        for form, texts in self._alike.items():
            if form != "%s" and (more := texts[MOST_ALIKE:]):
                _print(self._console, f"Note: {len(more):,} more like this: {more[0]}", "yellow")


@contextmanager
def reporting() -> Iterator[Reporter]:
    reporter, logger = Reporter(), logging.getLogger("patchlight")
    level = logger.level
    logger.addHandler(reporter)
    logger.setLevel(logging.INFO)
    # tifffile warns of oddities in files that are read rightly, or that fail with our own message.
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)
    try:
        yield reporter
    finally:
        reporter.stop()
        logger.removeHandler(reporter)
        logger.setLevel(level)
