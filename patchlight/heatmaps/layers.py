"""The ways to colour a slide's patches. Each has one scale, the same for every slide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from patchlight.heatmaps.raster import SAMPLES, between_centres, rasterise
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Window
from patchlight.tiling.reader import Pixels

# Weight and evidence shrink as bags grow, so both are shown times the number of patches.
WEIGHT_DOUBLINGS = 4
EVIDENCE_DOUBLINGS = 5
SCORE_DOUBLINGS = 3
COLD_PROBABILITY = 0.25
STEPS = np.linspace(0, 1, 101)

# H&E has no green, yellow or azure. Green and yellow differ in lightness, and yellow and azure lie
# on the axis that red-green colour blindness spares.
_GREEN = (0, 135, 70)
_LIME = (90, 190, 30)
_YELLOW = (255, 240, 0)
_AZURE = (0, 140, 255)
_TEAL = (0, 110, 160)
_CYAN = (0, 255, 255)
_LEVELS = 256
_TIMES_WEIGHT = "times weight, where an average weight is 1"


class _Stop(NamedTuple):
    value: float
    colour: tuple[int, int, int]
    opacity: float


def _palette(*stops: _Stop) -> Pixels:
    """A table of RGBA colours for the values from 0 to 1, interpolated between the stops."""
    values = [stop.value for stop in stops]
    rgba = np.array([(*stop.colour, 255 * stop.opacity) for stop in stops])
    channels = [np.interp(np.linspace(0, 1, _LEVELS), values, channel) for channel in rgba.T]
    return np.rint(np.column_stack(channels)).astype(np.uint8)


_PROBABILITY = _palette(
    _Stop(COLD_PROBABILITY, _GREEN, 0),
    _Stop(0.5, _GREEN, 1),
    _Stop(0.75, _LIME, 1),
    _Stop(1, _YELLOW, 1),
)
_ATTENTION = _palette(
    _Stop(0.5, _GREEN, 0),
    _Stop(0.65, _GREEN, 1),
    _Stop(0.8, _LIME, 1),
    _Stop(1, _YELLOW, 1),
)
# Every slide has patches of high weight, so beside another layer they must not take its colours.
_WEIGHT = _palette(
    _Stop(0.5, _TEAL, 0),
    _Stop(0.65, _TEAL, 1),
    _Stop(1, _CYAN, 1),
)
_SIGNED = _palette(
    _Stop(0.15, _AZURE, 1),
    _Stop(0.47, _AZURE, 0),
    _Stop(0.53, _YELLOW, 0),
    _Stop(0.85, _YELLOW, 1),
)


@dataclass(frozen=True)
class Layer:
    """One way to colour a slide's patches.

    Attributes:
        kind: "probability", "score", "weight" or "evidence".
        raw: Each patch's value, not clipped.
        values: Each patch's position along the palette, from 0 to 1.
        ticks: The legend's labels, evenly spaced.
        cutoffs: The raw value at each of the `STEPS` from the weakest colour to the strongest.
            The weakest colour of a signed layer is in the middle of its palette.
        unit: The unit of the ticks in a few words, if they need one.
        cuts: The number of the map's cells along a patch's side.
    """

    kind: str
    title: str
    raw: NDArray[np.float64]
    values: NDArray[np.float64]
    ticks: tuple[str, ...]
    cutoffs: NDArray[np.float64]
    palette: Pixels
    unit: str = ""
    cuts: int = 1

    @property
    def is_signed(self) -> bool:
        return self.palette is _SIGNED

    def colours(self, values: NDArray) -> Pixels:
        """The RGBA colour of each value. Cold values and NaN are transparent."""
        if not values.size:
            return np.zeros((*values.shape, 4), np.uint8)
        levels = cv2.convertScaleAbs(np.fmax(np.atleast_2d(values), 0), alpha=255)
        # Looking up one 32-bit word is several times as fast as looking up four bytes.
        words = cv2.LUT(levels, self.palette.view(np.int32)).reshape(values.shape)
        words[np.isnan(values)] = 0
        return words[..., None].view(np.uint8)

    def field(
        self, coords: NDArray, footprint_px: int, window: Window, rows: NDArray | slice = np.s_[:]
    ) -> NDArray:
        """The window's values, from the patches in `rows`, and NaN off the patches.

        Overlapping patches are averaged, and probabilities are interpolated.
        """
        values = self.values[rows]
        if self._is_smooth(footprint_px, window):
            return between_centres(values, coords[rows], footprint_px, window, self.cuts)
        return rasterise(values, coords[rows], footprint_px, window)

    def rendered(
        self, coords: NDArray, footprint_px: int, window: Window, rows: NDArray | slice = np.s_[:]
    ) -> Pixels:
        """The RGBA colours of the `field`."""
        if self._is_smooth(footprint_px, window):
            return self.colours(self.field(coords, footprint_px, window, rows))
        # This looks up a colour for each patch, and not for each pixel.
        return rasterise(self.values[rows], coords[rows], footprint_px, window, self.colours)

    def _is_smooth(self, footprint_px: int, window: Window) -> bool:
        cell_px = footprint_px / self.cuts
        return self.kind == "probability" and cell_px >= SAMPLES * window.downsample

    def legend(self) -> Pixels:
        """One row of pixels with the palette over white, as the page's legend shows it."""
        rgb, alpha = np.split(self.palette[None].astype(np.float64), [3], axis=2)
        return np.rint(255 + (rgb - 255) * alpha / 255).astype(np.uint8)


def main_layer(scores: PatchScores, of_class: str | None = None) -> Layer:
    """The layer to show where there is room for only one."""
    return layers(scores, of_class or scores.drawn_class)[0]


def layers(scores: PatchScores, of_class: str) -> list[Layer]:
    """The layers that the model has for an output, with the main layer first."""
    if scores.scale:
        return _layers_of_number(scores, of_class, scores.scale.ends)
    return _layers_of_class(scores, of_class)


def _layers_of_class(scores: PatchScores, name: str) -> list[Layer]:
    index = scores.classes.index(name)
    shown = []
    probabilities = scores.probabilities()
    if probabilities is not None:
        layer = _probability_layer(f"Patch probability of {name}", probabilities[:, index])
        shown.append(replace(layer, cuts=scores.cells.cuts))
    if scores.score is not None:
        title = f"Patch score for {name} (not a probability)"
        layer = _signed_layer("score", title, scores.score[:, index], SCORE_DOUBLINGS)
        shown.append(replace(layer, unit="logits"))
    has_only_attention = not shown
    if scores.weight is not None:
        shown.append(_weight_layer(scores.weight, _WEIGHT if shown else _ATTENTION))
    if scores.evidence is not None:
        title = f"Evidence on {name}: what a patch shows, times how much it counts"
        relative = scores.signed_evidence(index) * np.float64(len(scores.coords))
        layer = _signed_layer("evidence", title, relative, EVIDENCE_DOUBLINGS)
        unit = "score" if probabilities is None else "log-odds"
        shown.append(replace(layer, unit=f"{unit} {_TIMES_WEIGHT}"))
    if has_only_attention:
        source = "" if shown[0].kind == "weight" else f" by class activation for {name}"
        shown[0] = replace(shown[0], title=f"Attention{source} (not a probability)")
    return shown


def _layers_of_number(scores: PatchScores, name: str, ends: Sequence[str]) -> list[Layer]:
    """The layers of a risk, grade, value or biomarker. Each patch's contribution comes first."""
    index = scores.classes.index(name)
    shown = []
    if scores.evidence is not None:
        title = f"Each patch's part of the predicted {name}"
        relative = scores.signed_evidence(index) * len(scores.coords)
        layer = _signed_layer("evidence", title, relative, EVIDENCE_DOUBLINGS, ends)
        shown.append(replace(layer, unit=f"score {_TIMES_WEIGHT}"))
    if scores.score is not None:
        title = f"Each patch's own score for {name}"
        shown.append(_signed_layer("score", title, scores.score[:, index], SCORE_DOUBLINGS, ends))
    if scores.weight is not None:
        layer = _weight_layer(scores.weight, _WEIGHT if shown else _ATTENTION)
        if not shown:
            layer = replace(layer, title="Attention (for or against)")
        shown.append(layer)
    return shown


def _probability_layer(title: str, probabilities: NDArray[np.float64]) -> Layer:
    return Layer(
        kind="probability",
        title=title,
        raw=probabilities,
        values=probabilities,
        ticks=("0%", "50%", "100%"),
        cutoffs=STEPS,
        palette=_PROBABILITY,
    )


def _weight_layer(weights: NDArray, palette: Pixels) -> Layer:
    relative = weights * np.float64(len(weights))
    doublings = np.log2(np.maximum(relative, 1e-9))
    return Layer(
        kind="weight",
        title="Weight: how much a patch counts in the prediction",
        raw=relative,
        values=(0.5 + doublings / (2 * WEIGHT_DOUBLINGS)).clip(0, 1),
        ticks=("little", "average", "much"),
        cutoffs=2 ** ((2 * STEPS - 1) * WEIGHT_DOUBLINGS),
        palette=palette,
    )


def _signed_layer(
    kind: str, title: str, raw: NDArray, doublings: int, ends: Sequence[str] = ("against", "for")
) -> Layer:
    """A layer on a symmetric logarithmic scale, whose colours saturate after so many doublings."""
    strength = (np.log2(1 + np.abs(raw)) / doublings).clip(0, 1)
    limit = 2**doublings - 1
    low_end, high_end = ends
    return Layer(
        kind=kind,
        title=title,
        raw=raw,
        values=0.5 + np.sign(raw) * strength / 2,
        ticks=(f"≤ -{limit} {low_end}", "0", f"≥ +{limit} {high_end}"),
        cutoffs=2 ** (STEPS * doublings) - 1,
        palette=_SIGNED,
    )
