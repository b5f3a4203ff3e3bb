"""The table of tasks."""

from collections.abc import Collection

from patchlight.class_names import NO_BACKGROUND
from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.settings import TIME_SETTINGS, Settings
from patchlight.store.config import flag
from patchlight.store.model_info import ModelInfo
from patchlight.tasks.base import Task
from patchlight.tasks.classification import Classification
from patchlight.tasks.multilabel import Multilabel
from patchlight.tasks.ordinal import Ordinal
from patchlight.tasks.regression import Regression
from patchlight.tasks.survival import Survival

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Regression, Ordinal, Survival, Multilabel)
}


def read_task(labels: Labels, slides: Collection[str], settings: Settings) -> Task:
    """The task that the settings name. Options that belong to another task are refused."""
    task = TASKS[settings.task]
    given = [name for name in (*TIME_SETTINGS, "time_unit", "horizon") if getattr(settings, name)]
    if given and task is not Survival:
        raise InputError(f"{flag(given[0])} is for survival. Add --task survival, or leave it out.")
    if len(settings.target) > 1 and task is not Multilabel:
        remedy = (
            "Give the time of those with no event as --follow-up"
            if task is Survival
            else "Add --task multilabel"
        )
        raise InputError(f"--target is given more than once. {remedy}, or keep one.")
    if settings.background not in (None, NO_BACKGROUND) and task is not Classification:
        raise InputError(f"--background is for classification, and not for --task {task.name}.")
    return task.read(labels, slides, settings).aiming(settings)


def task_of(info: ModelInfo) -> Task:
    """The task of a saved model."""
    if info.task not in TASKS:
        raise InputError(f"This patchlight has no task '{info.task}'. Upgrade patchlight.")
    return TASKS[info.task].of(info)
