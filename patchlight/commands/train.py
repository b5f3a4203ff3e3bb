"""`train`, and `run`, which extracts first."""

import logging
from typing import Unpack

from patchlight.commands.arguments import (
    as_path,
    labels_for,
    require_named_encoder,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    writable_folder,
)
from patchlight.commands.keywords import AnyPath, AnyTable, RunKeywords, TrainKeywords
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError, StoppedError
from patchlight.features.feature_set import FeatureSet, split_source
from patchlight.features.geometry import with_geometry
from patchlight.pipeline.evaluation.confounders import site_cautions
from patchlight.pipeline.training.job import TrainingJob
from patchlight.pipeline.training.other_features import refuse_other_tiling
from patchlight.pipeline.training.request import Request
from patchlight.progress import Progress, silent
from patchlight.report.page import write_report
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import read_metrics

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def train(
    features: AnyPath,
    *,
    labels: AnyTable,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[TrainKeywords],
) -> Result:
    """Cross-validate a model on stored features, save it, and draw out-of-fold heatmaps."""
    folder = writable_folder(out)
    stored = stored_features(as_path(features), folder)
    recipe = stored.recipe_settings()
    resolved = settings_for(TrainKeywords, settings, config, folder, recipe)
    # A folder may hold patch features and vectors, and only `features` says which are meant.
    resolved = resolved.model_copy(update={"slide_encoder": recipe.get("slide_encoder")})
    table = labels_for(labels, stored.outcomes, resolved, need_labels=True)
    source, label = split_source(as_path(features))
    if label is None and (vectors := OutputFolder(source).vectors).is_dir():
        log.info("Training on patch features. For the slide vectors, give %s.", vectors)
    request = Request(folder, table, resolved, OutputFolder(source))
    return _train(request, with_geometry(stored, table, resolved), progress)


@stopping_on_disk_errors()
def run(
    slides: AnyPath,
    *,
    labels: AnyTable,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[RunKeywords],
) -> Result:
    """From slides and their labels to a model, out-of-fold results and heatmaps."""
    folder = writable_folder(out)
    resolved = settings_for(RunKeywords, settings, config, folder)
    require_named_encoder(resolved, settings, config)
    batch = slide_batch(slides, labels, folder, resolved, progress, need_labels=True)
    assert batch.labels is not None
    request = Request(folder, batch.labels, resolved)
    request.check()
    if not resolved.overwrite:
        refuse_other_tiling(batch)
    task, cohort = request.read(batch.labels.rows)
    for paragraph in request.describe(task, cohort, batch.labels.rows):
        log.info("%s", paragraph)
    for caution in site_cautions(task, cohort, batch.labels.site, resolved):
        log.warning("%s", caution)
    stored = batch.features(batch.extract())
    try:
        return _train(request, stored, progress)
    except InputError as error:
        raise StoppedError(
            f"{error}\nFeatures are kept, and {folder.slides} has every slide's status."
        ) from error


def _train(request: Request, features: FeatureSet, progress: Progress) -> Result:
    features = TrainingJob(request, progress, write_report).run(features)
    return summarise(request.folder.root, features.outcomes.values(), read_metrics(request.folder))
