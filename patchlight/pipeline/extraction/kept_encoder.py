"""Extracting slides one at a time, with no output folder and with an encoder that stays loaded."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.supervisor import NodeWorkers, Setup, Tally
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome

if TYPE_CHECKING:
    from patchlight.pipeline.extraction.vectors import VectorJob


class _KeptWorkers:
    """This machine's workers, which go on running when a batch closes them."""

    def __init__(self, setup: Setup) -> None:
        self._workers = NodeWorkers(setup)
        self.ready = self._workers.ready
        self.stop = weakref.finalize(self, self._workers.close)

    def run(self, jobs: list[Outcome], tally: Tally) -> None:
        try:
            self._workers.run(jobs, tally)
        except BaseException:
            self.stop()  # After Ctrl-C, the worker may still be busy with this slide.
            raise

    def close(self) -> None:
        pass


class KeptEncoder:
    """Lends a temporary folder and loaded encoders to one `SlideBatch` after another.

    The worker ends, and the folder is removed, when this object is dropped or Python exits.
    """

    def __init__(self) -> None:
        self._root = Path(tempfile.mkdtemp(prefix="patchlight-"))
        weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)
        self._in_use = threading.Lock()
        self._workers: _KeptWorkers | None = None
        self._vector_job: VectorJob | None = None

    @contextmanager
    def empty_folder(self) -> Iterator[OutputFolder]:
        """The folder for one batch. Nothing of its slides stays on the disk afterwards."""
        folder = OutputFolder(self._root / "slide")
        with self._in_use:
            try:
                yield folder
            finally:
                shutil.rmtree(folder.root, ignore_errors=True)

    def lent_to(self, batch: SlideBatch) -> SlideBatch:
        """The batch with the kept encoders, which have the settings of the first batch."""
        if batch.settings.slide_encoder and self._vector_job is None:
            from patchlight.pipeline.extraction.vectors import VectorJob

            self._vector_job = VectorJob(batch.settings, is_temporary=True)
        return replace(batch, encoders=self._running_workers, vector_job=self._vector_job)

    def _running_workers(self, setup: Setup) -> _KeptWorkers:
        if self._workers is None or not self._workers.stop.alive:
            self._workers = _KeptWorkers(setup)
        return self._workers
