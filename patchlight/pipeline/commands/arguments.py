"""What the commands share: from their arguments to a folder, settings and slides."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from patchlight.errors import InputError, StoppedError, disk_problem
from patchlight.pipeline.cohort.discovery import find_slides
from patchlight.pipeline.cohort.labels import Labels, read_labels
from patchlight.pipeline.config import resolve_settings
from patchlight.pipeline.extraction.batch import SlideBatch
from patchlight.pipeline.features.source import FeatureSet, find_features, folder_features
from patchlight.pipeline.folder import OutputFolder
from patchlight.pipeline.progress import Progress
from patchlight.pipeline.settings import BaseSettings, Settings
from patchlight.pipeline.text import listing

AnyPath = str | PathLike[str]


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser()


def writable_folder(out: AnyPath) -> OutputFolder:
    folder = OutputFolder(as_path(out))
    folder.check_usable()
    return folder


def settings_for(
    accepted: type[BaseSettings],
    given: Mapping[str, Any],
    config: AnyPath | None,
    folder: OutputFolder | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """A file may hold any setting, but a keyword that a command would ignore is a mistake."""
    if unknown := [name for name in given if name not in accepted.model_fields]:
        raise InputError(
            f"This command has no setting {listing(map(repr, unknown))}. "
            f"It has {listing(accepted.model_fields, 40)}."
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
    found = find_slides(as_path(slides))
    table = None
    if labels is not None:
        table = labels_for(labels, found, settings, need_labels=need_labels)
    return SlideBatch(folder, found, table, settings, progress)


@contextmanager
def stopping_on_disk_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        if problem := disk_problem(error):
            raise StoppedError(problem) from error
        raise
