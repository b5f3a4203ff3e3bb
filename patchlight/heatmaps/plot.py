"""A slide's heatmap on matplotlib axes, in level-0 pixels."""

import textwrap

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.paint import Backdrop, tint
from patchlight.heatmaps.scores import PatchScores

_PALE_STAIN = (228, 190, 215)


def draw_heatmap(axes: Axes, scores: PatchScores, backdrop: Backdrop, output: str) -> None:
    """With the colours, outlines and cautions of the slide's PNG."""
    layer, (bare, window) = main_layer(scores, output), backdrop
    painted = layer.painted(scores.coords, scores.footprint_px, window)
    left, top = window.origin_px
    right, bottom = np.add(window.origin_px, np.multiply(window.size_px, window.downsample))
    axes.imshow(
        tint(bare, painted, scores.tissue.within(window)), extent=(left, right, bottom, top)
    )
    lesions = scores.findings.lesions if scores.findings else []
    halo = [withStroke(linewidth=2.5, foreground="white")]
    for ring in shapely.get_rings(shapely.get_parts([lesion.outline for lesion in lesions])):
        axes.plot(
            *ring.xy, color="black", linewidth=1, path_effects=halo, scalex=False, scaley=False
        )
    what, value = "predicted" if scores.scale else "probability of", scores.slide_values()[output]
    axes.set_title(f"{scores.slide}: {what} {output} {value}", fontsize="medium", parse_math=False)
    axes.set(xticks=[], yticks=[])
    notes = ["Lesions are outlined."] * bool(lesions)
    notes += [f"Caution: {text}" for text in scores.summary.short_cautions]
    _draw_key(axes.inset_axes((0.1, -0.07, 0.8, 0.04)), layer, notes)


def _draw_key(key: Axes, layer: Layer, notes: list[str]) -> None:
    stain, colours = (
        np.full((1, 256, 3), _PALE_STAIN, np.uint8),
        layer.colours(np.linspace(0, 1, 256)[None]),
    )
    key.imshow(tint(stain, colours, np.ones((1, 256), bool)), extent=(0, 1, 0, 1), aspect="auto")
    key.set_xticks(
        np.linspace(0, 1, len(layer.ticks)), layer.ticks, fontsize="small", parse_math=False
    )
    key.set_yticks([])
    lines = [layer.title, *notes]
    key.set_xlabel(
        "\n".join(textwrap.fill(line, 50) for line in lines), fontsize="small", parse_math=False
    )
