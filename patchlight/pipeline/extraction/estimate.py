"""How long a cohort would take to encode on this machine, and how much disk it would need."""

import random
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.extraction.supervisor import NodeWorkers, Ready, Setup, Tally
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.text import count

SAMPLED_SLIDES = 8
TIMED_S = 30.0


class _TimeIsUpError(Exception):
    pass


class _Stopwatch(Tally):
    """Times the encoding from the first slide's first patch, and ends it early."""

    patches, seconds, _began = 0, 0.0, 0.0

    def on_progress(self, message: dict[str, Any]) -> None:
        super().on_progress(message)
        self._began = self._began or time.perf_counter()
        self.patches += message["patches"]
        self.seconds = time.perf_counter() - self._began
        if self.seconds > TIMED_S and self.patches:
            raise _TimeIsUpError

    def log_speed(self, ready: Ready, workers: int) -> None:
        """The estimate says it."""


def estimate_extraction(
    slides: Mapping[str, Path], labels: Labels | None, settings: Settings, progress: Progress
) -> str:
    """A note, from slides chosen at random."""
    names = random.Random(0).sample(sorted(slides), min(SAMPLED_SLIDES, len(slides)))
    sample = {name: slides[name] for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        folder = OutputFolder(Path(scratch))
        tiled = SlideBatch(folder, sample, labels, settings, progress).tile()
        jobs = [o for o in plan_slides(folder, sample, labels, settings) if o.status == "pending"]
        setup = Setup(folder=folder.root, settings=settings, step="encode")
        with closing(NodeWorkers(setup)) as workers, suppress(_TimeIsUpError):
            ready, watch = workers.ready, _Stopwatch(folder, "Timing", len(jobs), progress)
            if jobs:
                workers.run(jobs, watch)
    if not (watch.patches and ready.recipe):
        return f"There is no estimate: none of {count(len(sample), 'slide')} could be encoded."
    sizes = [outcome.patches or 0 for outcome in tiled.values()]
    patches, rate = float(np.mean(sizes)) * len(slides), watch.patches / watch.seconds
    values = patches * ready.recipe.dimensions * (1 + settings.views)
    return (
        f"Judged by {count(len(sample), 'slide')} of {min(sizes):,} to {max(sizes):,} patches, the "
        f"cohort has about {_rounded(patches)} patches. At {_rounded(rate)} a second "
        f"({ready.backend}), encoding takes about {_rounded(patches / rate / 3600)} hours here, "
        f"and the features {_rounded(values * np.dtype(settings.store).itemsize / 1e9)} GB."
        f"{ready.advice}"
    )


def _rounded(value: float) -> str:
    """To two significant digits, and with no exponent."""
    short = float(f"{value:.2g}")
    return f"{short:,.0f}" if short >= 10 else np.format_float_positional(short, trim="-")
