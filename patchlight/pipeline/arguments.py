"""What the commands share: from their arguments to a folder, settings, slides and a table."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from patchlight.cluster.shards import shard_of
from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.labels import Labels, read_labels
from patchlight.cohort.slide_files import find_slides, size_bytes
from patchlight.cohort.tables import DataFrame, TableSource, key
from patchlight.concurrency import Progress, map_files
from patchlight.encoding.catalog import SLIDE_PRESETS
from patchlight.encoding.weights import require_trust
from patchlight.errors import InputError, StoppedError, disk_problem
from patchlight.features.feature_set import (
    FeatureSet,
    find_features,
    folder_features,
    split_source,
    with_vectors,
)
from patchlight.features.geometry import features_behind
from patchlight.own_code import is_own_code
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import check_annotation_options
from patchlight.pipeline.extraction.supervisor import NodeWorkers, Setup, Workers
from patchlight.settings import Settings, setting_parameters, settings_taken_by
from patchlight.store.config import as_inherited, flag, read_config, resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import read_outcomes
from patchlight.store.predictions import SlidePrediction
from patchlight.store.result import open_folder
from patchlight.tasks.catalog import task_of
from patchlight.text import listing
from patchlight.threads import use_cpus

AnyPath = str | PathLike[str]
AnyTable = AnyPath | DataFrame
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Each option that chooses among annotations, and the options that can give those annotations.
_ANNOTATION_SOURCES = {
    "roi_class": ("roi",),
    "annotation_class": ("annotations",),
    "annotation_value": ("roi", "annotations"),
}
_ROW_OPTIONS = ("where", "classes", "recode", "missing")


def takes_settings(command: _Function) -> _Function:
    """Show a command's `**settings` to `help` and `inspect.signature` as named keywords.

    The function itself still receives only the keywords that its caller gave. It runs within the
    job's CPUs, and narrows that to --workers once it has read its settings.
    """
    signature = inspect.signature(command)
    own = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    parameters = [*own, *setting_parameters(command.__name__)]
    bounded = use_cpus(None)(command)
    bounded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return bounded


@contextmanager
def stopping_on_disk_errors() -> Iterator[None]:
    """Turn a disk error, such as a full disk, into a `StoppedError` that names the remedy."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        problem = disk_problem(error)
        if problem:
            raise StoppedError(problem) from error
        raise


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def as_table(labels: AnyTable) -> TableSource:
    if isinstance(labels, str | PathLike):
        return as_path(labels)
    if not hasattr(labels, "to_csv"):
        raise InputError(f"labels is a {type(labels).__name__}. Give a path or a pandas DataFrame.")
    return labels


def writable_folder(out: AnyPath) -> OutputFolder:
    """Open the folder that a command will write to, and refuse it if that could do harm."""
    folder = open_folder(as_path(out))
    folder.check_usable()
    return folder


def settings_for(
    command: str,
    given: Mapping[str, Any],
    config: AnyPath | None,
    folder: OutputFolder | None = None,
    defaults: Mapping[str, Any] | None = None,
    not_inherited: Collection[str] = (),
) -> Settings:
    """A command's settings, from its keywords, its YAML file and its output folder.

    The file may hold any setting, but a keyword that the command would ignore is refused.
    """
    accepted = settings_taken_by(command)
    unknown = [repr(name) for name in given if name not in accepted]
    if unknown:
        raise InputError(
            f"This command has no setting {listing(unknown)}. It has {listing(accepted, 40)}."
        )
    file = None if config is None else as_path(config)
    settings = resolve_settings(given, file, folder, defaults, not_inherited)
    _require_annotation_files(settings, given, accepted)
    return settings


def _require_annotation_files(
    settings: Settings, given: Mapping[str, Any], accepted: Collection[str]
) -> None:
    """Refuse an option that chooses among annotations if the command is given none."""
    for name, all_sources in _ANNOTATION_SOURCES.items():
        if not (given.get(name) and getattr(settings, name)):
            continue
        sources = [source for source in all_sources if source in accepted]
        if sources and not any(getattr(settings, source) for source in sources):
            flags = " or ".join(flag(source) for source in sources)
            raise InputError(
                f"{flag(name)} is about annotations, and there are none. Give them with {flags}."
            )


def require_named_encoder(
    settings: Settings, given: Mapping[str, Any], config: AnyPath | None
) -> None:
    """Refuse to import an encoder's code unless the user has named it.

    Whoever shares a folder or a model must not choose what its next user imports.
    """
    options_with_code = []
    if is_own_code(settings.encoder):
        options_with_code.append("encoder")
    if settings.slide_encoder is not None and settings.slide_encoder not in SLIDE_PRESETS:
        options_with_code.append("slide_encoder")
    in_file = {} if config is None else read_config(as_path(config))
    for option in options_with_code:
        if not (given.get(option) or in_file.get(option)):
            name = getattr(settings, option)
            raise InputError(
                f"These features come from the code {name}, which a folder never imports by "
                f"itself. If you trust it, add {flag(option)} {name}."
            )
    if settings.slide_encoder:
        require_trust(settings.slide_encoder, settings.trust_remote_code)


def require_table(labels: AnyTable | None, given: Mapping[str, Any]) -> None:
    """Refuse options that choose among a table's rows if there is no table."""
    if labels is not None:
        return
    for name in _ROW_OPTIONS:
        if given.get(name):
            raise InputError(f"{flag(name)} is about a table's rows. Give the table with --labels.")


def labels_for(
    labels: AnyTable, slides: Collection[str], settings: Settings, *, need_labels: bool
) -> Labels:
    """Read the label table for these slides, and log its notes."""
    table = read_labels(as_table(labels), slides, settings, need_labels=need_labels)
    table.report()
    return table


def stored_features(source: Path, folder: OutputFolder) -> FeatureSet:
    """The features at `source`. An output folder that has features of its own takes no others."""
    home, vectors_label = split_source(source)
    if not folder.features.is_dir() and _borrows_features(OutputFolder(home)):
        return features_behind(home)
    if folder.is_ours() and home.resolve() in (folder.root.resolve(), folder.features.resolve()):
        return with_vectors(folder_features(folder), folder, vectors_label)
    if folder.features.is_dir():
        raise InputError(
            f"{folder.root} has features of its own, and {source} is another place. Choose "
            "another folder with --out."
        )
    return find_features(source)


def _borrows_features(folder: OutputFolder) -> bool:
    """Whether the folder holds a result that was made from features which lie elsewhere."""
    if not folder.is_ours() or folder.features.is_dir():
        return False
    return any(outcome.features_from for outcome in read_outcomes(folder).values())


def slide_batch(
    slides: AnyPath,
    labels: AnyTable | None,
    folder: OutputFolder,
    settings: Settings,
    progress: Progress,
    *,
    need_labels: bool = False,
    trained_classes: Collection[str] = (),
) -> SlideBatch:
    """Find the slides and read their table, ready for tiling or extraction."""
    paths = find_slides(as_path(slides))
    table = None
    if labels is not None:
        table = labels_for(labels, paths, settings, need_labels=need_labels)
    check_annotation_options(folder, paths, settings, trained_classes)
    skipped = passed_over_slides(paths, table, settings)
    paths = {slide: path for slide, path in paths.items() if slide not in skipped}
    shard = None
    if settings.shard:
        # Shards are cut from the whole cohort, so they stay the same however much is done.
        sizes = dict(zip(paths, map_files(size_bytes, paths.values()), strict=True))
        shard = shard_of(sizes, table, settings)
    return SlideBatch(folder, paths, table, settings, progress, shard, encoders_for(settings))


def passed_over_slides(
    slides: Collection[str], table: Labels | None, settings: Settings
) -> set[str]:
    """The slides that the table, or --only-listed, says to skip."""
    if table is not None:
        return table.passed_over(slides, settings.only_listed)
    if settings.only_listed:
        raise InputError("--only-listed needs a table. Give it with --labels.")
    return set()


def encoders_for(settings: Settings) -> Callable[[Setup], Workers]:
    """The function that starts the encoding workers, on this machine or on a Ray cluster."""
    return NodeWorkers if settings.engine == "local" else _ray_workers


def _ray_workers(setup: Setup) -> Workers:
    from patchlight.pipeline.extraction.ray_engine import RayWorkers

    return RayWorkers(setup)


def with_trained_patient_column(settings: Settings, info: ModelInfo) -> Settings:
    """Look for the training's --patient-column in a later table too, unless the user names one."""
    if settings.patient_column or settings.patient_pattern or not info.patient_column:
        return settings
    named = settings.model_copy(update={"patient_column": info.patient_column})
    return as_inherited(named, "patient_column")


def read_truth(
    path: AnyTable,
    slides: Collection[str],
    settings: Settings,
    info: ModelInfo,
    with_covariates: bool = False,
    predictions: Mapping[str, SlidePrediction] | None = None,
) -> Labels:
    """Read the true labels against which a trained model is scored.

    Without --target, the column that the model was trained on is preferred to one called 'label'.
    The table need not name the patients that the stored `predictions` already have.
    """
    settings = with_trained_patient_column(settings, info)
    with_patient = [slide for slide, one in (predictions or {}).items() if one.has_patient]

    def read(settings: Settings) -> Labels:
        table = read_labels(
            as_table(path), slides, settings, need_labels=True, with_known_patient=with_patient
        )
        table.report()
        return table

    trained_columns = task_of(info).columns()
    uses_models_status = not (settings.event or settings.censored)
    inherited = []
    if uses_models_status:
        inherited += ["event", "censored"]
    # Another target has its own start and follow-up, but its status may have the same name.
    if not settings.target:
        inherited += ["follow_up", "start"]
    update = {name: getattr(settings, name) or trained_columns.get(name) for name in inherited}
    covariates = info.covariates if with_covariates else ()
    settings = settings.model_copy(update={"fold_column": None, "covariate": covariates, **update})
    as_trained = settings.model_copy(update={"target": trained_columns["target"]})

    if settings.target:
        table = read(settings)
        if table.columns.status and uses_models_status and not names_own_target(settings, info):
            _refuse_status_of_another_target(path, slides, as_trained, table)
        return table
    try:
        return read(as_trained)
    except InputError:
        # Fall back on the column called 'label' only if the table lacks the model's column.
        if _has_target(path, slides, as_trained) or not _has_target(path, slides, settings):
            raise
    return read(settings)


def names_own_target(settings: Settings, info: ModelInfo) -> bool:
    """Whether --target names no column but the one that the model was trained on."""
    trained_on = key(str(info.target))
    return all(key(target) == trained_on for target in settings.target)


def changed_covariates(
    path: AnyTable, predictions: Mapping[str, SlidePrediction], settings: Settings, info: ModelInfo
) -> list[str]:
    """The slides whose covariates in this table differ from those they were predicted with."""
    if not info.clinical:
        return []
    with_covariates = settings.model_copy(update={"covariate": info.covariates})
    with suppress(InputError):  # A table of outcomes need not have the covariates.
        table = _read_other_columns(path, predictions, with_covariates)
        included = [slide for slide, row in table.rows.items() if not row.exclude]
        in_table, _ = new_covariates(table, included, info)
        return [slide for slide in in_table if in_table[slide] != predictions[slide].covariates]
    return []


def _refuse_status_of_another_target(
    path: AnyTable, slides: Collection[str], as_trained: Settings, table: Labels
) -> None:
    """Refuse to pair the model's status column with other times, if the table has its own too."""
    if _has_target(path, slides, as_trained):
        raise InputError(
            f"'{table.columns.status}' goes with '{as_trained.target[0]}'. Say which column goes "
            f"with '{table.target}' with --event or --censored."
        )


def _has_target(path: AnyTable, slides: Collection[str], settings: Settings) -> bool:
    return bool(_read_other_columns(path, slides, settings).columns.targets)


def _read_other_columns(path: AnyTable, slides: Collection[str], settings: Settings) -> Labels:
    """Read the table for columns that the user's --classes and --recode need not apply to."""
    settings = as_inherited(settings, "classes", "recode")
    return read_labels(as_table(path), slides, settings, need_labels=False)
