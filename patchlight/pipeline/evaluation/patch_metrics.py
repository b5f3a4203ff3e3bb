"""Scoring patches against annotations."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.special import expit, logsumexp

from patchlight.class_names import names_a_lesion
from patchlight.cohort.slide_files import find_annotations
from patchlight.concurrency import Progress
from patchlight.errors import InputError
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.lesions import HOT_PROBABILITY, hot_groups
from patchlight.heatmaps.scores import PatchScores
from patchlight.settings import Settings
from patchlight.stats.classes import average_precision, binary_auroc
from patchlight.stats.intervals import json_number
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import AreaError, FalsePatches, LesionCounts, PatchMetrics
from patchlight.tasks.base import Task
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import (
    IGNORED,
    Annotations,
    Region,
    covered,
    is_annotated,
    is_predicted,
    known_shares,
    require_classes,
    unused_notes,
)
from patchlight.tiling.label_masks import read_regions

log = logging.getLogger(__name__)

# As in CAMELYON16, whose score is the mean sensitivity at these rates.
FALSE_LESIONS_PER_SLIDE = (0.25, 0.5, 1, 2, 4, 8)


@dataclass(frozen=True)
class Detections:
    """A slide's peak probabilities: of each annotated lesion (0 if missed), and each false one."""

    true_peaks: NDArray[np.float64]
    false_peaks: NDArray[np.float64]


def match_lesions(
    probabilities: NDArray, coords: NDArray, footprint_px: int, truth: shapely.Geometry
) -> Detections:
    """A predicted lesion counts only where its peak is, or painting everything would find all.

    Annotations less than a patch apart are one lesion, since no patch map could part them.
    """
    areas = shapely.get_parts(truth)
    grown = shapely.get_parts(shapely.union_all(shapely.buffer(areas, footprint_px / 2 - 0.5)))
    area, lesion = shapely.STRtree(grown).query(shapely.point_on_surface(areas), "intersects")
    lesion_of = lesion[np.argsort(area)]

    peaks = np.array([group[0] for group in hot_groups(probabilities, coords, footprint_px)], int)
    # Half a pixel smaller, so that a patch which only borders an annotation does not hit it.
    boxes = shapely.box(*(coords[peaks] + 0.5).T, *(coords[peaks] + footprint_px - 0.5).T)
    hit, area = shapely.STRtree(areas).query(boxes, "intersects")
    true_peaks = np.zeros(len(grown))
    np.maximum.at(true_peaks, lesion_of[area], probabilities[peaks[hit]])
    return Detections(true_peaks, probabilities[np.delete(peaks, hit)])


def froc(slides: Sequence[Detections]) -> PatchMetrics:
    """The sensitivities are None if no lesion is annotated."""
    true_peaks = np.concatenate([slide.true_peaks for slide in slides])
    false_peaks = np.sort(np.concatenate([slide.false_peaks for slide in slides]))[::-1]
    # To stay within a rate, the threshold must lie above the first false peak too many.
    allowed = [min(int(rate * len(slides)), len(false_peaks)) for rate in FALSE_LESIONS_PER_SLIDE]
    thresholds = np.append(false_peaks, 0)[allowed]
    sensitivities = [float(np.mean(true_peaks > limit)) for limit in thresholds if len(true_peaks)]
    lesions = LesionCounts(
        annotated=len(true_peaks),
        found=int(np.count_nonzero(true_peaks)),
        false=len(false_peaks),
        false_per_slide=list(FALSE_LESIONS_PER_SLIDE),
        sensitivity=sensitivities or None,
    )
    return PatchMetrics(froc=fmean(sensitivities) if sensitivities else None, lesions=lesions)


MOST_REASONS = 3


@dataclass(frozen=True)
class _Slide:
    """A slide's patches and annotations. For a probability, `values` are log-odds.

    `known` is the share of each patch that is not to be ignored, and `areas_px` its tissue.
    """

    values: NDArray[np.float64]
    ranked_by: str
    coords: NDArray[np.int64]
    footprint_px: int
    marked: dict[str, list[Region]]
    known: NDArray[np.float64]
    areas_px: NDArray[np.float64]
    mpp: float | None

    def merged(self, classes: Sequence[str]) -> "_Slide":
        """The slide with the annotations of all these classes under the first."""
        keys, marked = list(dict.fromkeys(map(same_text, classes))), dict(self.marked)
        if regions := [region for key in keys for region in marked.pop(key, [])]:
            marked[keys[0]] = regions
        return replace(self, marked=marked)

    def is_positive(self, marking: str) -> NDArray[np.bool_]:
        return is_annotated(
            self.marked.get(marking, []), self.coords, self.footprint_px, self.known
        )

    def is_hot(self) -> NDArray[np.bool_]:
        return expit(self.values) > HOT_PROBABILITY

    def area_errors(self, marking: str) -> tuple[float, float]:
        """How far the hot tissue is from the annotated, as a share of the tissue and in mm²."""
        annotated = covered(self.marked.get(marking, []), self.coords, self.footprint_px)
        known_px = self.areas_px * self.known
        # Outlines take in lumina and tears, which no more count here than they do as lesion.
        true_px = self.areas_px @ annotated
        error_px = abs(known_px[self.is_hot()].sum() - true_px)
        return error_px / max(known_px.sum(), 1), error_px * (self.mpp or math.nan) ** 2 / 1e6

    def detections(self, marking: str) -> Detections:
        truth = shapely.MultiPolygon()
        if regions := self.marked.get(marking):
            truth = shapely.union_all([region.shape for region in regions])
        return match_lesions(expit(self.values), self.coords, self.footprint_px, truth)


def patch_metrics(
    folder: OutputFolder,
    annotations: Path,
    labels: Mapping[str, str],
    task: Task,
    settings: Settings,
    progress: Progress,
) -> PatchMetrics:
    """Metrics of the patches of all labelled slides together, the negative slides' too."""
    if (positive := task.positive) is None:
        raise InputError(f"Say with --positive which of {listing(task.outputs)} is annotated.")
    annotation_classes, mask_values = settings.annotation_class, settings.annotation_value
    files = find_annotations(annotations, bool(mask_values))
    names = sorted(labels.keys() & folder.scored_slides())
    if files.keys().isdisjoint(names):
        raise InputError(
            f"No file in {annotations} is named after a slide that has a label and a heatmap. "
            "Call each SLIDE.geojson, SLIDE.xml or SLIDE.png."
        )
    wanted = set(map(same_text, annotation_classes or task.outputs))
    slides, unreadable, drawn = {}, {}, []
    for done, name in enumerate(names, 1):
        scores = PatchScores.load(folder.scores(name))
        try:
            drawn.append(
                read_regions(files[name], mask_values, scores.overview.canvas)
                if name in files
                else Annotations([])
            )
            known = drawn[-1].as_classes(
                lambda n: (
                    n == IGNORED
                    or same_text(n) in wanted
                    or (not annotation_classes and names_a_lesion(n))
                )
            )
            slides[name] = _read(scores, known.regions, positive)
        except InputError as error:
            unreadable[name] = str(error)
        progress("Scoring patches", done, len(names))
    if unreadable and files.keys().isdisjoint(slides):
        raise InputError(next(iter(unreadable.values())))
    slides = {name: slide.merged(annotation_classes) for name, slide in slides.items()}
    marking = _marking_class(slides, next(iter(annotation_classes), None), positive, task.outputs)
    require_classes("--annotation-class", annotation_classes, drawn, annotations)
    # In a positive slide with nothing marked, no patch is known to be negative.
    unmarked = [n for n, s in slides.items() if labels[n] == positive and marking not in s.marked]
    in_background = [
        n for n, s in slides.items() if labels[n] == task.background and marking in s.marked
    ]
    notes = unused_notes(drawn)
    for name, reason in list(unreadable.items())[:MOST_REASONS]:
        notes.append(reason.replace(str(files[name]), files[name].name))
    for note in notes:
        log.warning("%s", note)
    used = {name: slide for name, slide in slides.items() if name not in unmarked}
    values = np.concatenate([slide.values for slide in used.values()])
    truth = np.concatenate([slide.is_positive(marking) for slide in used.values()])
    figures = PatchMetrics(
        n=len(truth),
        positives=int(truth.sum()),
        slides=len(used),
        unannotated_positive_slides=unmarked,
        unreadable_annotations=list(unreadable),
        annotated_background_slides=in_background,
        notes=notes,
        of_class=positive,
        ranked_by=next(iter(used.values())).ranked_by,
        average_precision=json_number(average_precision(truth, values)),
        auroc=json_number(binary_auroc(truth, values)),
    )
    if figures.ranked_by != "probability":
        return figures
    is_hot = {name: slide.is_hot() for name, slide in used.items()}
    negative = set([task.background] if task.background else task.outputs) - {positive}
    normal = {
        name: int(is_hot[name].sum())
        for name, slide in used.items()
        if labels[name] in negative and marking not in slide.marked
    }
    dice = _dice(truth, np.concatenate(list(is_hot.values())))
    figures |= PatchMetrics(dice=dice, false_patches=_false_patches(normal))
    share, size = np.mean([slide.area_errors(marking) for slide in used.values()], axis=0)
    area = AreaError(slides=len(used), mean_error_of_share=share, mean_error_mm2=json_number(size))
    figures |= PatchMetrics(area=area)
    return figures | froc([slide.detections(marking) for slide in used.values()])


def _dice(truth: NDArray[np.bool_], is_hot: NDArray[np.bool_]) -> float | None:
    both = int(truth.sum() + is_hot.sum())
    return 2 * int(np.sum(truth & is_hot)) / both if both else None


def _false_patches(by_slide: dict[str, int]) -> FalsePatches | None:
    if not (counts := list(by_slide.values())):
        return None
    median, mean = float(np.median(counts)), float(np.mean(counts))
    return FalsePatches(median=median, mean=mean, most=max(counts), by_slide=by_slide)


def _read(scores: PatchScores, regions: list[Region], positive: str) -> _Slide:
    """The slide without its patches that are wholly to be ignored."""
    marked: dict[str, list[Region]] = {}
    for region in (region for region in regions if region.name != IGNORED):
        marked.setdefault(same_text(region.name or ""), []).append(region)
    if scores.logits is None:
        values = main_layer(scores, positive).raw
        ranked_by = "attention" if scores.score is None else "score"
    else:
        # Log-odds rank as the probability does, and never round to a tie at 1.
        logits, index = scores.logits.astype(np.float64), scores.classes.index(positive)
        values = logits[:, index] - logsumexp(np.delete(logits, index, 1), axis=1)
        ranked_by = "probability"
    coords, side, mpp = scores.coords, scores.footprint_px, scores.overview.slide_mpp
    known, areas = known_shares(regions, coords, side), scores.tissue.areas(coords, side)
    kept = known > 0
    return _Slide(
        values[kept], ranked_by, coords[kept], side, marked, known[kept], areas[kept], mpp
    )


def _marking_class(
    slides: Mapping[str, _Slide], chosen: str | None, positive: str, outputs: Collection[str]
) -> str:
    """The annotations' class that marks positive tissue. Only a plain case is taken unasked."""
    names = {key: s.marked[key][0].name or "" for s in slides.values() for key in s.marked}
    drawn = {key: name for key, name in sorted(names.items()) if not is_predicted(name)}
    wanted = same_text(positive if chosen is None else chosen)
    if wanted in drawn:
        if others := [name or "unclassified" for key, name in drawn.items() if key != wanted]:
            log.info("Annotations of %s do not count as positive.", listing(others))
        return wanted
    if names and (not drawn or wanted in names):
        raise InputError(
            f"The annotations of {listing(set(names.values()) - set(drawn.values()))} are a "
            "model's own findings, and no truth. Give a pathologist's annotations."
        )
    if not names:
        raise InputError(
            "No area is marked in these files, and lines and points have none. Of masks, check "
            "--annotation-value."
        )
    if chosen is None and len(drawn) == 1:
        ((key, name),) = drawn.items()
        if not name or (names_a_lesion(name) and key not in map(same_text, outputs)):
            log.info("Annotations of %s are taken to mark '%s'.", name or "no class", positive)
            return key
    raise InputError(
        f"No annotation has the class '{chosen or positive}'. Name the one that marks positive "
        "tissue with --annotation-class, which can be repeated; there are: "
        f"{listing(filter(None, drawn.values())) or 'none'}."
    )
