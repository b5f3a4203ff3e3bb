"""The findings and patches that speak for and against a prediction, in words and sharp pictures."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.errors import SlideError
from patchlight.heatmaps.html import data_url, jpeg_bytes
from patchlight.heatmaps.lesions import HOT_PROBABILITY, Lesion
from patchlight.heatmaps.scores import PatchScores
from patchlight.text import count
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide, stored_pixels

LARGEST_SIDE_PX, PATCH_SIDE_PX, QUALITY = 1100, 300, 70
# A lesion gets this many times the pixels of a faint candidate.
LESION_SHARE = 4
UNSEEN_ENLARGEMENT = 1.25
# A large lesion in a slide with no pyramid would take long to read.
MOST_READ_PIXELS = 40_000_000


@dataclass(frozen=True)
class CloseUp:
    """A square of the slide, and the closest zoom at which it is sharp, unless it is at all."""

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


def close_ups(scores: PatchScores, slide: Slide | None, backdrop: float, pixels: int) -> CloseUps:
    """A picture of each listed finding, where the backdrop's downsample is too coarse for it.

    The findings share `pixels`. One that is too large to be shown in full detail also gets a
    picture of its likeliest patch.
    """
    findings, patch_px = scores.findings, scores.footprint_px
    listed = findings.lesions + findings.candidates if findings else []
    finest = max(1, patch_px / PATCH_SIDE_PX)
    if not (findings and slide and pixels) or backdrop <= finest * UNSEEN_ENLARGEMENT:
        return CloseUps([], [None] * len(listed))
    shares = [LESION_SHARE] * len(findings.lesions) + [1] * len(findings.candidates)
    wholes, peaks, zooms = [], [], []
    for finding, share in zip(listed, shares, strict=True):
        most_px = min(LARGEST_SIDE_PX, math.sqrt(pixels * share / sum(shares)))
        centre, side = _square_around(finding, min(3 * patch_px, most_px * finest))
        downsample = max(finest, side / most_px)
        is_detailed = downsample <= finest * UNSEEN_ENLARGEMENT
        zoom = None if is_detailed else _sharp_zoom(min(downsample, backdrop))
        if downsample < backdrop:
            wholes += _read(slide, centre, side, downsample, zoom)
        if not is_detailed:
            peaks += _read(slide, finding.peak_px, patch_px, finest, None)
        zooms.append(zoom)
    return CloseUps(sorted(wholes, key=lambda picture: -picture.side) + peaks, zooms)


def _square_around(finding: Lesion, least_px: float) -> tuple[tuple[float, float], int]:
    left, top, right, bottom = finding.outline.bounds
    side = max(1.4 * (right - left), 1.4 * (bottom - top), least_px)
    return ((left + right) / 2, (top + bottom) / 2), round(side)


def _sharp_zoom(downsample: float) -> float:
    """In the quarters by which the map zooms."""
    return math.floor(4 * math.log2(UNSEEN_ENLARGEMENT / downsample)) / 4


def _read(
    slide: Slide, centre: tuple[float, float], side: int, downsample: float, zoom: float | None
) -> list[CloseUp]:
    """The square's picture, unless it is damaged or would take too long."""
    x, y, size_px = (
        round(centre[0] - side / 2),
        round(centre[1] - side / 2),
        round(side / downsample),
    )
    if stored_pixels(slide, downsample) * side**2 / math.prod(slide.bounds[2:]) <= MOST_READ_PIXELS:
        with suppress(SlideError):
            grid = Grid(np.array([[x, y]]), side, size_px, slide.mpp * side / size_px)
            (batch,) = slide.patches(grid)
            url = data_url(jpeg_bytes(Image.fromarray(batch[0]), QUALITY))
            return [CloseUp(x, y, side, zoom, url)]
    return []


LARGEST_PATCH_PX = 1024


def strongest(scores: PatchScores, of_class: str, most: int) -> dict[str, list[int]]:
    """Patch indices under "for" and "against", or under "attended" if the model has no sign."""
    index = scores.classes.index(of_class)
    # With probabilities, weight may rest on a few patches, and the evidence of the others is 0.
    if scores.logits is not None:
        signed: NDArray = scores.log_odds(index)
    elif scores.evidence is not None:
        signed = scores.signed_evidence(index)
    elif scores.score is not None and scores.scale:
        signed = scores.score[:, index]
    elif scores.score is not None:
        signed = scores.score[:, index] - np.delete(scores.score, index, axis=1).max(axis=1)
    else:
        assert scores.weight is not None
        return {"attended": np.argsort(-scores.weight, kind="stable")[:most].tolist()}
    order = np.argsort(-signed, kind="stable").tolist()
    return {
        "for": [patch for patch in order[:most] if signed[patch] > 0],
        "against": [patch for patch in order[::-1][:most] if signed[patch] < 0],
    }


def patch_pictures(
    scores: PatchScores, slide: Slide, patches: Sequence[int]
) -> Iterator[tuple[int, Image.Image]]:
    """Each patch at the scan's own resolution. One that can no longer be read is left out."""
    size_px = min(scores.footprint_px, LARGEST_PATCH_PX)
    mpp = slide.mpp * scores.footprint_px / size_px
    damaged: list[int] = []
    batches = list(
        slide.patches(
            Grid(scores.coords[list(patches)], scores.footprint_px, size_px, mpp), damaged
        )
    )
    pictures = (Image.fromarray(pixels) for batch in batches for pixels in batch)
    return zip((p for row, p in enumerate(patches) if row not in damaged), pictures, strict=True)


def support(scores: PatchScores) -> str:
    """How the patches came to the call. It says nothing where the model does not tell."""
    name, index = scores.drawn_class, scores.classes.index(scores.drawn_class)
    if (probabilities := scores.probabilities()) is not None:
        return _of_lesions(scores, int(np.sum(probabilities[:, index] > HOT_PROBABILITY)))
    if scores.evidence is None:
        return ""
    signed = scores.signed_evidence(index)
    lower, higher = _directions(scores, name)
    share = f"{np.mean(signed > 0):.0%} of the patches speak {higher}."
    return f"{share} {_balance(scores, higher, lower)}".strip()


def top_sections(scores: PatchScores, of_class: str, most: int) -> dict[str, list[int]]:
    """The strongest patches under their headings.

    Those that support the call come first, unless it is doubtful: then those against it do.
    """
    top = strongest(scores, of_class, most)
    if "attended" in top:
        return {"Most attended": top["attended"]}
    lower, higher = (f"Strongest {words}" for words in _directions(scores, of_class))
    if scores.logits is not None:
        others = [other for other in scores.classes if other != of_class]
        lower = f"Most like {others[0]}" if len(others) == 1 else f"Least like {of_class}"
        higher = f"Most like {of_class}"
        if not top["for"]:
            odds = scores.log_odds(scores.classes.index(of_class))
            higher = f"Nearest to {of_class}, though all under {HOT_PROBABILITY:.0%}"
            top["for"] = np.argsort(-odds, kind="stable")[: most // 2].tolist()
    sections = [(higher, top["for"]), (lower, top["against"])]
    is_for_first = _leans_to(scores, of_class) != _is_doubtful(scores, of_class)
    return {text: rows for text, rows in sections[:: 1 if is_for_first else -1] if rows}


def _is_doubtful(scores: PatchScores, name: str) -> bool:
    """Whether the call is undecided, or passes over a lesion of this class that the map shows."""
    lesions = scores.findings.lesions if scores.findings else []
    is_passed_over = not _leans_to(scores, name) and any(one.of_class == name for one in lesions)
    return scores.summary.is_undecided or is_passed_over


def _of_lesions(scores: PatchScores, warm: int) -> str:
    name, patches = scores.drawn_class, count(len(scores.coords), "patch")
    seen = f"{f'{warm:,}' if warm else 'None'} of {patches} look{'s' * (warm < 2)} like {name}"
    if _leans_to(scores, name):
        return f"{seen}." if warm else f"{seen} by itself. The call rests on faint signs in many."
    if not warm:
        return f"{seen}."
    they = "that is" if warm == 1 else "they are"
    if scores.evidence is None or scores.signed_evidence(scores.classes.index(name)).sum() >= 0:
        return f"{seen}, but {they} short of what the model needs to call the slide {name}."
    return f"{seen}, but {they} outweighed. {_balance(scores, f'for {name}', 'against it')}"


def _balance(scores: PatchScores, higher: str, lower: str) -> str:
    signed = scores.signed_evidence(scores.classes.index(scores.drawn_class))
    up, down = float(signed[signed > 0].sum()), -float(signed[signed < 0].sum())
    leans_up = _leans_to(scores, scores.drawn_class)
    if not leans_up and up >= down:
        return f"Together they fall short of what the model needs to call {scores.drawn_class}."
    if leans_up and up <= down:
        return f"That is enough for the model to call {scores.drawn_class}."
    (strong, winner), (weak, loser) = sorted([(up, higher), (down, lower)], reverse=True)
    times = "far more than" if strong > 100 * weak else f"{strong / weak:.1f} times as much as"
    return f"The evidence {winner} weighs {times} that {loser}."


def _directions(scores: PatchScores, name: str) -> tuple[str, str]:
    """The words for speaking against an output, and for it."""
    if scores.scale:
        lower, higher = scores.scale.ends
        return f"towards {lower}", f"towards {higher}"
    others = [other for other in scores.classes if other != name]
    return f"for {others[0]}" if len(others) == 1 else f"against {name}", f"for {name}"


def _leans_to(scores: PatchScores, name: str) -> bool:
    index = scores.classes.index(name)
    if scores.scale:
        return bool(scores.slide_logits[index] > scores.scale.neutral[index])
    return name == (scores.summary.call or scores.classes[scores.slide_logits.argmax()])
