"""The ways to colour a slide's patches. Each has one scale, the same for every slide."""

from dataclasses import dataclass, replace

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray

from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.reader import Pixels

# Weight and evidence shrink as bags grow, so both are shown times the number of patches.
WEIGHT_DOUBLINGS = 4
EVIDENCE_DOUBLINGS = 5
STEPS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Layer:
    """`values` run from 0 to 1 along the colours; `raw` is the same order without the clipping.

    `cutoffs` is the raw value at each of 101 steps from the faintest colour to the strongest. The
    faintest of a signed layer is in the middle.
    """

    kind: str
    title: str
    raw: NDArray[np.float64]
    values: NDArray[np.float64]
    ticks: tuple[str, ...]
    cutoffs: NDArray[np.float64]
    colormap: str

    def colours(self, values: NDArray) -> Pixels:
        return colormaps[self.colormap](values, bytes=True)[..., :3]


def layers(scores: PatchScores, of_class: str) -> list[Layer]:
    """Those that the model has. The first is the one to show when there is room for only one."""
    index, found = scores.classes.index(of_class), []
    if (probabilities := scores.probabilities()) is not None:
        own, title = probabilities[:, index], f"Patch probability of {of_class}"
        found.append(Layer("probability", title, own, own, ("0", "0.5", "1"), STEPS, "plasma"))
    if scores.weight is not None:
        found.append(_weight(scores.weight.astype(np.float64) * len(scores.coords)))
    if scores.evidence is not None:
        found.append(
            _evidence(scores.evidence[:, index] * np.float64(len(scores.coords)), of_class)
        )
    if probabilities is None:
        source = "" if found[0].kind == "weight" else f" by class activation for {of_class}"
        found[0] = replace(found[0], title=f"Attention{source} (not a probability)")
    return found


def main_layer(scores: PatchScores, of_class: str | None = None) -> Layer:
    return layers(scores, of_class or scores.drawn_class)[0]


def _weight(relative: NDArray[np.float64]) -> Layer:
    values = (0.5 + np.log2(np.maximum(relative, 1e-9)) / (2 * WEIGHT_DOUBLINGS)).clip(0, 1)
    ticks = (f"1/{2**WEIGHT_DOUBLINGS}", "even", f"{2**WEIGHT_DOUBLINGS}×")
    cutoffs = 2 ** ((2 * STEPS - 1) * WEIGHT_DOUBLINGS)
    return Layer(
        "weight", "Weight, against an even share", relative, values, ticks, cutoffs, "viridis"
    )


def _evidence(relative: NDArray[np.float64], of_class: str) -> Layer:
    strength = (np.log2(1 + np.abs(relative)) / EVIDENCE_DOUBLINGS).clip(0, 1)
    values = 0.5 + np.sign(relative) * strength / 2
    title = f"Evidence on {of_class}, times the number of patches"
    limit = 2**EVIDENCE_DOUBLINGS - 1
    ticks = (f"-{limit} against", "0", f"+{limit} for")
    cutoffs = 2 ** (STEPS * EVIDENCE_DOUBLINGS) - 1
    return Layer("evidence", title, relative, values, ticks, cutoffs, "RdBu_r")
