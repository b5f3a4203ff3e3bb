"""Marked regions, as the class of each patch that lies in one. All other patches stay unknown."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.addons.review.log import is_other_file, slide_fingerprint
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
# Of two classes on one patch, a region this much smaller is a detail that corrects the larger.
DETAIL_SHARE = 0.8


@dataclass(frozen=True)
class PatchAnnotations:
    """Each marked slide's patches' class numbers, and what metrics.json says of them."""

    by_slide: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    counts: AnnotationCounts | None = None


def check_marks(task: Task, slides: Collection[str], settings: Settings) -> list[str]:
    """Refuse marks that could not be used, before any features exist. Says how they are read."""
    if settings.annotations is None:
        return []
    if not task.display.tissue_classes():
        raise InputError(f"--annotations is for classification, and not for --task {task.name}.")
    is_mixing = not find_record(settings.model).scores_patches_alone
    if is_mixing or settings.position in ("predictor", "both"):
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
    has_masks = any(map(is_mask, _files(slides, settings).values()))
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
    read = listing((f"{_shown(n)} as '{task.outputs[k]}'" for n, k in sorted(classes.items())), 20)
    return [f"Regions are read: {read}.", *unused_notes(_usable(file, classes) for file in files)]


def refuse_unmatched_classes(labels: Labels, settings: Settings) -> None:
    """With annotations, each --classes must match a label or a region's class."""
    if settings.annotations is None or not is_given(settings, "classes"):
        return
    names = {row.written[name] for row in labels.rows.values() for name in labels.columns.of_label}
    names |= {row.written[name] for row in labels.unmatched for name in labels.columns.of_label}
    for file in _annotations(labels.rows, settings).values():
        names |= {region.name or "" for region in file.regions}
    if unmatched := renamings(settings.classes, names)[1]:
        raise InputError(
            f"--classes {listing(unmatched)} matches no label and no region's class. Those are "
            f"{listing(sorted(filter(None, names)), 20)}. Correct it, or leave it out."
        )


def outlines(slides: Collection[str], settings: Settings) -> dict[str, list[list[str]]]:
    """Each marked slide's classes and outlines as text, and nothing else of its file."""
    return {
        slide: sorted([region.name or "", region.shape.wkb_hex] for region in file.regions)
        for slide, file in _annotations(slides, settings).items()
        if file.regions
    }


def read_marks(
    task: Task, cohort: Cohort, features: FeatureSet, settings: Settings
) -> PatchAnnotations:
    if settings.annotations is None:
        return PatchAnnotations()
    log.info("%s", check_marks(task, cohort.rows, settings)[0])
    classes = _classes(task, _annotations(cohort.rows, settings).values(), settings)
    by_slide, contradicting, unused, files, outdated = {}, [], [], [], []
    for slide, path in _files(cohort.rows, settings).items():
        if why := (file := features.files[slide]).why_no_layout:
            raise InputError(f"--annotations needs the patches' places, but {why}.")
        files.append(
            _usable(read_regions(path, settings.annotation_value, file.overview().canvas), classes)
        )
        drawn, layout = files[-1].regions, file.layout()
        now = slide_fingerprint(features.outcomes[slide])
        if any(is_other_file(region.metadata.get("fingerprint"), now) for region in drawn):
            outdated.append(f"{slide} in {path.parent.name}/{path.name}")
            continue
        usable = [region for region in drawn if (region.name or "") in classes]
        known = known_shares(drawn, layout.coords, layout.footprint_px)
        marks = patch_classes(usable, [classes[r.name or ""] for r in usable], layout, known)
        marked = {task.outputs[k] for k in marks[marks != UNKNOWN]}
        if cohort.rows[slide].label == task.background and marked - {task.background}:
            contradicting.append(slide)
        elif marked:
            by_slide[slide] = marks
        elif usable:
            unused.append(slide)
    clash = f"they show a lesion, and the label is '{task.background}'. Correct one of the two"
    reasons = {
        "they were drawn on another file than the slide has now": outdated,
        clash: contradicting,
        "no region covers half of a patch without another contradicting it": unused,
    }
    left_out = {why: slides for why, slides in reasons.items() if slides}
    notes = unused_notes(files)
    if not by_slide:
        said = [
            f"Those of {named(slides)} are left out, as {why}." for why, slides in left_out.items()
        ]
        raise InputError(" ".join(["No marked region can be learned from.", *said, *notes]))
    for note in notes:
        log.warning("%s", note)
    every = np.concatenate(list(by_slide.values()))
    patches = {name: int(np.sum(every == k)) for k, name in enumerate(task.outputs)}
    counted = listing((f"{n:,} {name}" for name, n in patches.items() if n), 20)
    log.info("Marked patches in %s: %s.", count(len(by_slide), "slide"), counted)
    counts = AnnotationCounts(slides=len(by_slide), patches=patches, notes=notes, left_out=left_out)
    return PatchAnnotations(by_slide, counts)


def patch_classes(
    regions: list[Region], classes: list[int], layout: Layout, known: NDArray | float = 1
) -> NDArray[np.int64]:
    """The class that covers half of each patch. Where two readers differ, it is unknown."""
    coords, side = layout.coords, layout.footprint_px
    tree = shapely.STRtree(shapely.box(*(coords + 1).T, *(coords + side - 1).T))
    numbers = sorted(set(classes))
    # For each class, the area of its smallest region on the patch. Two more rows stay empty.
    areas = np.full((len(numbers) + 2, len(coords)), np.inf)
    for row, number in zip(areas, numbers, strict=False):
        of_class = [region for region, k in zip(regions, classes, strict=True) if k == number]
        shapes = np.array([region.shape for region in of_class])
        region, patch = tree.query(shapes, predicate="intersects")
        np.minimum.at(row, patch, shapely.area(shapes)[region])
        row[~is_annotated(of_class, coords, side, known)] = np.inf
    smallest, second = np.sort(areas, axis=0)[:2]
    chosen = np.array([*numbers, UNKNOWN, UNKNOWN])[areas.argmin(axis=0)]
    return np.where(smallest < DETAIL_SHARE * second, chosen, UNKNOWN)


def _files(slides: Collection[str], settings: Settings) -> dict[str, Path]:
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
    return file.only({*classes, IGNORED}.__contains__)


def _classes(task: Task, files: Iterable[Annotations], settings: Settings) -> dict[str, int]:
    """The class number of each of the regions' names, and of their parents', that has one."""
    names = {name or "" for f in files for r in f.regions for name in (r.name, *r.parents)}
    known = {same_text(name): number for number, name in enumerate(task.outputs)}
    meant = {name: name for name in names if not is_predicted(name)}
    has_one_lesion = task.background and len(task.outputs) == 2
    for name in (name for name in meant if same_text(name) not in known):
        if same_text(name) in map(same_text, settings.annotation_class):
            meant[name] = str(task.positive)
        elif task.background and named_background([name]):
            meant[name] = task.background
        elif has_one_lesion and (names_a_lesion(name) or names == {""}):
            meant[name] = next(other for other in task.outputs if other != task.background)
    meant |= renamings(settings.classes, names)[0]
    return {name: known[same_text(new)] for name, new in meant.items() if same_text(new) in known}


def _shown(name: str) -> str:
    return repr(name) if name else "those with no class"
