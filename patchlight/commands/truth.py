"""Reading the table that a saved model is set against."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from patchlight.cohort.covariates import new_covariates
from patchlight.cohort.labels import Labels, read_labels
from patchlight.cohort.tables import key
from patchlight.commands.arguments import as_table, labels_for
from patchlight.commands.keywords import AnyTable
from patchlight.errors import InputError
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.store.settings import Settings
from patchlight.tasks.catalog import task_of


def read_truth(
    path: AnyTable,
    slides: Collection[str],
    settings: Settings,
    info: ModelInfo,
    with_covariates: bool = False,
) -> Labels:
    """The table. Without --target, the model's own column is preferred to one called 'label'."""
    trained = task_of(info).columns()
    has_own_status = not (settings.event or settings.censored)
    # Another target has its own start and follow-up, but its status may have the same name.
    inherited = ["event", "censored"] * has_own_status + ["follow_up", "start"] * (
        not settings.target
    )
    update = {name: getattr(settings, name) or trained.get(name) for name in inherited}
    settings = settings.model_copy(
        update={"fold_column": None, "covariate": info.covariates * with_covariates, **update}
    )
    as_trained = settings.model_copy(update={"target": trained["target"]})
    if settings.target:
        table = labels_for(path, slides, settings, need_labels=True)
        if table.columns.status and has_own_status and not names_own_target(settings, info):
            _refuse_others_status(path, slides, as_trained, table)
        return table
    try:
        return labels_for(path, slides, as_trained, need_labels=True)
    except InputError as error:
        with suppress(InputError):
            return labels_for(path, slides, settings, need_labels=True)
        raise error from None


def _refuse_others_status(
    path: AnyTable, slides: Collection[str], as_trained: Settings, table: Labels
) -> None:
    """In a table that also has the model's own times, the model's status belongs to those."""
    if read_labels(as_table(path), slides, as_trained, need_labels=False).columns.targets:
        raise InputError(
            f"'{table.columns.status}' goes with '{as_trained.target[0]}'. Say which column goes "
            f"with '{table.target}' with --event or --censored."
        )


def names_own_target(settings: Settings, info: ModelInfo) -> bool:
    """Whether --target names no column but the one that the model was trained on."""
    return set(map(key, settings.target)) <= {key(str(info.target))}


def changed_covariates(
    path: AnyTable, predictions: Mapping[str, SlidePrediction], settings: Settings, info: ModelInfo
) -> list[str]:
    """The slides for which the table has the model's covariates, and others than they had."""
    if not info.clinical:
        return []
    asking = settings.model_copy(update={"covariate": info.covariates})
    with suppress(InputError):  # A table of outcomes need not have them.
        table = read_labels(as_table(path), predictions, asking, need_labels=False)
        now = new_covariates(table, [s for s, row in table.rows.items() if not row.exclude], info)[
            0
        ]
        return [slide for slide in now if now[slide] != predictions[slide].covariates]
    return []
