"""What a user asks of `train`, set against the result that the folder holds."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.split_files import read_split_files
from patchlight.cohort.splits import Split, make_splits
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.models.catalog import WEIGHTED_MODELS, import_model
from patchlight.models.own_code import is_own_code
from patchlight.pipeline.evaluation.subgroups import subgroups_of
from patchlight.pipeline.training.marks import check_marks, outlines
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.model_info import find_model
from patchlight.store.predictions import SlidePrediction, read_predictions
from patchlight.store.records import digest
from patchlight.store.result import check_result, read_result, refuse_replacing
from patchlight.store.settings import SINCE_VERSION_2, Settings, TrainingSettings
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import read_task
from patchlight.tasks.class_names import NO_BACKGROUND
from patchlight.text import count, listing

log = logging.getLogger(__name__)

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
        if settings.needs_positions and settings.model not in WEIGHTED_MODELS:
            raise InputError(
                f"--position and --neighbours need a --model of {listing(WEIGHTED_MODELS)}."
            )
        self._check_model()
        self.refuse_losing(self.labels.labelled(self.labels.rows), "are not among those given")
        self.splits(self.read(self.labels.rows)[1], quiet=True)
        subgroups_of(self.labels)
        check_marks(self._task(self.labels.rows, settings.positive), self.labels.rows, settings)
        check_result(self.folder, "train", self.asked, settings.overwrite)

    @cached_property
    def asked(self) -> dict[str, Any]:
        """All that decides the result, besides the features."""
        settings, task = self.settings, self._task(self.labels.rows, self.settings.positive)
        rows = [*self.labels.rows.values(), *self.labels.unmatched]
        table = ([r.slide, r.patient, r.label, r.exclude, r.site, r.fold] for r in rows)
        later = SINCE_VERSION_2 & TrainingSettings.model_fields.keys()
        asked = {
            "target": task.target,
            "label table": digest(sorted(table)),
            "positive": task.positive,
            **settings.model_dump(include=TrainingSettings.model_fields.keys() - later),
            **settings.model_dump(
                mode="json", include={*later, "where", "classes", "event"}, exclude_defaults=True
            ),
            "splits": digest(read_split_files(settings.splits)) if settings.splits else None,
        }
        if settings.annotations:
            asked["annotations"] = digest(self._outlines, settings.annotation_class)
        return asked if self.version_1 else asked | {"background": task.background or NO_BACKGROUND}

    @cached_property
    def version_1(self) -> dict[str, Any] | None:
        """What was asked of a training of format version 1, which stays that until replaced."""
        held = read_result(self.folder)
        is_old = held is not None and held.kind == "train" and "background" not in held.asked
        if (
            not (held and is_old)
            or self.settings.overwrite
            or self.settings.background is not None
            or self.settings.annotations
        ):
            return None
        log.warning(
            "This training was begun by an earlier patchlight, whose default model can make normal "
            "tissue look hot. --overwrite trains today's model on the same features."
        )
        return held.asked

    def read(self, slides: Collection[str]) -> tuple[Task, Cohort]:
        """The task and the cohort, if only these slides can be used."""
        task = self._task(slides, self.asked["positive"])
        return task, task.cohort(self.labels, slides, self.settings.folds)

    def inputs_digest(self, features: FeatureSet, cohort: Cohort) -> str:
        contents = features.content_ids(cohort.rows, self.settings.needs_positions)
        return digest(self.asked, list(zip(cohort.rows, contents, strict=True)))

    def splits(self, cohort: Cohort, quiet: bool = False) -> list[Split]:
        """The folds, in which patients stay where this folder, or the features' own, had them."""
        earlier = None if self.version_1 else self._earlier_folds
        return make_splits(cohort, self.settings, earlier, quiet, self._outlines)

    def reviewed(self) -> list[OutputFolder]:
        """The folders whose reviews may have led to this request's labels."""
        marks = self.settings.annotations
        return list(
            filter(None, (self.folder, self.source, OutputFolder(marks.parent) if marks else None))
        )

    def refuse_losing(self, slides: Collection[str], why: str) -> None:
        """Refuse to replace a model, unasked, with one of fewer slides."""
        held = read_result(self.folder)
        if self.settings.overwrite or not (held and held.model and held.kind == "train"):
            return
        rows = (*self.labels.rows.values(), *self.labels.unmatched)
        wanted = {row.slide for row in rows if row.label and not row.exclude}
        trained = held.slides or tuple(_predictions(self.folder))
        if lost := [slide for slide in trained if slide in wanted and slide not in slides]:
            refuse_replacing(
                self.folder,
                f"holds a model of {count(len(trained), 'slide')}, of which {len(lost):,} {why}: "
                f"{listing(lost)}. 'patchlight train' on this folder needs only their stored "
                "features",
            )

    def _check_model(self) -> None:
        held, model = read_result(self.folder), self.settings.model
        if is_own_code(model):
            import_model(model)
        elif (
            held
            and "model" not in self.settings.model_fields_set
            and is_own_code(own := held.asked.get("model", ""))
        ):
            raise InputError(
                f"{self.folder.root} was trained with --model {own}. A folder never imports code, "
                "so give --model again if you trust it, or name another."
            )

    @cached_property
    def _outlines(self) -> dict[str, list[list[str]]]:
        return outlines(self.labels.rows, self.settings) if self.settings.annotations else {}

    @cached_property
    def _earlier_folds(self) -> dict[str, str]:
        for folder in filter(None, (self.folder, self.source)):
            held = read_result(folder)
            asked = held.asked if held else self.asked
            if all(asked.get(name) == self.asked.get(name) for name in _DEAL_FOLDS):
                folds = held.folds if held else {}
                if folds := folds or {
                    m.patient: m.fold for m in _predictions(folder).values() if m.fold
                }:
                    return folds
        return {}

    def _task(self, slides: Collection[str], positive: str | None) -> Task:
        if self.version_1:
            positive = positive or self.version_1["positive"]
        task = read_task(
            self.labels, slides, self.settings.model_copy(update={"positive": positive})
        )
        return replace(task, background=None) if self.version_1 else task


def _predictions(folder: OutputFolder) -> dict[str, SlidePrediction]:
    """A training's predictions as far as they can be read, also if its result.json is lost."""
    with suppress(InputError):
        return stored_predictions(folder) or read_predictions(
            folder, find_model(folder.root)[1].model_id
        )
    return {}
