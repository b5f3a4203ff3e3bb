"""Finding feature files in the folders that patchlight, CLAM, TRIDENT and STAMP write."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from patchlight.cohort.discovery import FEATURE_SUFFIXES, slide_name, walk
from patchlight.errors import InputError
from patchlight.text import listing


def feature_paths(source: Path) -> list[Path]:
    if not source.is_dir() or source.suffix == ".zarr":
        return [source] if source.name.lower().endswith(FEATURE_SUFFIXES) else []
    return [path for path in walk(source) if path.name.lower().endswith(FEATURE_SUFFIXES)]


def find_feature_files(source: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """By slide: the files with features, and CLAM's files that give their patches' size."""
    if not source.exists():
        raise InputError(f"{source} does not exist. Give the output folder of 'extract'.")
    source = source.absolute()
    paths = feature_paths(source)
    by_slide = defaultdict(list)
    for path in paths:
        if not _holds_something_else(path, source):
            by_slide[slide_name(path.name).casefold()].append(path)
    if not by_slide:
        raise InputError(
            f"{source} has no patch features ({listing(FEATURE_SUFFIXES)}). For slides, use "
            "'patchlight run', or 'extract' first."
        )
    chosen = {slide_name(path.name): path for path in map(_one_of, by_slide.values())}
    return dict(sorted(chosen.items())), find_patch_files(source, paths)


def find_patch_files(source: Path, inside: Iterable[Path] = ()) -> dict[str, Path]:
    beside = (parent / "patches" for parent in list(source.parents)[:2])
    paths = [*inside, *(path for folder in beside for path in folder.glob("*.h5"))]
    return {slide_name(p.name): p for p in reversed(paths) if p.parent.name == "patches"}


def _holds_something_else(path: Path, source: Path) -> bool:
    """Whether a file has another tool's coordinates, slide vectors or attention maps."""
    folders = path.relative_to(source).parts[:-1]
    is_in_side_folder = any(f == "patches" or f.startswith("slide_features_") for f in folders)
    return is_in_side_folder or path.name.endswith(("_patches.h5", "_blockmap.h5"))


def _one_of(paths: list[Path]) -> Path:
    """A slide's one feature file. Of CLAM's two, only the .h5 has coordinates."""
    twins = {path.parent.parent / "pt_files" for path in paths if path.parent.name == "h5_files"}
    paths = [path for path in paths if path.parent not in twins]
    if len(paths) > 1:
        raise InputError(
            f"These files would all be the slide '{slide_name(paths[0].name)}': {listing(paths)}. "
            "Give the folder of one encoder's features, or rename all but one."
        )
    return paths[0]
