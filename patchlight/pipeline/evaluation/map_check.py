"""Whether maps tell background slides from the others."""

from collections.abc import Collection, Iterable
from statistics import fmean

from patchlight.store.metrics import MapCheck, MapsOf
from patchlight.store.predictions import SlidePrediction

# If background slides are this hot against the others, much of what is hot on those is false too.
MOST_HOT_RATIO = 0.4
# The share of slides with a lesion must be this much greater among the others.
LEAST_GAP = 0.3


def check_maps(slides: Collection[tuple[bool, float, bool]]) -> MapCheck | None:
    """From whether each slide is background, its hot share, and whether it has a lesion."""
    sides = [[slide[1:] for slide in slides if slide[0] == side] for side in (True, False)]
    if not all(sides):
        return None
    background, others = (
        MapsOf(
            slides=len(side),
            hot_share=fmean(share for share, _ in side),
            with_findings=fmean(has_lesion for _, has_lesion in side),
        )
        for side in sides
    )
    is_colder = background.hot_share <= MOST_HOT_RATIO * others.hot_share
    is_rarer = others.with_findings - background.with_findings >= LEAST_GAP
    return MapCheck(background=background, others=others, tells_apart=is_colder and is_rarer)


def check_predicted(
    predictions: Iterable[SlidePrediction], background: str | None
) -> MapCheck | None:
    return check_maps(
        [
            (p.label == background, p.findings.positive_share, p.findings.lesions > 0)
            for p in predictions
            if p.label and p.findings
        ]
    )
