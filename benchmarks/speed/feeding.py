"""How fast a worker can feed an encoder that takes no time, by the number of cores."""

import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import print_table
from benchmarks.speed.slides import benchmark_slide
from patchlight.encoding.catalog import IMAGENET, EncoderIdentity
from patchlight.encoding.encoder import Encoder, Features, Patches, Stains
from patchlight.pipeline.extraction.plan import plan_slides
from patchlight.pipeline.extraction.slide_work import SlideWork
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome

COPIES, SAMPLES_A_SECOND = 8, 100


class Stub(Encoder):
    identity = EncoderIdentity("stub", "", "own", *IMAGENET, 1024)
    backend, precision, batch_size = "none", "float32", 256

    def _encode(self, batches: Iterable[Patches], stains: Stains) -> Iterator[Features]:
        return (np.zeros((len(batch), 1024), np.float32) for batch in batches)


class _Counter:
    patches = 0

    def outcome(self, outcome: Outcome) -> None:
        self.patches += outcome.patches or 0

    def progress(self, slide: str, share: float, patches: int, waited_s: float) -> None:
        pass

    def abort(self, error: BaseException) -> None:
        sys.exit(str(error))


def worker_rate(slide: Path, copies: int, encoder: Encoder, threads: int) -> float:
    """Patches a second, with finding tissue and writing features."""
    with tempfile.TemporaryDirectory() as out:
        folder, settings, counter = OutputFolder(Path(out)), Settings(), _Counter()
        jobs = plan_slides(folder, {str(copy): slide for copy in range(copies)}, None, settings)
        start = time.perf_counter()
        SlideWork(folder, settings, encoder, threads, counter).process(jobs)
        return counter.patches / (time.perf_counter() - start)


def rate_on(slide: Path, cores: int) -> float:
    process = psutil.Process()
    allowed = process.cpu_affinity()
    process.cpu_affinity(allowed[:cores])
    try:
        return max(worker_rate(slide, COPIES, Stub(), cores) for _ in range(3))
    finally:
        process.cpu_affinity(allowed)


def lock_share(slide: Path) -> str:
    """The share of CPU time in which a thread holds Python's lock, as py-spy samples it."""
    if not shutil.which("py-spy"):
        return "needs py-spy"
    with tempfile.NamedTemporaryFile("r") as stacks:
        options = ["--gil", "--nonblocking", "--format=raw", f"--rate={SAMPLES_A_SECOND}"]
        words = ["py-spy", "record", *options, "-o", stacks.name, f"--pid={psutil.Process().pid}"]
        spy, start = subprocess.Popen(words, stdout=subprocess.DEVNULL), time.process_time()
        worker_rate(slide, 2 * COPIES, Stub(), 1)
        spy.send_signal(signal.SIGINT)
        cpu_s = time.process_time() - start
        spy.wait()
        samples = sum(int(line.split()[-1]) for line in stacks)
    return f"{samples / SAMPLES_A_SECOND / cpu_s:.0%}"


def main() -> None:
    rows = []
    for slide in (benchmark_slide("rgb", 0.25), benchmark_slide("ycbcr", 0.5)):
        one, two = rate_on(slide, 1), rate_on(slide, 2)
        rows.append([slide.stem, f"{one:.0f}", f"{two:.0f}", f"{two / one:.2f}", lock_share(slide)])
    print_table(["Slide", "One core", "Two cores", "Ratio", "Holding the lock"], rows)
