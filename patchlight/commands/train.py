"""`train`, and `run`, which extracts first."""

from typing import Unpack

from patchlight.commands.arguments import (
    as_path,
    labels_for,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    writable_folder,
)
from patchlight.commands.keywords import AnyPath, RunKeywords, TrainKeywords
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError, StoppedError
from patchlight.features.feature_set import FeatureSet, folder_features
from patchlight.features.geometry import with_geometry
from patchlight.pipeline.training.job import TrainingJob
from patchlight.progress import Progress, silent
from patchlight.report.page import write_report
from patchlight.store.result import read_metrics


@stopping_on_disk_errors()
def train(
    features: AnyPath,
    *,
    labels: AnyPath,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[TrainKeywords],
) -> Result:
    """Cross-validate a model on stored features, save it, and draw out-of-fold heatmaps."""
    folder = writable_folder(out)
    stored = stored_features(as_path(features), folder)
    resolved = settings_for(TrainKeywords, settings, config, folder, stored.recipe_settings())
    table = labels_for(labels, stored.outcomes, resolved, need_labels=True)
    job = TrainingJob(folder, table, resolved, progress)
    return _train_and_report(job, with_geometry(stored, table, resolved))


@stopping_on_disk_errors()
def run(
    slides: AnyPath,
    *,
    labels: AnyPath,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[RunKeywords],
) -> Result:
    """From slides and their labels to a model, out-of-fold results and heatmaps."""
    folder = writable_folder(out)
    resolved = settings_for(RunKeywords, settings, config, folder)
    batch = slide_batch(slides, labels, folder, resolved, progress, need_labels=True)
    assert batch.labels is not None
    job = TrainingJob(folder, batch.labels, resolved, progress)
    job.check()
    stored = folder_features(folder, only=batch.extract())
    try:
        return _train_and_report(job, stored)
    except InputError as error:
        failed = summarise(folder.root, stored.outcomes.values()).failed
        first = "".join(f" {slide}: {reason}" for slide, reason in list(failed.items())[:1])
        raise StoppedError(
            f"{error}\nFeatures are kept. Of {len(stored.outcomes):,} slides, "
            f"{len(stored.files):,} are usable; {folder.table('slides')} says why the others "
            f"are not.{first}"
        ) from error


def _train_and_report(job: TrainingJob, features: FeatureSet) -> Result:
    features, is_new = job.run(features)
    if is_new or not job.folder.report.exists():
        write_report(job.folder)
    return summarise(job.folder.root, features.outcomes.values(), read_metrics(job.folder))
