"""Keeping a worker process fed, and outliving it when a slide crashes or hangs it."""

import json
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

from patchlight.concurrency import Progress
from patchlight.errors import InputError, StoppedError
from patchlight.pipeline.extraction.plan import MOST_CRASHES
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import Recipe
from patchlight.store.records import Record
from patchlight.text import count

log = logging.getLogger(__name__)

# How far a worker takes each slide.
Step = Literal["check", "tile", "encode"]

SLIDES_IN_FLIGHT = 4  # One each for tiling, reading, encoding and writing.
# When a whole job is killed, the worker may die a moment before this process does.
KILL_GRACE_S = 1.0
TRIAL_TIMEOUT_S = 900.0
_KILLED = "was killed, perhaps for lack of memory"


class Setup(Record):
    """What a worker is told at its start. `index` says which it is, and so which GPU it has.

    `earlier` is the recipe of the features or the model with which its own will be used.
    `is_for_model` says that a model decides the recipe, so that no other can be advised.
    """

    folder: Path
    settings: Settings
    step: Step
    index: int = 0
    earlier: Recipe | None = None
    is_for_model: bool = False


class Ready(Record):
    """What a started worker answers. `workers` is how many this node has room for.

    `faster` names the precisions that would be faster here, the fastest first.
    """

    recipe: Recipe | None
    backend: str
    workers: int
    faster: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        """A sentence to go after one on speed, if another precision would be faster here."""
        if not self.faster:
            return ""
        place = " with a new --out" if self.faster[0] == "int8" else ""
        return f" For more speed on this machine, try --precision {self.faster[0]}{place}."


class _WorkerLostError(Exception):
    """The worker crashed or hung. The message says which."""


class Supervisor:
    """One worker, which keeps its encoder loaded from one call of `run` to the next."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._is_closed = False
        self._worker: _Worker | None = _Worker(setup)
        self.ready = self._worker.ready

    def run(
        self,
        jobs: deque[Outcome],
        on_outcome: Callable[[Outcome], None],
        on_progress: Callable[[dict[str, Any]], None],
    ) -> None:
        """Work until `jobs` is empty. Other supervisors may be taking from it too."""
        while jobs:
            # Any slide in flight may be to blame, so each is tried again on its own.
            suspects, _ = self._feed(jobs, on_outcome, on_progress)
            for job in suspects:
                lost, cause = self._feed(deque([job]), on_outcome, on_progress)
                if lost:
                    time.sleep(KILL_GRACE_S)
                    on_outcome(_crashed(job, cause))

    def close(self) -> None:
        self._is_closed = True
        if worker := self._worker:
            worker.close()

    def _feed(
        self,
        jobs: deque[Outcome],
        on_outcome: Callable[[Outcome], None],
        on_progress: Callable[[dict[str, Any]], None],
    ) -> tuple[list[Outcome], str]:
        """Work through `jobs`. If the worker is lost, gives the slides in flight and the cause."""
        worker = self._running_worker()
        in_flight: dict[str, Outcome] = {}
        try:
            while True:
                with suppress(IndexError):
                    while len(in_flight) < SLIDES_IN_FLIGHT:
                        job = jobs.popleft()
                        in_flight[job.slide] = job
                        worker.send(job)
                if not in_flight:
                    return [], ""
                message = worker.receive(self._setup.settings.slide_timeout)
                if message["kind"] == "progress":
                    on_progress(message)
                else:
                    outcome = Outcome(**message["outcome"])
                    del in_flight[outcome.slide]
                    on_outcome(outcome)
        except _WorkerLostError as error:
            worker.close()
            self._worker = None
            if self._is_closed:
                raise StoppedError("Extraction was stopped.") from error
            return list(in_flight.values()), str(error)

    def _running_worker(self) -> "_Worker":
        if self._worker is None:
            self._worker = _Worker(self._setup)
            if self._worker.ready.recipe != self.ready.recipe:
                raise StoppedError("The encoder's weights changed during the run. Restore them.")
        return self._worker


def _crashed(job: Outcome, cause: str) -> Outcome:
    crashes = job.crashes + 1
    remedy = "The file may be damaged; copy it again."
    if cause == _KILLED:
        remedy = "Give the job more memory."
    if crashes >= MOST_CRASHES:
        remedy = (
            f"Given up after {crashes} runs. Replace the file, or delete "
            f"outcomes/{job.slide}.json to try again."
        )
    return job.with_status(
        "failed", f"The reader {cause}. {remedy}", crashes=crashes, is_encoder_cleared=True
    )


class _Worker:
    def __init__(self, setup: Setup) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115  Closed in close().
        self._process = subprocess.Popen(
            # -P keeps a user's own modules in the working folder from shadowing libraries.
            [sys.executable, "-P", "-m", "patchlight.pipeline.extraction.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=_environment(),
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self.send(setup)
            # Weights may take any time to download, but a trial batch that lasts has hung.
            self.ready = Ready(**self.receive(timeout_s=None)["ready"])
            self.receive(max(TRIAL_TIMEOUT_S, setup.settings.slide_timeout))
        except BaseException as error:
            self.close()
            if isinstance(error, _WorkerLostError):
                raise StoppedError(
                    f"The worker {error} while it was starting, so no slide is at fault. Run "
                    "'patchlight doctor' on this node."
                ) from error
            raise

    def send(self, record: Record) -> None:
        assert self._process.stdin is not None
        with suppress(OSError, ValueError):  # A dead worker shows when its answer is due.
            self._process.stdin.write(record.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, timeout_s: float | None) -> dict[str, Any]:
        while True:
            try:
                line = self._lines.get(timeout=timeout_s)
            except queue.Empty:
                hung = f"made no progress for {timeout_s:g} s (--slide-timeout)"
                raise _WorkerLostError(hung) from None
            if not line:
                raise _WorkerLostError(self._cause_of_death())
            message = json.loads(line)
            if message["kind"] == "refused":
                raise InputError(message["text"])
            if message["kind"] == "stopped":
                raise StoppedError(message["text"])
            if message["kind"] == "crashed":
                raise _WorkerLostError(f"crashed ({message['text']})")
            if message["kind"] != "note":
                return message
            log.log(message["level"], "%s", message["text"], extra={"form": message["form"]})

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.kill()
        # A process stuck on a dead network disk cannot even be killed.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=10)
        with suppress(OSError):
            self._process.stdin.close()
        self._errors.close()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # Not a line cut short by a crash, nor one that start-up code printed.
                if line.startswith(b'{"kind"') and line.endswith(b"\n"):
                    self._lines.put(line)
        self._lines.put(b"")

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        if code == -signal.SIGTERM:
            raise StoppedError("The worker was told to stop. Run the command again to go on.")
        if code < 0:
            name = signal.Signals(-code).name
            return _KILLED if code == -9 else f"crashed ({name})"
        if self._errors.closed:
            return "was stopped"
        self._errors.seek(0)
        last_lines = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        return f"crashed ({' '.join(last_lines) or f'exit status {code}'})"


def _environment() -> dict[str, str]:
    # The worker's threads are all its own: a library's pool for each of them would only compete.
    one_thread = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
    return {**os.environ, **one_thread, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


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


class Workers(Protocol):
    ready: Ready

    def run(self, jobs: list[Outcome], tally: Tally) -> None: ...

    def close(self) -> None: ...


class NodeWorkers:
    """This machine's workers. The first starts at once, so that its recipe can be checked."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._supervisors = [Supervisor(setup)]
        self.ready = self._supervisors[0].ready

    def run(self, jobs: list[Outcome], tally: Tally) -> None:
        waiting = deque(jobs)
        workers = min(self.ready.workers, len(jobs))

        def work(index: int) -> None:
            supervisor = self._supervisors[0]
            if index > 0:
                supervisor = Supervisor(self._setup.model_copy(update={"index": index}))
                self._supervisors.append(supervisor)
            supervisor.run(waiting, tally.on_outcome, tally.on_progress)

        with ThreadPoolExecutor(workers) as pool:
            try:
                for running in as_completed([pool.submit(work, i) for i in range(workers)]):
                    running.result()
            except BaseException:
                waiting.clear()
                self.close()
                raise
        tally.log_speed(self.ready, workers)

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()
