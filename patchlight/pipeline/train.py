"""`train`, and `run`, which extracts first: train what is missing, and write the results."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from patchlight.addons.drift.measures import with_training_cohort
from patchlight.addons.review.agreement import labels_changed_after_call
from patchlight.cohort.cohort import Cohort, account, flow, training_covariates, write_accounts
from patchlight.cohort.labels import Labels
from patchlight.concurrency import Progress, silent
from patchlight.devices import resolve_devices, use_cpus
from patchlight.errors import InputError, StoppedError
from patchlight.features.feature_set import FeatureSet, split_source
from patchlight.features.geometry import with_geometry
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
from patchlight.pipeline.training.annotations import read_marks
from patchlight.pipeline.training.request import Request, describe_model, remeasured
from patchlight.pipeline.training.stored_result import (
    feature_digests,
    is_finished,
    refuse_other_features,
    refuse_other_tiling,
)
from patchlight.release import VERSION
from patchlight.report.cautions import with_cautions
from patchlight.report.page import write_report
from patchlight.settings import NO_COLUMN
from patchlight.store.config import resolve_settings, write_config
from patchlight.store.folder import OutputFolder, is_intact
from patchlight.store.metrics import Metrics, read_metrics, write_metrics
from patchlight.store.model_info import INFO_FILE, find_model, save_training_patients
from patchlight.store.outcomes import write_outcomes, write_slides_table
from patchlight.store.predictions import dated_together, read_predictions, write_predictions
from patchlight.store.replacement import replace_result
from patchlight.store.result import (
    UNRECORDED,
    ResultRecord,
    has_unrecorded_result,
    read_result,
    refuse_replacing,
    stored_predictions,
)
from patchlight.tasks.base import Task
from patchlight.text import count, listing

if TYPE_CHECKING:
    from patchlight.pipeline.training.study import Study

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """The work of `train`. `report` writes a result's report, which is a part of the result."""

    request: Request
    progress: Progress
    report: Callable[[OutputFolder], None]

    def run(self, features: FeatureSet) -> FeatureSet:
        """Train what is missing. Gives the features without any that proved damaged."""
        request, folder = self.request, self.request.folder
        request.check()
        _refuse_pending(request.labels, features)
        task, cohort = self._read(features)
        features.origin()
        _refuse_copies(cohort, features)
        if is_finished(folder, features, request.inputs_digest(features, cohort)) and self._refresh(
            features, task
        ):
            log.info("The model and its results are already there.")
            return features
        devices = resolve_devices(request.settings.local_device)
        study = self._study(features, cohort, devices)
        try:
            self._train_or_mend(study, devices)
        except (FileNotFoundError, StoppedError):
            # Another job may have finished here first, and cleared this one's work away.
            request.check_folder()
            if not is_finished(folder, study.features, study.inputs_digest):
                raise
        return study.features

    def _read(self, features: FeatureSet) -> tuple[Task, Cohort]:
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

    def _study(self, features: FeatureSet, cohort: Cohort, devices: list[str]) -> "Study":
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.features.bag_store import BagStore
        from patchlight.pipeline.training.study import Study

        request, settings = self.request, self.request.settings
        # With several GPUs, each one's process reads the files, and keeps the bags on its GPU.
        bags = BagStore(
            features,
            cohort.rows,
            settings.needs_positions,
            self.progress,
            with_views=True,
            in_memory=len(devices) == 1,
        )
        features = features.with_failures(bags.damaged)
        task, cohort = self._read(features)
        splits, inputs = request.splits(cohort), request.inputs_digest(features, cohort)
        marks = read_marks(task, cohort, features, settings)
        covariates = training_covariates(request.labels, cohort.rows)
        settings = settings.model_copy(update={"roi_class": request.roi_classes()})
        return Study(task, cohort, splits, features, bags, settings, inputs, marks, covariates)

    def _train_or_mend(self, study: "Study", devices: list[str]) -> None:
        """Mend the folder's result if it has this model. Otherwise build another beside it."""
        from patchlight.pipeline.training import crossval, out_of_fold

        request, folder = self.request, self.request.folder
        for sentence in request.describe(study.task, study.cohort, study.features.files):
            log.info("%s", sentence)
        rows = study.cohort.rows
        folds = {rows[slide].patient: split.name for split in study.splits for slide in split.test}
        record = ResultRecord(
            kind="train",
            asked=request.asked,
            slides=tuple(rows),
            folds=folds,
            features=feature_digests(study.features, rows),
        )
        with use_cpus(request.settings.workers):
            saved = crossval.stored_model(folder, study, devices[0])
            if saved is None:
                log.info("%s", describe_model(study.task, request.settings))
                folder = self._begin(study, record)
                saved = crossval.CrossValidation(folder, study, devices[0], self.progress).model(
                    devices
                )
            remove_stale_heatmaps(folder, saved.info.model_id, spare=())
            predictions = out_of_fold.predict_and_draw(folder, study, saved, self.progress)
            metrics = out_of_fold.cross_validation_metrics(
                study, saved, predictions, request.labels.site
            )
        request.check_folder()
        stored = read_predictions(folder, saved.info.model_id)
        write_predictions(folder, dated_together(predictions, stored.values()))
        write_config(folder.config, request.settings)
        info = saved.info
        if not info.training_patients:  # Their file was lost.
            info = info.model_copy(update={"training_patients": crossval.patient_digests(study)})
            save_training_patients(folder, info)
        if folder.home != folder.root:  # A model that is only mended stays as it is.
            info = with_training_cohort(info, predictions, study.features.outcomes)
            info.save(folder.model / INFO_FILE)
        record.model_copy(update={"model": info, "is_complete": True}).save(folder.result)
        if (earlier := read_metrics(folder)).model_id == metrics.model_id:
            metrics = _with_evaluation(metrics, earlier)
        self._sum_up(folder, study.features, study.task, metrics)
        if folder.home != folder.root:
            replace_result(folder, partial(self._check_staged, study))

    def _begin(self, study: "Study", record: ResultRecord) -> OutputFolder:
        """The stage for a new result. Until that is whole, an earlier result is not touched."""
        request, folder = self.request, self.request.folder
        request.check_folder()
        result = read_result(folder)
        if not request.settings.overwrite:
            if has_unrecorded_result(folder):
                refuse_replacing(folder, UNRECORDED)
            refuse_other_features(folder, record, study.inputs_digest)
        if result and result.patchlight_version != VERSION:
            log.warning(
                "This folder's training is from patchlight %s. Today's model takes its place.",
                result.patchlight_version,
            )
        model = result and result.asked == request.asked and result.model
        if model and model.inputs_digest != study.inputs_digest:
            log.info("Some slides were added or have changed, so the model is trained again.")
        if not ((result and result.model) or has_unrecorded_result(folder)):
            write_config(folder.config, request.settings)
            record.save(folder.result)
            _record_slides(folder, study.features)
        staged = folder.staged_training(study.stage_name)
        staged.home.mkdir(parents=True, exist_ok=True)
        return staged

    def _check_staged(self, study: "Study", staged: OutputFolder) -> None:
        self.request.check_folder()
        if not is_finished(staged, study.features, study.inputs_digest):
            raise StoppedError(
                f"Another job has written {staged.root} meanwhile. Run the command again."
            )

    def _refresh(self, features: FeatureSet, task: Task) -> bool:
        """Bring a finished result up to date with --by and the table, if that needs no model."""
        folder, settings = self.request.folder, self.request.settings
        if not (metrics := read_metrics(folder)).flow:  # Summing up again needs the slides' flow.
            return not settings.by and is_intact(folder.report)
        prevalence = next(
            (at.prevalence["positive"] for at in metrics.at_prevalence.values()), None
        )
        is_same = (tuple(metrics.subgroups), prevalence) == (settings.by, settings.prevalence)
        if metrics.sites and settings.site == NO_COLUMN:
            is_same = False
        if is_same and _is_whole_from_earlier_release(folder):
            return True
        if not (folder.config.exists() and is_same):
            write_config(folder.config, settings)
        self._sum_up(folder, features, task, metrics)
        return True

    def _sum_up(
        self, folder: OutputFolder, features: FeatureSet, task: Task, metrics: Metrics
    ) -> None:
        """Write the tables, metrics and report of the folder's predictions, where they differ."""
        labels, predictions = self.request.labels, stored_predictions(folder)
        truth = task.truth(labels, features.files)
        accounts = account(features.outcomes, labels, truth.rows, predictions)
        metrics = remeasured(metrics, task, predictions.values())
        metrics |= Metrics(flow=flow(accounts), columns=truth.columns)
        metrics = with_table(metrics, task, predictions.values(), labels, self.request.settings)
        if swayed := labels_changed_after_call(self.request.reviewed(), predictions.values()):
            metrics |= Metrics(labels_changed_after_call=swayed)
        _record_slides(folder, features)
        write_accounts(folder, accounts)
        write_prediction_tables(folder, task, predictions.values())
        info = find_model(folder.model)[1]
        metrics = with_cautions(
            metrics, info, predictions.values(), features.outcomes.values(), folder
        )
        if write_metrics(folder, metrics) or not _is_drawn(folder):
            self.report(folder)


def _is_drawn(folder: OutputFolder) -> bool:
    figures = list(folder.figures.glob("*.svg"))
    return bool(figures) and all(map(is_intact, [folder.report, *figures]))


def _is_whole_from_earlier_release(folder: OutputFolder) -> bool:
    """Its report may have been quoted, so that is not written again in today's words."""
    result = read_result(folder)
    if result is None or result.patchlight_version == VERSION:
        return False
    tables = [folder.table(name) for name in ("predictions", "patients", "cohort")]
    return _is_drawn(folder) and all(path.exists() for path in (folder.config, *tables))


def _record_slides(folder: OutputFolder, features: FeatureSet) -> None:
    """Store the outcomes. What this table excludes does not count against the features."""
    outcomes = features.outcomes.values()
    write_outcomes(folder, (o for o in outcomes if o.features_from or o.status != "excluded"))
    write_slides_table(folder)


def _refuse_pending(labels: Labels, features: FeatureSet) -> None:
    labelled = labels.labelled(features.outcomes)
    if pending := [name for name in labelled if features.outcomes[name].status == "pending"]:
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


def _with_evaluation(metrics: Metrics, earlier: Metrics) -> Metrics:
    """The metrics, with what `evaluate` added to those of this same model."""
    metrics |= Metrics(patch=earlier.patch | metrics.patch)
    added = earlier.model_fields_set & {"evaluation", "other_endpoints"}
    return metrics.having(**{name: getattr(earlier, name) for name in added})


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
        labels: A CSV, TSV or Excel table: slide, patient, label.
        out: The output folder.
        config: A YAML file of settings. A flag beats it.
    """
    folder = writable_folder(out)
    stored = stored_features(as_path(features), folder)
    recipe = stored.recipe_settings()
    source, label = split_source(as_path(features))
    defaults = recipe | _geometry_of(OutputFolder(source))
    resolved = settings_for("train", settings, config, folder, defaults)
    # A folder may hold patch features and vectors, and only `features` says which are meant.
    resolved = resolved.model_copy(update={"slide_encoder": recipe.get("slide_encoder")})
    table = labels_for(labels, stored.outcomes, resolved, need_labels=True)
    if label is None and (vectors := OutputFolder(source).vectors).is_dir():
        log.info("Training on patch features. For the slide vectors, give %s.", vectors)
    request = Request(folder, table, resolved, OutputFolder(source))
    return _train(request, with_geometry(stored, table, resolved), progress)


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
    """Extract features, then train: a model, out-of-fold results and heatmaps.

    Args:
        slides: A slide, a folder of slides, or a table of their paths.
        labels: A CSV, TSV or Excel table: slide, patient, label.
        out: The output folder.
        config: A YAML file of settings. A flag beats it.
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
    features = TrainingJob(request, progress, write_report).run(features)
    return summarise(request.folder.root, features.outcomes.values(), read_metrics(request.folder))
