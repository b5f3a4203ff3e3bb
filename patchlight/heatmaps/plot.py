"""A slide's heatmap on matplotlib axes, in level-0 pixels."""

import textwrap

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from patchlight.heatmaps.layers import Layer, main_layer
from patchlight.heatmaps.paint import Backdrop, tint
from patchlight.heatmaps.scores import PatchScores


def draw_heatmap(axes: Axes, scores: PatchScores, backdrop: Backdrop, output: str) -> None:
    """Draw one output's heatmap, with the same colours, outlines and cautions as the PNG."""
    layer = main_layer(scores, output)
    window = backdrop.window
    colours = layer.rendered(scores.coords, scores.footprint_px, window)
    pixels = tint(backdrop.pixels, colours, scores.tissue.within(window))
    left, top = window.origin_px
    right, bottom = np.add(window.origin_px, np.multiply(window.size_px, window.downsample))
    axes.imshow(pixels, extent=(left, right, bottom, top))

    notes = []
    if scores.findings and scores.findings.lesions:
        _draw_outlines(axes, [lesion.outline for lesion in scores.findings.lesions])
        notes.append("Lesions are outlined.")
    notes += [f"Caution: {text}" for text in scores.summary.short_cautions]

    what = "predicted" if scores.scale else "probability of"
    value = scores.slide_values()[output]
    axes.set_title(f"{scores.slide}: {what} {output} {value}", fontsize="medium", parse_math=False)
    axes.set(xticks=[], yticks=[])
    _draw_legend(axes.inset_axes((0.1, -0.07, 0.8, 0.04)), layer, notes)


def _draw_outlines(axes: Axes, outlines: list[shapely.Geometry]) -> None:
    halo = [withStroke(linewidth=2.5, foreground="white")]
    for ring in shapely.get_rings(shapely.get_parts(outlines)):
        x, y = ring.xy
        axes.plot(x, y, color="black", linewidth=1, path_effects=halo, scalex=False, scaley=False)


def _draw_legend(axes: Axes, layer: Layer, notes: list[str]) -> None:
    axes.imshow(layer.legend(), extent=(0, 1, 0, 1), aspect="auto")
    positions = np.linspace(0, 1, len(layer.ticks))
    axes.set_xticks(positions, layer.ticks, fontsize="small", parse_math=False)
    axes.set_yticks([])
    lines = [textwrap.fill(line, 50) for line in (layer.title, *notes)]
    axes.set_xlabel("\n".join(lines), fontsize="small", parse_math=False)
