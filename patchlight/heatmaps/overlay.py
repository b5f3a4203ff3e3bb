"""The PNG overlay."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin
from scipy.special import softmax

from patchlight.heatmaps.footer import Footer
from patchlight.heatmaps.layers import main_layer
from patchlight.heatmaps.paint import OPACITY, paint, tint
from patchlight.heatmaps.scores import PatchScores
from patchlight.tiling.overview import Window


def write_overlay(scores: PatchScores, path: Path) -> None:
    layer, overview = main_layer(scores), scores.overview
    picture = tint(
        overview.pixels,
        layer,
        paint(layer.values, scores.coords, scores.footprint_px, Window.of(overview)),
    )

    probability = softmax(scores.slide_logits)[scores.classes.index(scores.drawn_class)]
    caption = f"{scores.slide}: slide probability of {scores.drawn_class} {probability:.2f}"
    caution = scores.summary.get("Caution", "")
    footer = Footer(Image.fromarray(picture), overview.mpp, caption, caution)
    strip = Image.fromarray(layer.colours(np.linspace(0, 1, 256)[None]))
    strip = Image.blend(Image.new("RGB", strip.size, (170, 170, 170)), strip, OPACITY)
    footer.colour_bar(layer.title, strip, layer.ticks)

    text = PngImagePlugin.PngInfo()
    text.add_text("model_id", scores.model_id)
    text.add_text("origin_px", json.dumps(overview.origin_px))
    text.add_text("downsample", json.dumps(overview.downsample))
    footer.canvas.save(path, "PNG", pnginfo=text, compress_level=3)
