"""Reading the table that a saved model is set against."""

from collections.abc import Collection, Mapping
from contextlib import suppress

from patchlight.cohort.covariates import new_covariates
from patchlight.cohort.labels import Labels, read_labels
from patchlight.cohort.tables import key
from patchlight.commands.arguments import as_table
from patchlight.commands.keywords import AnyTable
from patchlight.errors import InputError
from patchlight.store.config import as_inherited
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
    predictions: Mapping[str, SlidePrediction] | None = None,
) -> Labels:
    """The table. Without --target, the model's own column is preferred to one called 'label'.

    It need not name the patients that the stored `predictions` already have.
    """
    known = [slide for slide, p in (predictions or {}).items() if p.patient != slide]

    def read(settings: Settings) -> Labels:
        table = read_labels(
            as_table(path), slides, settings, need_labels=True, with_known_patient=known
        )
        table.report()
        return table

    trained = task_of(info).columns()
    has_own_status = not (settings.event or settings.censored)
    inherited = []
    if has_own_status:
        inherited += ["event", "censored"]
    # Another target has its own start and follow-up, but its status may have the same name.
    if not settings.target:
        inherited += ["follow_up", "start"]
    update = {name: getattr(settings, name) or trained.get(name) for name in inherited}
    covariates = info.covariates if with_covariates else ()
    settings = settings.model_copy(update={"fold_column": None, "covariate": covariates, **update})
    as_trained = settings.model_copy(update={"target": trained["target"]})
    if settings.target:
        table = read(settings)
        if table.columns.status and has_own_status and not names_own_target(settings, info):
            _refuse_others_status(path, slides, as_trained, table)
        return table
    try:
        return read(as_trained)
    except InputError:
        # Only a table that lacks the model's column is read by the one called 'label'.
        has_trained = _read_aside(path, slides, as_trained).columns.targets
        if has_trained or not _read_aside(path, slides, settings).columns.targets:
            raise
    return read(settings)


def _refuse_others_status(
    path: AnyTable, slides: Collection[str], as_trained: Settings, table: Labels
) -> None:
    """In a table that also has the model's own times, the model's status belongs to those."""
    if _read_aside(path, slides, as_trained).columns.targets:
        raise InputError(
            f"'{table.columns.status}' goes with '{as_trained.target[0]}'. Say which column goes "
            f"with '{table.target}' with --event or --censored."
        )


def _read_aside(path: AnyTable, slides: Collection[str], settings: Settings) -> Labels:
    """The table for other columns than those that the user's --classes and --recode are about."""
    settings = as_inherited(settings, "classes", "recode")
    return read_labels(as_table(path), slides, settings, need_labels=False)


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
        table = _read_aside(path, predictions, asking)
        now = new_covariates(table, [s for s, row in table.rows.items() if not row.exclude], info)[
            0
        ]
        return [slide for slide in now if now[slide] != predictions[slide].covariates]
    return []
