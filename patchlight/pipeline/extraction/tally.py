"""Keeping count while slides are worked on: outcomes, progress and speed."""

import logging
import threading
import time
from typing import Any

from patchlight.pipeline.extraction.supervisor import Ready
from patchlight.progress import Progress
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.text import count

log = logging.getLogger(__name__)

# An encoder that waits for pixels for more than this share of its time is held back by reading.
STARVED_SHARE = 0.2


class Tally:
    """The count of all workers' progress. It stores each outcome as that arrives."""

    def __init__(self, folder: OutputFolder, stage: str, total: int, progress: Progress) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._folder = folder
        self._report = lambda done: progress(stage, done, total)
        self._shares: dict[str, float] = {}
        self._patches, self._waited_s = 0, 0.0
        self._lock = threading.Lock()
        self._started = time.perf_counter()
        self._report(0)

    def on_outcome(self, outcome: Outcome) -> None:
        outcome.save(self._folder.outcome(outcome.slide))
        with self._lock:
            self.outcomes[outcome.slide] = outcome
            self._shares.pop(outcome.slide, None)
            self._report_progress()

    def on_progress(self, message: dict[str, Any]) -> None:
        with self._lock:
            self._patches += message["patches"]
            self._waited_s += message["waited_s"]
            self._shares[message["slide"]] = min(message["share"], 0.99)
            self._report_progress()

    def log_speed(self, ready: Ready, workers: int) -> None:
        if self._patches == 0:
            return
        seconds = time.perf_counter() - self._started
        waiting = self._waited_s / (seconds * workers)
        limit, advice = ("Reading", "") if waiting > STARVED_SHARE else ("Encoding", ready.advice)
        log.info(
            f"Encoded {count(self._patches, 'patch')} in {seconds:.1f} s, "
            f"{self._patches / seconds:.0f} a second ({ready.backend}). {limit} was the limit: "
            f"the encoder waited for pixels {waiting:.0%} of the time.{advice}"
        )

    def _report_progress(self) -> None:
        self._report(len(self.outcomes) + sum(self._shares.values()))
