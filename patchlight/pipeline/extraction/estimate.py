"""How long a cohort would take to encode on this machine, and how much disk it would need."""

import random
import tempfile
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.extraction.supervisor import (
    NodeWorkers,
    Ready,
    Setup,
    SlideProgress,
    Tally,
)
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.text import count

SAMPLED_SLIDES = 8
TIMED_S = 30.0


class _TimeIsUpError(Exception):
    """Stops the workers once the encoding has been timed for long enough."""


class _Stopwatch(Tally):
    """Times the encoding from the first slide's first patch, and ends it after `TIMED_S`."""

    patches = 0
    seconds = 0.0
    _began: float | None = None

    def on_progress(self, progress: SlideProgress) -> None:
        super().on_progress(progress)
        if self._began is None:
            self._began = time.perf_counter()
        self.patches += progress.patches
        self.seconds = time.perf_counter() - self._began
        if self.seconds > TIMED_S and self.patches:
            raise _TimeIsUpError

    def log_speed(self, ready: Ready, workers: int) -> None:
        """Log nothing, since the estimate gives the speed."""


def estimate_extraction(
    slides: Mapping[str, Path], labels: Labels | None, settings: Settings, progress: Progress
) -> str:
    """Tile and encode a random sample of slides, and describe the cohort's cost in a sentence."""
    names = random.Random(0).sample(sorted(slides), min(SAMPLED_SLIDES, len(slides)))
    sample = {name: slides[name] for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        folder = OutputFolder(Path(scratch))
        tiled = SlideBatch(folder, sample, labels, settings, progress).tile()
        planned = plan_slides(folder, sample, labels, settings)
        jobs = [outcome for outcome in planned if outcome.status == "pending"]
        setup = Setup(folder=folder.root, settings=settings, step="encode")
        with closing(NodeWorkers(setup)) as workers, suppress(_TimeIsUpError):
            ready = workers.ready
            stopwatch = _Stopwatch(folder, "Timing", len(jobs), progress)
            if jobs:
                workers.run(jobs, stopwatch)
    if not stopwatch.patches or ready.recipe is None:
        return f"There is no estimate: none of {count(len(sample), 'slide')} could be encoded."

    sizes = [outcome.patches or 0 for outcome in tiled.values()]
    patches = float(np.mean(sizes)) * len(slides)
    patches_per_s = stopwatch.patches / stopwatch.seconds
    hours = patches / patches_per_s / 3600
    values = patches * ready.recipe.dimensions * (1 + settings.views)
    gigabytes = values * np.dtype(settings.store).itemsize / 1e9
    return (
        f"Judged by {count(len(sample), 'slide')} of {min(sizes):,} to {max(sizes):,} patches, the "
        f"cohort has about {_rounded(patches)} patches. At {_rounded(patches_per_s)} a second "
        f"({ready.backend}), encoding takes about {_rounded(hours)} hours here, "
        f"and the features {_rounded(gigabytes)} GB.{ready.advice}"
    )


def _rounded(value: float) -> str:
    """Format a number with two significant digits and no exponent."""
    short = float(f"{value:.2g}")
    return f"{short:,.0f}" if short >= 10 else np.format_float_positional(short, trim="-")
