"""`train`, and `run`, which extracts first: train what is missing, and write the results."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from patchlight.cohort.cohort import Cohort, account, flow, training_covariates, write_accounts
from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress, silent
from patchlight.devices import resolve_devices
from patchlight.errors import InputError, StoppedError
from patchlight.features.feature_set import FeatureSet, split_source
from patchlight.features.geometry import with_geometry
from patchlight.file_index import file_index
from patchlight.pipeline.arguments import (
    AnyPath,
    AnyTable,
    as_path,
    labels_for,
    require_named_encoder,
    settings_for,
    slide_batch,
    stopping_on_disk_errors,
    stored_features,
    takes_settings,
    writable_folder,
)
from patchlight.pipeline.evaluation.confounders import site_cautions
from patchlight.pipeline.evaluation.with_table import with_table
from patchlight.pipeline.prediction.heatmap_files import remove_stale_heatmaps
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.pipeline.result import Result, summarise
from patchlight.pipeline.training import earlier_releases
from patchlight.pipeline.training.annotations import read_patch_annotations
from patchlight.pipeline.training.history import write_history, write_missing_events
from patchlight.pipeline.training.request import Request, describe_model
from patchlight.pipeline.training.stored_result import (
    feature_digests,
    is_finished,
    refuse_other_features,
    refuse_other_tiling,
)
from patchlight.report.cautions import with_cautions
from patchlight.report.cohort_summary import with_training_cohort
from patchlight.report.model_card import write_training_card
from patchlight.report.page import lacks_figures, write_report
from patchlight.report.sections import with_label_metrics
from patchlight.settings import NO_COLUMN, Settings
from patchlight.store.config import resolve_settings, write_config
from patchlight.store.folder import OutputFolder, is_intact
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.model_info import INFO_FILE, ModelInfo, find_model, save_training_patients
from patchlight.store.outcomes import write_outcomes, write_slides_table
from patchlight.store.predictions import (
    SlidePrediction,
    dated_together,
    read_predictions,
    write_predictions,
)
from patchlight.store.replacement import replace_result, stop_for_other_job
from patchlight.store.result import RECORD_IS_LOST, ResultRecord, open_result, refuse_replacing
from patchlight.tasks.base import Task
from patchlight.text import count, listing
from patchlight.threads import use_cpus

if TYPE_CHECKING:
    from patchlight.features.bag_store import BagStore
    from patchlight.pipeline.training.study import Study

log = logging.getLogger(__name__)


@stopping_on_disk_errors()
@takes_settings
def train(
    features: AnyPath,
    *,
    labels: AnyTable,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Cross-validate and save a model on stored features.

    Args:
        features: An output folder, or a folder of feature files.
        labels: A CSV, TSV or Excel table with the columns slide, patient and label.
        out: The output folder.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    folder = writable_folder(out)
    with file_index(folder.root):
        request, stored = read_request(as_path(features), labels, folder, settings, config)
        return _train(request, stored, progress)


def read_request(
    features: Path,
    labels: AnyTable,
    folder: OutputFolder,
    given: Mapping[str, Any],
    config: AnyPath | None,
) -> tuple[Request, FeatureSet]:
    """What `train` is asked for, and the features to train on. This writes nothing."""
    stored = stored_features(features, folder)
    recipe = stored.recipe_settings()
    source, vectors_label = split_source(features)
    source_folder = OutputFolder(source)
    defaults = recipe | _geometry_of(source_folder)
    resolved = settings_for("train", given, config, folder, defaults)
    # A folder may hold patch features and vectors, and only `features` says which are meant.
    resolved = resolved.model_copy(update={"slide_encoder": recipe.get("slide_encoder")})
    table = labels_for(labels, stored.outcomes, resolved, need_labels=True)
    if vectors_label is None and source_folder.vectors.is_dir():
        log.info(
            "Training on patch features. For the slide vectors, give %s.", source_folder.vectors
        )
    return Request(folder, table, resolved, source_folder), with_geometry(stored, table, resolved)


@stopping_on_disk_errors()
@takes_settings
def run(
    slides: AnyPath,
    *,
    labels: AnyTable,
    out: AnyPath,
    config: AnyPath | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> Result:
    """Extract features, cross-validate a model and draw its heatmaps.

    Args:
        slides: A slide, a folder of slides, or a table of their paths.
        labels: A CSV, TSV or Excel table with the columns slide, patient and label.
        out: The output folder.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    folder = writable_folder(out)
    resolved = settings_for("run", settings, config, folder)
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
    with file_index(folder.root):
        stored = batch.features(batch.extract())
        try:
            return _train(request, stored, progress)
        except InputError as error:
            raise StoppedError(
                f"{error}\nFeatures are kept, and {folder.slides} has every slide's status."
            ) from error


def _geometry_of(source: OutputFolder) -> dict[str, Any]:
    """The patches' size that an earlier training on imported features was given."""
    if not source.has_own_config() or source.features.is_dir():
        return {}
    earlier = resolve_settings({}, folder=source)
    return earlier.model_dump(include={"footprint_px", "slide_mpp"}, exclude_none=True)


def _train(request: Request, features: FeatureSet, progress: Progress) -> Result:
    features = TrainingJob(request, progress).run(features)
    return summarise(request.folder.root, features.outcomes.values(), read_metrics(request.folder))


@dataclass(frozen=True)
class TrainingJob:
    """The work of `train` in one output folder.

    If the folder already has the model that is asked for, only its missing or damaged files are
    written again. Any other model is built in a stage, which replaces the result once complete.
    """

    request: Request
    progress: Progress

    def run(self, features: FeatureSet) -> FeatureSet:
        """Train what is missing. Returns the features without any that proved damaged."""
        with use_cpus(self.request.settings.workers):
            features = self._bring_up_to_date(features)
        folder = self.request.folder
        if self.request.settings.tensorboard:
            write_missing_events(folder, open_result(folder).finished().model)
        return features

    def check(self, features: FeatureSet) -> tuple[Task, Cohort]:
        """Refuse what cannot be trained, before any work. Returns the task and the cohort."""
        self.request.check()
        _refuse_pending(self.request.labels, features)
        task, cohort = self._usable_cohort(features)
        features.origin()  # This refuses features of several recipes.
        _refuse_copies(cohort, features)
        return task, cohort

    def _bring_up_to_date(self, features: FeatureSet) -> FeatureSet:
        request = self.request
        task, cohort = self.check(features)
        inputs_digest = request.inputs_digest(features, cohort)
        has_model = is_finished(request.folder, features, inputs_digest, request.settings)
        if has_model and self._refresh(features, task):
            write_training_card(request.folder)
            log.info("The model and its results are already there.")
            return features
        devices = resolve_devices(request.settings.local_device)
        study = self._load_study(features, cohort, devices)
        try:
            self._train_or_repair(study, devices)
        except (FileNotFoundError, StoppedError):
            # Another job may have finished here first, and cleared this one's work away.
            request.check_folder()
            if not is_finished(request.folder, study.features, study.inputs_digest, study.settings):
                raise
        # This reads the new files into the file index, so that the next run has nothing to add.
        is_finished(request.folder, study.features, study.inputs_digest, study.settings)
        return study.features

    def _usable_cohort(self, features: FeatureSet) -> tuple[Task, Cohort]:
        """The task and cohort of the usable slides. If those are too few, the error says why."""
        self.request.refuse_losing(features.files, "can no longer be read")
        try:
            task, cohort = self.request.read(features.files)
            self.request.splits(cohort, quiet=True)
        except InputError as error:
            usable = f"{len(features.files):,} of {count(len(features.outcomes), 'slide')}"
            consequence = f"\n{error}" if features.files else ""
            raise InputError(
                f"Only {usable} can be used.\n{features.why_unusable()}{consequence}"
            ) from error
        return task, cohort

    def read_bags(self, features: FeatureSet, cohort: Cohort, devices: list[str]) -> "BagStore":
        """Read and verify the cohort's bags. A benchmark overrides this, to read them only once."""
        from patchlight.features.bag_store import BagStore

        # With several GPUs, each one's process reads the files, and keeps the bags on its GPU.
        return BagStore(
            features,
            cohort.rows,
            self.request.settings.needs_positions,
            self.progress,
            with_views=True,
            in_memory=len(devices) == 1,
        )

    def _load_study(self, features: FeatureSet, cohort: Cohort, devices: list[str]) -> "Study":
        """Load the bags, and assign the folds without the slides whose features prove damaged."""
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.pipeline.training.study import Study

        request = self.request
        settings = request.settings
        bags = self.read_bags(features, cohort, devices)
        features = features.with_failures(bags.damaged)
        task, cohort = self._usable_cohort(features)
        splits = request.splits(cohort)
        inputs = request.inputs_digest(features, cohort)
        annotations = read_patch_annotations(task, cohort, features, settings)
        covariates = training_covariates(request.labels, cohort.rows)
        settings = settings.model_copy(update={"roi_class": request.roi_classes()})
        return Study(
            task, cohort, splits, features, bags, settings, inputs, annotations, covariates
        )

    def _train_or_repair(self, study: "Study", devices: list[str]) -> None:
        """Repair the folder's result if it has this model. Otherwise build another in a stage."""
        from patchlight.pipeline.training import crossval, out_of_fold

        request = self.request
        folder = request.folder
        for paragraph in request.describe(study.task, study.cohort, study.features.files):
            log.info("%s", paragraph)
        record = self._new_record(study)
        saved = crossval.stored_model(folder, study, devices[0])
        if saved is None:
            log.info("%s", describe_model(study.task, request.settings))
            folder = self._begin_staging(study, record)
            validation = crossval.CrossValidation(folder, study, devices[0], self.progress)
            saved = validation.train_and_save(devices)
            seconds = validation.seconds()
        else:
            earlier = open_result(folder).record
            seconds = earlier.training_seconds if earlier else None
        remove_stale_heatmaps(folder, saved.info.model_id, spare=())
        predictions = out_of_fold.predict_and_draw(folder, study, saved, self.progress)
        metrics = out_of_fold.cross_validation_metrics(
            study, saved, predictions, request.labels.site
        )

        request.check_folder()
        stored = read_predictions(folder, saved.info.model_id)
        write_predictions(folder, dated_together(predictions, stored.values()))
        write_config(folder.config, request.settings)
        info = _complete_model(folder, saved.info, study, predictions)
        complete = {"model": info, "is_complete": True, "training_seconds": seconds}
        record.model_copy(update=complete).save(folder.result)
        metrics = _with_earlier_evaluation(metrics, read_metrics(folder))
        self._write_summaries(folder, study.features, study.task, metrics)
        write_training_card(folder)
        if folder.is_staged:
            replace_result(folder, partial(self._check_staging, study))

    def _new_record(self, study: "Study") -> ResultRecord:
        rows = study.cohort.rows
        folds = {rows[slide].patient: split.name for split in study.splits for slide in split.test}
        return ResultRecord(
            kind="train",
            asked=self.request.asked,
            slides=tuple(rows),
            folds=folds,
            features=feature_digests(study.features, rows),
        )

    def _begin_staging(self, study: "Study", record: ResultRecord) -> OutputFolder:
        """Make the stage for a new result. An earlier result stays until the stage is complete."""
        request = self.request
        folder = request.folder
        request.check_folder()
        earlier = open_result(folder)
        if not request.settings.overwrite:
            if earlier.is_record_lost():
                refuse_replacing(folder, RECORD_IS_LOST)
            refuse_other_features(earlier, record, study.inputs_digest)
        earlier_releases.warn_of_replacement(earlier)
        is_same_request = earlier.record is not None and earlier.record.asked == request.asked
        if is_same_request and earlier.model and earlier.model.inputs_digest != study.inputs_digest:
            log.info("Some slides were added or have changed, so the model is trained again.")
        # With no result to protect, the folder itself shows at once what is being trained.
        if earlier.model is None and not earlier.is_record_lost():
            write_config(folder.config, request.settings)
            record.save(folder.result)
            _record_slides(folder, study.features)
        staged = folder.staged_training(study.staging_name)
        staged.home.mkdir(parents=True, exist_ok=True)
        return staged

    def _check_staging(self, study: "Study", staged: OutputFolder) -> None:
        self.request.check_folder()
        if not is_finished(staged, study.features, study.inputs_digest, study.settings):
            stop_for_other_job(staged)

    def _refresh(self, features: FeatureSet, task: Task) -> bool:
        """Bring a finished result's summaries up to date with the table, --by and the like.

        Returns False if that cannot be done without running the model.
        """
        folder = self.request.folder
        settings = self.request.settings
        result = open_result(folder)
        metrics = result.metrics()
        if not metrics.flow:  # Without the flow of slides, the summaries cannot be written again.
            return not settings.by and is_intact(folder.report)
        is_same = _was_measured_with(settings, metrics)
        # An earlier release's report may have been quoted, so it is not reworded without need.
        if is_same and earlier_releases.wrote(result) and _has_all_summaries(folder):
            return True
        if not is_same or not folder.config.exists():
            write_config(folder.config, settings)
        self._write_summaries(folder, features, task, metrics)
        return True

    def _write_summaries(
        self, folder: OutputFolder, features: FeatureSet, task: Task, metrics: Metrics
    ) -> None:
        """Write the tables, metrics and report of the folder's predictions, where they differ."""
        request = self.request
        by_slide = open_result(folder).predictions()
        predictions = by_slide.values()
        truth = task.truth(request.labels, features.files)
        accounts = account(features.outcomes, request.labels, truth.rows, by_slide)
        metrics = earlier_releases.current_metrics(metrics, task, predictions)
        metrics |= Metrics(flow=flow(accounts), columns=truth.columns)
        metrics = with_table(metrics, task, predictions, request.labels, request.settings)
        metrics = with_label_metrics(metrics, request.label_sources(), predictions)
        _record_slides(folder, features)
        write_accounts(folder, accounts)
        write_prediction_tables(folder, task, predictions)
        _, info = find_model(folder.model)
        write_history(folder, info)
        metrics = with_cautions(metrics, info, predictions, features.outcomes.values(), folder)
        has_changed = write_metrics(folder, metrics)
        if has_changed or not _has_intact_report(folder) or lacks_figures(folder):
            write_report(folder)


def _complete_model(
    folder: OutputFolder, info: ModelInfo, study: "Study", predictions: list[SlidePrediction]
) -> ModelInfo:
    """Store what the model's description still lacks, and return the complete description."""
    from patchlight.pipeline.training.crossval import patient_digests

    if not info.training_patients:  # Their file was lost.
        info = info.model_copy(update={"training_patients": patient_digests(study)})
        save_training_patients(folder, info)
    if folder.is_staged:  # The model of a result that is only repaired stays as it is.
        info = with_training_cohort(info, predictions, study.features.outcomes)
        info.save(folder.model / INFO_FILE)
    return info


def _was_measured_with(settings: Settings, metrics: Metrics) -> bool:
    """Whether the stored metrics are those of this --by, --prevalence and --site."""
    if metrics.sites and settings.site == NO_COLUMN:
        return False
    prevalences = [test.prevalence["positive"] for test in metrics.at_prevalence.values()]
    prevalence = prevalences[0] if prevalences else None
    return tuple(metrics.subgroups) == settings.by and prevalence == settings.prevalence


def _has_intact_report(folder: OutputFolder) -> bool:
    figures = list(folder.figures.glob("*.svg"))
    return bool(figures) and all(is_intact(path) for path in (folder.report, *figures))


def _has_all_summaries(folder: OutputFolder) -> bool:
    tables = [folder.table(name) for name in ("predictions", "patients", "cohort")]
    return _has_intact_report(folder) and all(path.exists() for path in (folder.config, *tables))


def _record_slides(folder: OutputFolder, features: FeatureSet) -> None:
    """Store the outcomes. A slide that only this table excludes keeps its own features' outcome."""
    outcomes = features.outcomes.values()
    write_outcomes(folder, (o for o in outcomes if o.features_from or o.status != "excluded"))
    write_slides_table(folder)


def _refuse_pending(labels: Labels, features: FeatureSet) -> None:
    labelled = labels.labelled(features.outcomes)
    pending = [name for name in labelled if features.outcomes[name].status == "pending"]
    if pending:
        raise InputError(
            f"{count(len(pending), 'labelled slide')} still pending: {listing(pending)}. Run "
            "'patchlight extract' with --labels, or mark them in the table's 'exclude' column."
        )


def _refuse_copies(cohort: Cohort, features: FeatureSet) -> None:
    by_content = defaultdict(list)
    for slide, row in cohort.rows.items():
        by_content[features.files[slide].slide_id].append(row)
    for rows in by_content.values():
        if len({row.patient for row in rows}) > 1:
            raise InputError(
                f"The slides {listing(row.slide for row in rows)} are copies of one file under "
                "different patients, so it could be both trained and tested on. Keep only one."
            )


def _with_earlier_evaluation(metrics: Metrics, earlier: Metrics) -> Metrics:
    """The metrics, with what `evaluate` added to the earlier ones if those are of this model."""
    if earlier.model_id != metrics.model_id:
        return metrics
    metrics |= Metrics(patch=earlier.patch | metrics.patch)
    added = earlier.model_fields_set & {"evaluation", "other_endpoints"}
    return metrics.having(**{name: getattr(earlier, name) for name in added})
