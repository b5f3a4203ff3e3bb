"""`calibrate`: a saved model, fitted to another lab's slides."""

import logging
from pathlib import Path
from typing import Unpack

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.columns import columns_text
from patchlight.cohort.discovery import find_slides
from patchlight.cohort.labels import Labels
from patchlight.commands.arguments import (
    as_path,
    require_named_encoder,
    slide_batch,
    stopping_on_disk_errors,
    writable_folder,
)
from patchlight.commands.evaluate import read_truth
from patchlight.commands.keywords import AnyPath, AnyTable, CalibrateKeywords
from patchlight.commands.predict import require_recipe_of, settings_of_model
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError
from patchlight.features.feature_set import (
    FeatureSet,
    find_features,
    holds_features,
)
from patchlight.features.geometry import with_geometry
from patchlight.models.devices import resolve_devices, use_cpus
from patchlight.pipeline.cautions import map_cautions
from patchlight.pipeline.evaluation.map_check import check_maps
from patchlight.progress import Progress, silent
from patchlight.store.folder import OutputFolder, check_writable
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo, find_model
from patchlight.store.recipe import Origin, require_origin
from patchlight.store.records import digest
from patchlight.store.settings import Settings
from patchlight.tasks.catalog import task_of
from patchlight.text import listing

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
def calibrate(
    model: AnyPath,
    slides: AnyPath,
    *,
    labels: AnyTable,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[CalibrateKeywords],
) -> Result:
    """Fit a model's calls, false-alarm rates and novelty to a few of another lab's slides.

    The new model, in `out`, has the same weights. Background slides alone do for the last two.
    """
    (model_folder, info), folder = find_model(as_path(model)), OutputFolder(as_path(out))
    extracted, task = OutputFolder(folder.root / "calibration"), task_of(info)
    resolved = settings_of_model(info, CalibrateKeywords, settings, config, extracted)
    info.require_named(resolved.model_class)
    weights = info.read_weights(model_folder)
    _check_out(folder, model_folder)
    if holds_features(source := as_path(slides)):
        features = find_features(source)
    else:
        require_named_encoder(resolved, settings, config)
        features = _extracted(source, labels, info, extracted, resolved, progress)
    table = read_truth(labels, features.outcomes, resolved, info)
    features = with_geometry(_usable(features, table, info), table, resolved)

    # Imported only now, so that a refusal does not wait for torch.
    from patchlight.features.bag_store import BagStore
    from patchlight.pipeline.prediction.new_lab import for_lab
    from patchlight.pipeline.prediction.saved_model import SavedModel, save_model

    bags = BagStore(features, features.files, info.needs_positions, progress)
    features = features.with_failures(bags.damaged)
    rows, columns = task.truth(table, features.files)
    log.info("%s", columns_text(columns))
    cohort = Cohort(rows, task.outputs, {slide: str(row.label) for slide, row in rows.items()})
    with use_cpus(resolved.workers):
        saved = SavedModel.load(model_folder, info, resolve_devices(resolved.local_device)[0])
        fitted, seen = for_lab(saved, task, cohort, features, bags)
    rates = fitted.calibration.false_alarms
    check = check_maps([glance.judged(rates) for glance in seen])
    # So few slides can raise the caution about the map, but cannot clear it.
    if check and not check.tells_apart and rates != info.calibration.false_alarms:
        fitted = fitted.model_copy(update={"map_check": check})
    if folder.model.exists() and not resolved.overwrite and find_model(folder.model)[1] != fitted:
        raise InputError(
            f"{folder.root} holds another calibration. Choose another folder with --out, or "
            "replace it with --overwrite."
        )
    save_model(folder.model, fitted, weights)
    cautions = [
        *(c for column in columns for c in column.cautions),
        *map_cautions(Metrics(), fitted),
    ]
    metrics = Metrics(model_id=fitted.model_id, cautions=cautions)
    log.info("Fitted to this lab: %s.", listing(fitted.lab.fitted if fitted.lab else ()))
    return summarise(folder.root, features.outcomes.values(), metrics)


def _check_out(folder: OutputFolder, model_folder: Path) -> None:
    is_source = model_folder.resolve() in (folder.model.resolve(), folder.root.resolve())
    is_trained = folder.model.exists() and not find_model(folder.model)[1].lab
    if folder.is_ours() or is_source or is_trained:
        raise InputError(
            f"{folder.root} holds a result or a trained model. Choose another folder with --out."
        )
    check_writable(folder.root)


def _extracted(
    source: Path,
    labels: AnyTable,
    info: ModelInfo,
    folder: OutputFolder,
    settings: Settings,
    progress: Progress,
) -> FeatureSet:
    """The features of the slides that the table lists, made as the model's own were."""
    recipe, listed = require_recipe_of(info), settings.model_copy(update={"only_listed": True})
    table = read_truth(labels, find_slides(source), settings, info)
    task_of(info).truth(table, table.rows)
    batch = slide_batch(source, labels, writable_folder(folder.root), listed, progress)
    outcomes = batch.extract(lambda loaded: _check_origin(info, Origin.of(loaded)), recipe)
    return batch.features(outcomes)


def _usable(features: FeatureSet, table: Labels, info: ModelInfo) -> FeatureSet:
    """The labelled slides. The model's own would say nothing of how it does on new ones."""
    labelled = features.only(list(table.labelled(features.outcomes)))
    if not (files := labelled.files):
        raise InputError(f"No labelled slide can be used.\n{labelled.why_unusable()}")
    _check_origin(info, labelled.origin())
    if seen := [slide for slide in files if digest(files[slide].slide_id) in info.training_slides]:
        raise InputError(
            f"The model was fitted on {listing(seen)}, so it would seem better than it is. Give "
            "slides that it has not seen."
        )
    return labelled


def _check_origin(info: ModelInfo, origin: Origin) -> None:
    remedy = "Give features, or an --encoder, of the model's recipe."
    require_origin(info.origin, origin, "The model", remedy)
