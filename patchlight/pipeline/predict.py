"""`predict`: a saved model on new slides or features."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from patchlight.addons.drift.measures import measure_drift, with_training_cohort
from patchlight.atomic import until_settled
from patchlight.cautions import CautionKind
from patchlight.cluster.shards import shard_of
from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress, silent, threaded_map
from patchlight.devices import resolve_devices, use_cpus
from patchlight.errors import InputError, StoppedError
from patchlight.features.feature_set import FeatureSet, holds_features
from patchlight.features.geometry import with_geometry
from patchlight.own_code import is_own_code
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    labels_for,
    passed_over_slides,
    require_named_encoder,
    require_table,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    takes_settings,
    with_trained_patient_column,
    writable_folder,
)
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import guard_predictions, withdraw_predictions
from patchlight.pipeline.prediction.arrivals import extract_arrived
from patchlight.pipeline.prediction.heatmap_files import (
    drawing_threads,
    remove_heatmaps,
    remove_stale_heatmaps,
)
from patchlight.pipeline.prediction.plan import (
    Plan,
    plan_patients,
    require_regions,
    require_roi_option,
)
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.pipeline.result import Result, summarise
from patchlight.report.cautions import metrics_of, with_cautions
from patchlight.report.page import write_report
from patchlight.settings import Settings
from patchlight.store.config import write_config, write_stage_config
from patchlight.store.folder import OutputFolder, is_intact, name_problem
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.model_info import ModelInfo, find_model
from patchlight.store.outcomes import (
    Outcome,
    add_to_manifest,
    printable,
    read_outcomes,
    write_outcomes,
    write_slides_table,
)
from patchlight.store.predictions import SlidePrediction, dated, read_predictions
from patchlight.store.recipe import Origin, Recipe, require_origin
from patchlight.store.records import digest
from patchlight.store.replacement import replace_result
from patchlight.store.result import (
    UNRECORDED,
    ResultRecord,
    check_result,
    clear_tables,
    has_unrecorded_result,
    migrate_predictions,
    read_result,
    refuse_replacing,
    stored_predictions,
)
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.text import listing

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictionJob:
    """The work of `predict` in one output folder."""

    folder: OutputFolder
    model_folder: Path
    info: ModelInfo
    labels: Labels | None
    settings: Settings
    progress: Progress

    @cached_property
    def task(self) -> Task:
        return task_of(self.info).showing(self.settings.positive).at(self.settings.horizon)

    def check(self) -> ResultRecord:
        asked = {"model id": self.info.model_id, "positive": self.task.positive}
        check_result(self.folder, "predict", asked, self.settings.overwrite)
        if has_unrecorded_result(self.folder) and not self.settings.overwrite:
            stored = read_predictions(self.folder, self.info.model_id)
            if not stored or len(stored) < len(self.folder.prediction_files()):
                refuse_replacing(self.folder, UNRECORDED)
        named = self.settings.model if is_own_code(self.settings.model) else None
        self.info.require_named(self.settings.model_class or named)
        self.info.read_weights(self.model_folder)
        new_covariates(self.labels, self.labels.rows if self.labels else (), self.info)
        model = self.info.model_copy(update={"training_slides": ()})
        place = printable(self.model_folder.resolve()) if self.info.training_patients else ""
        return ResultRecord(kind="predict", asked=asked, model=model, model_folder=place)

    def check_origin(self, origin: Origin) -> None:
        remedy = "Give features, or an --encoder, of the model's recipe."
        require_origin(self.info.origin, origin, f"The model in {self.model_folder}", remedy)

    def run(
        self, features: FeatureSet, cohort: Collection[str], report: Callable[[OutputFolder], None]
    ) -> FeatureSet:
        """Predict `features`, this job's share of `cohort`. Gives them without the damaged ones."""
        folder, record = self.folder, self.check()
        if features.files:
            self.check_origin(features.origin())
        require_regions(self.info, features)
        migrate_predictions(folder)
        result = read_result(folder)
        is_unknown = has_unrecorded_result(folder) and self.settings.overwrite
        is_replacing = result.asked != record.asked if result else is_unknown
        # Shards cannot tell which of them is the last, so they replace a result in its place.
        if is_replacing and self.settings.shard is None:
            folder = folder.staged(digest(record.asked))
        elif is_replacing:
            clear_tables(folder)
            folder.remove_exports(*(path.stem for path in folder.prediction_files()))
            remove_stale_heatmaps(folder, self.info.model_id, spare=cohort)
        write_config(folder.config, self.settings)
        record.save(folder.result)
        features = self._update(folder, features, report)
        if folder.home != folder.root:
            replace_result(folder, _require_whole)
        return features

    def _update(
        self, folder: OutputFolder, features: FeatureSet, report: Callable[[OutputFolder], None]
    ) -> FeatureSet:
        stored = read_predictions(folder, self.info.model_id)
        plan = plan_patients(
            folder, self.info, self.task, features, stored, self.labels, self.settings
        )
        for slide in features.outcomes.keys() - features.files.keys():
            if name_problem(slide) is None:
                folder.remove_prediction(slide)
        write_outcomes(folder, features.outcomes.values())
        try:
            damaged = self._predict(folder, plan, stored) if plan.patients else {}
            write_outcomes(
                folder, plan.features.with_failures(damaged).only(damaged).outcomes.values()
            )
        finally:
            write_slides_table(folder)
            for predictions in until_settled(lambda: stored_predictions(folder)):
                write_prediction_tables(folder, self.task, predictions.values())
        metrics = read_metrics(folder)
        if not metrics.model_id:
            metrics = metrics_of(self.info, self.task, "prediction")
        if not metrics.slide:
            has_patients = any(p.patient != p.slide for p in predictions.values())
            metrics |= Metrics(has_patients=has_patients)
        outcomes = read_outcomes(folder).values()
        drift = measure_drift(self._with_cohort(), predictions, outcomes, metrics.drift)
        metrics |= Metrics(drift=drift)
        metrics = with_cautions(metrics, self.info, predictions.values(), outcomes, folder)
        if write_metrics(folder, metrics) or plan.patients or not is_intact(folder.report):
            report(folder)
        return features.with_failures({s: why for s, why in damaged.items() if s in features.files})

    def _with_cohort(self) -> ModelInfo:
        """An earlier release's model has no record of its cohort, but may still lie beside it."""
        trained = OutputFolder(self.model_folder.parent)
        if not self.info.training_cohort:
            with suppress(InputError):
                own = stored_predictions(trained).values()
                if own and all(p.fold and p.model_id == self.info.model_id for p in own):
                    return with_training_cohort(self.info, own, read_outcomes(trained))
        return self.info

    def _predict(
        self, folder: OutputFolder, plan: Plan, stored: Mapping[str, SlidePrediction]
    ) -> dict[str, str]:
        """Predict, draw and store each patient. Gives the reason for each damaged slide."""
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.features.bag_store import BagStore
        from patchlight.pipeline.prediction.predictor import Predictor, SavedModel, draw_slide

        info, features, damaged = self.info, plan.features, {}
        saved = SavedModel.load(
            self.model_folder, info, resolve_devices(self.settings.local_device)[0]
        )
        predictor = Predictor(info, self.task, saved.folds, info, saved.meter, saved.baseline)

        def process(patient: str) -> int:
            bags = BagStore(features, plan.patients[patient], info.needs_positions)
            damaged.update(bags.damaged)
            slides = [slide for slide in plan.patients[patient] if slide not in bags.damaged]
            for prediction, scores in (
                predictor.predict(bags, patient, slides, plan.covariates) if slides else []
            ):
                earlier = stored.get(prediction.slide)
                prediction = dated(prediction, earlier).model_copy(
                    update=self._facts(plan, prediction, slides)
                )
                if not (earlier and earlier.predicted_at == prediction.predicted_at):
                    folder.remove_exports(prediction.slide)
                if prediction.slide in plan.companions:
                    prediction = prediction.model_copy(
                        update={"findings": stored[prediction.slide].findings}
                    )
                else:
                    if earlier and _said_on_maps(earlier) != _said_on_maps(prediction):
                        remove_heatmaps(folder, prediction.slide)
                    prediction = draw_slide(folder, features, predictor, prediction, scores)
                prediction.save(folder.prediction(prediction.slide))
            return len(plan.patients[patient])

        threads = drawing_threads(self.settings.workers)
        done, total = 0, sum(map(len, plan.patients.values()))
        with use_cpus(self.settings.workers):
            for slides in threaded_map(process, plan.patients, threads, ahead=threads):
                self.progress("Scoring slides", done := done + slides, total)
        return damaged

    def _facts(
        self, plan: Plan, prediction: SlidePrediction, slides: list[str]
    ) -> dict[str, object]:
        slide_digest = digest(plan.features.files[prediction.slide].slide_id)
        return {
            "inputs_digest": plan.inputs(self.info, self.task, prediction.patient, slides),
            "in_training": slide_digest in self.info.training_slides,
            "patient_in_training": self.info.was_trained_on(prediction.patient),
        }


def _said_on_maps(prediction: SlidePrediction) -> object:
    """What a slide's heatmaps tell that depends on more than its features and the model."""
    return prediction.patient_in_training, prediction.covariates, list(prediction.of_slide.risks)


def _require_whole(staged: OutputFolder) -> None:
    if read_result(staged) is None or not is_intact(staged.report):
        raise StoppedError(
            f"Another job has written {staged.root} meanwhile. Run the command again."
        )


@stopping_on_disk_errors()
@takes_settings
def predict(
    model: AnyPath,
    slides: AnyPath,
    *,
    out: AnyPath,
    labels: AnyTable | None = None,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Give labels and heatmaps for new slides.

    The encoder, overlap and tissue settings are the model's own, whatever default is shown below.

    Args:
        model: The output folder of train, run or calibrate, or its model/.
        slides: Slides as for run, or features as for train.
        out: The output folder.
        labels: A table: slide and, as needed, patient, label, mpp and exclude.
        config: A YAML file of settings. A flag beats it.
    """
    model_folder, info = find_model(as_path(model))
    folder, source = writable_folder(out), as_path(slides)
    require_table(labels, settings)
    resolved = settings_of_model(info, "predict", settings, config, folder)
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
    command: str,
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
        command, given, config, folder, as_trained, () if is_continued else as_trained
    )
    if settings.roi and info.roi_classes and {*settings.roi_class} != {*info.roi_classes}:
        classes = listing(settings.roi_class) or "every class"
        log.warning(
            "%s", CautionKind.OTHER_REGIONS(trained=listing(info.roi_classes), given=classes)
        )
    settings = with_trained_patient_column(settings, info)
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
