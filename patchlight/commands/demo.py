"""`demo`: the whole pipeline on a synthetic cohort."""

import logging

from patchlight.cohort.synthetic import draw_cohort
from patchlight.commands.arguments import stopping_on_disk_errors, writable_folder
from patchlight.commands.evaluate import evaluate
from patchlight.commands.keywords import AnyPath
from patchlight.commands.result import Result
from patchlight.commands.train import run
from patchlight.progress import Progress, silent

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
