"""What a user asks of `train`, checked against the result that the folder already holds."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from patchlight.class_names import NO_BACKGROUND
from patchlight.cohort.cohort import Cohort, training_covariates
from patchlight.cohort.columns import columns_text
from patchlight.cohort.labels import Labels
from patchlight.cohort.splits import Split, make_splits, read_split_files
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.models.catalog import MODELS, choose_kind, describe_kind, find_record, network_class
from patchlight.models.tuning import NETWORK_SETTINGS, SCHEDULE_SETTINGS, TUNABLE
from patchlight.own_code import is_own_code
from patchlight.pipeline.evaluation.confounders import subgroups_of
from patchlight.pipeline.training import earlier_releases
from patchlight.pipeline.training.annotations import (
    check_annotations,
    outlines,
    refuse_unmatched_classes,
)
from patchlight.pipeline.training.history import require_tensorboard
from patchlight.settings import ALWAYS_IN_RESULT, IN_RESULT_UNLESS_DEFAULT, NO_COLUMN, Settings
from patchlight.store.config import flag, is_given, resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import find_model
from patchlight.store.predictions import SlidePrediction, read_predictions
from patchlight.store.records import digest
from patchlight.store.result import StoredResult, open_result, refuse_replacing
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import read_task, task_of
from patchlight.text import count, listing

# Patients keep their folds for as long as the fold seed and these settings stay the same.
_DECIDE_FOLDS = (
    "target",
    "task",
    "event",
    "folds",
    "folds_by_site",
    "fold_column",
    "splits",
)
# The defaults of these settings depend on the model or on --seed, so `_resolved` records them.
_RESOLVED = {"fold_seed", *SCHEDULE_SETTINGS}


@dataclass(frozen=True)
class Request:
    """A label table and settings for an output folder.

    Attributes:
        source: Where the features are from.
        keeps_earlier_folds: Whether patients stay in the folds that they had in an earlier
            training. Otherwise the folds follow from the cohort and the settings alone.
    """

    folder: OutputFolder
    labels: Labels
    settings: Settings
    source: OutputFolder | None = None
    keeps_earlier_folds: bool = True

    def check(self) -> None:
        """Refuse what can be refused before any features exist."""
        settings = self.settings
        check_model(settings)
        self._refuse_unnamed_model()
        self.refuse_losing(self.labels.labelled(self.labels.rows), "are not among those given")
        task, cohort = self.read(self.labels.rows)
        # The next four are called only because they refuse what they cannot work with.
        self.splits(cohort, quiet=True)
        _refuse_other_task(task, settings)
        subgroups_of(self.labels)
        training_covariates(self.labels, self.labels.rows)
        if settings.prevalence:
            task.require_threshold("--prevalence")
        check_annotations(task, self.labels.rows, settings)
        refuse_unmatched_classes(self.labels, settings)
        self.check_folder()

    def check_folder(self) -> None:
        """Refuse a folder that holds another result. Another job may put one there at any time."""
        asked = self.asked
        open_result(self.folder).check_request("train", asked, self.settings.overwrite)

    @cached_property
    def asked(self) -> dict[str, Any]:
        """All that decides the result, besides the features. It is stored in result.json."""
        settings = self.settings
        task = self._task(self.labels.rows, settings)
        asked = {
            "target": task.target,
            "label table": self._table_digest(),
            "positive": task.positive,
            **settings.model_dump(include=ALWAYS_IN_RESULT),
            **settings.model_dump(
                mode="json", include=IN_RESULT_UNLESS_DEFAULT - _RESOLVED, exclude_defaults=True
            ),
            **_resolved(task, settings),
            "site": self._named_site,
            "splits": digest(read_split_files(settings.splits)) if settings.splits else None,
            "background": task.background or NO_BACKGROUND,
        }
        if settings.annotations:
            asked["annotations"] = digest(self._outlines, settings.annotation_class)
        return earlier_releases.comparable_request(asked, open_result(self.folder), settings)

    def read(self, slides: Collection[str]) -> tuple[Task, Cohort]:
        """The task and the cohort, if only these slides can be used."""
        settings = self.settings.model_copy(update={"positive": self.asked["positive"]})
        task = self._task(slides, settings)
        rows = task.truth(self.labels, slides).rows
        return task, task.cohort(rows, self.settings.folds)

    def describe(self, task: Task, cohort: Cohort, slides: Collection[str]) -> list[str]:
        """How the table was read for these slides, as paragraphs for the terminal."""
        columns = task.truth(self.labels, slides).columns
        paragraphs = [f"{cohort.describe()} {columns_text(columns)}"]
        choices = task.display.choices()
        if choices:
            paragraphs.append(choices)
        return paragraphs

    def inputs_digest(self, features: FeatureSet, cohort: Cohort) -> str:
        """The id of this request together with the contents of the cohort's features."""
        contents = features.content_ids(cohort.rows, self.settings.needs_positions)
        return digest(self.asked, list(zip(cohort.rows, contents, strict=True)))

    def splits(self, cohort: Cohort, quiet: bool = False) -> list[Split]:
        """The folds. Patients stay in the folds that they had here, or in the features' folder."""
        result = open_result(self.folder)
        earlier = earlier_releases.unrecorded_folds(self.asked, result, cohort, self.settings)
        if earlier is None:
            earlier = self._earlier_folds if self.keeps_earlier_folds else {}
        return make_splits(cohort, self.settings, earlier, quiet, self._outlines)

    def roi_classes(self) -> tuple[str, ...]:
        """The --roi-class with which the features were extracted, perhaps into another folder."""
        if self.source and self.source.has_own_config():
            return resolve_settings({}, folder=self.source).roi_class
        return self.settings.roi_class

    def label_sources(self) -> list[OutputFolder]:
        """The folders whose reviews may have led to this request's labels."""
        folders = self._related_folders()
        if self.settings.annotations:
            folders.append(OutputFolder(self.settings.annotations.parent))
        return folders

    def refuse_losing(self, slides: Collection[str], why: str) -> None:
        """Refuse to replace a model with one of fewer slides, unless --overwrite is given."""
        result = open_result(self.folder)
        if self.settings.overwrite or result.kind != "train" or result.model is None:
            return
        rows = (*self.labels.rows.values(), *self.labels.unmatched)
        wanted = {row.slide for row in rows if row.label and not row.exclude}
        trained = result.finished().record.slides or tuple(_readable_predictions(result))
        lost = [slide for slide in trained if slide in wanted and slide not in slides]
        if lost:
            refuse_replacing(
                self.folder,
                f"holds a model of {count(len(trained), 'slide')}, of which {len(lost):,} {why}: "
                f"{listing(lost)}. 'patchlight train' on this folder needs only their stored "
                "features",
            )

    def _refuse_unnamed_model(self) -> None:
        record = open_result(self.folder).record
        model = record.asked.get("model", "") if record else ""
        if is_own_code(model) and "model" not in self.settings.model_fields_set:
            raise InputError(
                f"{self.folder.root} was trained with --model {model}. A folder never imports "
                "code, so give --model again if you trust it, or name another."
            )

    @property
    def _named_site(self) -> str | None:
        return None if self.settings.site == NO_COLUMN else self.settings.site

    def _table_digest(self) -> str:
        """The id of those cells of the label table that can change the model."""
        # A site column that the user did not name changes the model only through its folds.
        uses_sites = bool(self._named_site or self.settings.folds_by_site)
        table = []
        for row in (*self.labels.rows.values(), *self.labels.unmatched):
            site = row.site if uses_sites else None
            covariates = [row.cells.get(column) for column in self.labels.columns.covariates]
            cells = [row.slide, row.patient, row.label, row.exclude, site, row.fold, *covariates]
            table.append(cells)
        return digest(sorted(table))

    def _task(self, slides: Collection[str], settings: Settings) -> Task:
        """The task. The positive and background classes are the folder's, unless they are given."""
        task = read_task(self.labels, slides, settings)
        stored = self._stored_task()
        if stored is None or not _has_same_outputs(stored, task):
            return task
        if not settings.positive:
            task = replace(task, outputs=stored.outputs, positive=stored.positive)
        if not settings.background:
            task = replace(task, background=stored.background)
        return task

    def _stored_task(self) -> Task | None:
        """The task of the folder's model, if this request goes on with that model."""
        result = open_result(self.folder)
        if self.settings.overwrite or result.model is None:
            return None
        return task_of(result.model) if earlier_releases.knows_background(result) else None

    @cached_property
    def _outlines(self) -> dict[str, list[list[str]]]:
        return outlines(self.labels.rows, self.settings) if self.settings.annotations else {}

    def _related_folders(self) -> list[OutputFolder]:
        return [self.folder, self.source] if self.source else [self.folder]

    @cached_property
    def _earlier_folds(self) -> dict[str, str]:
        for folder in self._related_folders():
            folds = self._folds_of(open_result(folder))
            if folds:
                return folds
        return {}

    def _folds_of(self, result: StoredResult) -> dict[str, str]:
        """Each patient's fold in a result, unless its folds were assigned by other settings."""
        record = result.record
        if record is not None:
            if any(record.asked.get(name) != self.asked.get(name) for name in _DECIDE_FOLDS):
                return {}
            if record.fold_seed != self.settings.seed_of_folds:
                return {}
            if record.folds:
                return record.folds
        return {p.patient: p.fold for p in _readable_predictions(result).values() if p.fold}


def describe_model(task: Task, settings: Settings) -> str:
    return describe_kind(settings.model, settings.model_options(), bool(task.background))


def check_model(settings: Settings) -> None:
    """Refuse a model that cannot be imported, or that cannot take the other options."""
    if "," in settings.model:
        raise InputError("Give one --model. To train several, use 'patchlight benchmark'.")
    record = find_record(settings.model)
    if settings.needs_positions and not record.takes_position:
        weighted = listing(name for name, each in MODELS.items() if each.takes_position)
        raise InputError(f"--position and --neighbours need a --model of {weighted}.")
    tuned = settings.candidates()[0]
    for name in (*TUNABLE, "tune"):
        if not is_given(settings, name) or getattr(settings, name) == ():
            continue
        if name in tuned:
            raise InputError(f"{flag(name)} is both given and in --tune. Leave one of them out.")
        if not record.has_epochs:
            raise InputError(f"{settings.model} is a linear model, so leave {flag(name)} out.")
    if settings.tensorboard:
        require_tensorboard()
    if is_own_code(settings.model):
        _refuse_unknown_options(settings.model, [*settings.model_options(), *tuned])


def _refuse_unknown_options(model: str, names: list[str]) -> None:
    """Refuse a setting that the user's own class does not take, before anything is extracted."""
    signature = inspect.signature(network_class(model))
    for name in set(names) & set(NETWORK_SETTINGS):
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            raise InputError(
                f"{model} takes no keyword '{name}'. Add it there, or leave {flag(name)} out."
            ) from None


def suits_task(model: str, task: Task) -> bool:
    return task.name == "classification" or not find_record(model).needs_classes


def _refuse_other_task(task: Task, settings: Settings) -> None:
    if not suits_task(settings.model, task):
        raise InputError(
            f"{settings.model} trains patches as their slide's class, so it is for classification "
            f"alone. For {task.name}, --model abmil is the same network without that loss."
        )


def _resolved(task: Task, settings: Settings) -> dict[str, Any]:
    """The epochs, and those of the other `_RESOLVED` settings that differ from their defaults."""
    kind = choose_kind(settings.model, settings.model_options(), bool(task.background))
    schedule = settings.schedule(kind)
    recipe = find_record(kind).schedule
    values: dict[str, Any] = {"epochs": schedule.epochs}
    for name in SCHEDULE_SETTINGS:
        if getattr(schedule, name) != getattr(recipe, name):
            values[name] = getattr(schedule, name)
    if settings.seed_of_folds != settings.seed:
        values["fold_seed"] = settings.fold_seed
    return values


def _has_same_outputs(first: Task, second: Task) -> bool:
    """Whether two tasks predict the same thing, perhaps with their classes in another order."""
    is_same_target = first.name == second.name and first.target == second.target
    return is_same_target and set(first.outputs) == set(second.outputs)


def _readable_predictions(result: StoredResult) -> dict[str, SlidePrediction]:
    """A training's predictions as far as they can be read, also if its result.json is lost."""
    with suppress(InputError):
        predictions = result.predictions()
        if predictions:
            return predictions
        _, info = find_model(result.folder.root)
        return read_predictions(result.folder, info.model_id)
    return {}
