"""The patches that speak most for and against a class."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide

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
