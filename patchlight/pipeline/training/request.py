"""What a user asks of `train`, set against the result that the folder holds."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from patchlight.class_names import NO_BACKGROUND
from patchlight.cohort.cohort import Cohort, training_covariates
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels
from patchlight.cohort.splits import Split, make_splits, read_split_files, splits_by_group
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.models.catalog import MODELS, choose_kind, describe_kind, find_record, network_class
from patchlight.own_code import is_own_code
from patchlight.pipeline.evaluation.confounders import subgroups_of
from patchlight.pipeline.evaluation.labelled import metrics_by_level
from patchlight.pipeline.training.annotations import check_marks, outlines, refuse_unmatched_classes
from patchlight.release import VERSION
from patchlight.settings import ALWAYS_IN_RESULT, IN_RESULT_UNLESS_DEFAULT, NO_COLUMN, Settings
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import find_model
from patchlight.store.predictions import SlidePrediction, read_predictions
from patchlight.store.records import digest
from patchlight.store.result import (
    ResultRecord,
    check_result,
    read_result,
    refuse_replacing,
    stored_predictions,
)
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import read_task, task_of
from patchlight.text import count, listing

log = logging.getLogger(__name__)

# Going on in a training folder of format version 1, which knew no background and no flow.
# Its model is kept for as long as it is whole and of the same inputs. Any training is today's.


def as_first_asked(
    asked: dict[str, Any], result: ResultRecord | None, settings: Settings
) -> dict[str, Any]:
    """What is asked, in the terms of a folder of version 1 if the user goes on with one."""
    if not result or result.kind != "train" or "background" in result.asked:
        return asked
    if settings.overwrite or settings.background is not None or settings.annotations:
        return asked
    if result.model and result.model.patchlight_version != VERSION:
        log.warning(
            "This folder is from an earlier patchlight. If its model is whole, that is kept, and "
            "--overwrite trains today's model on the same features."
        )
    asked = asked | {
        "positive": asked["positive"] if settings.positive else result.asked["positive"]
    }
    return {name: value for name, value in asked.items() if name != "background"}


def first_folds(
    asked: dict[str, Any], result: ResultRecord | None, cohort: Cohort, settings: Settings
) -> dict[str, str] | None:
    """The patients' folds, if the folder's model is of this request and does not record them."""
    if not (result and result.model) or result.model.splits_digest or result.asked != asked:
        return None
    splits = splits_by_group(cohort, lambda row: row.patient, settings.folds, settings.seed)
    folds = {cohort.rows[slide].patient: split.name for split in splits for slide in split.test}
    return {} if settings.folds_by_site else folds


def remeasured(metrics: Metrics, task: Task, predictions: Collection[SlidePrediction]) -> Metrics:
    """A training's metrics. Those of a release, or lost ones, are measured in today's way."""
    counts_slides_as_patients = metrics.main_level == "patient" and not metrics.has_patients
    if metrics.target and not counts_slides_as_patients:
        return metrics
    for baseline in metrics.mean_pooling_baseline.values():
        baseline.intervals.clear()  # Its predictions were not kept, so they cannot be renewed.
        if not metrics.flow:
            baseline.measures.pop("calibration_error", None)  # It had another definition.
    return metrics.without("patient") | metrics_by_level(task, predictions)


# Patients keep their folds for as long as these stay the same.
_DEAL_FOLDS = ("target", "task", "event", "folds", "seed", "folds_by_site", "fold_column", "splits")


@dataclass(frozen=True)
class Request:
    """A table and settings for an output folder. `source` is where the features are from."""

    folder: OutputFolder
    labels: Labels
    settings: Settings
    source: OutputFolder | None = None

    def check(self) -> None:
        """Refuse what can be refused before any features exist."""
        settings = self.settings
        check_model(settings)
        self._refuse_unnamed_model()
        self.refuse_losing(self.labels.labelled(self.labels.rows), "are not among those given")
        task, cohort = self.read(self.labels.rows)
        self.splits(cohort, quiet=True)
        choose_kind(settings.model, settings.model_options(), bool(task.background))
        subgroups_of(self.labels)
        training_covariates(self.labels, self.labels.rows)
        if settings.prevalence:
            task.require_threshold("--prevalence")
        check_marks(task, self.labels.rows, settings)
        refuse_unmatched_classes(self.labels, settings)
        self.check_folder()

    def check_folder(self) -> None:
        """Refuse a folder that holds another result, as it may whenever another job ends."""
        check_result(self.folder, "train", self.asked, self.settings.overwrite)

    @cached_property
    def asked(self) -> dict[str, Any]:
        """All that decides the result, besides the features."""
        settings, task = self.settings, self._task(self.labels.rows, self.settings)
        rows = [*self.labels.rows.values(), *self.labels.unmatched]
        site = None if settings.site == NO_COLUMN else settings.site
        # Sites that were found unasked change the figures, and the model only through its folds.
        uses_sites = bool(site or settings.folds_by_site)
        table = (
            [
                r.slide,
                r.patient,
                r.label,
                r.exclude,
                r.site if uses_sites else None,
                r.fold,
                *map(r.cells.get, self.labels.columns.covariates),
            ]
            for r in rows
        )
        asked = {
            "target": task.target,
            "label table": digest(sorted(table)),
            "positive": task.positive,
            **settings.model_dump(include=ALWAYS_IN_RESULT),
            **settings.model_dump(
                mode="json", include=IN_RESULT_UNLESS_DEFAULT, exclude_defaults=True
            ),
            "site": site,
            "splits": digest(read_split_files(settings.splits)) if settings.splits else None,
            "background": task.background or NO_BACKGROUND,
        }
        if settings.annotations:
            asked["annotations"] = digest(self._outlines, settings.annotation_class)
        return as_first_asked(asked, read_result(self.folder), settings)

    def read(self, slides: Collection[str]) -> tuple[Task, Cohort]:
        """The task and the cohort, if only these slides can be used."""
        settings = self.settings.model_copy(update={"positive": self.asked["positive"]})
        task = self._task(slides, settings)
        return task, task.cohort(task.truth(self.labels, slides).rows, self.settings.folds)

    def describe(self, task: Task, cohort: Cohort, slides: Collection[str]) -> list[str]:
        """How the table was read for these slides, as paragraphs for the terminal."""
        columns = task.truth(self.labels, slides).columns
        said = [f"{cohort.describe()} {columns_text(columns)}", task.display.choices()]
        return list(filter(None, said))

    def inputs_digest(self, features: FeatureSet, cohort: Cohort) -> str:
        contents = features.content_ids(cohort.rows, self.settings.needs_positions)
        return digest(self.asked, list(zip(cohort.rows, contents, strict=True)))

    def splits(self, cohort: Cohort, quiet: bool = False) -> list[Split]:
        """The folds, in which patients stay where this folder, or the features' own, had them."""
        earlier = first_folds(self.asked, read_result(self.folder), cohort, self.settings)
        earlier = self._earlier_folds if earlier is None else earlier
        return make_splits(cohort, self.settings, earlier, quiet, self._outlines)

    def roi_classes(self) -> tuple[str, ...]:
        """The --roi-class with which the features were extracted, perhaps into another folder."""
        if self.source and self.source.has_own_config():
            return resolve_settings({}, folder=self.source).roi_class
        return self.settings.roi_class

    def reviewed(self) -> list[OutputFolder]:
        """The folders whose reviews may have led to this request's labels."""
        marks = self.settings.annotations
        folders = (self.folder, self.source, OutputFolder(marks.parent) if marks else None)
        return list(filter(None, folders))

    def refuse_losing(self, slides: Collection[str], why: str) -> None:
        """Refuse to replace a model, unasked, with one of fewer slides."""
        result = read_result(self.folder)
        if self.settings.overwrite or not (result and result.model and result.kind == "train"):
            return
        rows = (*self.labels.rows.values(), *self.labels.unmatched)
        wanted = {row.slide for row in rows if row.label and not row.exclude}
        trained = result.slides or tuple(_predictions(self.folder))
        if lost := [slide for slide in trained if slide in wanted and slide not in slides]:
            refuse_replacing(
                self.folder,
                f"holds a model of {count(len(trained), 'slide')}, of which {len(lost):,} {why}: "
                f"{listing(lost)}. 'patchlight train' on this folder needs only their stored "
                "features",
            )

    def _refuse_unnamed_model(self) -> None:
        model = result.asked.get("model", "") if (result := read_result(self.folder)) else ""
        if is_own_code(model) and "model" not in self.settings.model_fields_set:
            raise InputError(
                f"{self.folder.root} was trained with --model {model}. A folder never imports "
                "code, so give --model again if you trust it, or name another."
            )

    def _task(self, slides: Collection[str], settings: Settings) -> Task:
        """The task. Unless the user names others, the folder's model keeps its classes' roles."""
        task, result = read_task(self.labels, slides, settings), read_result(self.folder)
        if settings.overwrite or not (result and result.model and "background" in result.asked):
            return task
        before = task_of(result.model)
        if (before.name, before.target, {*before.outputs}) != (
            task.name,
            task.target,
            {*task.outputs},
        ):
            return task
        if not settings.positive:
            task = replace(task, outputs=before.outputs, positive=before.positive)
        return task if settings.background else replace(task, background=before.background)

    @cached_property
    def _outlines(self) -> dict[str, list[list[str]]]:
        return outlines(self.labels.rows, self.settings) if self.settings.annotations else {}

    @cached_property
    def _earlier_folds(self) -> dict[str, str]:
        for folder in filter(None, (self.folder, self.source)):
            result = read_result(folder)
            asked = result.asked if result else self.asked
            if all(asked.get(name) == self.asked.get(name) for name in _DEAL_FOLDS):
                folds = result.folds if result else {}
                folds = folds or {
                    p.patient: p.fold for p in _predictions(folder).values() if p.fold
                }
                if folds:
                    return folds
        return {}


def describe_model(task: Task, settings: Settings) -> str:
    return describe_kind(settings.model, settings.model_options(), bool(task.background))


def check_model(settings: Settings) -> None:
    """Refuse a model that cannot be imported, or that cannot take the other options."""
    if settings.needs_positions and not find_record(settings.model).has_weights:
        weighted = listing(name for name, record in MODELS.items() if record.has_weights)
        raise InputError(f"--position and --neighbours need a --model of {weighted}.")
    if is_own_code(settings.model):
        network_class(settings.model)


def _predictions(folder: OutputFolder) -> dict[str, SlidePrediction]:
    """A training's predictions as far as they can be read, also if its result.json is lost."""
    with suppress(InputError):
        return stored_predictions(folder) or read_predictions(
            folder, find_model(folder.root)[1].model_id
        )
    return {}
