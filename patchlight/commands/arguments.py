"""What the commands share: from their arguments to a folder, settings and slides."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from patchlight.cluster.shards import shard_of
from patchlight.cohort.discovery import find_slides, size_bytes
from patchlight.cohort.labels import Labels, read_labels
from patchlight.commands.keywords import AnyPath
from patchlight.concurrency import map_files
from patchlight.errors import InputError, StoppedError, disk_problem
from patchlight.features.feature_set import FeatureSet, find_features, folder_features
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.extraction.node import NodeWorkers, Workers
from patchlight.pipeline.extraction.supervisor import Setup
from patchlight.progress import Progress
from patchlight.store.config import resolve_settings
from patchlight.store.folder import OutputFolder
from patchlight.store.settings import Settings
from patchlight.text import listing


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def writable_folder(out: AnyPath) -> OutputFolder:
    folder = OutputFolder(as_path(out))
    folder.check_usable()
    return folder


def settings_for(
    accepted: type,
    given: Mapping[str, Any],
    config: AnyPath | None,
    folder: OutputFolder | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """A command's settings. A file may hold any, but a keyword that it would ignore is refused."""
    if unknown := [name for name in given if name not in accepted.__annotations__]:
        raise InputError(
            f"This command has no setting {listing(map(repr, unknown))}. "
            f"It has {listing(accepted.__annotations__, 40)}."
        )
    return resolve_settings(given, None if config is None else as_path(config), folder, defaults)


def labels_for(
    labels: AnyPath, slides: Collection[str], settings: Settings, *, need_labels: bool
) -> Labels:
    table = read_labels(as_path(labels), slides, settings, need_labels=need_labels)
    table.report()
    return table


def stored_features(source: Path, folder: OutputFolder) -> FeatureSet:
    if folder.is_ours() and source.resolve() in (folder.root.resolve(), folder.features.resolve()):
        return folder_features(folder)
    if folder.features.is_dir():
        raise InputError(
            f"{folder.root} has features of its own, and {source} is another place. Choose "
            "another folder with --out."
        )
    return find_features(source)


def slide_batch(
    slides: AnyPath,
    labels: AnyPath | None,
    folder: OutputFolder,
    settings: Settings,
    progress: Progress,
    *,
    need_labels: bool = False,
) -> SlideBatch:
    paths = find_slides(as_path(slides))
    table = None
    if labels is not None:
        table = labels_for(labels, paths, settings, need_labels=need_labels)
    share = None
    if settings.shard:
        # Shards are cut from the whole cohort, so they stay the same however much is done.
        sizes = dict(zip(paths, map_files(size_bytes, paths.values()), strict=True))
        share = shard_of(sizes, table, settings.shard)
    encoders = NodeWorkers if settings.engine == "local" else _ray_workers
    return SlideBatch(folder, paths, table, settings, progress, share, encoders)


def _ray_workers(setup: Setup) -> Workers:
    from patchlight.cluster.ray_engine import RayWorkers

    return RayWorkers(setup)


@contextmanager
def stopping_on_disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if problem := disk_problem(error):
            raise StoppedError(problem) from error
        raise
