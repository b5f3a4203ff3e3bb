"""Refusing --roi, --roi-class and --masks that match nothing, before any slide is touched."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from patchlight.cohort.discovery import find_annotations
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.settings import Settings
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import Annotations
from patchlight.tiling.label_masks import is_mask, read_regions
from patchlight.tiling.named_classes import mask_classes, require_classes


def check_drawn_files(
    folder: OutputFolder,
    slides: Collection[str],
    settings: Settings,
    trained_classes: Collection[str] = (),
) -> None:
    """`trained_classes` are those of the regions that a model was trained inside."""
    if settings.masks:
        masks = find_annotations(settings.masks)
        _require_a_slide("--masks", settings.masks, masks, slides, folder)
    if settings.roi:
        regions = find_annotations(settings.roi, bool(settings.annotation_value))
        _require_a_slide("--roi", settings.roi, regions, slides, folder)
        _check_classes(settings.roi, regions.values(), settings, trained_classes)


def _require_a_slide(
    option: str, source: Path, named: Collection[str], slides: Collection[str], folder: OutputFolder
) -> None:
    """A slide of an earlier run counts too, since the folder remembers the option."""
    if not any(name in slides or folder.outcome(name).exists() for name in named):
        raise InputError(
            f"No file in {option} {source} is named after one of these slides. The files are for "
            f"{listing(sorted(named), 3)}, and the slides are {listing(slides, 3)}. Call each file "
            f"SLIDE.geojson or SLIDE.xml, or do without them by {option} ''."
        )


def _check_classes(
    source: Path, paths: Collection[Path], settings: Settings, trained_classes: Collection[str]
) -> None:
    if settings.roi_class:
        option, wanted = "--roi-class", list(settings.roi_class)
    elif any(map(is_mask, paths)) and not settings.annotations:  # Those may use other values.
        option, wanted = "--annotation-value", mask_classes(settings.annotation_value)
    else:
        return
    # A model's own classes are spelt rightly, and a few new slides need not have every one.
    trained = set(map(same_text, trained_classes))
    if trained & set(map(same_text, wanted)):
        present = {
            same_text(name) for file in _readable(paths, settings) for name in file.class_names()
        }
        if trained & present:
            wanted = [name for name in wanted if same_text(name) not in trained]
    require_classes(option, wanted, _readable(paths, settings), source)


def _readable(paths: Iterable[Path], settings: Settings) -> Iterator[Annotations]:
    """A file that cannot be read fails only its own slide, when that is tiled."""
    for path in paths:
        with suppress(InputError):
            yield read_regions(path, settings.annotation_value)
