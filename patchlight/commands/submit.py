"""`submit`: extraction and training as Slurm jobs."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from patchlight.atomic import write_text
from patchlight.cluster.slurm import SlurmPlan, require_sbatch, submit_jobs
from patchlight.cohort.discovery import find_slides
from patchlight.cohort.labels import read_labels
from patchlight.cohort.tables import TableSource, frame_text
from patchlight.commands.arguments import (
    as_path,
    as_table,
    passed_over_slides,
    require_table,
    settings_for,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.commands.check import check_inputs
from patchlight.commands.keywords import AnyPath, AnyTable, SubmitKeywords
from patchlight.errors import InputError
from patchlight.models.encoders.weights import find_weights
from patchlight.pipeline.extraction.batch import stored_recipe
from patchlight.pipeline.training.request import Request
from patchlight.progress import Progress, silent
from patchlight.store.config import write_stage_config
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import add_to_manifest
from patchlight.store.settings import Settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    """The script that queues the jobs, the array's size, and the jobs' ids if they are queued."""

    script: Path
    tasks: int
    job_ids: list[str]


@stopping_on_disk_errors()
def submit(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    dry_run: bool = False,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[SubmitKeywords],
) -> Submission:
    """Queue extraction as a Slurm job array and, if there are labels, training after it."""
    folder = writable_folder(out)
    require_table(labels, settings)
    resolved = settings_for(SubmitKeywords, settings, config, folder)
    source, table = as_path(slides).absolute(), None if labels is None else as_table(labels)
    if not dry_run:
        require_sbatch()
    if resolved.image and not resolved.image.exists():
        raise InputError(f"The image {resolved.image} does not exist. Check --image.")
    paths = find_slides(source)
    rows = read_labels(table, paths, resolved, need_labels=False) if table is not None else None
    trains = rows is not None and bool(rows.target or resolved.target)
    _check_slides(source, table, resolved, progress, trains)
    if table is not None and trains:
        labelled = read_labels(table, paths, resolved, need_labels=True)
        Request(folder, labelled, resolved).check()
    elif rows:
        log.warning("%s has no 'label' column, so nothing is trained. See --target.", rows.source)
    _check_encoder(folder, resolved)

    write_stage_config(folder, resolved)
    passed_over = passed_over_slides(paths, rows, resolved)
    paths = {slide: path for slide, path in paths.items() if slide not in passed_over}
    add_to_manifest(folder, paths)
    plan = SlurmPlan(
        source, paths.values(), _as_file(table, folder), trains, folder.root.absolute(), resolved
    )
    script = plan.write()
    return Submission(script, plan.tasks, [] if dry_run else submit_jobs(script))


def _as_file(table: TableSource | None, folder: OutputFolder) -> Path | None:
    """A place at which the jobs find the table."""
    if table is None or isinstance(table, Path):
        return table and table.absolute()
    write_text(path := folder.root.absolute() / "slurm" / "labels.csv", frame_text(table))
    return path


def _check_slides(
    source: Path, labels: TableSource | None, settings: Settings, progress: Progress, trains: bool
) -> None:
    report = check_inputs(source, labels, settings, progress, need_labels=trains)
    problems = [f"{slide} will fail: {reason}" for slide, reason in report.failed.items()]
    if report.refusals or len(report.failed) == report.slides:
        raise InputError("\n".join([*report.refusals, *problems[:10], "Nothing is queued."]))
    for text in (*report.notes, *problems):
        log.warning("%s", text)


def _check_encoder(folder: OutputFolder, settings: Settings) -> None:
    """Fetch the weights, since nodes often have no internet, and refuse another recipe."""
    recipe, weights = stored_recipe(folder, settings), find_weights(settings.encoder)
    if recipe and (recipe.weights_sha256, recipe.pooling) != (
        weights.sha256,
        weights.record.pooling,
    ):
        raise InputError(
            f"{folder.root} has another recipe: its encoder is {recipe.encoder}, with other "
            f"weights or pooling than {settings.encoder}. Choose another folder with --out."
        )
