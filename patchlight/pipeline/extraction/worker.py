"""The worker process, which holds the reader threads and the encoder.

`supervisor.py` starts it, and describes the messages between the two.
"""

import json
import logging
import os
import queue
import signal
import sys
import threading
import time
from typing import Any, NoReturn

from patchlight.concurrency import available_cpus
from patchlight.encoding.load import encoding_devices, load_encoder
from patchlight.errors import InputError, PatchlightError, disk_problem
from patchlight.pipeline.extraction.slide_work import SlideWork
from patchlight.pipeline.extraction.supervisor import Ready, Setup, SlideProgress
from patchlight.pipeline.extraction.tiled import check_slide
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome

PROGRESS_EVERY_S = 0.2
MOST_TILING_WORKERS = 8


class Channel(logging.Handler):
    """Sends messages and log records to the parent."""

    def __init__(self) -> None:
        super().__init__()
        # Keep a private copy of stdout for the messages. Whatever a library prints goes to stderr.
        self._out = os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="ascii")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self._sending = threading.RLock()
        self._progress_sent_at = 0.0
        self._patches = 0
        self._waited_s = 0.0

    def send(self, kind: str, **values: Any) -> None:
        with self._sending:
            self._out.write(json.dumps({"kind": kind, **values}) + "\n")
            self._out.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", level=record.levelno, text=record.getMessage(), form=str(record.msg))

    def outcome(self, outcome: Outcome) -> None:
        self.send("outcome", outcome=outcome.model_dump())

    def progress(self, slide: str, share: float, patches: int, waited_s: float) -> None:
        """Add up progress, and send it a few times a second and at the end of each slide."""
        with self._sending:
            self._patches += patches
            self._waited_s += waited_s
            if share < 1 and time.monotonic() < self._progress_sent_at + PROGRESS_EVERY_S:
                return
            progress = SlideProgress(slide, share, self._patches, self._waited_s)
            self.send("progress", progress=progress._asdict())
            self._progress_sent_at = time.monotonic()
            self._patches = 0
            self._waited_s = 0.0

    def abort(self, error: BaseException) -> NoReturn:
        """Report an error and exit at once, since reader threads may be waiting for more jobs."""
        if isinstance(error, InputError):
            self.send("refused", text=str(error))
        elif isinstance(error, PatchlightError):
            self.send("stopped", text=str(error))
        elif problem := disk_problem(error):
            self.send("stopped", text=problem)
        else:
            cause = " ".join(str(error).split())[:300]
            self.send("crashed", text=f"{type(error).__name__}: {cause}")
        os._exit(1)


def main() -> NoReturn:
    # Ctrl-C reaches the whole process group. The parent decides what it means.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel = Channel()
    logging.getLogger("patchlight").addHandler(channel)
    logging.getLogger("patchlight").setLevel(logging.INFO)
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(lines,), daemon=True).start()
    try:
        setup = Setup.model_validate_json(lines.get())
        work = _prepare(setup, channel)
        # The jobs never end. The process exits in `_listen`, when the parent closes the pipe.
        jobs = (Outcome.model_validate_json(line) for line in iter(lines.get, None))
        if setup.step == "check":
            for job in jobs:
                channel.outcome(check_slide(job, setup.settings))
        else:
            work.process(jobs)
    except Exception as error:  # noqa: BLE001  Reported to the parent.
        channel.abort(error)
    os._exit(0)


def _listen(lines: "queue.SimpleQueue[bytes]") -> None:
    """Queue the parent's lines, and exit when its pipe closes, so no worker outlives its job."""
    for line in sys.stdin.buffer:
        lines.put(line)
    os._exit(0)


def _prepare(setup: Setup, channel: Channel) -> SlideWork:
    """Load the encoder if the step needs one, report that the worker is ready, and test it."""
    settings = setup.settings
    cpus = settings.workers or available_cpus()
    devices = []
    if setup.step == "encode":
        devices = encoding_devices(settings.device, settings.precision)
    workers = len(devices) if devices else min(cpus, MOST_TILING_WORKERS)
    threads = max(1, cpus // workers)

    encoder = None
    backend = ""
    faster: tuple[str, ...] = ()
    if devices:
        earlier = setup.earlier.identity if setup.earlier else None
        device = devices[setup.index]
        encoder = load_encoder(
            settings.encoder, settings.patch_size, device, threads, settings.precision, earlier
        )
        backend = encoder.backend
        faster = tuple(encoder.faster)
    if setup.is_for_model:
        # int8 is another recipe, which the model would refuse.
        faster = tuple(precision for precision in faster if precision != "int8")

    work = SlideWork(OutputFolder(setup.folder), settings, encoder, threads, channel)
    ready = Ready(recipe=work.recipe, backend=backend, workers=workers, faster=faster)
    channel.send("ready", ready=ready.model_dump())
    if encoder:
        encoder.try_batch(settings.patch_size)
    channel.send("trial_passed")
    return work


if __name__ == "__main__":
    main()
