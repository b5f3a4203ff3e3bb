"""One training job: refuse what cannot work, train what is missing, and write the results."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from patchlight.cohort.accounting import write_accounting
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.split_files import read_split_files
from patchlight.cohort.splits import make_splits
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.models.catalog import WEIGHTED_MODELS
from patchlight.models.devices import resolve_devices, use_cpus
from patchlight.pipeline.prediction.heatmap_files import needs_drawing, remove_stale_heatmaps
from patchlight.pipeline.prediction.tables import write_prediction_tables
from patchlight.progress import Progress
from patchlight.store.config import write_config
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import INFO_FILE, MODEL_VERSION
from patchlight.store.outcomes import write_outcomes, write_slides_table
from patchlight.store.predictions import write_predictions
from patchlight.store.records import digest
from patchlight.store.result import (
    ResultRecord,
    check_result,
    clear_tables,
    read_metrics,
    read_result,
    write_metrics,
)
from patchlight.store.settings import Settings, TrainingSettings
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import read_task
from patchlight.tasks.class_names import NO_BACKGROUND
from patchlight.text import count, listing

if TYPE_CHECKING:
    from patchlight.pipeline.training.study import Study

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingJob:
    """The work of `train` in one output folder."""

    folder: OutputFolder
    labels: Labels
    settings: Settings
    progress: Progress

    def check(self) -> dict[str, Any]:
        """Refuse what can be refused before any features exist. Gives what was asked."""
        settings = self.settings
        if settings.model_options() and settings.model not in WEIGHTED_MODELS:
            raise InputError(
                f"--position and --neighbours need a --model of {listing(WEIGHTED_MODELS)}."
            )
        task, cohort = self._read(self.labels.rows, settings.positive)
        make_splits(cohort, settings, quiet=True)
        rows = [*self.labels.rows.values(), *self.labels.unmatched]
        table = sorted([r.slide, r.patient, r.label, r.exclude, r.site, r.fold] for r in rows)
        asked = {
            "target": task.target,
            "label table": digest(table),
            "positive": task.positive,
            **settings.model_dump(include=set(TrainingSettings.model_fields)),
            "splits": digest(read_split_files(settings.splits)) if settings.splits else None,
            "background": task.background or NO_BACKGROUND,
        }
        if self._version_1:
            del asked["background"]
        check_result(self.folder, "train", asked, settings.overwrite)
        return asked

    def run(self, features: FeatureSet) -> tuple[FeatureSet, bool]:
        """Train what is missing. Gives the undamaged features, and whether there was any work."""
        asked = self.check()
        self._refuse_pending(features)
        task, cohort = self._read(features.files, asked["positive"])
        features.origin()
        _refuse_copies(cohort, features)
        if tested := self._finished_slides(features, task, _digest(features, cohort, asked)):
            log.info("The model and its results are already there.")
            self._record_slides(features, tested)
            return features, False
        device = resolve_devices(self.settings.device)[0]
        study = self._study(features, cohort, asked)
        self._begin(study, asked)
        self._train(study, asked, device)
        return study.features, True

    @cached_property
    def _version_1(self) -> ResultRecord | None:
        """The record of a training that format version 1 began, which stays that until replaced."""
        held = read_result(self.folder)
        is_old = held is not None and held.kind == "train" and "background" not in held.asked
        if not is_old or self.settings.overwrite or self.settings.background is not None:
            return None
        log.warning(
            "This training was begun by an earlier patchlight, whose default model can make normal "
            "tissue look hot. --overwrite trains today's model on the same features."
        )
        return held

    def _read(self, slides: Collection[str], positive: str | None) -> tuple[Task, Cohort]:
        if self._version_1:
            positive = positive or self._version_1.asked["positive"]
        task = read_task(
            self.labels, slides, self.settings.model_copy(update={"positive": positive})
        )
        task = replace(task, background=None) if self._version_1 else task
        return task, task.cohort(self.labels, slides)

    def _study(self, features: FeatureSet, cohort: Cohort, asked: dict[str, Any]) -> "Study":
        # Imported only now, so that a refusal or a finished job does not wait for torch.
        from patchlight.features.bag_store import BagStore
        from patchlight.pipeline.training.study import Study

        settings, version = self.settings, 1 if self._version_1 else MODEL_VERSION
        bags = BagStore(features, cohort.rows, bool(settings.model_options()), self.progress)
        features = features.with_failures(bags.damaged)
        task, cohort = self._read(features.files, asked["positive"])
        splits, inputs = make_splits(cohort, settings), _digest(features, cohort, asked)
        return Study(task, cohort, splits, features, bags, settings, inputs, version)

    def _begin(self, study: "Study", asked: dict[str, Any]) -> None:
        for sentence in (
            study.cohort.describe(),
            *([] if self._version_1 else study.task.describe()),
        ):
            log.info("%s", sentence)
        held = read_result(self.folder)
        write_config(self.folder.config, self.settings)
        if not (held and held.model and held.model.inputs_digest == study.inputs_digest):
            clear_tables(self.folder)
            ResultRecord(kind="train", asked=asked).save(self.folder.result)
        self._record_slides(study.features, {s for split in study.splits for s in split.test})

    def _train(self, study: "Study", asked: dict[str, Any], device: str) -> None:
        from patchlight.pipeline.training import crossval, out_of_fold

        folder = self.folder
        with use_cpus(self.settings.workers):
            saved = crossval.CrossValidation(folder, study, device, self.progress).model()
            remove_stale_heatmaps(folder, saved.info.model_id, spare=())
            predictions = out_of_fold.predict_and_draw(folder, study, saved, self.progress)
            metrics = out_of_fold.cross_validation_metrics(study, saved, predictions)
        write_predictions(folder, predictions)
        write_prediction_tables(folder, study.task, predictions)
        write_metrics(folder, _with_evaluation(metrics, read_metrics(folder)))
        ResultRecord(kind="train", asked=asked, model=saved.info, is_complete=True).save(
            folder.result
        )

    def _record_slides(self, features: FeatureSet, tested: Collection[str]) -> None:
        write_outcomes(self.folder, features.outcomes.values())
        write_slides_table(self.folder)
        write_accounting(self.folder, features.outcomes, self.labels, tested)

    def _refuse_pending(self, features: FeatureSet) -> None:
        labelled = (name for name, row in self.labels.rows.items() if row.label is not None)
        if pending := [name for name in labelled if features.outcomes[name].status == "pending"]:
            raise InputError(
                f"{count(len(pending), 'labelled slide')} still pending: {listing(pending)}. Run "
                "'patchlight extract' with --labels, or mark them in the table's 'exclude' column."
            )

    def _finished_slides(self, features: FeatureSet, task: Task, inputs_digest: str) -> list[str]:
        """The slides of the folder's result, if it is this one and whole."""
        folder, held = self.folder, read_result(self.folder)
        if (
            not (held and held.is_complete and held.model)
            or held.model.inputs_digest != inputs_digest
        ):
            return []
        files = [folder.table("predictions"), folder.table("patients"), folder.model / INFO_FILE]
        if not all(path.is_file() for path in (*files, folder.metrics)):
            return []
        predictions = stored_predictions(folder)
        if (
            any(made.findings for made in predictions.values())
            and not folder.table("lesions").is_file()
        ):
            return []
        is_whole = len(predictions) == read_metrics(folder).get("slide", {}).get("n") and not any(
            needs_drawing(folder, slide, features.files[slide], held.model.model_id, task.positive)
            for slide in predictions
        )
        return list(predictions) if is_whole else []


def _digest(features: FeatureSet, cohort: Cohort, asked: dict[str, Any]) -> str:
    return digest(asked, [(slide, features.files[slide].content_id) for slide in cohort.rows])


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


def _with_evaluation(metrics: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """The metrics, with what `evaluate` added for this same model."""
    if earlier.get("model_id") != metrics["model_id"]:
        return metrics
    return earlier | metrics | {"patch": earlier.get("patch", {}) | metrics["patch"]}
