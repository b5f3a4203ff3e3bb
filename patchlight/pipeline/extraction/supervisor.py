"""The parent's side of extraction: it sends slides to worker processes, and survives their crashes.

A worker is a subprocess that runs `worker.py`. The parent writes a `Setup` to the worker's stdin,
and then a pending `Outcome` for each slide. The worker answers on stdout. Each message is one line
of JSON, and each answer has a "kind":

    ready         the encoder is loaded; holds a `Ready`
    trial_passed  the encoder has encoded a trial batch
    progress      holds a `SlideProgress`
    outcome       a slide is finished; holds its `Outcome`
    log           a log record
    refused, stopped, crashed   the worker exits because of an input error, another expected
                                error, or an unexpected exception

`multiprocessing` does not fit here. Without fork, its processes import the user's main script
again, so a script that calls `patchlight.extract` without a `__main__` guard would fail. Its
connections alone would need a listening socket or an inherited descriptor, which `subprocess`
cannot pass on Windows. They would replace only the few lines that write and read a message.
"""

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
from typing import Any, Literal, NamedTuple, Protocol

from patchlight.concurrency import Progress
from patchlight.errors import InputError, StoppedError
from patchlight.pipeline.extraction.plan import MOST_CRASHES
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import Recipe
from patchlight.store.records import Record
from patchlight.text import count
from patchlight.threads import thread_variables

log = logging.getLogger(__name__)

# How far a worker takes each slide.
Step = Literal["check", "tile", "encode"]

SLIDES_IN_FLIGHT = 4  # One each for tiling, reading, encoding and writing.
# When a whole job is killed, the worker may die a moment before this process does.
KILL_GRACE_S = 1.0
TRIAL_TIMEOUT_S = 900.0
_KILLED = "was killed, perhaps for lack of memory"

# Reading is the bottleneck if the encoder waits for pixels for more than this share of its time.
STARVED_SHARE = 0.2


class Setup(Record):
    """The first message to a worker.

    Attributes:
        index: The worker's number on this node, which chooses its GPU.
        earlier: The recipe of the stored features or the model that new features must match.
        is_for_model: Whether a model fixes the recipe, so that no other recipe may be advised.
    """

    folder: Path
    settings: Settings
    step: Step
    index: int = 0
    earlier: Recipe | None = None
    is_for_model: bool = False


class Ready(Record):
    """A worker's answer once it has started.

    Attributes:
        workers: How many workers this node has room for.
        faster: The precisions that would be faster on this node, the fastest first.
    """

    recipe: Recipe | None
    backend: str
    workers: int
    faster: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        """A sentence that recommends a faster precision, with a leading space. May be empty."""
        if not self.faster:
            return ""
        place = " with a new --out" if self.faster[0] == "int8" else ""
        return f" For more speed on this machine, try --precision {self.faster[0]}{place}."


class SlideProgress(NamedTuple):
    """How far a worker has got with a slide.

    Attributes:
        share: The share of the slide's patches that is encoded.
        patches: How many patches were encoded since the last message.
        waited_s: How long the encoder waited for pixels since the last message.
    """

    slide: str
    share: float
    patches: int
    waited_s: float


class _WorkerLostError(Exception):
    """The worker crashed or hung. The message says which."""


class Supervisor:
    """Runs one worker and restarts it after a crash. The encoder stays loaded between runs."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._is_closed = False
        self._worker: _Worker | None = _Worker(setup)
        self.ready = self._worker.ready

    def run(
        self,
        jobs: deque[Outcome],
        on_outcome: Callable[[Outcome], None],
        on_progress: Callable[[SlideProgress], None],
    ) -> None:
        """Work until `jobs` is empty. Other supervisors may be taking from it too."""
        while jobs:
            # Any slide in flight may have caused a crash, so each one is retried alone.
            suspects, _ = self._feed(jobs, on_outcome, on_progress)
            for job in suspects:
                lost, cause = self._feed(deque([job]), on_outcome, on_progress)
                if lost:
                    time.sleep(KILL_GRACE_S)
                    on_outcome(_crashed(job, cause))

    def close(self) -> None:
        self._is_closed = True
        worker = self._worker  # The thread in `run` may reset the attribute at any moment.
        if worker:
            worker.close()

    def _feed(
        self,
        jobs: deque[Outcome],
        on_outcome: Callable[[Outcome], None],
        on_progress: Callable[[SlideProgress], None],
    ) -> tuple[list[Outcome], str]:
        """Process `jobs`. If the worker is lost, return the slides in flight and the cause."""
        worker = self._running_worker()
        in_flight: dict[str, Outcome] = {}
        try:
            while True:
                with suppress(IndexError):  # No job is left. Other threads take jobs too.
                    while len(in_flight) < SLIDES_IN_FLIGHT:
                        job = jobs.popleft()
                        in_flight[job.slide] = job
                        worker.send(job)
                if not in_flight:
                    return [], ""
                message = worker.receive(self._setup.settings.slide_timeout)
                if message["kind"] == "progress":
                    on_progress(SlideProgress(**message["progress"]))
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
    """The outcome of a slide that crashed or hung a worker while it was the only one in flight."""
    crashes = job.crashes + 1
    if crashes >= MOST_CRASHES:
        remedy = (
            f"Given up after {crashes} runs. Replace the file, or delete "
            f"outcomes/{job.slide}.json to try again."
        )
    elif cause == _KILLED:
        remedy = "Give the job more memory."
    else:
        remedy = "The file may be damaged; copy it again."
    return job.with_status(
        "failed", f"The reader {cause}. {remedy}", crashes=crashes, is_encoder_cleared=True
    )


class _Worker:
    """A started worker process, and the pipes to it."""

    def __init__(self, setup: Setup) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115  Closed in close().
        self._process = subprocess.Popen(
            # -P keeps a user's own modules in the working folder from shadowing libraries.
            [sys.executable, "-P", "-m", "patchlight.pipeline.extraction.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=_environment(),
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self.send(setup)
            # Downloading weights has no time limit, but the trial batch that follows has one.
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
        with suppress(OSError, ValueError):  # If the worker is dead, `receive` reports it.
            self._process.stdin.write(record.model_dump_json().encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, timeout_s: float | None) -> dict[str, Any]:
        """The worker's next message. Log records are logged here, and errors are raised."""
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
            if message["kind"] != "log":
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
        self._stderr.close()

    def _listen(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                # Skip a line that a crash truncated, and anything that start-up code printed.
                if line.startswith(b'{"kind"') and line.endswith(b"\n"):
                    self._lines.put(line)
        self._lines.put(b"")

    def _cause_of_death(self) -> str:
        code = self._process.wait()
        if code == -signal.SIGTERM:
            raise StoppedError("The worker was terminated. Run the command again to resume.")
        if code == -9:  # SIGKILL, for which `signal` has no name on Windows.
            return _KILLED
        if code < 0:
            return f"crashed ({signal.Signals(-code).name})"
        if self._stderr.closed:
            return "was stopped"
        self._stderr.seek(0)
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        cause = lines[-1] if lines else f"exit status {code}"
        return f"crashed ({cause})"


def _environment() -> dict[str, str]:
    return {
        **os.environ,
        # The worker starts its own threads. A library's pool for each of them would only compete.
        **thread_variables(1),
        "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if entry),
    }


class Tally:
    """Adds up the progress of all workers, and with a folder stores each outcome as it arrives."""

    def __init__(
        self, folder: OutputFolder | None, stage: str, total: int, progress: Progress
    ) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self._folder = folder
        self._report = lambda done: progress(stage, done, total)
        self._shares: dict[str, float] = {}
        self._patches = 0
        self._waited_s = 0.0
        self._lock = threading.Lock()
        self._started = time.perf_counter()
        self._report(0)

    def on_outcome(self, outcome: Outcome) -> None:
        if self._folder:
            outcome.save(self._folder.outcome(outcome.slide))
        with self._lock:
            self.outcomes[outcome.slide] = outcome
            self._shares.pop(outcome.slide, None)
            self._report_progress()

    def on_progress(self, progress: SlideProgress) -> None:
        with self._lock:
            self._patches += progress.patches
            self._waited_s += progress.waited_s
            # A slide counts in full only once its outcome has arrived.
            self._shares[progress.slide] = min(progress.share, 0.99)
            self._report_progress()

    def log_speed(self, ready: Ready, workers: int) -> None:
        """Log the throughput, and whether reading or encoding limited it."""
        if self._patches == 0:
            return
        seconds = time.perf_counter() - self._started
        waiting_share = self._waited_s / (seconds * workers)
        if waiting_share > STARVED_SHARE:
            bottleneck = "Reading"
            advice = ""
        else:
            bottleneck = "Encoding"
            advice = ready.advice
        log.info(
            f"Encoded {count(self._patches, 'patch')} in {seconds:.1f} s, "
            f"{self._patches / seconds:.0f} a second ({ready.backend}). {bottleneck} was the "
            f"limit: the encoder waited for pixels {waiting_share:.0%} of the time.{advice}"
        )

    def _report_progress(self) -> None:
        self._report(len(self.outcomes) + sum(self._shares.values()))


class Workers(Protocol):
    """A pool of workers: `NodeWorkers` on this machine, or `RayWorkers` on a Ray cluster."""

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
                futures = [pool.submit(work, index) for index in range(workers)]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                waiting.clear()
                self.close()
                raise
        tally.log_speed(self.ready, workers)

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()
