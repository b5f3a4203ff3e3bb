"""--annotations: turning annotated regions into patch labels. Other patches stay unknown."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.cautions import named
from patchlight.class_names import named_background, names_a_lesion
from patchlight.cohort.cohort import Cohort
from patchlight.cohort.labels import Labels
from patchlight.cohort.selection import renamings
from patchlight.cohort.slide_files import find_annotations
from patchlight.errors import InputError
from patchlight.features.feature_set import FeatureSet
from patchlight.features.stored import Layout
from patchlight.models.catalog import find_record
from patchlight.settings import Settings
from patchlight.store.config import is_given
from patchlight.store.metrics import AnnotationCounts
from patchlight.store.outcomes import is_other_file, slide_fingerprint
from patchlight.tasks.base import Task
from patchlight.text import count, listing, same_text
from patchlight.tiling.annotations import (
    IGNORED,
    Annotations,
    Region,
    is_annotated,
    is_predicted,
    known_shares,
    mask_classes,
    require_classes,
    unused_notes,
)
from patchlight.tiling.label_masks import is_mask, read_regions

log = logging.getLogger(__name__)

UNKNOWN = -1
# Where regions of two classes cover a patch, the smaller region is taken as a correction of the
# larger, if its area is under this share of the larger's.
DETAIL_SHARE = 0.8


@dataclass(frozen=True)
class PatchAnnotations:
    """The class number of each patch of each annotated slide, and the counts for metrics.json."""

    by_slide: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    counts: AnnotationCounts | None = None


def check_annotations(task: Task, slides: Collection[str], settings: Settings) -> list[str]:
    """Refuse unusable annotations without needing features. Returns notes on how they are read."""
    if settings.annotations is None:
        return []
    if not task.display.tissue_classes():
        raise InputError(f"--annotations is for classification, and not for --task {task.name}.")
    scores_patches_alone = find_record(settings.model).scores_patches_alone
    if not scores_patches_alone or settings.position in ("predictor", "both"):
        raise InputError(
            "--annotations needs a model that scores each patch alone. Leave out --model and "
            "--position."
        )
    files = _annotations(slides, settings).values()
    classes = _classes(task, files, settings)
    names = {region.name or "" for file in files for region in file.regions}
    if not names and settings.annotation_value:
        raise InputError(f"No mask in {settings.annotations} has a value of --annotation-value.")
    require_classes("--annotation-class", settings.annotation_class, files, settings.annotations)
    has_masks = any(is_mask(path) for path in _files(slides, settings).values())
    if has_masks and not settings.roi:  # The masks of --roi may use other values.
        wanted = mask_classes(settings.annotation_value)
        require_classes("--annotation-value", wanted, files, settings.annotations)
    if not classes:
        raise InputError(
            f"No region in {settings.annotations} has one of the classes "
            f"{listing(task.outputs, 20)}. They have "
            f"{listing(map(_shown, sorted(names))) or 'none'}. Give them such a class, or map one, "
            f"as in --classes Stroma=normal. {''.join(unused_notes(files))}"
        )
    readings = [
        f"{_shown(name)} as '{task.outputs[number]}'" for name, number in sorted(classes.items())
    ]
    notes = unused_notes(_usable(file, classes) for file in files)
    return [f"Regions are read: {listing(readings, 20)}.", *notes]


def refuse_unmatched_classes(labels: Labels, settings: Settings) -> None:
    """With annotations, each --classes must match a label or a region's class."""
    if settings.annotations is None or not is_given(settings, "classes"):
        return
    names: set[str] = set()
    for row in (*labels.rows.values(), *labels.unmatched):
        names |= {row.written[column] for column in labels.columns.of_label}
    for file in _annotations(labels.rows, settings).values():
        names |= {region.name or "" for region in file.regions}
    _, unmatched = renamings(settings.classes, names)
    if unmatched:
        raise InputError(
            f"--classes {listing(unmatched)} matches no label and no region's class. Those are "
            f"{listing(sorted(names - {''}), 20)}. Correct it, or leave it out."
        )


def outlines(slides: Collection[str], settings: Settings) -> dict[str, list[list[str]]]:
    """Each annotated slide's classes and outlines as text, for the digest of a training."""
    return {
        slide: sorted([region.name or "", region.shape.wkb_hex] for region in file.regions)
        for slide, file in _annotations(slides, settings).items()
        if file.regions
    }


def read_patch_annotations(
    task: Task, cohort: Cohort, features: FeatureSet, settings: Settings
) -> PatchAnnotations:
    """Label the patches of the cohort's annotated slides, leaving out unusable annotations."""
    if settings.annotations is None:
        return PatchAnnotations()
    log.info("%s", check_annotations(task, cohort.rows, settings)[0])
    classes = _classes(task, _annotations(cohort.rows, settings).values(), settings)

    by_slide = {}
    files = []
    outdated = []
    contradicting = []
    too_small = []
    for slide, path in _files(cohort.rows, settings).items():
        stored = features.files[slide]
        if stored.why_no_layout:
            raise InputError(
                f"--annotations needs the patches' positions, but {stored.why_no_layout}."
            )
        drawn = read_regions(path, settings.annotation_value, stored.overview().canvas)
        file = _usable(drawn, classes)
        files.append(file)
        layout = stored.layout()
        now = slide_fingerprint(features.outcomes[slide])
        if any(is_other_file(region.metadata.get("fingerprint"), now) for region in file.regions):
            outdated.append(f"{slide} in {path.parent.name}/{path.name}")
            continue

        regions = [region for region in file.regions if (region.name or "") in classes]
        numbers = [classes[region.name or ""] for region in regions]
        known = known_shares(file.regions, layout.coords, layout.footprint_px)
        labels = patch_classes(regions, numbers, layout, known)
        annotated = {task.outputs[number] for number in labels[labels != UNKNOWN]}
        if cohort.rows[slide].label == task.background and annotated - {task.background}:
            contradicting.append(slide)
        elif annotated:
            by_slide[slide] = labels
        elif regions:
            too_small.append(slide)

    clash = f"they show a lesion, and the label is '{task.background}'. Correct one of the two"
    slides_by_reason = {
        "they were drawn on another file than the slide has now": outdated,
        clash: contradicting,
        "no region covers half of a patch without another contradicting it": too_small,
    }
    left_out = {why: slides for why, slides in slides_by_reason.items() if slides}
    return _counted(task, by_slide, left_out, unused_notes(files))


def _counted(
    task: Task,
    by_slide: dict[str, NDArray[np.int64]],
    left_out: dict[str, list[str]],
    notes: list[str],
) -> PatchAnnotations:
    """Count and log the annotated patches. Raises InputError if there are none."""
    if not by_slide:
        reasons = [
            f"The regions of {named(slides)} are left out, as {why}."
            for why, slides in left_out.items()
        ]
        raise InputError(" ".join(["No annotated region can be learned from.", *reasons, *notes]))
    for note in notes:
        log.warning("%s", note)

    all_labels = np.concatenate(list(by_slide.values()))
    patches = {name: int(np.sum(all_labels == number)) for number, name in enumerate(task.outputs)}
    counted = listing((f"{total:,} {name}" for name, total in patches.items() if total), 20)
    log.info("Annotated patches in %s: %s.", count(len(by_slide), "slide"), counted)
    counts = AnnotationCounts(slides=len(by_slide), patches=patches, notes=notes, left_out=left_out)
    return PatchAnnotations(by_slide, counts)


def patch_classes(
    regions: list[Region], classes: list[int], layout: Layout, known: NDArray | float = 1
) -> NDArray[np.int64]:
    """The class that covers half of each patch, given each region's class number.

    If two classes do, the clearly smaller region wins. If their regions are of similar size, as
    when two readers disagree, the patch is UNKNOWN.
    """
    coords = layout.coords
    side = layout.footprint_px
    # The squares are shrunk by a pixel, so that a region does not count for patches that it abuts.
    left, top = (coords + 1).T
    right, bottom = (coords + side - 1).T
    tree = shapely.STRtree(shapely.box(left, top, right, bottom))

    # For each class, the area of its smallest region on each patch. Two more rows stay infinite,
    # so that there always is a smallest and a second smallest area.
    numbers = sorted(set(classes))
    areas = np.full((len(numbers) + 2, len(coords)), np.inf)
    for row, number in enumerate(numbers):
        of_class = [region for region, own in zip(regions, classes, strict=True) if own == number]
        shapes = np.array([region.shape for region in of_class])
        region_indices, patch_indices = tree.query(shapes, predicate="intersects")
        np.minimum.at(areas[row], patch_indices, shapely.area(shapes)[region_indices])
        areas[row, ~is_annotated(of_class, coords, side, known)] = np.inf
    smallest, second_smallest = np.sort(areas, axis=0)[:2]
    class_of_row = np.array([*numbers, UNKNOWN, UNKNOWN])
    chosen = class_of_row[areas.argmin(axis=0)]
    return np.where(smallest < DETAIL_SHARE * second_smallest, chosen, UNKNOWN)


def _files(slides: Collection[str], settings: Settings) -> dict[str, Path]:
    """The annotation file of each slide that has one."""
    assert settings.annotations is not None
    found = find_annotations(settings.annotations, bool(settings.annotation_value))
    files = {slide: path for slide, path in found.items() if slide in slides}
    if not files:
        raise InputError(
            f"No file in {settings.annotations} is named after a labelled slide. Call each "
            "SLIDE.geojson, SLIDE.xml or SLIDE.png."
        )
    return dict(sorted(files.items()))


def _annotations(slides: Collection[str], settings: Settings) -> dict[str, Annotations]:
    """Each file's regions, not yet moved to their slide's canvas."""
    files = _files(slides, settings).items()
    return {slide: read_regions(path, settings.annotation_value) for slide, path in files}


def _usable(file: Annotations, classes: Collection[str]) -> Annotations:
    """The file with only the regions that have one of these classes, or that are to be ignored."""
    return file.only(lambda name: name in classes or name == IGNORED)


def _classes(task: Task, files: Iterable[Annotations], settings: Settings) -> dict[str, int]:
    """The number of the task's class for each region name, or parent's name, that stands for one.

    A region with no class has the name "".
    """
    names: set[str] = set()
    for file in files:
        for region in file.regions:
            names.update(name or "" for name in (region.name, *region.parents))
    meanings = {
        name: _meaning(name, task, settings, all_unnamed=names == {""})
        for name in names
        if not is_predicted(name)
    }
    renamed, _ = renamings(settings.classes, names)
    meanings |= renamed
    numbers = {same_text(name): number for number, name in enumerate(task.outputs)}
    return {
        name: numbers[same_text(meaning)]
        for name, meaning in meanings.items()
        if same_text(meaning) in numbers
    }


def _meaning(name: str, task: Task, settings: Settings, all_unnamed: bool) -> str:
    """The task's class that a region's name stands for. Otherwise, the name is returned as is."""
    if any(same_text(name) == same_text(output) for output in task.outputs):
        return name
    if any(same_text(name) == same_text(given) for given in settings.annotation_class):
        return str(task.positive)
    if not task.background:
        return name
    if named_background([name]):
        return task.background
    if len(task.outputs) == 2 and (names_a_lesion(name) or all_unnamed):
        return next(output for output in task.outputs if output != task.background)
    return name


def _shown(name: str) -> str:
    return repr(name) if name else "those with no class"
