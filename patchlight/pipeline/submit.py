"""`submit`: extraction and training, or prediction, as Slurm jobs."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchlight.atomic import write_text
from patchlight.cluster.slurm import (
    SlurmPlan,
    array_limit,
    array_size,
    require_sbatch,
    submit_jobs,
)
from patchlight.cohort.labels import read_labels
from patchlight.cohort.slide_files import find_slides
from patchlight.cohort.tables import TableSource, frame_text
from patchlight.concurrency import Progress, silent
from patchlight.encoding.catalog import SlideEncoderName
from patchlight.encoding.weights import find_slide_encoder_files, find_weights
from patchlight.errors import InputError
from patchlight.own_code import import_own_code
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    as_table,
    passed_over_slides,
    require_named_encoder,
    require_table,
    settings_for,
    stopping_on_disk_errors,
    takes_settings,
    writable_folder,
)
from patchlight.pipeline.check import check_inputs
from patchlight.pipeline.extraction.batch import stored_recipe
from patchlight.pipeline.named_model import open_model, require_usable_encoder
from patchlight.pipeline.predict import PredictionJob, require_recipe_of, settings_of_model
from patchlight.pipeline.prediction.plan import require_roi_option
from patchlight.pipeline.training.request import Request
from patchlight.settings import Settings
from patchlight.store.config import write_step_config
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import add_to_manifest
from patchlight.store.recipe import Origin, Recipe

log = logging.getLogger(__name__)

# An estimate: CUDA's libraries, the patches read ahead, and one slide's features.
WORKER_GB = 3
MOST_FAILURES_LISTED = 10
_GB_IN_UNIT = {"K": 2**-20, "M": 2**-10, "G": 1, "T": 2**10}


@dataclass(frozen=True)
class Submission:
    """What `submit` wrote and queued.

    Attributes:
        script: The shell script that queues the jobs.
        tasks: The number of tasks in the job array.
        job_ids: Slurm's ids of the jobs. After a dry run there are none.
    """

    script: Path
    tasks: int
    job_ids: list[str]


@stopping_on_disk_errors()
@takes_settings
def submit(
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    predict: AnyPath | None = None,
    dry_run: bool = False,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Submission:
    """Queue extraction and training, or prediction, as Slurm jobs.

    A model is trained only if the table has labels.

    Args:
        slides: A slide, a folder of slides, or a table of their paths.
        out: The output folder.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        predict: Predict with this model, in place of training. Give a folder or hf-hub:OWNER/REPO.
        dry_run: Only write the scripts.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    folder = writable_folder(out)
    require_table(labels, settings)
    model = None
    info = None
    if predict is not None:
        model, info = open_model(predict)
        model = model.absolute()
        resolved = settings_of_model(info, "submit", settings, config, folder)
        require_usable_encoder(resolved, settings, config)
    else:
        resolved = settings_for("submit", settings, config, folder)
        require_named_encoder(resolved, settings, config)
    source = as_path(slides).absolute()
    table = None if labels is None else as_table(labels)
    if not dry_run:
        require_sbatch()
    if resolved.image and not resolved.image.exists():
        raise InputError(f"The image {resolved.image} does not exist. Check --image.")

    paths = find_slides(source)
    rows = read_labels(table, paths, resolved, need_labels=False) if table is not None else None
    trains = info is None and rows is not None and bool(rows.target or resolved.target)
    skipped = passed_over_slides(paths, rows, resolved)
    queued = {slide: path for slide, path in paths.items() if slide not in skipped}
    # A dry run may be on another machine than the cluster's.
    tasks = array_size(len(queued), resolved.shards, None if dry_run else array_limit())
    _check_slides(source, table, resolved, progress, trains)
    if table is not None and trains:
        labelled = read_labels(table, paths, resolved, need_labels=True)
        Request(folder, labelled, resolved).check()
    elif model and info:
        job = PredictionJob(folder, model, info, rows, resolved, progress)
        job.check()
        require_roi_option(info, resolved)
        job.check_origin(Origin.of(require_recipe_of(info).model_copy(update=resolved.pixels())))
    elif rows:
        log.warning("%s has no 'label' column, so nothing is trained. See --target.", rows.source)
    _fetch_slide_encoder(resolved.slide_encoder)
    _check_encoder(folder, resolved, info.origin.recipe if info else None)

    write_step_config(folder, resolved)
    add_to_manifest(folder, queued)
    plan = SlurmPlan(
        source=source,
        slides=queued.values(),
        tasks=tasks,
        labels=_as_file(table, folder),
        trains=trains,
        out=folder.root.absolute(),
        settings=resolved,
        model=model,
    )
    script = plan.write()
    job_ids = [] if dry_run else submit_jobs(script)
    return Submission(script, plan.tasks, job_ids)


def _as_file(table: TableSource | None, folder: OutputFolder) -> Path | None:
    """The path at which the jobs find the table. A DataFrame is written to a file for them."""
    if table is None:
        return None
    if isinstance(table, Path):
        return table.absolute()
    path = folder.root.absolute() / "slurm" / "labels.csv"
    write_text(path, frame_text(table))
    return path


def _check_slides(
    source: Path, labels: TableSource | None, settings: Settings, progress: Progress, trains: bool
) -> None:
    """Refuse what `check` would refuse, and warn of slides that will fail."""
    report = check_inputs(source, labels, settings, progress, need_labels=trains)
    problems = [f"{slide} will fail: {reason}" for slide, reason in report.failed.items()]
    if report.refusals or len(report.failed) == report.slides:
        raise InputError(
            "\n".join([*report.refusals, *problems[:MOST_FAILURES_LISTED], "Nothing is queued."])
        )
    for text in (*report.notes, *problems):
        log.warning("%s", text)


def _fetch_slide_encoder(name: str | None) -> None:
    if not name:
        return
    parsed = SlideEncoderName.parse(name)
    if parsed.record:
        find_slide_encoder_files(parsed)
    else:
        import_own_code("--slide-encoder", name)


def _check_encoder(folder: OutputFolder, settings: Settings, trained_on: Recipe | None) -> None:
    """Fetch the weights, since nodes often have no internet, and refuse another recipe."""
    recipe = stored_recipe(folder, settings) or trained_on
    weights = find_weights(settings.encoder)
    if settings.precision == "int8" and settings.gpus:
        raise InputError("int8 is encoded on CPUs. Add --gpus 0, or choose --precision auto.")
    if weights.path is None:  # A user's own encoder has no weights file to compare.
        import_own_code("--encoder", settings.encoder)
        return
    pooling = weights.as_in(recipe.identity if recipe else None).record.pooling
    if recipe and (recipe.weights_sha256, recipe.pooling) != (weights.sha256, pooling):
        holder = "The model" if recipe is trained_on else folder.root
        raise InputError(
            f"{holder} has another recipe: its encoder is {recipe.encoder}, with other weights or "
            f"pooling than {settings.encoder}. Give that encoder, or another folder with --out."
        )
    needed_gb = math.ceil(weights.path.stat().st_size / 2**30 + WORKER_GB * max(1, settings.gpus))
    if 0 < _gigabytes(settings.memory) < needed_gb:
        log.warning("This encoder may need --memory %dG, and not %s.", needed_gb, settings.memory)


def _gigabytes(memory: str) -> float:
    """Convert Slurm's way to write memory, in which a bare number is megabytes."""
    if memory.isdecimal():
        return int(memory) * _GB_IN_UNIT["M"]
    return int(memory[:-1]) * _GB_IN_UNIT[memory[-1]]
