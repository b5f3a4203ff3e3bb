"""Patch scores made by hand, and their PNG."""

import numpy as np
from PIL import Image

from patchlight.heatmaps.overlay import write_overlay
from patchlight.heatmaps.raster import slide_backdrop
from patchlight.heatmaps.records import Summary
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.style import OverlayStyle


def scores_of(coords, side, overview, is_hot, **fields):
    logits = np.where(np.array(is_hot)[:, None], [-4, 4], [4, -4]).astype(np.float32)
    weight = np.full(len(coords), 1 / len(coords), np.float32)
    evidence = weight[:, None] * logits
    usual = {"logits": logits, "weight": weight, "evidence": evidence, "summary": Summary()}
    return PatchScores(
        slide="s",
        model_id="model",
        inputs_digest="basis",
        classes=("normal", "tumor"),
        drawn_class="tumor",
        slide_logits=evidence.sum(0),
        coords=np.array(coords),
        footprint_px=side,
        overview=overview,
        **usual | fields,
    )


def png_of(scores, folder, slide=None, **style):
    """The PNG's pixels, footer and all, and its downsample."""
    chosen = OverlayStyle(**style)
    backdrop = slide_backdrop(scores.overview, slide, chosen.size_px)
    write_overlay(scores, backdrop, folder / "a.png", chosen)
    with Image.open(folder / "a.png") as picture:
        return np.asarray(picture, np.int16), float(picture.info["downsample"])
