"""What the commands share: from their arguments to a folder, settings, slides and a table."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from patchlight.cluster.shards import shard_of
from patchlight.cohort.cohort import new_covariates
from patchlight.cohort.labels import Labels, read_labels
from patchlight.cohort.slide_files import find_slides, size_bytes
from patchlight.cohort.tables import TableSource, key
from patchlight.concurrency import Progress, map_files
from patchlight.encoders.catalog import SLIDE_PRESETS
from patchlight.encoders.weights import require_trust
from patchlight.errors import InputError, StoppedError, disk_problem
from patchlight.features.feature_set import (
    FeatureSet,
    find_features,
    folder_features,
    split_source,
    with_vectors,
)
from patchlight.own_code import is_own_code
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.plan import check_drawn_files
from patchlight.pipeline.extraction.supervisor import NodeWorkers, Setup, Workers
from patchlight.pipeline.keywords import AnyPath, AnyTable
from patchlight.settings import Settings
from patchlight.store.config import as_inherited, flag, read_config, resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.predictions import SlidePrediction
from patchlight.store.replacement import finish_replacement
from patchlight.tasks.catalog import task_of
from patchlight.text import listing

_ANNOTATION_SOURCES = {
    "roi_class": ("roi",),
    "annotation_class": ("annotations",),
    "annotation_value": ("roi", "annotations"),
}


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def as_table(labels: AnyTable) -> TableSource:
    if isinstance(labels, str | PathLike):
        return as_path(labels)
    if not hasattr(labels, "to_csv"):
        raise InputError(f"labels is a {type(labels).__name__}. Give a path or a pandas DataFrame.")
    return labels


def writable_folder(out: AnyPath) -> OutputFolder:
    finish_replacement(folder := OutputFolder(as_path(out)))
    folder.check_usable()
    return folder


def settings_for(
    accepted: type,
    given: Mapping[str, Any],
    config: AnyPath | None,
    folder: OutputFolder | None = None,
    defaults: Mapping[str, Any] | None = None,
    not_inherited: Collection[str] = (),
) -> Settings:
    """A command's settings. A file may hold any, but a keyword that it would ignore is refused."""
    if unknown := [name for name in given if name not in accepted.__annotations__]:
        raise InputError(
            f"This command has no setting {listing(map(repr, unknown))}. "
            f"It has {listing(accepted.__annotations__, 40)}."
        )
    file = None if config is None else as_path(config)
    settings = resolve_settings(given, file, folder, defaults, not_inherited)
    _require_annotation_files(settings, given, accepted.__annotations__)
    return settings


def _require_annotation_files(
    settings: Settings, given: Mapping[str, Any], accepted: Collection[str]
) -> None:
    """Refuse an option that chooses among annotations if the command is given none."""
    for name, sources in _ANNOTATION_SOURCES.items():
        offered = [source for source in sources if source in accepted]
        is_asked = given.get(name) and getattr(settings, name)
        if is_asked and offered and not any(getattr(settings, source) for source in offered):
            raise InputError(
                f"{flag(name)} is about annotations, and there are none. Give them with "
                f"{' or '.join(map(flag, offered))}."
            )


def require_named_encoder(
    settings: Settings, given: Mapping[str, Any], config: AnyPath | None
) -> None:
    """Whoever shares a folder or a model must not choose what its next user imports."""
    chooses_code = {
        "encoder": is_own_code(settings.encoder),
        "slide_encoder": settings.slide_encoder not in (None, *SLIDE_PRESETS),
    }
    in_file = {} if config is None else read_config(as_path(config))
    for option in filter(chooses_code.get, chooses_code):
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
    if labels is None and (
        named := [flag(n) for n in ("where", "classes", "recode", "missing") if given.get(n)]
    ):
        raise InputError(f"{named[0]} is about a table's rows. Give the table with --labels.")


def labels_for(
    labels: AnyTable, slides: Collection[str], settings: Settings, *, need_labels: bool
) -> Labels:
    table = read_labels(as_table(labels), slides, settings, need_labels=need_labels)
    table.report()
    return table


def stored_features(source: Path, folder: OutputFolder) -> FeatureSet:
    home, label = split_source(source)
    if folder.is_ours() and home.resolve() in (folder.root.resolve(), folder.features.resolve()):
        return with_vectors(folder_features(folder), folder, label)
    if folder.features.is_dir():
        raise InputError(
            f"{folder.root} has features of its own, and {source} is another place. Choose "
            "another folder with --out."
        )
    return find_features(source)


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
    paths = find_slides(as_path(slides))
    table = None
    if labels is not None:
        table = labels_for(labels, paths, settings, need_labels=need_labels)
    check_drawn_files(folder, paths, settings, trained_classes)
    passed_over = passed_over_slides(paths, table, settings)
    paths = {slide: path for slide, path in paths.items() if slide not in passed_over}
    share = None
    if settings.shard:
        # Shards are cut from the whole cohort, so they stay the same however much is done.
        sizes = dict(zip(paths, map_files(size_bytes, paths.values()), strict=True))
        share = shard_of(sizes, table, settings)
    return SlideBatch(folder, paths, table, settings, progress, share, encoders_for(settings))


def passed_over_slides(
    slides: Collection[str], table: Labels | None, settings: Settings
) -> set[str]:
    if table is None and settings.only_listed:
        raise InputError("--only-listed needs a table. Give it with --labels.")
    return table.passed_over(slides, settings.only_listed) if table else set()


def encoders_for(settings: Settings) -> Callable[[Setup], Workers]:
    def on_ray(setup: Setup) -> Workers:
        from patchlight.pipeline.extraction.ray_engine import RayWorkers

        return RayWorkers(setup)

    return NodeWorkers if settings.engine == "local" else on_ray


@contextmanager
def stopping_on_disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if problem := disk_problem(error):
            raise StoppedError(problem) from error
        raise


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
