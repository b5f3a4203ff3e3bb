"""The ways to colour a slide's patches. Each has one scale, the same for every slide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchlight.heatmaps.paint import SAMPLES, between_centres, paint
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

# Weight and evidence shrink as bags grow, so both are shown times the number of patches.
WEIGHT_DOUBLINGS = 4
EVIDENCE_DOUBLINGS = 5
SCORE_DOUBLINGS = 3
COLD_PROBABILITY = 0.25
STEPS = np.linspace(0, 1, 101)

# H&E has no green, yellow or azure. The first two differ in lightness, and yellow and azure lie on
# the axis that red-green colour blindness spares.
_GREEN, _LIME, _YELLOW, _AZURE = (0, 135, 70), (90, 190, 30), (255, 240, 0), (0, 140, 255)


def _palette(*stops: tuple[float, tuple[int, int, int], float]) -> Pixels:
    """256 RGBA colours, from stops of (value, colour, opacity)."""
    places = [place for place, _, _ in stops]
    channels = np.array([(*colour, 255 * opacity) for _, colour, opacity in stops]).T
    table = [np.interp(np.linspace(0, 1, 256), places, channel) for channel in channels]
    return np.rint(np.column_stack(table)).astype(np.uint8)


_PROBABILITY = _palette(
    (COLD_PROBABILITY, _GREEN, 0), (0.5, _GREEN, 1), (0.75, _LIME, 1), (1, _YELLOW, 1)
)
_WEIGHT = _palette((0.5, _GREEN, 0), (0.65, _GREEN, 1), (0.8, _LIME, 1), (1, _YELLOW, 1))
_SIGNED = _palette((0.15, _AZURE, 1), (0.47, _AZURE, 0), (0.53, _YELLOW, 0), (0.85, _YELLOW, 1))


@dataclass(frozen=True)
class Layer:
    """One colouring. `values` run from 0 to 1 along the palette; `raw` is not clipped.

    `cutoffs` is the raw value at each of 101 steps from the faintest colour to the strongest. The
    faintest of a signed layer is in the middle.
    """

    kind: str
    title: str
    raw: NDArray[np.float64]
    values: NDArray[np.float64]
    ticks: tuple[str, ...]
    cutoffs: NDArray[np.float64]
    palette: Pixels

    @property
    def is_signed(self) -> bool:
        return self.palette is _SIGNED

    def colours(self, values: NDArray) -> Pixels:
        """RGBA. Cold values are transparent, and so is NaN."""
        levels = np.rint(255 * np.fmax(values, 0).clip(max=1)).astype(np.uint8)
        # A colour is one word here, which is several times as fast as four bytes.
        words = self.palette.view(np.uint32).ravel().take(levels) * ~np.isnan(values)
        return words[..., None].view(np.uint8)

    def painted(
        self, coords: NDArray, footprint_px: int, window: Window, rows: NDArray | slice = np.s_[:]
    ) -> Pixels:
        """The window's RGBA colours, from some rows' patches. A probability runs smoothly."""
        patches = (self.values[rows], coords[rows], footprint_px, window)
        if self.kind == "probability" and footprint_px >= SAMPLES * window.downsample:
            return self.colours(between_centres(*patches))
        return paint(*patches, self.colours)


def layers(scores: PatchScores, of_class: str) -> list[Layer]:
    """Those that the model has. The first is the one to show when there is room for only one."""
    index, patches, shown = scores.classes.index(of_class), np.float64(len(scores.coords)), []
    if scores.scale:
        return _of_number(scores, index, scores.scale.ends)
    if (probabilities := scores.probabilities()) is not None:
        likely, title = probabilities[:, index], f"Patch probability of {of_class}"
        shown.append(
            Layer("probability", title, likely, likely, ("0%", "50%", "100%"), STEPS, _PROBABILITY)
        )
    if scores.score is not None:
        title = f"Patch score for {of_class} (not a probability)"
        shown.append(_signed("score", title, scores.score[:, index], SCORE_DOUBLINGS))
    is_attention = not shown
    if scores.weight is not None:
        shown.append(_weight(scores.weight * patches))
    if scores.evidence is not None:
        title = f"Evidence on {of_class}: what a patch shows, times how much it counts"
        relative = scores.signed_evidence(index) * patches
        shown.append(_signed("evidence", title, relative, EVIDENCE_DOUBLINGS))
    if is_attention:
        source = "" if shown[0].kind == "weight" else f" by class activation for {of_class}"
        shown[0] = replace(shown[0], title=f"Attention{source} (not a probability)")
    return shown


def _of_number(scores: PatchScores, index: int, ends: Sequence[str]) -> list[Layer]:
    """For a risk, grade, value or biomarker, each patch's part of it comes first."""
    name, patches, shown = scores.classes[index], len(scores.coords), []
    if scores.evidence is not None:
        title = f"Each patch's part of the predicted {name}"
        relative = scores.signed_evidence(index) * patches
        shown.append(_signed("evidence", title, relative, EVIDENCE_DOUBLINGS, ends))
    if scores.score is not None:
        title = f"What each patch alone says of {name}"
        shown.append(_signed("score", title, scores.score[:, index], SCORE_DOUBLINGS, ends))
    if scores.weight is not None:
        weight = _weight(scores.weight * np.float64(patches))
        shown.append(weight if shown else replace(weight, title="Attention (for or against)"))
    return shown


def main_layer(scores: PatchScores, of_class: str | None = None) -> Layer:
    return layers(scores, of_class or scores.drawn_class)[0]


def _weight(relative: NDArray[np.float64]) -> Layer:
    values = (0.5 + np.log2(np.maximum(relative, 1e-9)) / (2 * WEIGHT_DOUBLINGS)).clip(0, 1)
    ticks = ("little", "average", "much")
    cutoffs = 2 ** ((2 * STEPS - 1) * WEIGHT_DOUBLINGS)
    title = "Weight: how much a patch counts in the call"
    return Layer("weight", title, relative, values, ticks, cutoffs, _WEIGHT)


def _signed(
    kind: str, title: str, raw: NDArray, doublings: int, ends: Sequence[str] = ("against", "for")
) -> Layer:
    strength = (np.log2(1 + np.abs(raw)) / doublings).clip(0, 1)
    values = 0.5 + np.sign(raw) * strength / 2
    limit = 2**doublings - 1
    ticks = (f"-{limit} {ends[0]}", "0", f"+{limit} {ends[1]}")
    return Layer(kind, title, raw, values, ticks, 2 ** (STEPS * doublings) - 1, _SIGNED)
