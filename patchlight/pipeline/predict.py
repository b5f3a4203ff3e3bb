"""`predict`: a saved model on new slides or features."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchlight.atomic import until_settled
from patchlight.cautions import CAUTIONS_LOGGER, CautionKind
from patchlight.cluster.shards import shard_of
from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress, map_files, silent
from patchlight.devices import resolve_devices
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet, holds_features
from patchlight.features.geometry import with_geometry
from patchlight.file_index import file_index
from patchlight.own_code import is_own_code
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    labels_for,
    passed_over_slides,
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
from patchlight.pipeline.named_model import open_model, require_usable_encoder
from patchlight.pipeline.prediction.arrivals import extract_arrived
from patchlight.pipeline.prediction.heatmap_files import (
    remove_heatmaps,
    remove_stale_heatmaps,
)
from patchlight.pipeline.prediction.plan import (
    Plan,
    index_heatmaps,
    plan_patients,
    require_regions,
    require_roi_option,
    with_training_flags,
)
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.pipeline.result import Result, summarise
from patchlight.report.cautions import metrics_of, with_cautions
from patchlight.report.page import write_report
from patchlight.report.sections import NewPredictions, with_prediction_metrics
from patchlight.settings import Settings
from patchlight.store.config import write_config, write_step_config
from patchlight.store.folder import OutputFolder, is_intact, name_problem
from patchlight.store.journal import open_journal
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.model_info import ModelInfo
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
from patchlight.store.replacement import replace_result, stop_for_other_job
from patchlight.store.result import RECORD_IS_LOST, ResultRecord, open_result, refuse_replacing
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of
from patchlight.text import listing
from patchlight.threads import use_cpus

if TYPE_CHECKING:
    from patchlight.pipeline.prediction.predictor import Predictor

log = logging.getLogger(__name__)

# A smaller folder's summaries are made about as quickly as the journal would check them.
FEWEST_TO_JOURNAL = 100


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
    """Predict new slides with a trained model, and draw their heatmaps.

    The encoder and the tiling are the model's own, and not the defaults of other commands. If you
    change the overlap or a tissue setting, the prediction is not calibrated and has no
    false-alarm rates.

    Args:
        model: The output folder of run, train or calibrate, the model/ folder in it, or
            hf-hub:OWNER/REPO.
        slides: A slide, a folder of slides, a table of their paths, or a folder of features.
        out: The output folder.
        labels: A table with the column slide, and any of patient, label, mpp and exclude.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    model_folder, info = open_model(model)
    folder = writable_folder(out)
    source = as_path(slides)
    require_table(labels, settings)
    resolved = settings_of_model(info, "predict", settings, config, folder)

    with file_index(folder.root):
        if holds_features(source):
            features = stored_features(source, folder)
            table = None
            if labels is not None:
                table = labels_for(labels, features.outcomes, resolved, need_labels=False)
            job = PredictionJob(folder, model_folder, info, table, resolved, progress)
            refuse_unused_regions(features, settings)
            features, cohort = _shard_of_features(job, features)
            features, held_back = _admit_features(job, features)
        else:
            require_recipe_of(info)
            require_usable_encoder(resolved, settings, config)
            require_roi_option(info, resolved)
            batch = slide_batch(
                source, labels, folder, resolved, progress, trained_classes=info.roi_classes
            )
            cohort = list(batch.slides)
            job = PredictionJob(folder, model_folder, info, batch.labels, resolved, progress)
            job.check()
            outcomes, held_back = extract_arrived(batch, partial(_extract, job))
            features = batch.features(outcomes)
        features = job.run(features, cohort)
    metrics = read_metrics(folder)
    cautions = Metrics(cautions=metrics.cautions, caution_codes=metrics.caution_codes)
    return summarise(folder.root, {**features.outcomes, **held_back}.values(), cautions)


def settings_of_model(
    info: ModelInfo,
    command: str,
    given: Mapping[str, Any],
    config: AnyPath | None = None,
    folder: OutputFolder | None = None,
) -> Settings:
    """The settings for predicting. Their defaults are those that the model was trained with."""
    as_trained: dict[str, Any] = dict(info.tissue or {})
    if info.origin.recipe:
        as_trained |= info.origin.recipe.settings()
    if info.roi_classes:
        as_trained["roi_class"] = info.roi_classes
    # What `tile` or `extract` left in the folder must not beat the model's own settings.
    stored_model = open_result(folder).model if folder else None
    is_continued = stored_model is not None and stored_model.model_id == info.model_id
    not_inherited = () if is_continued else tuple(as_trained)
    settings = settings_for(command, given, config, folder, as_trained, not_inherited)
    if settings.roi and info.roi_classes and set(settings.roi_class) != set(info.roi_classes):
        classes = listing(settings.roi_class) or "every class"
        caution = CautionKind.OTHER_REGIONS(trained=listing(info.roi_classes), given=classes)
        log.warning("%s", caution)
    settings = with_trained_patient_column(settings, info)
    return settings.model_copy(update={"covariate": info.covariates, "site": None})


def require_recipe_of(info: ModelInfo) -> Recipe:
    if info.origin.recipe is None:
        raise InputError(
            "The model was trained on another tool's features, so patchlight cannot make them "
            "from slides. Extract them with that tool, and give their folder to 'predict'."
        )
    return info.origin.recipe


def require_origin_of(info: ModelInfo, origin: Origin, subject: str) -> None:
    """Refuse features that were not made as the model's were. `subject` names the model."""
    remedy = "Give features, or an --encoder, of the model's recipe."
    require_origin(info.origin, origin, subject, remedy)


def task_for_predicting(info: ModelInfo, settings: Settings) -> Task:
    return task_of(info).with_positive(settings.positive).with_horizons(settings.horizon)


@dataclass(frozen=True)
class PredictionJob:
    """The work of `predict` in one output folder, which other shards may be writing too."""

    folder: OutputFolder
    model_folder: Path
    info: ModelInfo
    labels: Labels | None
    settings: Settings
    progress: Progress

    @cached_property
    def task(self) -> Task:
        return task_for_predicting(self.info, self.settings)

    @property
    def asked(self) -> dict[str, Any]:
        """What tells this result from another. It is stored in result.json."""
        return {"model id": self.info.model_id, "positive": self.task.positive}

    def check(self) -> None:
        """Refuse a folder, a model or a table that cannot be used, before any work is done."""
        settings = self.settings
        result = open_result(self.folder)
        result.check_request("predict", self.asked, settings.overwrite)
        if result.is_record_lost() and not settings.overwrite:
            own = read_predictions(self.folder, self.info.model_id)
            if not own or len(own) < len(self.folder.prediction_files()):
                refuse_replacing(self.folder, RECORD_IS_LOST)
        named = settings.model if is_own_code(settings.model) else None
        self.info.require_named(settings.model_class or named)
        # These refuse damaged weights, and a table that lacks the model's covariates.
        self.info.read_weights(self.model_folder)
        new_covariates(self.labels, self.labels.rows if self.labels else (), self.info)

    def check_origin(self, origin: Origin) -> None:
        require_origin_of(self.info, origin, f"The model in {self.model_folder}")

    def run(self, features: FeatureSet, cohort: Collection[str]) -> FeatureSet:
        """Predict `features`, which are this job's shard of `cohort`.

        Returns the features without any that proved damaged.
        """
        self.check()
        if features.files:
            self.check_origin(features.origin())
        require_regions(self.info, features)
        folder = self._folder_to_write(cohort)
        write_config(folder.config, self.settings)
        self._new_record().save(folder.result)
        features = self._update(folder, features)
        if folder.is_staged:
            replace_result(folder, _check_staging)
        return features

    def _new_record(self) -> ResultRecord:
        model = self.info.model_copy(update={"training_slides": ()})
        place = printable(self.model_folder.resolve()) if self.info.training_patients else ""
        return ResultRecord(kind="predict", asked=self.asked, model=model, model_folder=place)

    def _folder_to_write(self, cohort: Collection[str]) -> OutputFolder:
        """The output folder itself, or a stage if its result is being replaced by another."""
        folder = self.folder
        result = open_result(folder, for_writing=True)
        if result.record:
            is_replacing = result.record.asked != self.asked
        else:
            is_replacing = self.settings.overwrite and result.is_record_lost()
        if not is_replacing:
            return folder
        if self.settings.shard is None:
            return folder.staged(digest(self.asked))
        # No shard knows whether it is the last to finish, so shards replace a result in place.
        folder.remove_summaries()
        folder.remove_all_records_and_dicom()
        remove_stale_heatmaps(folder, self.info.model_id, spare=set(cohort))
        return folder

    def _update(self, folder: OutputFolder, features: FeatureSet) -> FeatureSet:
        """Predict the patients whose results are missing or stale, and write the summaries."""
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
            failed = plan.features.with_failures(damaged).only(damaged)
            write_outcomes(folder, failed.outcomes.values())
        except BaseException:  # Even a job that is stopped leaves tables of what it has predicted.
            self._write_tables(folder)
            raise
        self._update_summaries(folder, plan, len(stored))
        index_heatmaps(folder, self.info, self.task, plan, self.settings)
        own = {slide: reason for slide, reason in damaged.items() if slide in features.files}
        return features.with_failures(own)

    def _update_summaries(self, folder: OutputFolder, plan: Plan, earlier_slides: int) -> None:
        """Write the tables, metrics and report, unless they and their sources are unchanged."""

        def write() -> None:
            predictions = self._write_tables(folder)
            has_changed = write_metrics(folder, self._metrics(folder, predictions))
            if has_changed or plan.patients or not is_intact(folder.report):
                write_report(folder)

        options = self.settings.model_dump(mode="json"), printable(self.model_folder.absolute())
        records = [folder.result, folder.manifest, folder.outcomes, folder.scores_folder]
        sources = [*records, folder.reviews, folder.review_log]
        targets = [folder.slides, folder.figures, *folder.summaries()]
        is_large = earlier_slides + len(plan.patients) >= FEWEST_TO_JOURNAL
        with open_journal(folder, save=is_large) as journal:
            was_written = journal.write_unless_current(
                "summaries", write, options, sources, targets
            )
        if not was_written:
            for caution in read_metrics(folder).cautions:
                logging.getLogger(CAUTIONS_LOGGER).warning("%s", caution)

    def _write_tables(self, folder: OutputFolder) -> dict[str, SlidePrediction]:
        """Write the tables of all predictions, other shards' too, and return those predictions."""
        write_slides_table(folder)
        for predictions in until_settled(lambda: open_result(folder).predictions()):
            write_prediction_tables(folder, self.task, predictions.values())
        return predictions

    def _metrics(self, folder: OutputFolder, predictions: dict[str, SlidePrediction]) -> Metrics:
        """The folder's metrics with current cautions. What `evaluate` has measured is kept."""
        metrics = read_metrics(folder)
        if not metrics.model_id:
            metrics = metrics_of(self.info, self.task, "prediction")
        if not metrics.slide:
            has_patients = any(p.has_patient for p in predictions.values())
            metrics |= Metrics(has_patients=has_patients)
        outcomes = read_outcomes(folder).values()
        new = NewPredictions(self.info, self.model_folder, predictions, outcomes)
        metrics = with_prediction_metrics(metrics, new)
        return with_cautions(metrics, self.info, predictions.values(), outcomes, folder)

    def _predict(
        self, folder: OutputFolder, plan: Plan, stored: Mapping[str, SlidePrediction]
    ) -> dict[str, str]:
        """Predict, draw and store each patient. Returns the reason for each damaged slide."""
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.pipeline.prediction.predictor import Predictor, SavedModel, score_patients

        info = self.info
        device = resolve_devices(self.settings.local_device)[0]
        saved = SavedModel.load(self.model_folder, info, device)
        predictor = Predictor(
            info, self.task, saved.folds, fitted=info, meter=saved.meter, baseline=saved.baseline
        )
        damaged: dict[str, str] = {}

        def process(patient: str) -> int:
            damaged.update(self._predict_patient(folder, plan, stored, predictor, patient))
            return len(plan.patients[patient])

        total = sum(len(slides) for slides in plan.patients.values())
        done = 0
        drawn = self.settings.draws_heatmaps
        with use_cpus(self.settings.workers):
            for slide_count in score_patients(process, plan.patients, plan.features, drawn=drawn):
                done += slide_count
                self.progress("Scoring slides", done, total)
        return damaged

    def _predict_patient(
        self,
        folder: OutputFolder,
        plan: Plan,
        stored: Mapping[str, SlidePrediction],
        predictor: "Predictor",
        patient: str,
    ) -> dict[str, str]:
        """Predict, draw and store one patient's slides. Returns the reason for each damaged one."""
        from patchlight.features.bag_store import BagStore
        from patchlight.pipeline.prediction.predictor import draw_slide

        bags = BagStore(plan.features, plan.patients[patient], self.info.needs_positions)
        slides = [slide for slide in plan.patients[patient] if slide not in bags.damaged]
        if not slides:
            return bags.damaged
        for prediction, scores in predictor.predict(bags, patient, slides, plan.covariates):
            slide = prediction.slide
            earlier = stored.get(slide)
            prediction = self._with_provenance(dated(prediction, earlier), plan, slides)
            if earlier is None or earlier.predicted_at != prediction.predicted_at:
                folder.remove_records_and_dicom(slide)
            if slide in plan.companions:  # It is scored only for its patient, and is not redrawn.
                prediction = prediction.model_copy(update={"findings": stored[slide].findings})
            else:
                if earlier and _shown_on_heatmaps(earlier) != _shown_on_heatmaps(prediction):
                    remove_heatmaps(folder, slide)
                prediction = draw_slide(
                    folder,
                    plan.features,
                    predictor,
                    prediction,
                    scores,
                    drawn=self.settings.draws_heatmaps,
                )
            prediction.save(folder.prediction(slide))
        return bags.damaged

    def _with_provenance(
        self, prediction: SlidePrediction, plan: Plan, slides: list[str]
    ) -> SlidePrediction:
        """Add the digest of the inputs, and whether the model was trained on slide or patient."""
        inputs_digest = plan.inputs_digest(self.info, self.task, prediction.patient, slides)
        prediction = prediction.model_copy(update={"inputs_digest": inputs_digest})
        return with_training_flags(prediction, self.info, plan.features.files[prediction.slide])


def _shown_on_heatmaps(prediction: SlidePrediction) -> object:
    """What a slide's heatmaps show that depends on more than its features and the model."""
    return prediction.patient_in_training, prediction.covariates, list(prediction.of_slide.risks)


def _check_staging(staged: OutputFolder) -> None:
    if open_result(staged).record is None or not is_intact(staged.report):
        stop_for_other_job(staged)


def _extract(job: PredictionJob, batch: SlideBatch) -> dict[str, Outcome]:
    def check_encoder(loaded: Recipe) -> None:
        job.check_origin(Origin.of(loaded))

    return batch.extract(check_encoder, job.info.origin.recipe)


def _shard_of_features(job: PredictionJob, features: FeatureSet) -> tuple[FeatureSet, list[str]]:
    """Check the job and list its slides in the folder.

    Returns this shard's features, and the names of the slides of all shards.
    """
    passed_over = passed_over_slides(features.outcomes, job.labels, job.settings)
    features = features.only([slide for slide in features.outcomes if slide not in passed_over])
    job.check()
    if features.files:
        job.check_origin(features.origin())
    sizes = {name: outcome.patches or 0 for name, outcome in features.outcomes.items()}
    shard = features.only(shard_of(sizes, job.labels, job.settings))
    shard = with_geometry(shard, job.labels, job.settings, job.info.origin)
    require_regions(job.info, shard)
    write_step_config(job.folder, job.settings)
    paths = {name: Path(o.path or o.features_from) for name, o in features.outcomes.items()}
    add_to_manifest(job.folder, paths)
    return shard, list(features.files)


def refuse_unused_regions(features: FeatureSet, given: Mapping[str, Any]) -> None:
    """Refuse a --roi or --masks that stored features were not made with."""
    inputs = [file.inputs for file in features.files.values() if file.inputs]
    unused = []
    if given.get("roi") and not any(each.roi_sha256 for each in inputs):
        unused.append("--roi")
    if given.get("masks") and not any(each.mask_sha256 for each in inputs):
        unused.append("--masks")
    if unused:
        raise InputError(
            f"{unused[0]} chooses patches of slides, and these are stored features that were made "
            "without it. Give the slides, or leave the option out."
        )


def _admit_features(
    job: PredictionJob, features: FeatureSet
) -> tuple[FeatureSet, dict[str, Outcome]]:
    """Hold back each slide under whose name the folder has the result of another scan.

    Returns the features to predict from, and the outcomes of the slides that are held back.
    """
    outcomes = dict(features.outcomes)
    without_inputs = [slide for slide in features.files if outcomes[slide].inputs is None]
    ids = map_files(lambda slide: features.files[slide].slide_id, without_inputs)
    for slide, features_id in zip(without_inputs, ids, strict=True):
        outcomes[slide] = outcomes[slide].model_copy(update={"features_id": features_id})
    # A table's exclusion is meant for the slide's result, wherever its features are now.
    offered = [o for o in outcomes.values() if o.scan_id or o.status != "excluded"]
    held_back, replaced = guard_predictions(job.folder, offered, job.settings.overwrite)
    withdraw_predictions(job.folder, replaced)
    admitted = [slide for slide in outcomes if slide not in held_back]
    return replace(features, outcomes=outcomes).only(admitted), held_back
