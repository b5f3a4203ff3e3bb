"""The table of tasks."""

from collections.abc import Collection

from patchlight.cohort.labels import Labels
from patchlight.errors import InputError
from patchlight.store.model_info import ModelInfo
from patchlight.store.settings import Settings
from patchlight.tasks.base import Metrics, Task
from patchlight.tasks.classification import Classification

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classification,)}


def read_task(labels: Labels, slides: Collection[str], settings: Settings) -> Task:
    return Classification.read(labels, slides, settings)


def task_of(info: ModelInfo) -> Task:
    if info.task not in TASKS:
        raise InputError(f"This patchlight has no task '{info.task}'. Upgrade patchlight.")
    return TASKS[info.task].of(info)


def task_type(metrics: Metrics) -> type[Task]:
    return TASKS[metrics.get("task", Classification.name)]
