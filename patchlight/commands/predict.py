"""`predict`: a saved model on new slides or features."""

import logging
from pathlib import Path
from typing import Unpack

from patchlight.cluster.shards import shard_of
from patchlight.commands.arguments import (
    as_path,
    labels_for,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    writable_folder,
)
from patchlight.commands.keywords import AnyPath, PredictKeywords
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError
from patchlight.features.feature_set import folder_features, holds_features
from patchlight.features.geometry import with_geometry
from patchlight.pipeline.prediction.job import PredictionJob
from patchlight.progress import Progress, silent
from patchlight.report.page import write_report
from patchlight.store.config import write_config
from patchlight.store.model_info import find_model
from patchlight.store.outcomes import add_to_manifest
from patchlight.store.recipe import Origin

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def predict(
    model: AnyPath,
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyPath | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[PredictKeywords],
) -> Result:
    """Give labels and heatmaps for new slides, or for their stored features."""
    model_folder, info = find_model(as_path(model))
    folder, source, recipe = writable_folder(out), as_path(slides), info.origin.recipe
    as_trained = {**dict(info.tissue or {}), **(recipe.settings() if recipe else {})}
    resolved = settings_for(PredictKeywords, settings, config, folder, as_trained)

    if holds_features(source):
        features = stored_features(source, folder)
        cohort = {name: file.path for name, file in features.files.items()}
        table = (
            labels_for(labels, features.outcomes, resolved, need_labels=False) if labels else None
        )
        job = PredictionJob(folder, model_folder, info, table, resolved, progress)
        job.check()
        if features.files:
            job.check_origin(features.origin())
        sizes = {name: outcome.patches or 0 for name, outcome in features.outcomes.items()}
        paths = {
            name: Path(outcome.path or outcome.features_from)
            for name, outcome in features.outcomes.items()
        }
        features = with_geometry(
            features.only(shard_of(sizes, table, resolved.shard)), table, resolved
        )
        write_config(folder.config, resolved)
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
        features = folder_features(folder, only=outcomes)
    features, is_new = job.run(features, cohort)
    if is_new or not folder.report.exists():
        write_report(folder)
    if is_new and folder.metrics.exists():
        log.warning("metrics.json is from before these slides. Run 'patchlight evaluate' again.")
    return summarise(folder.root, features.outcomes.values())
