"""`train`, and `run`, which extracts first."""

from typing import Any

from patchlight.errors import InputError, StoppedError
from patchlight.pipeline.commands.arguments import (
    AnyPath,
    as_path,
    labels_for,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    writable_folder,
)
from patchlight.pipeline.commands.result import Result, summarise
from patchlight.pipeline.features.placing import place_features
from patchlight.pipeline.features.source import folder_features
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.settings import RunSettings, TrainSettings
from patchlight.pipeline.training.job import TrainingJob


@stopping_on_disk_errors()
def train(
    features: AnyPath,
    *,
    labels: AnyPath,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Cross-validate a model on stored features, save it, and draw out-of-fold heatmaps."""
    folder = writable_folder(out)
    found = stored_features(as_path(features), folder)
    resolved = settings_for(TrainSettings, settings, config, folder, found.recipe_settings())
    table = labels_for(labels, found.outcomes, resolved, need_labels=True)
    place_features(found, table, resolved)
    metrics = TrainingJob(folder, table, resolved, progress).run(found)
    return summarise(folder.root, found.outcomes.values(), metrics)


@stopping_on_disk_errors()
def run(
    slides: AnyPath,
    *,
    labels: AnyPath,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """From slides and their labels to a model, out-of-fold results and heatmaps."""
    folder = writable_folder(out)
    resolved = settings_for(RunSettings, settings, config, folder)
    batch = slide_batch(slides, labels, folder, resolved, progress, need_labels=True)
    assert batch.labels is not None
    job = TrainingJob(folder, batch.labels, resolved, progress)
    job.check()
    found = folder_features(folder, only=batch.extract())
    try:
        metrics = job.run(found)
    except InputError as error:
        failed = summarise(folder.root, found.outcomes.values()).failed
        first = "".join(f" {slide}: {reason}" for slide, reason in list(failed.items())[:1])
        raise StoppedError(
            f"{error}\nFeatures are kept. Of {len(found.outcomes):,} slides, {len(found.files):,} "
            f"are usable; {folder.table('slides')} says why the others are not.{first}"
        ) from error
    return summarise(folder.root, found.outcomes.values(), metrics)
