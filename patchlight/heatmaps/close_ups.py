"""The findings and patches that support or oppose a prediction, in words and sharp pictures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.errors import InputError, SlideError
from patchlight.heatmaps.html import data_url, jpeg_bytes
from patchlight.heatmaps.lesions import Findings, Lesion
from patchlight.heatmaps.raster import UNSEEN_ENLARGEMENT
from patchlight.heatmaps.records import HOT_PROBABILITY
from patchlight.heatmaps.scores import PatchScores
from patchlight.text import count
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide, stored_pixels

# In a close-up: the largest side of the picture, and of one patch in it.
LARGEST_SIDE_PX = 2400
PATCH_SIDE_PX = 300
QUALITY = 70
# This share of the pixels is divided equally among the findings, and the rest by their strength.
EQUAL_SHARE = 0.25
# In that, a lesion's strength counts this many times as much as a candidate's.
LESION_WEIGHT = 4
# A large lesion in a slide with no pyramid would take long to read.
MOST_READ_PIXELS = 40_000_000
# The largest side of the picture of a single patch.
LARGEST_PATCH_PX = 1024


@dataclass(frozen=True)
class CloseUp:
    """A picture of a square of the slide.

    `zoom` is the closest zoom at which it is sharp, or None if it has full detail.
    """

    x: int
    y: int
    side: int
    zoom: float | None
    url: str


@dataclass(frozen=True)
class CloseUps:
    """The pictures, coarse before fine, and the closest zoom at which each finding may open."""

    pictures: list[CloseUp]
    zooms: list[float | None]


class _Directions(NamedTuple):
    """The words for evidence against an output and for it, such as "for normal", "for tumor"."""

    lower: str
    higher: str


# Pictures of findings


def close_ups(
    scores: PatchScores, slide: Slide | None, backdrop_downsample: float, pixels: int
) -> CloseUps:
    """A picture of each listed finding for which the backdrop is too coarse.

    The findings share a budget of `pixels` by their strength. A finding that is too large to be
    shown in full detail also gets a picture of its likeliest patch.
    """
    findings = scores.findings
    if findings is None:
        return CloseUps([], [])
    patch_px = scores.footprint_px
    finest = max(1, patch_px / PATCH_SIDE_PX)
    is_backdrop_sharp = backdrop_downsample <= finest * UNSEEN_ENLARGEMENT
    if not slide or not pixels or is_backdrop_sharp:
        return CloseUps([], [None] * len(findings.listed))

    whole_sides = [_square_around(one, patch_px, 3 * patch_px)[1] for one in findings.listed]
    wanted = np.minimum(np.divide(whole_sides, finest), LARGEST_SIDE_PX) ** 2
    of_findings = []
    of_peaks = []
    zooms = []
    for finding, own_pixels in zip(findings.listed, _shared(pixels, findings, wanted), strict=True):
        most_px = math.sqrt(own_pixels)
        centre, side = _square_around(finding, patch_px, min(3 * patch_px, most_px * finest))
        downsample = max(finest, side / most_px)
        is_reduced = downsample > finest * UNSEEN_ENLARGEMENT
        zoom = _sharp_zoom(downsample) if is_reduced else None
        picture = None
        if downsample * UNSEEN_ENLARGEMENT < backdrop_downsample:
            picture = _read_square(slide, centre, side, downsample, zoom)
        if is_reduced or not picture:
            of_peaks.append(_read_square(slide, finding.peak_px, patch_px, finest, None))
        of_findings.append(picture)
        zooms.append(zoom if picture else _sharp_zoom(backdrop_downsample))
    pictures = [picture for picture in of_findings if picture]
    pictures.sort(key=lambda picture: -picture.side)
    pictures += [picture for picture in of_peaks if picture]
    return CloseUps(pictures, zooms)


def _shared(pixels: int, findings: Findings, wanted: NDArray) -> NDArray:
    """Each listed finding's pixels. What one does not need goes to the others."""
    weights = np.array([finding.strength for finding in findings.listed])
    weights[: len(findings.lesions)] *= LESION_WEIGHT
    given = np.minimum(wanted, EQUAL_SHARE * pixels / max(len(wanted), 1))
    # Those that need least for their weight are served first, so that their surplus is known.
    waiting = np.argsort((wanted - given) / weights)
    for place, index in enumerate(waiting):
        offered = (pixels - given.sum()) * weights[index] / weights[waiting[place:]].sum()
        given[index] = min(wanted[index], given[index] + offered)
    return given


def _square_around(
    finding: Lesion, patch_px: int, least_px: float
) -> tuple[tuple[float, float], int]:
    """The centre and side of a square that holds the finding with a margin."""
    left, top, right, bottom = finding.outline.bounds
    centre = ((left + right) / 2, (top + bottom) / 2)
    extent_px = max(right - left, bottom - top)
    margins_px = min(0.4 * extent_px, 2 * patch_px)
    return centre, round(max(extent_px + margins_px, least_px))


def _sharp_zoom(downsample: float) -> float:
    """The closest zoom at which such a picture is sharp. The map zooms in steps of a quarter."""
    return math.floor(4 * math.log2(UNSEEN_ENLARGEMENT / downsample)) / 4


def _read_square(
    slide: Slide, centre: tuple[float, float], side: int, downsample: float, zoom: float | None
) -> CloseUp | None:
    """The square's picture, or None if it is damaged, off the slide or too slow to read."""
    _, _, width, height = slide.bounds
    pixels_to_read = stored_pixels(slide, downsample) * side**2 / (width * height)
    if pixels_to_read > MOST_READ_PIXELS:
        return None
    x, y = (round(coordinate - side / 2) for coordinate in centre)
    size_px = round(side / downsample)
    try:
        pixels = slide.read_region(x, y, side, side, mpp=slide.mpp * side / size_px)
    except (SlideError, InputError):
        return None
    url = data_url(jpeg_bytes(pixels, QUALITY))
    return CloseUp(x, y, side, zoom, url)


# The strongest patches


def strongest(scores: PatchScores, of_class: str, most: int) -> dict[str, list[int]]:
    """Patch indices under "for" and "against", or under "attended" if the model has no sign."""
    signed = _signed_strength(scores, scores.classes.index(of_class))
    if signed is None:
        assert scores.weight is not None
        return {"attended": np.argsort(-scores.weight, kind="stable")[:most].tolist()}
    order = np.argsort(-signed, kind="stable").tolist()
    return {
        "for": [patch for patch in order[:most] if signed[patch] > 0],
        "against": [patch for patch in order[::-1][:most] if signed[patch] < 0],
    }


def _signed_strength(scores: PatchScores, index: int) -> NDArray | None:
    """How strongly each patch supports an output, or None if the model has only attention."""
    # Log-odds come before evidence, which is 0 for most patches if the weight rests on a few.
    if scores.logits is not None:
        return scores.log_odds(index)
    if scores.evidence is not None:
        return scores.signed_evidence(index)
    if scores.score is None:
        return None
    if scores.scale:
        return scores.score[:, index]
    best_of_others = np.delete(scores.score, index, axis=1).max(axis=1)
    return scores.score[:, index] - best_of_others


def patch_pictures(
    scores: PatchScores, slide: Slide, patches: Sequence[int]
) -> Iterator[tuple[int, Image.Image]]:
    """Each patch at the scan's own resolution. One that can no longer be read is left out."""
    size_px = min(scores.footprint_px, LARGEST_PATCH_PX)
    mpp = slide.mpp * scores.footprint_px / size_px
    grid = Grid(scores.coords[list(patches)], scores.footprint_px, size_px, mpp)
    damaged: list[int] = []
    batches = list(slide.patches(grid, damaged))
    readable = [patch for row, patch in enumerate(patches) if row not in damaged]
    pictures = (Image.fromarray(pixels) for batch in batches for pixels in batch)
    return zip(readable, pictures, strict=True)


def top_sections(scores: PatchScores, of_class: str, most: int) -> dict[str, list[int]]:
    """The strongest patches under their headings.

    The patches that support the prediction come first. If the prediction is uncertain, the patches
    that oppose it come first.
    """
    top = strongest(scores, of_class, most)
    if "attended" in top:
        return {"Most attended": top["attended"]}
    if scores.logits is None:
        directions = _directions(scores, of_class)
        for_heading = f"Strongest {directions.higher}"
        against_heading = f"Strongest {directions.lower}"
    else:
        other = _only_other_class(scores, of_class)
        for_heading = f"Most like {of_class}"
        against_heading = f"Most like {other}" if other else f"Least like {of_class}"
        if not top["for"]:
            odds = scores.log_odds(scores.classes.index(of_class))
            for_heading = f"Nearest to {of_class}, though all under {HOT_PROBABILITY:.0%}"
            top["for"] = np.argsort(-odds, kind="stable")[: most // 2].tolist()
    sections = [(for_heading, top["for"]), (against_heading, top["against"])]
    if not _is_predicted(scores, of_class):
        sections.reverse()
    if _is_uncertain(scores, of_class):
        sections.reverse()
    return {heading: patches for heading, patches in sections if patches}


def _is_uncertain(scores: PatchScores, name: str) -> bool:
    """Whether the prediction is undecided, or is another class despite a lesion of this one."""
    lesions = scores.findings.lesions if scores.findings else []
    has_lesion = any(lesion.of_class == name for lesion in lesions)
    return scores.summary.is_undecided or (has_lesion and not _is_predicted(scores, name))


# The explanation in words


def support(scores: PatchScores) -> str:
    """How the patches led to the prediction, or an empty string if the model cannot say."""
    index = scores.classes.index(scores.drawn_class)
    probabilities = scores.probabilities()
    if probabilities is not None:
        return _explain_hot_patches(scores, int(np.sum(probabilities[:, index] > HOT_PROBABILITY)))
    if scores.evidence is None:
        return ""
    directions = _directions(scores, scores.drawn_class)
    share = np.mean(scores.signed_evidence(index) > 0)
    balance = _explain_balance(scores, directions)
    return f"{share:.0%} of the patches give evidence {directions.higher}. {balance}"


def _explain_hot_patches(scores: PatchScores, hot: int) -> str:
    name = scores.drawn_class
    how_many = f"{hot:,}" if hot else "None"
    verb = "looks" if hot < 2 else "look"
    seen = f"{how_many} of {count(len(scores.coords), 'patch')} {verb} like {name}"
    is_predicted = _is_predicted(scores, name)
    if is_predicted and not hot:
        return f"{seen} by itself. The prediction rests on weak signs in many."
    if is_predicted or not hot:
        return f"{seen}."
    they_are = "that is" if hot == 1 else "they are"
    if scores.evidence is None or scores.signed_evidence(scores.classes.index(name)).sum() >= 0:
        return f"{seen}, but {they_are} short of what the model needs to predict {name}."
    balance = _explain_balance(scores, _Directions(lower="against it", higher=f"for {name}"))
    return f"{seen}, but {they_are} outweighed. {balance}"


def _explain_balance(scores: PatchScores, directions: _Directions) -> str:
    """Compare the total evidence for the drawn output with the total against it."""
    name = scores.drawn_class
    signed = scores.signed_evidence(scores.classes.index(name))
    total_for = float(signed[signed > 0].sum())
    total_against = -float(signed[signed < 0].sum())
    if _is_predicted(scores, name):
        if total_for <= total_against:
            return f"That is enough for the model to predict {name}."
        stronger, weaker = directions.higher, directions.lower
    else:
        if total_for >= total_against:
            return f"Together they fall short of what the model needs to predict {name}."
        stronger, weaker = directions.lower, directions.higher
    less, more = sorted([total_for, total_against])
    times = "far more than" if more > 100 * less else f"{more / less:.1f} times as much as"
    return f"The evidence {stronger} weighs {times} that {weaker}."


def _directions(scores: PatchScores, name: str) -> _Directions:
    if scores.scale:
        low_end, high_end = scores.scale.ends
        return _Directions(lower=f"towards {low_end}", higher=f"towards {high_end}")
    other = _only_other_class(scores, name)
    return _Directions(lower=f"for {other}" if other else f"against {name}", higher=f"for {name}")


def _only_other_class(scores: PatchScores, name: str) -> str | None:
    others = [other for other in scores.classes if other != name]
    return others[0] if len(others) == 1 else None


def _is_predicted(scores: PatchScores, name: str) -> bool:
    """Whether this class is the prediction or, for a number, whether it is above neutral."""
    if scores.scale:
        index = scores.classes.index(name)
        return bool(scores.slide_logits[index] > scores.scale.neutral[index])
    return name == scores.predicted_class
