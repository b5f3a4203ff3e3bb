"""`demo`."""

import logging

from patchlight.pipeline.commands.arguments import (
    AnyPath,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.commands.evaluate import evaluate
from patchlight.pipeline.commands.result import Result
from patchlight.pipeline.commands.train import run
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.synthetic import draw_cohort

log = logging.getLogger(__name__)

DEMO_ENCODER = "resnet18.a1_in1k"


@stopping_on_disk_errors()
def demo(*, out: AnyPath = "patchlight-demo", progress: Progress = silent) -> Result:
    """Draw a small synthetic cohort, and run the real pipeline on it."""
    folder = writable_folder(out)
    cohort = folder.root / "synthetic"
    log.info("The slides are synthetic: drawn to look like H&E, so the figures prove nothing.")
    draw_cohort(cohort, progress)
    labels = cohort / "labels.csv"
    result = run(cohort / "slides", labels=labels, out=out, encoder=DEMO_ENCODER, progress=progress)
    if result.failed:
        return result
    return evaluate(out, labels=labels, annotations=cohort / "annotations", progress=progress)
