"""`submit`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchlight.errors import InputError
from patchlight.models.encoders.weights import find_weights
from patchlight.pipeline.cluster.slurm import SlurmPlan, require_sbatch, submit_jobs
from patchlight.pipeline.cohort.discovery import find_slides
from patchlight.pipeline.cohort.labels import read_labels
from patchlight.pipeline.commands.arguments import (
    AnyPath,
    as_path,
    settings_for,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.pipeline.commands.check import check_inputs
from patchlight.pipeline.config import write_config
from patchlight.pipeline.extraction.batch import stored_recipe
from patchlight.pipeline.extraction.outcomes import add_to_manifest
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.settings import Settings, SubmitSettings
from patchlight.pipeline.training.job import TrainingJob

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    """`script` queues the jobs. `job_ids` are the array's and training's, if queued."""

    script: Path
    tasks: int
    job_ids: list[str]


@stopping_on_disk_errors()
def submit(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyPath | None = None,
    dry_run: bool = False,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Submission:
    """Queue extraction as a Slurm job array and, if there are labels, training after it."""
    folder = writable_folder(out)
    resolved = settings_for(SubmitSettings, settings, config, folder)
    source, table = as_path(slides).absolute(), as_path(labels).absolute() if labels else None
    if not dry_run:
        require_sbatch()
    if resolved.image and not resolved.image.exists():
        raise InputError(f"The image {resolved.image} does not exist. Check --image.")
    found = find_slides(source)
    rows = read_labels(table, found, resolved, need_labels=False) if table else None
    trains = rows is not None and bool(rows.target or resolved.target)
    _check_slides(source, table, resolved, progress, trains)
    if table and trains:
        labelled = read_labels(table, found, resolved, need_labels=True)
        TrainingJob(folder, labelled, resolved, progress).check()
    elif table:
        log.warning("%s has no 'label' column, so nothing is trained. See --target.", table)
    _check_encoder(folder, resolved)

    write_config(folder, resolved)
    add_to_manifest(folder, found)
    plan = SlurmPlan(source, found.values(), table, trains, folder.root.absolute(), resolved)
    script = plan.write()
    return Submission(script, plan.tasks, [] if dry_run else submit_jobs(script))


def _check_slides(
    source: Path, labels: Path | None, settings: Settings, progress: Progress, trains: bool
) -> None:
    report = check_inputs(source, labels, settings, progress, need_labels=trains)
    problems = [f"{slide} will fail: {reason}" for slide, reason in report.failed.items()]
    if report.refusals or len(report.failed) == report.slides:
        raise InputError("\n".join([*report.refusals, *problems[:10], "Nothing is queued."]))
    for text in (*report.notes, *problems):
        log.warning("%s", text)


def _check_encoder(folder: OutputFolder, settings: Settings) -> None:
    """Also downloads the weights, since compute nodes often have no internet."""
    recipe, weights = stored_recipe(folder, settings), find_weights(settings.encoder)
    if recipe and (recipe.weights_sha256, recipe.pooling) != (
        weights.sha256,
        weights.record.pooling,
    ):
        raise InputError(
            f"{folder.root} has another recipe: its encoder is {recipe.encoder}, with other "
            f"weights or pooling than {settings.encoder}. Choose another folder with --out."
        )
