"""`predict`."""

from pathlib import Path
from typing import Any

from patchlight.errors import InputError
from patchlight.pipeline.cluster.shards import shard_of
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
from patchlight.pipeline.config import write_config
from patchlight.pipeline.extraction.outcomes import add_to_manifest
from patchlight.pipeline.features.placing import place_features
from patchlight.pipeline.features.recipe import Origin
from patchlight.pipeline.features.source import folder_features, holds_features
from patchlight.pipeline.progress import Progress, silent
from patchlight.pipeline.results.prediction_job import PredictionJob
from patchlight.pipeline.settings import PredictSettings
from patchlight.pipeline.training.model_info import find_model


@stopping_on_disk_errors()
def predict(
    model: AnyPath,
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Give labels and heatmaps for new slides, or for their stored features."""
    model_folder, info = find_model(as_path(model))
    folder, source, recipe = writable_folder(out), as_path(slides), info.origin.recipe
    as_trained = {**dict(info.tissue or {}), **(recipe.settings() if recipe else {})}
    resolved = settings_for(PredictSettings, settings, config, folder, as_trained)

    if holds_features(source):
        found = stored_features(source, folder)
        cohort = {name: file.path for name, file in found.files.items()}
        table = labels_for(labels, found.outcomes, resolved, need_labels=False) if labels else None
        job = PredictionJob(folder, model_folder, info, table, resolved, progress)
        job.check()
        if found.files:
            job.check_origin(found.origin())
        sizes = {name: one.patches or 0 for name, one in found.outcomes.items()}
        paths = {name: Path(one.path or one.features_from) for name, one in found.outcomes.items()}
        found = found.only(shard_of(sizes, table, resolved.shard))
        place_features(found, table, resolved)
        write_config(folder, resolved)
        add_to_manifest(folder, paths)
    elif recipe is None:
        raise InputError(
            "The model was trained on another tool's features, so patchlight cannot make them "
            "from slides. Extract them with that tool, and give their folder."
        )
    else:
        batch = slide_batch(source, labels, folder, resolved, progress)
        cohort = dict(batch.slides)
        job = PredictionJob(folder, model_folder, info, batch.labels, resolved, progress)
        job.check()
        outcomes = batch.extract(check=lambda made: job.check_origin(Origin.of(made)))
        found = folder_features(folder, only=outcomes)
    job.run(found, cohort)
    return summarise(folder.root, found.outcomes.values())
