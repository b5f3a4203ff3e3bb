"""Free-response ROC: how many annotated lesions are found, against false ones for each slide."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import shapely
from numpy.typing import NDArray

from patchlight.heatmaps.lesions import hot_groups
from patchlight.store.metrics import LesionCounts, PatchMetrics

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
