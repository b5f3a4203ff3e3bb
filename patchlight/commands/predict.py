"""`predict`: a saved model on new slides or features."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from patchlight.cluster.shards import shard_of
from patchlight.commands.arguments import (
    as_path,
    labels_for,
    passed_over_slides,
    require_named_encoder,
    require_table,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    writable_folder,
)
from patchlight.commands.keywords import AnyPath, AnyTable, PredictKeywords
from patchlight.commands.result import Result, summarise
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, holds_features
from patchlight.features.geometry import with_geometry
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.reused_names import guard_predictions, withdraw_predictions
from patchlight.pipeline.prediction.arrivals import extract_arrived
from patchlight.pipeline.prediction.job import PredictionJob
from patchlight.pipeline.prediction.regions import require_regions, require_roi_option
from patchlight.progress import Progress, silent
from patchlight.report.page import write_report
from patchlight.store.config import write_stage_config
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics, read_metrics
from patchlight.store.migration import migrate_predictions
from patchlight.store.model_info import ModelInfo, find_model
from patchlight.store.outcomes import Outcome, add_to_manifest
from patchlight.store.recipe import Origin, Recipe
from patchlight.store.result import read_result
from patchlight.store.settings import Settings


@stopping_on_disk_errors()
def predict(
    model: AnyPath,
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Unpack[PredictKeywords],
) -> Result:
    """Give labels and heatmaps for new slides, or for their stored features."""
    model_folder, info = find_model(as_path(model))
    folder, source = writable_folder(out), as_path(slides)
    require_table(labels, settings)
    resolved = settings_of_model(info, PredictKeywords, settings, config, folder)
    job = partial(PredictionJob, folder, model_folder, info, settings=resolved, progress=progress)

    if holds_features(source):
        features = stored_features(source, folder)
        table = None
        if labels is not None:
            table = labels_for(labels, features.outcomes, resolved, need_labels=False)
        predicting = job(table)
        _require_drawn(features, settings)
        features, cohort = _share_of_features(predicting, features)
        features, held_back = _admitted(predicting, features)
    else:
        require_recipe_of(info)
        require_named_encoder(resolved, settings, config)
        require_roi_option(info, resolved)
        batch = slide_batch(
            source, labels, folder, resolved, progress, trained_classes=info.roi_classes
        )
        predicting, cohort = job(batch.labels), list(batch.slides)
        predicting.check()
        outcomes, held_back = extract_arrived(batch, partial(_extract, predicting))
        features = batch.features(outcomes)
    features = predicting.run(features, cohort, write_report)
    metrics = read_metrics(folder)
    cautions = Metrics(cautions=metrics.cautions, caution_codes=metrics.caution_codes)
    return summarise(folder.root, {**features.outcomes, **held_back}.values(), cautions)


def settings_of_model(
    info: ModelInfo,
    accepted: type,
    given: Mapping[str, Any],
    config: AnyPath | None,
    folder: OutputFolder,
) -> Settings:
    """The settings for predicting, which unless given are those that the model was trained with."""
    recipe = info.origin.recipe
    as_trained = {**dict(info.tissue or {}), **(recipe.settings() if recipe else {})}
    if info.roi_classes:
        as_trained["roi_class"] = info.roi_classes
    # What `tile` or `extract` left in the folder must not beat the model's own settings.
    result = read_result(folder)
    is_continued = result and result.model and result.model.model_id == info.model_id
    settings = settings_for(
        accepted, given, config, folder, as_trained, () if is_continued else as_trained
    )
    return settings.model_copy(update={"covariate": info.covariates, "site": None})


def require_recipe_of(info: ModelInfo) -> Recipe:
    if info.origin.recipe is None:
        raise InputError(
            "The model was trained on another tool's features, so patchlight cannot make them "
            "from slides. Extract them with that tool, and give their folder to 'predict'."
        )
    return info.origin.recipe


def _extract(job: PredictionJob, batch: SlideBatch) -> dict[str, Outcome]:
    return batch.extract(lambda loaded: job.check_origin(Origin.of(loaded)), job.info.origin.recipe)


def _share_of_features(job: PredictionJob, features: FeatureSet) -> tuple[FeatureSet, list[str]]:
    """This shard's features and the whole cohort's names, once the job is known to be possible."""
    passed_over = passed_over_slides(features.outcomes, job.labels, job.settings)
    features = features.only([slide for slide in features.outcomes if slide not in passed_over])
    job.check()
    if features.files:
        job.check_origin(features.origin())
    outcomes = features.outcomes
    sizes = {name: outcome.patches or 0 for name, outcome in outcomes.items()}
    share = features.only(shard_of(sizes, job.labels, job.settings))
    share = with_geometry(share, job.labels, job.settings, job.info.origin)
    require_regions(job.info, share)
    write_stage_config(job.folder, job.settings)
    add_to_manifest(job.folder, {s: Path(o.path or o.features_from) for s, o in outcomes.items()})
    return share, list(features.files)


def _require_drawn(features: FeatureSet, given: Mapping[str, Any]) -> None:
    """Refuse a --roi or --masks that stored features were not made with."""
    inputs = [file.inputs for file in features.files.values() if file.inputs]
    was_used = {
        "roi": any(each.roi_sha256 for each in inputs),
        "masks": any(each.mask_sha256 for each in inputs),
    }
    for name, is_used in was_used.items():
        if given.get(name) and not is_used:
            raise InputError(
                f"--{name} chooses patches of slides, and these are stored features that were made "
                "without it. Give the slides, or leave the option out."
            )


def _admitted(job: PredictionJob, features: FeatureSet) -> tuple[FeatureSet, dict[str, Outcome]]:
    """The features to predict from, and the slides whose names another scan's result holds."""
    outcomes = dict(features.outcomes)
    for slide, file in features.files.items():
        if outcomes[slide].inputs is None:
            outcomes[slide] = outcomes[slide].model_copy(update={"features_id": file.slide_id})
    # A table's exclusion is meant for the slide's result, wherever its features are now.
    offered = [o for o in outcomes.values() if o.scan_id or o.status != "excluded"]
    turned_away, replaced = guard_predictions(job.folder, offered, job.settings.overwrite)
    migrate_predictions(job.folder)
    withdraw_predictions(job.folder, replaced)
    admitted = [slide for slide in outcomes if slide not in turned_away]
    return replace(features, outcomes=outcomes).only(admitted), turned_away
