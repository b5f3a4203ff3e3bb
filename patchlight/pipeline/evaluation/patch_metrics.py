"""Scoring patches against annotations."""

import logging
import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from patchlight.class_names import names_a_lesion
from patchlight.cohort.slide_files import find_annotations
from patchlight.concurrency import Progress
from patchlight.errors import InputError
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.lesions import hot_groups
from patchlight.heatmaps.records import HOT_PROBABILITY
from patchlight.heatmaps.scores import PatchScores
from patchlight.settings import Settings
from patchlight.stats.classes import average_precision, binary_auroc
from patchlight.stats.intervals import json_number
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import AreaError, FalsePatches, LesionCounts, PatchMetrics
from patchlight.tasks.base import Task
from patchlight.text import count, listing, same_text
from patchlight.tiling.annotations import (
    IGNORED,
    Annotations,
    Region,
    covered,
    is_mostly_covered,
    is_predicted,
    joined,
    known_shares,
    require_classes,
    unused_notes,
)
from patchlight.tiling.label_masks import is_mask, read_regions

log = logging.getLogger(__name__)

# As in CAMELYON16, whose score is the mean sensitivity at these rates.
FALSE_LESIONS_PER_SLIDE = (0.25, 0.5, 1, 2, 4, 8)
MOST_REASONS = 3
# Patches are ranked by this if a model's scores have nothing that compares across slides.
WEIGHT = "weight"
_NOT_POOLED = (
    "These patches have only a share of their own slide's weight, which cannot be ranked across "
    "slides, so only the figure within slides is given. If an earlier release stored the scores of "
    "an attention model, predict them again into a new folder, or train with --overwrite."
)


@dataclass(frozen=True)
class Detections:
    """A slide's peak probabilities: of each annotated lesion (0 if missed), and each false one."""

    true_peaks: NDArray[np.float64]
    false_peaks: NDArray[np.float64]


def match_lesions(
    probabilities: NDArray, coords: NDArray, footprint_px: int, truth: shapely.Geometry
) -> Detections:
    """Match a slide's predicted lesions with its annotated ones.

    A predicted lesion counts only where its peak is, or a heatmap that is hot everywhere would find
    every lesion. Annotations less than a patch apart are one lesion, since no heatmap of patches
    could separate them.
    """
    areas = shapely.get_parts(truth)
    tree = shapely.STRtree(areas)
    near = tree.query(areas, "dwithin", distance=footprint_px - 1)
    links = coo_array((np.ones(near.shape[1]), tuple(near)), shape=(len(areas), len(areas)))
    lesions, lesion_of = connected_components(links, directed=False)

    peaks = np.array([group[0] for group in hot_groups(probabilities, coords, footprint_px)], int)
    # Half a pixel smaller, so that a patch which only borders an annotation does not hit it.
    left, top = (coords[peaks] + 0.5).T
    right, bottom = (coords[peaks] + footprint_px - 0.5).T
    boxes = shapely.box(left, top, right, bottom)
    hit, area = tree.query(boxes, "intersects")
    true_peaks = np.zeros(lesions)
    np.maximum.at(true_peaks, lesion_of[area], probabilities[peaks[hit]])
    return Detections(true_peaks, probabilities[np.delete(peaks, hit)])


def froc(slides: Sequence[Detections]) -> PatchMetrics:
    """The FROC score and the counts of lesions. With no annotated lesion, there is no score."""
    true_peaks = np.concatenate([slide.true_peaks for slide in slides])
    false_peaks = np.sort(np.concatenate([slide.false_peaks for slide in slides]))[::-1]
    # To stay within a rate, the threshold must lie above the first false peak too many.
    allowed = [min(int(rate * len(slides)), len(false_peaks)) for rate in FALSE_LESIONS_PER_SLIDE]
    thresholds = np.append(false_peaks, 0)[allowed]
    sensitivities = []
    if len(true_peaks):
        sensitivities = [float(np.mean(true_peaks > limit)) for limit in thresholds]
    lesions = LesionCounts(
        annotated=len(true_peaks),
        found=int(np.count_nonzero(true_peaks)),
        false=len(false_peaks),
        false_per_slide=list(FALSE_LESIONS_PER_SLIDE),
        sensitivity=sensitivities or None,
    )
    return PatchMetrics(froc=fmean(sensitivities) if sensitivities else None, lesions=lesions)


@dataclass(frozen=True)
class _Truth:
    """What a slide's annotations say of its patches, whichever model has scored them.

    Attributes:
        drawn: The annotations as the file has them.
        annotated: The annotated regions of each class, by the class's `same_text` key.
        is_kept: Whether each scored patch counts. One that is entirely to be ignored does not.
        coords: The corners of the kept patches.
        known: The share of each kept patch that is not to be ignored.
    """

    drawn: Annotations
    annotated: dict[str, list[Region]]
    is_kept: NDArray[np.bool_]
    coords: NDArray[np.int64]
    footprint_px: int
    known: NDArray[np.float64]
    _shares: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    def shares(self, key: str) -> NDArray[np.float64]:
        """The share of each kept patch that is annotated as one class."""
        if key not in self._shares:
            self._shares[key] = covered(self.annotated.get(key, []), self.coords, self.footprint_px)
        return self._shares[key]


@dataclass(frozen=True)
class _TruthReader:
    """Lays annotations over patches, once for each file and each set of patches.

    Attributes:
        values: The meanings of a mask's values, from --annotation-value.
        chosen: The classes of --annotation-class, which are merged under the first.
        outputs: The model's classes, which are wanted if none were chosen.
    """

    values: tuple[str, ...]
    chosen: tuple[str, ...]
    outputs: tuple[str, ...]
    _known: dict[Hashable, _Truth] = field(default_factory=dict)

    def truth(self, path: Path | None, scores: PatchScores) -> _Truth:
        """The truth of a slide's patches. With no file, none of them is annotated."""
        if path is None:
            return self._laid_over(Annotations([]), scores)
        try:
            status = path.stat()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        canvas = scores.overview.canvas
        patches = (canvas, scores.footprint_px, sha256(scores.coords.tobytes()).digest())
        key = (path.absolute(), status.st_size, status.st_mtime_ns, status.st_ctime_ns, patches)
        if key not in self._known:
            self._known[key] = self._laid_over(read_regions(path, self.values, canvas), scores)
        return self._known[key]

    def _laid_over(self, drawn: Annotations, scores: PatchScores) -> _Truth:
        regions = drawn.as_classes(self._is_wanted).regions
        known = known_shares(regions, scores.coords, scores.footprint_px)
        is_kept = known > 0
        return _Truth(
            drawn=drawn,
            annotated=self._by_class(regions),
            is_kept=is_kept,
            coords=scores.coords[is_kept],
            footprint_px=scores.footprint_px,
            known=known[is_kept],
        )

    def _is_wanted(self, name: str) -> bool:
        wanted = {same_text(each) for each in self.chosen or self.outputs}
        if name == IGNORED or same_text(name) in wanted:
            return True
        return not self.chosen and names_a_lesion(name)

    def _by_class(self, regions: list[Region]) -> dict[str, list[Region]]:
        annotated: dict[str, list[Region]] = {}
        for region in regions:
            if region.name != IGNORED:
                annotated.setdefault(same_text(region.name or ""), []).append(region)
        merged = []
        for name in self.chosen:
            merged += annotated.pop(same_text(name), [])
        if merged:
            annotated[same_text(self.chosen[0])] = merged
        return annotated


@lru_cache(maxsize=1)
def _reader_of(
    folder: Path, values: tuple[str, ...], chosen: tuple[str, ...], outputs: tuple[str, ...]
) -> _TruthReader:
    """The reader of the latest folder of annotations, which a benchmark asks for in every run."""
    return _TruthReader(values, chosen, outputs)


@dataclass(frozen=True)
class _Slide:
    """The scores of a slide's kept patches, and their truth.

    Attributes:
        values: What the patches are ranked by. For a probability, they are log-odds.
        areas_px: The area of each patch's tissue.
        positive_key: The key of the class that outlines positive tissue, once that is known.
    """

    values: NDArray[np.float64]
    ranked_by: str
    truth: _Truth
    areas_px: NDArray[np.float64]
    mpp: float | None
    positive_key: str = ""

    @property
    def annotated(self) -> dict[str, list[Region]]:
        return self.truth.annotated

    @property
    def positive_shares(self) -> NDArray[np.float64]:
        return self.truth.shares(self.positive_key)

    def is_positive(self) -> NDArray[np.bool_]:
        return is_mostly_covered(self.positive_shares, self.truth.known)

    def is_hot(self) -> NDArray[np.bool_]:
        return expit(self.values) > HOT_PROBABILITY

    def area_errors(self) -> tuple[float, float]:
        """How far the hot tissue is from the annotated, as a share of the tissue and in mm²."""
        known_px = self.areas_px * self.truth.known
        # Outlines take in lumina and tears, which no more count here than they do as lesion.
        true_px = self.areas_px @ self.positive_shares
        error_px = abs(known_px[self.is_hot()].sum() - true_px)
        return error_px / max(known_px.sum(), 1), error_px * (self.mpp or math.nan) ** 2 / 1e6

    def detections(self) -> Detections:
        truth = self.truth
        lesions = joined(self.annotated.get(self.positive_key, []))
        return match_lesions(expit(self.values), truth.coords, truth.footprint_px, lesions)


class _Loaded(NamedTuple):
    """The slides that could be read, and why each other one could not."""

    slides: dict[str, _Slide]
    unreadable: dict[str, str]


def patch_metrics(
    folder: OutputFolder,
    annotations: Path,
    labels: Mapping[str, str],
    task: Task,
    settings: Settings,
    progress: Progress,
) -> PatchMetrics:
    """Metrics of the patches of all labelled slides together, the negative slides' too."""
    positive = task.positive
    if positive is None:
        raise InputError(f"Say with --positive which of {listing(task.outputs)} is annotated.")
    files = find_annotations(annotations, bool(settings.annotation_value))
    names = sorted(labels.keys() & folder.scored_slides())
    if files.keys().isdisjoint(names):
        raise InputError(
            f"No file in {annotations} is named after a slide that has a label and a heatmap. "
            "Call each SLIDE.geojson, SLIDE.xml or SLIDE.png."
        )
    reader = _reader_of(
        annotations, settings.annotation_value, settings.annotation_class, task.outputs
    )
    slides, unreadable = _load(folder, names, files, reader, positive, progress)
    drawn = [slide.truth.drawn for slide in slides.values()]
    if unreadable and files.keys().isdisjoint(slides):
        raise InputError(next(iter(unreadable.values())))
    chosen = settings.annotation_class[0] if settings.annotation_class else None
    positive_key = _positive_annotation_class(slides, chosen, positive, task.outputs)
    require_classes("--annotation-class", settings.annotation_class, drawn, annotations)

    annotated = [name for name, slide in slides.items() if positive_key in slide.annotated]
    others = [name for name, slide in slides.items() if positive_key not in slide.annotated]
    # In a positive slide with no annotation, no patch is known to be negative.
    unannotated = [name for name in others if labels[name] == positive]

    notes = unused_notes(drawn)
    for name, reason in list(unreadable.items())[:MOST_REASONS]:
        notes.append(reason.replace(str(files[name]), files[name].name))
    with_mask = [name for name in unannotated if name in files and is_mask(files[name])]
    if with_mask:
        notes.append(
            f"The masks of {count(len(with_mask), 'slide')} labelled '{positive}' hold no value "
            "that --annotation-value gives to that class. If they use other numbers than the "
            "other masks, score each kind by itself, and choose its rows with --where."
        )
    for note in notes:
        log.warning("%s", note)

    used = {
        name: replace(slide, positive_key=positive_key)
        for name, slide in slides.items()
        if name not in unannotated
    }
    values = np.concatenate([slide.values for slide in used.values()])
    truth = np.concatenate([slide.is_positive() for slide in used.values()])
    figures = PatchMetrics(
        n=len(truth),
        positives=int(truth.sum()),
        slides=len(used),
        where=settings.where,
        unannotated_positive_slides=unannotated,
        unreadable_annotations=list(unreadable),
        annotated_background_slides=[name for name in annotated if labels[name] == task.background],
        notes=notes,
        of_class=positive,
        ranked_by=next(iter(used.values())).ranked_by,
        average_precision_within_slides=_within_slides(used.values()),
    )
    if figures.ranked_by == WEIGHT:
        log.warning("%s", _NOT_POOLED)
        return figures.having(notes=[*notes, _NOT_POOLED], average_precision=None, auroc=None)
    figures |= PatchMetrics(
        average_precision=json_number(average_precision(truth, values)),
        auroc=json_number(binary_auroc(truth, values)),
    )
    if figures.ranked_by != "probability":
        return figures
    negative_classes = {task.background} if task.background else set(task.outputs)
    negative_classes.discard(positive)
    normal = [name for name in others if labels[name] in negative_classes]
    return figures | _thresholded_metrics(used, truth, normal)


def _within_slides(slides: Iterable[_Slide]) -> float | None:
    """The mean of each slide's own average precision, over those with patches of both kinds."""
    precisions = []
    for slide in slides:
        truth = slide.is_positive()
        if truth.any() and not truth.all():
            precisions.append(average_precision(truth, slide.values))
    return fmean(precisions) if precisions else None


def _load(
    folder: OutputFolder,
    names: Sequence[str],
    files: Mapping[str, Path],
    reader: _TruthReader,
    positive: str,
    progress: Progress,
) -> _Loaded:
    """Read these slides' patch scores, and the annotations of those that have a file."""
    loaded = _Loaded(slides={}, unreadable={})
    for done, name in enumerate(names, 1):
        scores = PatchScores.load(folder.scores(name))
        try:
            truth = reader.truth(files.get(name), scores)
            loaded.slides[name] = _scored_slide(scores, truth, positive)
        except InputError as error:
            loaded.unreadable[name] = str(error)
        progress("Scoring patches", done, len(names))
    return loaded


def _thresholded_metrics(
    slides: Mapping[str, _Slide], truth: NDArray[np.bool_], normal: Sequence[str]
) -> PatchMetrics:
    """The metrics that need each patch to be hot or not. `normal` slides should have none hot."""
    is_hot = {name: slide.is_hot() for name, slide in slides.items()}
    area_errors = [slide.area_errors() for slide in slides.values()]
    error_of_share, error_mm2 = np.mean(area_errors, axis=0)
    figures = PatchMetrics(
        dice=_dice(truth, np.concatenate(list(is_hot.values()))),
        false_patches=_false_patches({name: int(is_hot[name].sum()) for name in normal}),
        area=AreaError(
            slides=len(slides),
            mean_error_of_share=error_of_share,
            mean_error_mm2=json_number(error_mm2),
        ),
    )
    return figures | froc([slide.detections() for slide in slides.values()])


def _dice(truth: NDArray[np.bool_], is_hot: NDArray[np.bool_]) -> float | None:
    both = int(truth.sum() + is_hot.sum())
    return 2 * int(np.sum(truth & is_hot)) / both if both else None


def _false_patches(by_slide: dict[str, int]) -> FalsePatches | None:
    counts = list(by_slide.values())
    if not counts:
        return None
    median = float(np.median(counts))
    mean = float(np.mean(counts))
    return FalsePatches(median=median, mean=mean, most=max(counts), by_slide=by_slide)


def _ranking(scores: PatchScores, positive: str) -> tuple[NDArray[np.float64], str]:
    """The values by which a slide's patches are ranked, and their name."""
    if scores.logits is not None:
        # Log-odds rank as the probability does, and never round to a tie at 1.
        return scores.log_odds(scores.classes.index(positive)), "probability"
    layer = main_layer(scores, positive)
    if layer.kind != "weight":
        return layer.raw, "attention" if scores.score is None else "score"
    if scores.attention_logit is not None:
        return scores.attention_logit.astype(np.float64), "attention"
    return layer.raw, WEIGHT


def _scored_slide(scores: PatchScores, truth: _Truth, positive: str) -> _Slide:
    values, ranked_by = _ranking(scores, positive)
    areas = scores.tissue.areas(scores.coords, scores.footprint_px)
    return _Slide(
        values=values[truth.is_kept],
        ranked_by=ranked_by,
        truth=truth,
        areas_px=areas[truth.is_kept],
        mpp=scores.overview.slide_mpp,
    )


def _positive_annotation_class(
    slides: Mapping[str, _Slide], chosen: str | None, positive: str, outputs: Collection[str]
) -> str:
    """The key of the annotation class that outlines positive tissue.

    If the user chose none and no class has the positive class's name, a single class is accepted
    that has no name or that names a lesion.
    """
    names = {}
    for slide in slides.values():
        for key, regions in slide.annotated.items():
            names[key] = regions[0].name or ""
    drawn = {key: name for key, name in sorted(names.items()) if not is_predicted(name)}
    wanted = same_text(positive if chosen is None else chosen)
    if wanted in drawn:
        others = [name or "unclassified" for key, name in drawn.items() if key != wanted]
        if others:
            log.info("Annotations of %s do not count as positive.", listing(others))
        return wanted
    if names and (not drawn or wanted in names):
        raise InputError(
            f"The annotations of {listing(set(names.values()) - set(drawn.values()))} are a "
            "model's own findings, and no truth. Give a pathologist's annotations."
        )
    if not names:
        raise InputError(
            "No area is annotated in these files, and lines and points have none. Of masks, check "
            "--annotation-value."
        )
    if chosen is None and len(drawn) == 1:
        ((key, name),) = drawn.items()
        is_an_output = key in {same_text(output) for output in outputs}
        if not name or (names_a_lesion(name) and not is_an_output):
            log.info("Annotations of %s are taken to mark '%s'.", name or "no class", positive)
            return key
    named = [name for name in drawn.values() if name]
    raise InputError(
        f"No annotation has the class '{chosen or positive}'. Name the one that marks positive "
        "tissue with --annotation-class, which can be repeated; there are: "
        f"{listing(named) or 'none'}."
    )
